"""Moves bytes between ordinary memory and a device through a bounded number of pinned chunks.

The host fills or empties one chunk while the bus carries others.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from nkcore import _holds, _order, _runtime
from nkcore._deadline import Deadline
from nkcore._device import opened
from nkcore._dtypes import HostArray
from nkcore._lane import Lane
from nkcore._layout import dense_layout
from nkcore._memory import pressure
from nkcore._native import host_copy
from nkcore._ops.device_copy import copy_views, pinned_bytes
from nkcore._units import MiB
from nkcore._view import View

CHUNK = 16 * MiB  # The copying threads are woken once for each.
ON_BUS = 3
_IDLE_STAGING = 128 * MiB


class Chunk:
    """Pinned memory, and the last position at which the device uses it."""

    __slots__ = ("position", "ptr", "view")

    def __init__(self, lane: Lane, nbytes: int) -> None:
        self.view = pinned_bytes(lane.device, nbytes)
        self.ptr = self.view._ptr
        self.position = 0


# By lane and size, oldest first. Ordering may not track these: each stays here until it is done.
_sent: defaultdict[tuple[Lane, int], deque[Chunk]] = defaultdict(deque)


def _pieces(data: HostArray, view: View) -> Iterator[tuple[HostArray, View]]:
    """Cut at the edges of huge pages: threads that touch a new one together would each clear it."""
    flat = data.reshape(-1).view(np.uint8)
    for edge in range(-(flat.ctypes.data % min(host_copy.HUGE_PAGE, CHUNK)), flat.size, CHUNK):
        start = max(edge, 0)
        part = flat[start : edge + CHUNK]
        yield part, view._part(start, dense_layout(part.size, np.uint8))


def send(dst: View, data: HostArray, lane: Lane) -> None:
    """Queue a copy, with both sides in C order. `data` is read before this returns."""
    nbytes = data.nbytes
    # Behind a hold no chunk would come back, and between host memories the driver would block.
    is_whole = (_holds.holds and _holds.active()) or dst._allocation().kind != "device"
    if is_whole or (nbytes > CHUNK and _overlap(dst, data)):
        whole = Chunk(lane, nbytes)
        host_copy.store(whole.ptr, data)
        copy_views(dst._part(0, whole.view._layout), whole.view, lane)
    elif nbytes <= CHUNK:
        _send_chunk(dst, data, lane, 1 << (nbytes - 1).bit_length())
    else:
        for part, to in _pieces(data, dst):
            _send_chunk(to, part, lane, CHUNK)


def _overlap(view: View, data: HostArray) -> bool:
    """An early chunk would then land on bytes that a later one has yet to read."""
    (low, high), start = view._span(), data.ctypes.data
    return bool(start < high and low < start + data.nbytes)


def _send_chunk(dst: View, data: HostArray, lane: Lane, size: int) -> None:
    def issue() -> None:
        give_back(lane, chunk)
        lane.backend.copy(lane.handle, dst._ptr, chunk.ptr, data.nbytes)
        lane.seal()  # Waiting for it must not mean draining the lane.

    chunk = take(lane, size)
    host_copy.store(chunk.ptr, data)
    _order.enqueue(lane, (), (dst,), issue)


def take(lane: Lane, nbytes: int) -> Chunk:
    """It waits rather than have more than `ON_BUS` full chunks' worth of one size queued."""
    while True:
        with _runtime.lock:
            if not (sent := _sent.get((lane, nbytes))):
                break
            position = sent[0].position
            if lane.is_done(position):
                return sent.popleft()
            # Another library may have put the lane behind a hold without our knowing.
            if len(sent) * nbytes < ON_BUS * CHUNK or _holds.active():
                break
        lane.wait(position, Deadline())
    return Chunk(lane, nbytes)


def give_back(lane: Lane, chunk: Chunk) -> None:
    """`take` may have it once the lane's work so far is done. The caller holds the lock."""
    chunk.position = lane.position
    _sent[lane, chunk.view._layout.nbytes].append(chunk)


def fetch(src: View, data: HostArray, lane: Lane) -> None:
    """Copy to the host, with both sides in C order, and wait for that."""
    arriving: deque[tuple[Chunk, HostArray]] = deque()

    def empty_oldest() -> Chunk:
        chunk, part = arriving.popleft()
        lane.wait(chunk.position, Deadline())
        host_copy.load(chunk.ptr, part)
        return chunk

    size = min(data.nbytes, CHUNK)
    if data.nbytes > CHUNK:
        _release_sent()  # Or a download straight after an upload would double the pinned memory.
    for part, source in _pieces(data, src):
        chunk = empty_oldest() if len(arriving) == ON_BUS else Chunk(lane, size)
        chunk.position = copy_views(chunk.view._part(0, source._layout), source, lane)
        with _runtime.lock:
            lane.seal()
        arriving.append((chunk, part))
    while arriving:
        empty_oldest()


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
pressure.own_caches.append(_release_sent)
