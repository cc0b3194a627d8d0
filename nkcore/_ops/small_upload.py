"""Packs small uploads one after another into a chunk, so that few of them ask what has finished."""

from collections import defaultdict

from nkcore._base import HostArray, KiB, MiB
from nkcore._base.native import host_copy
from nkcore._memory.view import View
from nkcore._ops import chunks
from nkcore._ordering import submit
from nkcore._runtime import hooks, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Copy

LIMIT = host_copy.LARGE - 1
# It holds `LIMIT`, and two that are used in turn stay in the processor's cache.
_IN_CACHE = 512 * KiB
_PAST_CACHE = 4 * MiB
_CACHE_LINE = 64


class _UploadBuffer:
    """A chunk that is being filled. Ordering tracks its view, so it is safe to drop at any time."""

    __slots__ = ("chunk", "end", "free", "store")

    def __init__(self, stream: StreamState, size: int) -> None:
        self.chunk = chunks.take(stream, size)
        self.free, self.end = self.chunk.view.span()
        self.store, _ = host_copy.small_store_and_load()


# One for each concurrent caller.
_idle: defaultdict[StreamState, list[_UploadBuffer]] = defaultdict(list)


def send(dst: View, data: HostArray, stream: StreamState) -> None:
    """Queue a copy of at most `LIMIT` to device memory, with both sides in C order."""
    nbytes, idle = data.nbytes, _idle[stream]
    try:
        buffer = idle.pop()
    except IndexError:
        buffer = _UploadBuffer(stream, _IN_CACHE)
    if buffer.free + nbytes > buffer.end:
        chunks.give_back(stream, buffer.chunk)
        buffer = _UploadBuffer(stream, _IN_CACHE if nbytes < host_copy.CACHED else _PAST_CACHE)
    at, source = buffer.free, buffer.chunk.view
    buffer.free = (at + nbytes + _CACHE_LINE - 1) & -_CACHE_LINE
    buffer.store(at, data)
    submit.enqueue(stream, (source,), (dst,), Copy(dst.ptr, at, nbytes))
    idle.append(buffer)


@hooks.TICK.add
def _release_idle() -> None:
    with process.lock:
        for stream in list(_idle):
            is_kept = stream is stream.context.default_stream
            if not is_kept and stream.backend.failure is None and stream.is_done(stream.position):
                del _idle[stream]


hooks.SHORT_OF_MEMORY.add(lambda: _idle.clear())
