"""`nk.copy`: between any two arrays, wherever they are."""

from typing import Any

import numpy as np

from nkcore import _order
from nkcore._exchange.inbound import Host, Operand, operand
from nkcore._ops import transfer
from nkcore._ops.device_copy import copy_views
from nkcore._ops.operands import Target, require_writable, usual_lane
from nkcore._view import Source, View


def copy(dst: Any, src: Any, *, stream: Any = None) -> None:
    """Copy `src` into `dst`, which have equal shapes and dtypes. They may overlap.

    The copy is queued, except that the call waits for it when `dst` is ordinary host memory, and
    for `src` when the two are on different devices with no peer access.
    """
    if (lane := usual_lane(stream, dst, src)) is not None:
        check_match(dst, src)
        copy_views(dst, src, lane)
        return
    target = Target(stream)
    copy_operands(operand(dst, target.lane), operand(src, target.lane), target)


def copy_operands(dst: Operand, src: Operand, target: Target) -> None:
    check_match(dst, src)
    if isinstance(dst, Host):
        if isinstance(src, Host):
            np.copyto(dst.array, src.array)
        else:
            lane = target.choose({"src": src})
            _order.refuse_behind_latch(lane, [src], [])
            if target.stream is not None:
                target.stream.synchronize()
            transfer.download(src, dst.array)
        dst.source.note_write()
        return
    if isinstance(src, View) and target.common_device([dst, src]) is None:
        if src._allocation().device is dst._allocation().device:
            target.choose({"dst": dst, "src": src})  # The stream is the odd one out.
        if target.stream is not None and target.stream.device is src._allocation().device:
            target.stream.synchronize()
            target = Target(None)
        target.choose({"dst": dst})  # Refuse a third device before waiting.
        src = Host(to_host(src), Source(None))
    lane = target.choose({"dst": dst, "src": src})
    if isinstance(src, Host):
        transfer.upload(dst, src.array, lane)
    else:
        copy_views(dst, src, lane)


def check_match(dst: Operand, src: Operand) -> None:
    to, source = dst._layout, src._layout
    if to.shape != source.shape:
        raise ValueError(f"cannot copy shape {source.shape} into shape {to.shape}")
    if to.dtype != source.dtype:
        raise TypeError(f"cannot copy {source.dtype} into {to.dtype}; a copy does not convert")
    require_writable("the destination", dst)
    if 0 not in to.strides:
        return
    if to.size and any(n > 1 and not step for n, step in zip(to.shape, to.strides, strict=True)):
        raise ValueError(f"the destination's elements overlap: its strides are {to.strides}")


def to_host(view: View) -> Any:
    layout = view._layout
    out = np.empty(layout.shape, layout.dtype)
    transfer.download(view, out)
    return out
