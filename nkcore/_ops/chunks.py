"""Moves bytes between ordinary memory and a device through a bounded number of pinned chunks.

One core copies at a fraction of the bus's rate, so several fill or empty the chunks. The caller's
thread queues all the work, because other libraries' current streams belong to it.
"""

import functools
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent import futures

import numpy as np

from nkcore import _holds, _modes, _order, _runtime
from nkcore._deadline import Deadline
from nkcore._device import opened
from nkcore._dtypes import HostArray
from nkcore._lane import Lane
from nkcore._layout import dense_layout
from nkcore._ops.device_copy import copy_views, pinned_bytes
from nkcore._units import KiB, MiB
from nkcore._view import View

CHUNK = 4 * MiB  # Queuing a smaller one takes longer than the bus needs for it.
THREADS = 8
ON_HOST = 12  # chunks that the threads are copying, or are about to
ON_BUS = 4
_SMALLEST = 4 * KiB
_SMALL = 128 * KiB  # Chunks pile up to this many bytes before the driver is asked about them.
_IDLE_STAGING = 128 * MiB

Copying = futures.Future[None] | None


class _Chunk:
    """Pinned memory, and the last position at which the device uses it."""

    __slots__ = ("bytes", "position", "view")

    def __init__(self, lane: Lane, nbytes: int) -> None:
        self.view = pinned_bytes(lane.device, nbytes)
        self.bytes = self.view._host_array()
        self.position = 0


# By lane and size, oldest first. Ordering does not track these: each stays here until it is done.
_sent: defaultdict[tuple[Lane, int], deque[_Chunk]] = defaultdict(deque)


@functools.cache
def _threads() -> futures.Executor:
    return futures.ThreadPoolExecutor(min(THREADS, len(os.sched_getaffinity(0))), "nkcore-copy")


def _begin_copy(dst: HostArray, src: HostArray) -> Copying:
    lock, left = threading.Lock(), [(dst, src)]

    def copy_once() -> None:
        with lock:
            if left:
                np.copyto(*left.pop())

    try:
        return _threads().submit(copy_once)
    except BaseException as error:
        copy_once()  # The job may be queued all the same, and must not use the memory later.
        if isinstance(error, RuntimeError):  # The interpreter is exiting, or has no more threads.
            return None
        raise


def _pieces(data: HostArray, view: View) -> Iterator[tuple[HostArray, View]]:
    for start in range(0, data.size, CHUNK):
        part = data[start : start + CHUNK]
        yield part, view._part(start, dense_layout(part.size, np.uint8))


def send(dst: View, data: HostArray, lane: Lane) -> None:
    """Queue copying a vector of bytes to a contiguous view. `data` is read before this returns."""
    # Behind a hold no chunk would come back, and between host memories the driver would block.
    is_whole = (_holds.holds and _holds.active()) or dst._allocation().kind != "device"
    if is_whole or (data.size > CHUNK and _overlap(dst, data)):
        whole = _Chunk(lane, data.size)
        whole.bytes[...] = data
        copy_views(dst._part(0, whole.view._layout), whole.view, lane)
    elif data.size <= CHUNK:
        if send_directly(dst, data, lane):
            return
        chunk = _idle_chunk(lane, max(_SMALLEST, 1 << (data.size - 1).bit_length()))
        chunk.bytes[: data.size] = data
        _queue(None, chunk, dst, lane)
    else:
        filling: deque[tuple[Copying, _Chunk, View]] = deque()
        for part, to in _pieces(data, dst):
            if len(filling) == ON_HOST:
                _queue(*filling.popleft(), lane)
            chunk = _idle_chunk(lane, CHUNK)
            filling.append((_begin_copy(chunk.bytes[: part.size], part), chunk, to))
        while filling:
            _queue(*filling.popleft(), lane)


def _overlap(view: View, data: HostArray) -> bool:
    """An early chunk would then land on bytes that a later one has yet to read."""
    (low, high), start = view._span(), data.ctypes.data
    return bool(start < high and low < start + data.size)


def send_directly(dst: View, data: HostArray, lane: Lane) -> bool:
    """Let the driver stage at most a chunk of contiguous data, where that cannot make it wait."""
    backend, nbytes, anchor = lane.backend, data.nbytes, dst._open_anchor()
    if _holds.holds or _modes.detours or _modes.setting() or anchor.allocation.suspects:
        return False
    if lane is not lane.device._default_lane and backend.is_capturing(lane.handle):
        return False
    if nbytes > backend.tuning.inline_bytes:
        with _runtime.lock:
            is_untouched = anchor.allocation.history is None and anchor.source is None
            if not (is_untouched and lane.is_idle() and _order.is_done(dst)):
                return False
    if not backend.reads_at_once(src := data.ctypes.data):
        return False
    _order.enqueue(lane, (), (dst,), lambda: backend.write(lane.handle, dst._ptr, src, nbytes))
    return True


def _queue(filling: Copying, chunk: _Chunk, dst: View, lane: Lane) -> None:
    def issue() -> None:
        chunk.position = lane.position
        _sent[lane, chunk.bytes.size].append(chunk)
        lane.backend.copy(lane.handle, dst._ptr, chunk.view._ptr, dst._layout.nbytes)

    if filling is not None:
        filling.result()
    _order.enqueue(lane, (), (dst,), issue)
    if chunk.bytes.size > _SMALL:  # Waiting for it must not mean draining the lane.
        with _runtime.lock:
            lane.seal()


def _idle_chunk(lane: Lane, nbytes: int) -> _Chunk:
    """It waits rather than have more than `ON_BUS` full chunks' worth of one size queued."""
    while True:
        with _runtime.lock:
            if not (sent := _sent.get((lane, nbytes))):
                break
            position = sent[0].position
            if position <= lane.done or (len(sent) * nbytes > _SMALL and lane.is_done(position)):
                return sent.popleft()
            if len(sent) * nbytes < ON_BUS * CHUNK or _holds.is_held(lane, position):
                break
        lane.wait(position, Deadline())
    return _Chunk(lane, nbytes)


def fetch(src: View, data: HostArray, lane: Lane) -> None:
    """Copy a contiguous view into a vector of bytes, and wait for that."""
    arriving: deque[tuple[_Chunk, HostArray]] = deque()
    emptying: deque[tuple[Copying, _Chunk]] = deque()

    def empty_oldest() -> None:
        chunk, part = arriving.popleft()
        lane.wait(chunk.position, Deadline())
        if data.size <= CHUNK:
            part[...] = chunk.bytes
        else:
            emptying.append((_begin_copy(part, chunk.bytes[: part.size]), chunk))

    def emptied() -> _Chunk:
        if (copying := emptying[0][0]) is not None:
            copying.result()
        return emptying.popleft()[1]

    if data.size > CHUNK:
        _release_sent()  # Or a download straight after an upload would double the pinned memory.
    try:
        for part, source in _pieces(data, src):
            if len(arriving) == ON_BUS:
                empty_oldest()
            chunk = emptied() if len(emptying) >= ON_HOST else _Chunk(lane, part.size)
            to = chunk.view if part.size == CHUNK else chunk.view._part(0, source._layout)
            chunk.position = copy_views(to, source, lane)
            with _runtime.lock:
                lane.seal()
            arriving.append((chunk, part))
        while arriving:
            empty_oldest()
    finally:  # Even after Ctrl-C, no thread may write to `data` once this has returned.
        while emptying:
            emptied()


def _release_sent() -> None:
    with _runtime.lock:
        for (lane, nbytes), sent in list(_sent.items()):
            while sent and lane.backend.failure is None and lane.is_done(sent[0].position):
                sent.popleft()
            if not sent:
                del _sent[lane, nbytes]


def _trim() -> None:
    _release_sent()
    for device in list(opened.values()):
        if device._staging._heap.reserved > _IDLE_STAGING and device._backend.failure is None:
            device._staging.trim()


_runtime.tickers.append(_trim)
