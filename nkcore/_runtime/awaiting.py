"""Wakes asyncio tasks when timelines reach the positions that they await.

One thread polls the earliest awaited position of each timeline. A timeline that is behind one of
our latches is left alone until a latch is released.

The driver's own ways to be woken do not fit. A host function stalls its stream and never runs after
a fault, and recording a few dozen blocking events behind a latch blocks the caller. All state here
is guarded by `process.lock`.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import itertools
import queue
import threading
import time
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from typing import NamedTuple

from nkcore._base import SLICE
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Positions, Timeline

_LINGER_SECONDS = 1.0  # The idle poller waits this long for more work.
_SHORTEST_NAP, _LONGEST_NAP = 0.00005, 0.002
_EAGER_SECONDS = 0.00025  # A loop looks for itself this long after a release.
# A pass costs the same however many timelines there are.
_NEWEST_IN_A_PASS, _OTHERS_IN_A_PASS = 2, 4


class _Await(NamedTuple):
    position: int
    ticket: int  # Unique, so that sorting never compares futures.
    future: asyncio.Future[Exception | None]


_Wakeups = list[tuple[asyncio.Future[Exception | None], Exception | None]]

_tickets = itertools.count()
_waiters: dict[Timeline, list[_Await]] = {}  # sorted lists
_newest: dict[Timeline, None] = {}  # those that are polled, the newest last
_rota: OrderedDict[Timeline, None] = OrderedDict()  # the same, the longest not looked at first
_parked: dict[Timeline, blockers.Blocker] = {}  # the others, each with a latch that holds it
_loops: Counter[asyncio.AbstractEventLoop] = Counter()
_nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
_has_poller = False


async def reach(needs: Positions) -> None:
    """Return once every position is done. Cancelling leaves the work alone."""
    with process.lock:
        # Asking about all of them now records their events before more work is queued.
        unreached = [need for need in needs.items() if not _is_done(*need)]
    for timeline, position in unreached:
        waiter = _Await(position, next(_tickets), asyncio.get_running_loop().create_future())
        try:
            _add(timeline, waiter)
            error = await waiter.future
        except BaseException:
            # The collector gets here too, when a loop was closed under its tasks.
            process.dropped.append(functools.partial(_remove, timeline, waiter))
            raise
        if error is not None:
            raise copy.copy(error)  # Each task needs a traceback of its own.


def _is_done(timeline: Timeline, position: int) -> bool:
    if position > timeline.done and isinstance(timeline, StreamState):
        timeline.context.check()  # Another thread may have met the fault.
    return timeline.is_done(position)


def _add(timeline: Timeline, waiter: _Await) -> None:
    global _has_poller
    with process.lock:
        if not _has_poller:
            threading.Thread(target=_poll, name="nkcore-await-poller", daemon=True).start()
            _has_poller = True
        insort(_waiters.setdefault(timeline, []), waiter)
        _loops[waiter.future.get_loop()] += 1
        _newest.pop(timeline, None)
        _file(timeline)
        if timeline in _rota:
            _nudges.put(None)


def _remove(timeline: Timeline, waiter: _Await) -> None:
    waiters = _waiters.get(timeline, [])
    index = bisect_left(waiters, waiter)
    if index < len(waiters) and waiters[index] is waiter:
        _take(timeline, slice(index, index + 1))


def _take(timeline: Timeline, which: slice) -> None:
    for waiter in _waiters[timeline][which]:
        loop = waiter.future.get_loop()
        _loops[loop] -= 1
        if not _loops[loop]:
            del _loops[loop]
    del _waiters[timeline][which]
    _file(timeline)


def _file(timeline: Timeline) -> None:
    """Have it polled, parked or forgotten, as its earliest waiter needs."""
    waiters, latch = _waiters[timeline], None
    _parked.pop(timeline, None)
    if not waiters:
        del _waiters[timeline]
    elif blockers.listed and waiters[0].position > timeline.done:  # Else nothing can hold it.
        ahead = blockers.ahead_of([timeline.dependencies_at(waiters[0].position)])
        latch = next((one for one in ahead if one.is_latch and one.is_active()), None)
    if waiters and latch is None:
        _newest[timeline] = _rota[timeline] = None
        return
    _newest.pop(timeline, None)
    _rota.pop(timeline, None)
    if latch is not None:
        _parked[timeline] = latch


def _unpark() -> bool:
    """Poll again what is no longer held; return whether there was any."""
    over = {
        latch
        for latch in set(_parked.values())
        if not latch.is_active() or latch.context.backend.failure is not None
    }
    for timeline in [timeline for timeline, latch in _parked.items() if latch in over]:
        del _parked[timeline]
        _newest[timeline] = _rota[timeline] = None
    return bool(over)


def _look(timeline: Timeline, wakeups: _Wakeups) -> None:
    waiters, over = _waiters[timeline], 0
    try:
        while over < len(waiters) and _is_done(timeline, waiters[over].position):
            wakeups.append((waiters[over].future, None))
            over += 1
    except Exception as error:
        wakeups += [(waiter.future, error) for waiter in waiters[over:]]
        over = len(waiters)
    if over or blockers.listed:
        _take(timeline, slice(over))


def _due() -> list[Timeline]:
    chosen = dict.fromkeys(itertools.islice(reversed(_newest), _NEWEST_IN_A_PASS))
    for timeline in list(itertools.islice(_rota, _OTHERS_IN_A_PASS)):
        _rota.move_to_end(timeline)
        chosen[timeline] = None
    return list(chosen)


def _wake(wakeups: _Wakeups, running: asyncio.AbstractEventLoop | None = None) -> None:
    """Call without the lock, which the tasks will want."""
    by_loop: dict[asyncio.AbstractEventLoop, _Wakeups] = {}
    for wakeup in wakeups:
        by_loop.setdefault(wakeup[0].get_loop(), []).append(wakeup)
    for loop, its_own in by_loop.items():
        if loop is running:
            _resolve(its_own)
            continue
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(_resolve, its_own)


def _resolve(wakeups: _Wakeups) -> None:
    for future, error in wakeups:
        if not future.done():
            future.set_result(error)


@hooks.LATCH_RELEASED.add
def _after_release() -> None:
    """This takes no lock. Each thread that must wake up costs 100 µs, so loops look directly."""
    for loop in list(_loops):  # Even if nothing is parked, since a waiter may be about to be.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(_look_from_loop)


def _look_from_loop() -> None:
    wakeups: _Wakeups = []
    end = time.monotonic() + _EAGER_SECONDS
    with process.lock:
        if not _unpark():
            return
        while _rota and not wakeups and time.monotonic() < end:
            for timeline in _due():
                _look(timeline, wakeups)
        if _rota:
            _nudges.put(None)
    _wake(wakeups, asyncio.get_running_loop())


def _poll() -> None:
    global _has_poller
    nap = 0.0
    asked = busy = checked = time.monotonic()
    while True:
        with contextlib.suppress(queue.Empty):
            _nudges.get(timeout=nap)
            asked = time.monotonic()
            while True:
                _nudges.get_nowait()
        wakeups: _Wakeups = []
        with process.lock:
            now = time.monotonic()
            if _waiters:
                busy = now
            elif now - busy > _LINGER_SECONDS:
                _has_poller = False
                return
            due = _due()
            if _parked and now - checked >= SLICE:  # A latch can time out, and a device fault.
                checked, due = now, [*due, next(iter(_parked))]
                asked = now if _unpark() else asked
            for timeline in due:
                _look(timeline, wakeups)
            asked = now if wakeups else asked
            # Like a blocking wait, it is late by a sixteenth of the time waited.
            nap = min(max((now - asked) / 16, _SHORTEST_NAP), _LONGEST_NAP) if _rota else SLICE
        _wake(wakeups)
