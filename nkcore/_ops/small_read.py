"""Reads contiguous bytes back with one call of the driver, on a stream that is kept for that."""

from collections import defaultdict

from nkcore import _holds, _order
from nkcore._backends import host_memory
from nkcore._device import Device
from nkcore._dtypes import HostArray
from nkcore._stream import Stream
from nkcore._units import MiB
from nkcore._view import View

# Ctrl-C cannot reach that call, and above this size threads are quicker.
LIMIT = 8 * MiB

_idle: defaultdict[Device, list[Stream]] = defaultdict(list)  # One for each concurrent caller.


def read(src: View, out: HostArray | bytearray) -> bool:
    """Copy a contiguous view of at most `LIMIT` after the work that writes it, if that is safe."""
    anchor = src._open_anchor()  # Keeps the memory, should another thread close the view.
    device = anchor.allocation.device
    _order.wait(src, write=False)
    if anchor.allocation.is_on_host:
        host_memory.read(out, src._ptr, len(out))
        return True
    if _holds.holds and _holds.active():  # The stream may share a hardware queue with a held one.
        return False
    streams = _idle[device]
    try:
        stream = streams.pop()
    except IndexError:
        stream = device.stream()
    device._backend.read(stream.handle, out, src._ptr, src._layout.nbytes)
    streams.append(stream)
    return True
