"""Reads contiguous bytes back with one copy, on a stream that is kept for that."""

from collections import defaultdict

from nkcore import _holds, _order
from nkcore._device import Device
from nkcore._dtypes import HostArray
from nkcore._native import host_copy
from nkcore._ops.chunks import CHUNK
from nkcore._ops.device_copy import pinned_bytes
from nkcore._view import View

LIMIT = CHUNK  # Ctrl-C cannot reach the wait for this copy.


class _Reader:
    def __init__(self, device: Device) -> None:
        self.stream = device.stream()
        self.handle = self.stream.handle
        self.pinned = pinned_bytes(device, host_copy.LARGE)
        _, self.load = host_copy.small_store_and_load()


_idle: defaultdict[Device, list[_Reader]] = defaultdict(list)  # One for each concurrent caller.


def read(src: View, out: HostArray) -> bool:
    """Copy at most `LIMIT`, in C order, after the work that writes it, if that is safe."""
    anchor = src._open_anchor()  # Keeps the memory, should another thread close the view.
    allocation, nbytes = anchor.allocation, out.nbytes
    device = allocation.device
    _order.wait(src, False)
    if allocation.is_on_host:
        if nbytes >= host_copy.LARGE:
            return False
        host_copy.load(src._ptr, out)
        return True
    if _holds.holds and _holds.active():  # The stream may share a hardware queue with a held one.
        return False
    readers = _idle[device]
    try:
        reader = readers.pop()
    except IndexError:
        reader = _Reader(device)
    pinned, load = reader.pinned, reader.load
    if nbytes >= host_copy.LARGE:
        pinned, load = pinned_bytes(device, nbytes), host_copy.load
    device._backend.read(reader.handle, pinned._ptr, src._ptr, nbytes)
    load(pinned._ptr, out)
    readers.append(reader)
    return True
