"""Moves bytes between ordinary memory and a device through a bounded number of pinned chunks.

The host fills or empties one chunk while the bus carries others.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from nkcore._base import Deadline, HostArray, MiB, dense_layout
from nkcore._base.interrupts import checkpoint
from nkcore._base.native import host_copy
from nkcore._memory.view import View
from nkcore._ops.device_copy import copy_views, pinned_bytes
from nkcore._ordering import submit
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.context import opened
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Copy

CHUNK = 16 * MiB  # The copying threads are woken once for each.
ON_BUS = 3
_IDLE_STAGING = 128 * MiB


class Chunk:
    """Pinned memory, and the last position at which the device uses it."""

    __slots__ = ("position", "view")

    def __init__(self, stream: StreamState, nbytes: int) -> None:
        self.view, self.position = pinned_bytes(stream.context, nbytes), 0


# By stream and size, oldest first.
_sent: defaultdict[tuple[StreamState, int], deque[Chunk]] = defaultdict(deque)


def _pieces(data: HostArray, view: View) -> Iterator[tuple[HostArray, View]]:
    """Cut at the edges of huge pages: threads that touch a new one together would each clear it."""
    flat = data.reshape(-1).view(np.uint8)
    for edge in range(-(flat.ctypes.data % min(host_copy.HUGE_PAGE, CHUNK)), flat.size, CHUNK):
        checkpoint()
        start = max(edge, 0)
        part = flat[start : edge + CHUNK]
        yield part, view.part(start, dense_layout(part.size, np.uint8))


def send(dst: View, data: HostArray, stream: StreamState) -> None:
    """Queue a copy, with both sides in C order. `data` is read before this returns."""
    nbytes = data.nbytes
    # Behind a blocker no chunk would come back, and between host memories the driver would block.
    is_whole = (blockers.listed and blockers.active()) or dst.allocation().kind != "device"
    if is_whole or (nbytes > CHUNK and _overlap(dst, data)):
        whole = Chunk(stream, nbytes)
        host_copy.store(whole.view.ptr, data)
        copy_views(dst.part(0, whole.view.layout), whole.view, stream)
    elif nbytes <= CHUNK:
        _send_chunk(dst, data, stream, 1 << (nbytes - 1).bit_length())
    else:
        for part, to in _pieces(data, dst):
            _send_chunk(to, part, stream, CHUNK)


def _overlap(view: View, data: HostArray) -> bool:
    """An early chunk would then land on bytes that a later one has yet to read."""
    (low, high), start = view.span(), data.ctypes.data
    return bool(start < high and low < start + data.nbytes)


def _send_chunk(dst: View, data: HostArray, stream: StreamState, size: int) -> None:
    chunk = take(stream, size)
    host_copy.store(chunk.view.ptr, data)
    submit.enqueue(stream, (chunk.view,), (dst,), Copy(dst.ptr, chunk.view.ptr, data.nbytes))
    give_back(stream, chunk)


def take(stream: StreamState, nbytes: int) -> Chunk:
    """It waits rather than have more than `ON_BUS` full chunks' worth of one size queued."""
    while True:
        with process.lock:
            if not (sent := _sent.get((stream, nbytes))):
                break
            position = sent[0].position
            if stream.is_done(position):
                return sent.popleft()
            # Another library may have put the stream behind a blocker without our knowing.
            if len(sent) * nbytes < ON_BUS * CHUNK or blockers.active():
                break
        stream.synchronize(position, Deadline())
    return Chunk(stream, nbytes)


def give_back(stream: StreamState, chunk: Chunk) -> None:
    """`take` may have it once the stream's work so far is done."""
    with process.lock:
        chunk.position = stream.position
        _sent[stream, chunk.view.layout.nbytes].append(chunk)
        if not blockers.listed:  # Behind one, the event would take a place in the queue, uncounted.
            stream.record_if_needed()  # Waiting for the chunk must not mean draining the stream.


def fetch(src: View, data: HostArray, stream: StreamState) -> None:
    """Copy to the host, with both sides in C order, and wait for that."""
    arriving: deque[tuple[Chunk, HostArray]] = deque()

    def empty_oldest() -> Chunk:
        chunk, part = arriving.popleft()
        stream.synchronize(chunk.position, Deadline())
        host_copy.load(chunk.view.ptr, part)
        return chunk

    size = min(data.nbytes, CHUNK)
    if data.nbytes > CHUNK:
        _release_sent()  # Or a download straight after an upload would double the pinned memory.
    for part, source in _pieces(data, src):
        chunk = empty_oldest() if len(arriving) == ON_BUS else Chunk(stream, size)
        chunk.position = copy_views(chunk.view.part(0, source.layout), source, stream)
        with process.lock:
            stream.record_if_needed()
        arriving.append((chunk, part))
    while arriving:
        empty_oldest()


@hooks.SHORT_OF_MEMORY.add
def _release_sent() -> None:
    with process.lock:
        for (stream, nbytes), sent in list(_sent.items()):
            while sent and stream.backend.failure is None and stream.is_done(sent[0].position):
                sent.popleft()
            if not sent:
                del _sent[stream, nbytes]


@hooks.TICK.add
def _trim() -> None:
    _release_sent()
    for context in list(opened.values()):
        if context.staging.reserved > _IDLE_STAGING:
            process.collect()
            with process.lock:
                context.staging.trim()
