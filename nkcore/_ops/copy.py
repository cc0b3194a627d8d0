"""`nk.copy`: between any two arrays, wherever they are."""

from typing import Any

import numpy as np

from nkcore._device import state_of
from nkcore._exchange.inbound import Host, Operand, operand
from nkcore._memory.view import ForeignArray, View
from nkcore._ops import transfer
from nkcore._ops.device_copy import copy_views
from nkcore._ops.operands import StreamChoice, require_writable, usual_case
from nkcore._ordering import host


def copy(dst: Any, src: Any, *, stream: Any = None) -> None:
    """Copy `src` into `dst`, which have equal shapes and dtypes. They may overlap.

    The copy is queued, except that the call waits for it when `dst` is ordinary host memory, and
    for `src` when the two are on different devices with no peer access.
    """
    if usual := usual_case(stream, dst, src):
        state, dst, src = usual
        check_match(dst, src)
        copy_views(dst, src, state)
        return
    choice = StreamChoice(stream)
    copy_operands(operand(dst, choice.state), operand(src, choice.state), choice)


def copy_operands(dst: Operand, src: Operand, choice: StreamChoice) -> None:
    check_match(dst, src)
    if isinstance(dst, Host):
        if isinstance(src, Host):
            host.wait_for_aliases(src.array, write=False)
            host.wait_for_aliases(dst.array, write=True)
            np.copyto(dst.array, src.array)
            host.note_write(dst.array)
        else:
            stream = choice.choose({"src": src})
            host.refuse_behind_latch(stream, [src], [])
            if choice.given is not None:
                choice.given.synchronize()
            transfer.download(src, dst.array)
        dst.source.note_write()
        return
    if isinstance(src, View) and choice.common_device([dst, src]) is None:
        if src.allocation().context is dst.allocation().context:
            choice.choose({"dst": dst, "src": src})  # The stream is the odd one out.
        if choice.given is not None and state_of(choice.given).context is src.allocation().context:
            choice.given.synchronize()
            choice = StreamChoice(None)
        choice.choose({"dst": dst})  # Refuse a third device before waiting.
        src = Host(to_host(src), ForeignArray(None))
    stream = choice.choose({"dst": dst, "src": src})
    if isinstance(src, Host):
        transfer.upload(dst, src.array, stream)
    else:
        copy_views(dst, src, stream)


def check_match(dst: Operand, src: Operand) -> None:
    to, source = dst.layout, src.layout
    if to.shape != source.shape:
        raise ValueError(f"cannot copy shape {source.shape} into shape {to.shape}")
    if to.dtype != source.dtype:
        raise TypeError(f"cannot copy {source.dtype} into {to.dtype}; a copy does not convert")
    require_writable("the destination", dst, (src,))
    if 0 not in to.strides:
        return
    if to.size and any(n > 1 and not step for n, step in zip(to.shape, to.strides, strict=True)):
        raise ValueError(f"the destination's elements overlap: its strides are {to.strides}")


def to_host(view: View) -> Any:
    layout = view.layout
    out = np.empty(layout.shape, layout.dtype)
    transfer.fetch(view, out)
    return out
