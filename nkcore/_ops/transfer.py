"""Copies to and from ordinary host memory.

They go through pinned memory. The driver would accept the ordinary memory, but then blocks until
the stream gets there, where Ctrl-C cannot reach.
"""

import numpy as np

from nkcore._base import HostArray
from nkcore._device import state_of
from nkcore._memory.view import View
from nkcore._ops import chunks, small_read, small_upload
from nkcore._ops.device_copy import copy_views, dense, temporary
from nkcore._ordering import host, submit
from nkcore._runtime import modes, process
from nkcore._runtime.stream_state import StreamState


def _transposed(view: View) -> View:
    return view.part(0, view.layout.transpose(None))


def upload(dst: View, array: HostArray, stream: StreamState) -> None:
    """Queue a copy of `array`, which may change again once this returns."""
    modes.refuse_in_capture("a copy from ordinary host memory")
    stream.refuse_foreign_capture("a copy from ordinary host memory")
    host.wait_for_aliases(array, write=False)
    # Strict ordering must see the same accesses on every device.
    if (dst.allocation().is_on_host and modes.ordering_now() is modes.AUTO) or not array.size:
        with process.lock:
            is_free = stream.is_idle() and host.is_done(dst)
        if is_free or not array.size:
            _copy_on_host(dst.host_array(), array)
            dst.note_write()
            return
    if array.nbytes > chunks.CHUNK:
        submit.claim(stream, (), (dst,))
    if dst.layout.is_f_contiguous and not dst.layout.is_c_contiguous:
        dst, array = _transposed(dst), array.T
    if not dst.layout.is_c_contiguous:
        between = temporary(stream, dense(dst))
        upload(between, array, stream)
        copy_views(dst, between, stream)
        return
    is_small = array.nbytes <= small_upload.LIMIT and dst.allocation().kind == "device"
    (small_upload.send if is_small else chunks.send)(dst, np.ascontiguousarray(array), stream)


def download(src: View, out: HostArray) -> None:
    """Like `fetch`, into an array of the user's."""
    host.wait_for_aliases(out, write=True)
    fetch(src, out)
    host.note_write(out)


def fetch(src: View, out: HostArray) -> None:
    """Wait for the work that `src` needs, and for nothing else, then copy it into `out`."""
    layout = src.layout
    is_small = 0 < layout.nbytes <= small_read.LIMIT and layout.is_c_contiguous
    if is_small and out.flags.c_contiguous and small_read.read(src, out):
        return
    host.synchronize(src, write=False)
    allocation = src.allocation()
    if allocation.is_on_host or not out.size:
        _copy_on_host(out, src.host_array())
        return
    if src.layout.is_f_contiguous and not src.layout.is_c_contiguous and out.flags.f_contiguous:
        src, out = _transposed(src), out.T
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    with allocation.context.owner.stream() as stream:
        state = state_of(stream)
        if not src.layout.is_c_contiguous:
            between = temporary(state, dense(src))
            copy_views(between, src, state)
            src = between
        chunks.fetch(src, target, state)
        stream.synchronize()  # So that strict ordering knows these reads to be over.
    if target is not out:
        _copy_on_host(out, target)


def _copy_on_host(out: HostArray, array: HostArray) -> None:
    if out.dtype.names is not None:  # NumPy would leave out the padding.
        raw = np.dtype((np.void, out.dtype.itemsize))
        out, array = out.view(raw), array.view(raw)
    np.copyto(out, array)
