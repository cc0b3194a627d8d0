"""Moves bytes between ordinary memory and a device through a ring of pinned chunks.

One core copies at a fraction of the bus's rate, so several fill or empty the chunks. The caller's
thread queues all the work, because other libraries' current streams belong to it.
"""

import functools
import os
from collections import deque
from collections.abc import Iterator
from concurrent import futures

import numpy as np

from nkcore import _holds, _runtime
from nkcore._deadline import Deadline
from nkcore._device import opened
from nkcore._dtypes import HostArray
from nkcore._lane import Lane
from nkcore._layout import dense_layout
from nkcore._ops.device_copy import copy_views, pinned_bytes
from nkcore._units import KiB, MiB
from nkcore._view import View

CHUNK = 4 * MiB
THREADS = 8
ON_HOST = 12  # chunks that the threads are copying, or are about to
ON_BUS = 3
_SMALLEST_CHUNK = 512 * KiB
_ONE_THREAD_UP_TO = 2 * MiB
_BACKLOG = 32 * MiB  # What finished calls may leave queued before the next one waits.
_IDLE_STAGING = 128 * MiB

_backlog: deque[tuple[Lane, int, int]] = deque()  # lane, position, running total of bytes


class _Chunk:
    """Pinned memory, and the last position at which the device uses it."""

    def __init__(self, lane: Lane, nbytes: int) -> None:
        self._lane = lane
        self._view = pinned_bytes(lane.device, nbytes)
        self.bytes = self._view._host_array()
        self.position = 0

    def send(self, dst: View) -> None:
        self._note(copy_views(dst, self._like(dst), self._lane))

    def fetch(self, src: View) -> None:
        self._note(copy_views(self._like(src), src, self._lane))

    def _like(self, other: View) -> View:
        return (
            self._view
            if other._layout is self._view._layout
            else self._view._part(0, other._layout)
        )

    def _note(self, position: int) -> None:
        self.position = position
        with _runtime.lock:
            self._lane.seal()


def _step(nbytes: int) -> int:
    """Smaller chunks for a smaller array, so that the threads and the bus still work at once."""
    step = CHUNK
    while step > _SMALLEST_CHUNK and step * THREADS > nbytes:
        step //= 2
    return step


def _pieces(data: HostArray, view: View, step: int) -> Iterator[tuple[HostArray, View]]:
    for start in range(0, data.size, step):
        part = data[start : start + step]
        yield part, view._part(start, dense_layout(part.size, np.uint8))


@functools.cache
def _threads() -> futures.Executor:
    return futures.ThreadPoolExecutor(min(THREADS, len(os.sched_getaffinity(0))), "nkcore-copy")


def _begin_copy(dst: HostArray, src: HostArray, total: int) -> futures.Future[None] | None:
    if total > _ONE_THREAD_UP_TO:
        try:
            return _threads().submit(np.copyto, dst, src)
        except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
            pass
    np.copyto(dst, src)
    return None


def send(dst: View, data: HostArray, lane: Lane) -> None:
    """Queue copying a vector of bytes to a contiguous view. `data` is read before this returns."""
    filling: deque[tuple[futures.Future[None] | None, _Chunk, View]] = deque()
    sent: deque[_Chunk] = deque()

    def send_oldest() -> None:
        copying, chunk, to = filling.popleft()
        if copying is not None:
            copying.result()
        chunk.send(to)
        sent.append(chunk)

    _limit_backlog()
    # Behind a hold no chunk would come back, and each would count against the driver's queue.
    is_held = bool(_holds.holds and _holds.active())
    for part, to in _pieces(data, dst, data.size if is_held else _step(data.size)):
        if len(filling) == ON_HOST:
            send_oldest()
        if len(sent) >= ON_BUS and _wait_unless_held(lane, sent[0].position):
            chunk = sent.popleft()
        else:
            chunk = _Chunk(lane, part.size)
        filling.append((_begin_copy(chunk.bytes[: part.size], part, data.size), chunk, to))
        if filling[0][0] is None or filling[0][0].done():
            send_oldest()
    while filling:
        send_oldest()
    with _runtime.lock:
        for chunk in () if is_held else sent:
            total = chunk.bytes.size + (_backlog[-1][2] if _backlog else 0)
            _backlog.append((lane, chunk.position, total))


def _wait_unless_held(lane: Lane, position: int) -> bool:
    if _holds.holds:
        with _runtime.lock:
            if _holds.is_held(lane, position):
                return False
    lane.wait(position, Deadline())
    return True


def _limit_backlog() -> None:
    while True:
        with _runtime.lock:
            if not _backlog:
                return
            lane, position, total = _backlog[0]
            if position > lane.done and _backlog[-1][2] - total < _BACKLOG:
                return
            _backlog.popleft()
        _wait_unless_held(lane, position)


def fetch(src: View, data: HostArray, lane: Lane) -> None:
    """Copy a contiguous view into a vector of bytes, and wait for that."""
    arriving: deque[tuple[_Chunk, HostArray]] = deque()
    emptying: deque[tuple[futures.Future[None] | None, _Chunk]] = deque()

    def empty_oldest() -> None:
        chunk, part = arriving.popleft()
        lane.wait(chunk.position, Deadline())
        emptying.append((_begin_copy(part, chunk.bytes[: part.size], data.size), chunk))

    def emptied() -> _Chunk:
        if (copying := emptying[0][0]) is not None:
            copying.result()
        return emptying.popleft()[1]

    try:
        for part, source in _pieces(data, src, _step(data.size)):
            if len(arriving) == ON_BUS:
                empty_oldest()
            chunk = emptied() if len(emptying) >= ON_HOST else _Chunk(lane, part.size)
            chunk.fetch(source)
            arriving.append((chunk, part))
        while arriving:
            empty_oldest()
    finally:  # Even after Ctrl-C, no thread may write to `data` once this has returned.
        while emptying:
            emptied()


def _trim() -> None:
    for device in list(opened.values()):
        if device._staging._reserved > _IDLE_STAGING and device._backend.failure is None:
            device._staging.trim()


_runtime.tickers.append(_trim)
