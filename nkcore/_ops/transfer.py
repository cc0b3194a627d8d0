"""Copies to and from ordinary host memory.

They go through pinned memory. The driver would accept the ordinary memory, but then blocks until
the stream gets there, where Ctrl-C cannot reach.
"""

import numpy as np

from nkcore import _modes, _order, _runtime
from nkcore._dtypes import HostArray
from nkcore._lane import Lane
from nkcore._layout import Layout
from nkcore._ops import chunks, small_read, trays
from nkcore._ops.device_copy import copy_views, dense, temporary
from nkcore._view import View


def _transposed(view: View) -> View:
    return view._part(0, view._layout.transpose(None))


def _prefers_transpose(layout: Layout) -> bool:
    return not layout.is_c_contiguous and layout.is_f_contiguous


def upload(dst: View, array: HostArray, lane: Lane) -> None:
    """Queue a copy of `array`, which may change again once this returns."""
    _modes.refuse_in_capture("a copy from ordinary host memory")
    lane.refuse_foreign_capture("a copy from ordinary host memory")
    # Strict ordering must see the same accesses on every device.
    if (dst._allocation().is_on_host and _modes.ordering_now() is _modes.AUTO) or not array.size:
        with _runtime.lock:
            is_free = lane.is_idle() and _order.is_done(dst)
        if is_free or not array.size:
            _copy_on_host(dst._host_array(), array)
            if source := dst._open_anchor().source:
                source.note_write()
            return
    if array.nbytes > chunks.CHUNK:
        _order.claim(lane, (), (dst,))
    if _prefers_transpose(dst._layout):
        dst, array = _transposed(dst), array.T
    if not dst._layout.is_c_contiguous:
        between = temporary(lane, dense(dst))
        upload(between, array, lane)
        copy_views(dst, between, lane)
        return
    is_small = array.nbytes <= trays.LIMIT and dst._allocation().kind == "device"
    (trays.send if is_small else chunks.send)(dst, np.ascontiguousarray(array), lane)


def download(src: View, out: HostArray) -> None:
    """Wait for the work that `src` needs, and for nothing else, then copy it into `out`."""
    layout = src._layout
    is_small = 0 < layout.nbytes <= small_read.LIMIT and layout.is_c_contiguous
    if is_small and out.flags.c_contiguous and small_read.read(src, out):
        return
    _order.wait(src, write=False)
    allocation = src._allocation()
    if allocation.is_on_host or not out.size:
        _copy_on_host(out, src._host_array())
        return
    if _prefers_transpose(src._layout) and out.flags.f_contiguous:
        src, out = _transposed(src), out.T
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    with allocation.device.stream() as stream:
        lane = stream._open_lane()
        if not src._layout.is_c_contiguous:
            between = temporary(lane, dense(src))
            copy_views(between, src, lane)
            src = between
        chunks.fetch(src, target, lane)
        stream.synchronize()  # So that strict ordering knows these reads to be over.
    if target is not out:
        _copy_on_host(out, target)


def _copy_on_host(out: HostArray, array: HostArray) -> None:
    if out.dtype.names is not None:  # NumPy would leave out the padding.
        raw = np.dtype((np.void, out.dtype.itemsize))
        out, array = out.view(raw), array.view(raw)
    np.copyto(out, array)
