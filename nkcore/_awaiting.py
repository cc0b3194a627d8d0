"""Wakes asyncio tasks when timelines reach the positions that they await.

Only the earliest awaited position of each timeline is watched, by one of two kinds of thread:

- A few *sleepers* each block on one event. That is prompt and costs nothing while it lasts, but it
  cannot be interrupted, so a sleeper stays until its event is reached, wanted or not.
- One *poller* looks at whatever no sleeper covers: other processes' counters, and streams beyond
  the sleepers' number. It also looks at the rest now and then, so nothing depends on a sleeper.

A host function would need no thread, but it stalls its stream, fills the queue behind a latch, and
never runs after a fault. All state here is guarded by `_runtime.lock`.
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
from collections import OrderedDict
from typing import NamedTuple

from nkcore import _runtime
from nkcore._backends import Backend
from nkcore._deadline import SLICE
from nkcore._lane import Clock, Lane, Mark, Timeline

MOST_SLEEPERS = 8
_LINGER_SECONDS = 1.0  # An idle thread waits this long for more work.
_SHORTEST_NAP, _LONGEST_NAP = 0.00005, 0.008
# A pass of the poller costs the same however many timelines there are.
_NEWEST_IN_A_PASS, _OTHERS_IN_A_PASS = 3, 8


class _Waiter(NamedTuple):
    position: int
    ticket: int  # Unique, so that sorting never compares futures.
    future: asyncio.Future[Exception | None]


_Wakeups = list[tuple[asyncio.Future[Exception | None], Exception | None]]

_tickets = itertools.count()
_waiters: dict[Timeline, list[_Waiter]] = {}  # sorted lists, and the newest timeline last
_rota: OrderedDict[Timeline, None] = OrderedDict()  # the longest not looked at first
_slept_on: dict[Mark, Lane] = {}
_jobs: queue.SimpleQueue[tuple[Lane, Mark]] = queue.SimpleQueue()
_sleepers = 0
_has_poller = False
_needs_polling = threading.Event()


async def reach(needs: Clock) -> None:
    """Return once every position is done. Cancelling leaves the work alone."""
    with _runtime.lock:
        # Asking about all of them now records their events before more work is queued.
        unreached = [need for need in needs.items() if not _is_done(*need)]
    for timeline, position in unreached:
        waiter = _Waiter(position, next(_tickets), asyncio.get_running_loop().create_future())
        try:
            _add(timeline, waiter)
            error = await waiter.future
        except BaseException:
            # The collector gets here too, when a loop was closed under its tasks.
            _runtime.dropped.append(functools.partial(_remove, timeline, waiter))
            raise
        if error is not None:
            raise copy.copy(error)  # Each task needs a traceback of its own.


def _is_done(timeline: Timeline, position: int) -> bool:
    if position > timeline.done and isinstance(timeline, Lane):
        timeline.device._check()  # Another thread may have met the fault.
    return timeline.is_done(position)


def _add(timeline: Timeline, waiter: _Waiter) -> None:
    global _has_poller
    with _runtime.lock:
        if waiter.position <= timeline.done:
            waiter.future.set_result(None)
            return
        if not _has_poller:
            threading.Thread(target=_poll, name="nkcore-await-poller", daemon=True).start()
            _has_poller = True
        waiters = _waiters[timeline] = _waiters.pop(timeline, [])
        _rota[timeline] = None
        insort(waiters, waiter)
        if not _cover(timeline):
            _needs_polling.set()


def _remove(timeline: Timeline, waiter: _Waiter) -> None:
    waiters = _waiters.get(timeline, [])
    index = bisect_left(waiters, waiter)
    if index < len(waiters) and waiters[index] is waiter:
        del waiters[index]
        if not waiters:
            del _waiters[timeline], _rota[timeline]


def _cover(timeline: Timeline) -> bool:
    """See that a sleeper wakes by the earliest awaited position; return whether that is so."""
    global _sleepers
    if timeline not in _waiters:
        return True
    if not isinstance(timeline, Lane):
        return False
    mark = timeline.mark_covering(_waiters[timeline][0].position)
    if mark is None or _waiters[timeline][0].position <= timeline.done:
        return False
    if any(lane is timeline and at.position <= mark.position for at, lane in _slept_on.items()):
        return True
    if len(_slept_on) == MOST_SLEEPERS:
        return False
    if _sleepers == len(_slept_on):
        try:
            threading.Thread(target=_sleep, name="nkcore-await-sleeper", daemon=True).start()
        except RuntimeError:  # The system has no more threads, and the poller will do.
            return False
        _sleepers += 1
    _slept_on[mark] = timeline
    _jobs.put((timeline, mark))
    return True


class _Looker:
    """One thread's way to look at timelines."""

    def __init__(self) -> None:
        self._prepared: set[Backend] = set()
        self.wakeups: _Wakeups = []

    def prepare(self, timeline: Timeline) -> None:
        if isinstance(timeline, Lane) and timeline.backend not in self._prepared:
            timeline.backend.prepare_service_thread()
            self._prepared.add(timeline.backend)

    def look(self, timeline: Timeline) -> bool:
        """Collect the waiters whose wait is over; return whether a sleeper covers the rest."""
        if (waiters := _waiters.get(timeline)) is None:
            return True
        over = 0
        try:
            self.prepare(timeline)
            while over < len(waiters) and _is_done(timeline, waiters[over].position):
                self.wakeups.append((waiters[over].future, None))
                over += 1
        except Exception as error:
            self.wakeups += [(waiter.future, error) for waiter in waiters[over:]]
            over = len(waiters)
        del waiters[:over]
        if not waiters:
            del _waiters[timeline], _rota[timeline]
        return _cover(timeline)

    def wake(self) -> None:
        """Call without the lock, which the tasks will want."""
        by_loop: dict[asyncio.AbstractEventLoop, _Wakeups] = {}
        for wakeup in self.wakeups:
            by_loop.setdefault(wakeup[0].get_loop(), []).append(wakeup)
        self.wakeups = []
        for loop, wakeups in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(_resolve, wakeups)


def _resolve(wakeups: _Wakeups) -> None:
    for future, error in wakeups:
        if not future.done():
            future.set_result(error)


def _sleep() -> None:
    global _sleepers
    looker = _Looker()
    while True:
        try:
            _sleep_once(looker, *_jobs.get(timeout=_LINGER_SECONDS))
        except queue.Empty:
            with _runtime.lock:
                if _sleepers > len(_slept_on):
                    _sleepers -= 1
                    return


def _sleep_once(looker: _Looker, lane: Lane, mark: Mark) -> None:
    try:
        looker.prepare(lane)
        lane.sleep_until(mark)
    except Exception:
        time.sleep(_LONGEST_NAP)  # The look below meets a lasting error again, and reports it.
    with _runtime.lock:
        del _slept_on[mark]
        is_covered = looker.look(lane)
    looker.wake()
    if not is_covered:
        _needs_polling.set()


def _poll() -> None:
    global _has_poller
    looker, nap = _Looker(), SLICE
    asked = busy = time.monotonic()
    while True:
        if nap < SLICE:
            time.sleep(nap)
        if _needs_polling.wait(SLICE if nap == SLICE else 0):
            _needs_polling.clear()
            asked = time.monotonic()
        with _runtime.lock:
            now = time.monotonic()
            if _waiters:
                busy = now
            elif now - busy > _LINGER_SECONDS:
                _has_poller = False
                return
            is_covered = _poll_once(looker)
        if looker.wakeups:
            asked = now
            looker.wake()
        # Like a blocking wait, it is late by a sixteenth of the time waited.
        nap = SLICE if is_covered else min(max((now - asked) / 16, _SHORTEST_NAP), _LONGEST_NAP)


def _poll_once(looker: _Looker) -> bool:
    """Return whether sleepers cover everything."""
    chosen = dict.fromkeys(itertools.islice(reversed(_waiters), _NEWEST_IN_A_PASS))
    for timeline in list(itertools.islice(_rota, _OTHERS_IN_A_PASS)):
        _rota.move_to_end(timeline)
        chosen[timeline] = None
    sees_all = len(chosen) == len(_waiters)
    uncovered = [timeline for timeline in chosen if not looker.look(timeline)]
    return sees_all and not uncovered
