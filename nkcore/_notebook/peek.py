"""Reads memory for a display. It never waits for queued work, loads code, or counts as order."""

import ctypes
from collections.abc import Sequence

import numpy as np

from nkcore._base import Deadline, HostArray
from nkcore._device import state_of
from nkcore._memory.view import View
from nkcore._ops.device_copy import pinned_bytes
from nkcore._ordering import submit
from nkcore._runtime import blockers, process

_COPY_SECONDS = 1.0  # Only a GPU that something else has tied up takes this long.


class Unavailable(Exception):
    """Its text says why the values cannot be shown."""


def _require_settled(view: View) -> None:
    with process.lock:
        writes = submit.unfinished(view, write=False)
        if not all(timeline.is_done(position) for timeline, position in writes.items()):
            raise Unavailable("queued work has yet to write it")
        if not all(blocker.is_settled() for blocker in view.allocation().peer_work):
            raise Unavailable("it depends on work that another process has not finished")


def read(view: View, runs: Sequence[tuple[int, int]]) -> bytes:
    """The bytes of each (offset, length) from the view's first element, end to end."""
    ref = view.open_ref()  # Keeps the memory, should another thread close the view.
    allocation, context = ref.allocation, ref.allocation.context
    _require_settled(view)
    if allocation.is_on_host:
        return b"".join(ctypes.string_at(view.ptr + offset, length) for offset, length in runs)
    if blockers.active(context):  # A copy could land in the same hardware queue as the held stream.
        raise Unavailable("a stream of its GPU is held")
    backend, total = context.backend, sum(length for _, length in runs)
    landing = pinned_bytes(context, total)
    with context.owner.stream() as stream:
        state, at = state_of(stream), landing.ptr
        try:
            with process.lock:
                for offset, length in runs:
                    backend.copy(state.handle, at, view.ptr + offset, length)
                    at += length
            Deadline(_COPY_SECONDS).poll(lambda: backend.is_idle(state.handle))
        except BaseException as error:  # The copies outlive this call, so they go on record.
            with process.lock:
                submit.note_unseen(allocation, view.span(), state, write=False)
                submit.note_unseen(landing.allocation(), landing.span(), state, write=True)
            if isinstance(error, TimeoutError):
                raise Unavailable("its GPU is busy") from None
            raise
    return ctypes.string_at(landing.ptr, total)


def whole(view: View) -> HostArray:
    """A host copy of a view that is not empty. It reads all the bytes that the view spans."""
    layout = view.layout
    data = read(view, [(layout.low, layout.high - layout.low)])
    return np.ndarray(layout.shape, layout.dtype, data, -layout.low, layout.strides)
