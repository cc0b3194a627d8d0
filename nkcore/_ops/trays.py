"""Packs small uploads one after another into a chunk, so that few of them ask what has finished."""

from collections import defaultdict
from functools import partial

from nkcore import _order, _runtime
from nkcore._dtypes import HostArray
from nkcore._holds import holds
from nkcore._lane import Lane
from nkcore._memory import pressure
from nkcore._modes import detours, setting
from nkcore._native import host_copy
from nkcore._ops import chunks
from nkcore._ops.device_copy import copy_run
from nkcore._units import KiB, MiB
from nkcore._view import View

LIMIT = host_copy.LARGE - 1
# It holds `LIMIT`, and two that are used in turn stay in the processor's cache.
_IN_CACHE = 512 * KiB
_PAST_CACHE = 4 * MiB
_CACHE_LINE = 64


class _Tray:
    """A chunk that is being filled. Ordering tracks its view, so it is safe to drop at any time."""

    __slots__ = ("chunk", "end", "free", "store")

    def __init__(self, lane: Lane, size: int) -> None:
        self.chunk = chunks.take(lane, size)
        self.free, self.end = self.chunk.view._span()
        self.store, _ = host_copy.small_store_and_load()


_idle: defaultdict[Lane, list[_Tray]] = defaultdict(list)  # One for each concurrent caller.


def send(dst: View, data: HostArray, lane: Lane) -> None:
    """Queue a copy of at most `LIMIT` to device memory, with both sides in C order."""
    nbytes, idle = data.nbytes, _idle[lane]
    try:
        tray = idle.pop()
    except IndexError:
        tray = _Tray(lane, _IN_CACHE)
    if tray.free + nbytes > tray.end:
        with _runtime.lock:
            chunks.give_back(lane, tray.chunk)
            if not holds:  # Behind one, the event would take a place in the queue, uncounted.
                lane.seal()
        tray = _Tray(lane, _IN_CACHE if nbytes < host_copy.CACHED else _PAST_CACHE)
    at, source = tray.free, tray.chunk.view
    tray.free = (at + nbytes + _CACHE_LINE - 1) & -_CACHE_LINE
    tray.store(at, data)
    with _runtime.lock:  # A new array seldom needs `enqueue`, which would add a tenth to the time.
        is_usual = source._use.may_read is lane and not (holds or detours or setting())
        if is_queued := is_usual and _order.take_fresh(lane, dst):
            lane.position = source._use.read = dst._use.wrote = lane.position + 1
            lane.backend.copy(lane.handle, dst._ptr, at, nbytes)
    if not is_queued:
        _order.enqueue(lane, (source,), (dst,), partial(copy_run, lane, dst._ptr, at, nbytes))
    idle.append(tray)


def _release_idle() -> None:
    with _runtime.lock:
        for lane in list(_idle):
            is_kept = lane is lane.device._default_lane
            if not is_kept and lane.backend.failure is None and lane.is_done(lane.position):
                del _idle[lane]


_runtime.tickers.append(_release_idle)
pressure.own_caches.append(_idle.clear)
