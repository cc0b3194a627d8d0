"""Packs small uploads one after another into pinned memory, so that few of them allocate or poll.

Each lane fills one tray. Ordering tracks it like any array, so the pool knows when it is free.
"""

from functools import partial

from nkcore import _order, _runtime
from nkcore._deadline import Deadline
from nkcore._dtypes import HostArray
from nkcore._holds import holds, is_held
from nkcore._lane import Lane
from nkcore._memory import pressure
from nkcore._modes import detours, setting
from nkcore._native import host_copy
from nkcore._ops.device_copy import copy_run, pinned_bytes
from nkcore._units import KiB, MiB
from nkcore._view import View

LIMIT = 512 * KiB
_SMALLEST, _LARGEST = 64 * KiB, 4 * MiB
_GROWTH = 4
_MOST_QUEUED = 12
_CACHE_LINE = 64


class _Tray:
    __slots__ = ("earlier", "end", "free", "store", "view")

    def __init__(self, lane: Lane, size: int, earlier: tuple[int, ...]) -> None:
        self.view, self.store = pinned_bytes(lane.device, size), host_copy.small_store()
        self.free, self.end = self.view._span()
        self.earlier = earlier  # The positions at which the last few trays were full.


_open: dict[Lane, _Tray] = {}


def send(dst: View, data: HostArray, lane: Lane) -> None:
    """Queue a copy of at most `LIMIT` to device memory, with both sides in C order."""
    nbytes = data.nbytes
    tray = _open.pop(lane, None)  # No other thread has it now.
    if tray is None or tray.free + nbytes > tray.end:
        tray = _replace(lane, tray, nbytes)
    at = tray.free
    tray.free = (at + nbytes + _CACHE_LINE - 1) & -_CACHE_LINE
    _open[lane] = tray
    tray.store(at, data)
    with _runtime.lock:  # A new array seldom needs `enqueue`, which would add a tenth to the time.
        use = tray.view._use
        is_usual = use.may_read is lane and not (holds or detours or setting())
        if is_usual and _order.take_fresh(lane, dst):
            lane.position = use.read = dst._use.wrote = lane.position + 1
            lane.backend.copy(lane.handle, dst._ptr, at, nbytes)
            return
    _order.enqueue(lane, (tray.view,), (dst,), partial(copy_run, lane, dst._ptr, at, nbytes))


def _replace(lane: Lane, full: _Tray | None, nbytes: int) -> _Tray:
    """Trays grow, because most streams upload little. A host that is far ahead waits."""
    earlier: tuple[int, ...] = ()
    if full is not None:
        with _runtime.lock:
            lane.seal()
            earlier = (*full.earlier, lane.position)[-_MOST_QUEUED:]
            must_wait = len(earlier) == _MOST_QUEUED and not is_held(lane, earlier[0])
        if must_wait:
            lane.wait(earlier[0], Deadline())
    size = _GROWTH * max(nbytes, 0 if full is None else full.view._layout.nbytes)
    return _Tray(lane, min(max(_SMALLEST, 1 << (size - 1).bit_length()), _LARGEST), earlier)


def _release_idle() -> None:
    with _runtime.lock:
        for lane in list(_open):
            is_kept = lane is lane.device._default_lane
            if not is_kept and lane.backend.failure is None and lane.is_done(lane.position):
                _open.pop(lane, None)


_runtime.tickers.append(_release_idle)
pressure.own_caches.append(_open.clear)
