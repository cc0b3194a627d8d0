"""Reads memory for a display. It never waits for queued work, loads code, or counts as order."""

import ctypes
from collections.abc import Sequence

import numpy as np

from nkcore import _holds, _order, _runtime
from nkcore._deadline import Deadline
from nkcore._dtypes import HostArray
from nkcore._ops.device_copy import pinned_bytes
from nkcore._view import View

_COPY_SECONDS = 1.0  # Only a GPU that something else has tied up takes this long.


class Unavailable(Exception):
    """Its text says why the values cannot be shown."""


def _require_settled(view: View) -> None:
    with _runtime.lock:
        writes = _order.unfinished(view, write=False)
        if not all(timeline.is_done(position) for timeline, position in writes.items()):
            raise Unavailable("queued work has yet to write it")
        if not all(hold.is_settled() for hold in view._allocation().suspects):
            raise Unavailable("it depends on work that another process has not finished")


def read(view: View, runs: Sequence[tuple[int, int]]) -> bytes:
    """The bytes of each (offset, length) from the view's first element, end to end."""
    anchor = view._open_anchor()  # Keeps the memory, should another thread close the view.
    allocation, device = anchor.allocation, anchor.allocation.device
    _require_settled(view)
    if allocation.is_on_host:
        return b"".join(ctypes.string_at(view._ptr + offset, length) for offset, length in runs)
    if _holds.active(device):  # A copy could land in the same hardware queue as the held stream.
        raise Unavailable("a stream of its GPU is held")
    backend, total = device._backend, sum(length for _, length in runs)
    landing = pinned_bytes(device, total)
    with device.stream() as stream:
        lane, at = stream._open_lane(), landing._ptr
        try:
            with _runtime.lock:
                for offset, length in runs:
                    backend.copy(lane.handle, at, view._ptr + offset, length)
                    at += length
            Deadline(_COPY_SECONDS).poll(lambda: backend.is_idle(lane.handle))
        except BaseException as error:  # The copies outlive this call, so they go on record.
            with _runtime.lock:
                _order.note_unseen(allocation, view._span(), lane, write=False)
                _order.note_unseen(landing._allocation(), landing._span(), lane, write=True)
            if isinstance(error, TimeoutError):
                raise Unavailable("its GPU is busy") from None
            raise
    return ctypes.string_at(landing._ptr, total)


def whole(view: View) -> HostArray:
    """A host copy of a view that is not empty. It reads all the bytes that the view spans."""
    layout = view._layout
    data = read(view, [(layout.low, layout.high - layout.low)])
    return np.ndarray(layout.shape, layout.dtype, data, -layout.low, layout.strides)
