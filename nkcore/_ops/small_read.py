"""Reads contiguous bytes back with one copy, on a stream that is kept for that."""

from collections import defaultdict

from nkcore._base import HostArray
from nkcore._base.native import host_copy
from nkcore._device import state_of
from nkcore._memory.view import View
from nkcore._ops.chunks import CHUNK
from nkcore._ops.device_copy import pinned_bytes
from nkcore._ordering import host
from nkcore._runtime import blockers
from nkcore._runtime.context import Context

LIMIT = CHUNK  # Ctrl-C cannot reach the wait for this copy.


class _Reader:
    def __init__(self, context: Context) -> None:
        self.stream = context.owner.stream()
        self.handle = state_of(self.stream).handle
        self.pinned = pinned_bytes(context, host_copy.LARGE)
        _, self.load = host_copy.small_store_and_load()


_idle: defaultdict[Context, list[_Reader]] = defaultdict(list)  # One for each concurrent caller.


def read(src: View, out: HostArray) -> bool:
    """Copy at most `LIMIT`, in C order, after the work that writes it, if that is safe."""
    ref = src.open_ref()  # Keeps the memory, should another thread close the view.
    allocation, nbytes = ref.allocation, out.nbytes
    context = allocation.context
    host.synchronize(src, False)
    if allocation.is_on_host:
        if nbytes >= host_copy.LARGE:
            return False
        host_copy.load(src.ptr, out)
        return True
    if blockers.listed and blockers.active():  # A held stream may share its hardware queue.
        return False
    readers = _idle[context]
    try:
        reader = readers.pop()
    except IndexError:
        reader = _Reader(context)
    pinned, load = reader.pinned, reader.load
    if nbytes >= host_copy.LARGE:
        pinned, load = pinned_bytes(context, nbytes), host_copy.load
    context.backend.read(reader.handle, pinned.ptr, src.ptr, nbytes)
    load(pinned.ptr, out)
    readers.append(reader)
    return True
