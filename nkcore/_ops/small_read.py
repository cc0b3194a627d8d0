"""Reads a few contiguous bytes back from a GPU with one driver copy, on a stream kept for that."""

import ctypes
from collections import defaultdict

from nkcore import _order, _runtime
from nkcore._deadline import Deadline
from nkcore._device import Device
from nkcore._ops.device_copy import pinned_bytes
from nkcore._units import KiB
from nkcore._view import View

LIMIT = 256 * KiB


class _Reader:
    def __init__(self, device: Device) -> None:
        self._stream = device.stream()
        self._lane = self._stream._open_lane()
        self._landing = pinned_bytes(device, LIMIT)

    def copy(self, src: View) -> int:
        """Where the bytes now are."""
        backend, handle, landing = self._lane.backend, self._lane.handle, self._landing._ptr
        allocation = src._allocation()
        try:
            with _runtime.lock:
                backend.copy(handle, landing, src._ptr, src._layout.nbytes)
            if not backend.is_idle(handle):
                Deadline().poll(lambda: backend.is_idle(handle))
        except BaseException:  # Only a read that outlives this call needs to be on record.
            with _runtime.lock:
                _order.note_unseen(allocation, src._span(), self._lane, write=False)
            raise
        return landing


_idle: defaultdict[Device, list[_Reader]] = defaultdict(list)  # One for each concurrent caller.


def read(src: View) -> bytes:
    """The bytes of a contiguous view of at most `LIMIT`, after the work that writes them."""
    anchor = src._open_anchor()  # Keeps the memory, should another thread close the view.
    _order.wait(src, write=False)
    if anchor.allocation.is_on_host:
        return ctypes.string_at(src._ptr, src._layout.nbytes)
    readers = _idle[anchor.allocation.device]
    try:
        reader = readers.pop()
    except IndexError:
        reader = _Reader(anchor.allocation.device)
    try:
        return ctypes.string_at(reader.copy(src), src._layout.nbytes)
    finally:
        readers.append(reader)
