"""A lane is nkcore's record of one stream: how much was queued, what is done, what it waits for.

Work is tracked by its position on the lane, which costs no driver call. An event is recorded only
when somebody needs one. Methods expect the lock to be held, except where they say otherwise.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import deque
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from nkcore import _faults, _native, _runtime
from nkcore._causality import Track
from nkcore._deadline import Deadline
from nkcore._history import Kept, Stamp, Use
from nkcore._observers import note_wait, observers
from nkcore._units import MiB

if TYPE_CHECKING:
    from nkcore._device import Device

Clock = dict["Timeline", int]

_MANY_MARKS = 16
_KEEP_WEIGHT = MiB // 4  # Charged for each kept object, so that many small ones count too.
_RELIEVE_EVERY = 64 * MiB

_numbers = itertools.count()
_position = attrgetter("position")


class Timeline:
    """Work that finishes in order: a lane here, or a counter that another process advances."""

    done = 0

    def is_done(self, position: int) -> bool:
        raise NotImplementedError

    def wait(self, position: int, deadline: Deadline) -> None:
        """Block the host. The caller does not hold the lock."""
        raise NotImplementedError

    def hold_back(self, lane: Lane, position: int) -> None:
        raise NotImplementedError

    def can_forget(self, position: int) -> bool:
        return position <= self.done

    def can_wait(self, position: int) -> bool:
        """Whether, for a timeline that is not a lane, a wait is sure to end by itself."""
        return False

    def observe(self, position: int) -> None:
        """The program has been told that this position is done, which counts as order."""

    def clock_at(self, position: int) -> Clock:
        """What a wait for this position would also wait for."""
        return {self: position}


class Mark:
    """An event recorded on a lane. The native event is used again once nobody refers to this."""

    __slots__ = ("_spares", "clock", "event", "position")

    def __init__(self, event: Any, position: int, clock: Clock, spares: deque[Any]) -> None:
        self._spares, self.event, self.position, self.clock = spares, event, position, clock

    def __del__(self) -> None:
        self._spares.append(self.event)


class Lane(Timeline):
    def __init__(self, device: Device, handle: int, priority: int | None, owner: object) -> None:
        self.device = device
        self.backend = device._backend
        self.handle = handle
        self.priority = priority  # None for the default stream and other libraries' streams
        self.owner = owner
        self.users = 0
        self.forget_name()
        self.position = 0
        self.track = Track()
        self.gate = 0  # The latest latch or wait came after this position.
        self.clock: Clock = {}  # Replaced and never changed, so that marks can share it.
        self.kept: dict[object, Kept] = {}
        self.foreign_uses: dict[tuple[int, int, int], Use] = {}  # by pointer, low and high
        self.crowded = False
        self.scratch: Any = None  # A comparison's running totals.
        self._marks: list[Mark] = []
        self._kept_weight = self._weight_since_relief = 0

    def forget_name(self) -> None:
        self.label = f"stream {next(_numbers)}"

    def advance(self) -> int:
        """A new position, after everything that any library has queued so far."""
        self.position += 1
        return self.position

    def can_forget(self, position: int) -> bool:
        if position > self.done or self in _faults.watched:
            return not position
        return type(position) is not Stamp or position <= self.track.seen

    def observe(self, position: int) -> None:
        self.track.observe(position)

    def mark(self, timing: bool = False) -> Mark:
        """Record an event at the current position, which must not have one yet."""
        if len(self._marks) > _MANY_MARKS:
            self._poll()
        event = self.device._take_event(timing)
        mark = Mark(event, self.position, self.clock, self.device._spare_events[timing])
        self.backend.record(event, self.handle)
        self._marks.append(mark)
        return mark

    def _find_mark(self, position: int) -> Mark | None:
        index = bisect_left(self._marks, position, key=_position)
        return self._marks[index] if index < len(self._marks) else None

    def clock_at(self, position: int) -> Clock:
        mark = self._find_mark(position)
        return self.clock if mark is None else mark.clock

    def seal(self) -> None:
        """Make sure that the work so far can be waited for without any that comes later."""
        if self.position > self.done and self._find_mark(self.position) is None:
            self.mark()

    def close_gate(self) -> None:
        """Call before queuing a latch or a wait, or a late event would land behind it."""
        self.seal()
        self.gate = self.position

    def follow(self, other: Timeline, position: int) -> None:
        """Order this lane's later work after a position on another timeline."""
        if _faults.watched:
            _faults.follow(self, {other: position})
        if other is not self and type(other) is Lane:
            self.track.follow(self.position + 1, other.track, position)
        self.follow_unseen(other, position)

    def follow_unseen(self, other: Timeline, position: int) -> None:
        """A wait of the allocator's, which the program cannot count on."""
        if other is not self and position > other.done and position > self.clock.get(other, 0):
            other.hold_back(self, position)
            if observers:
                note_wait(self, other, position)

    def hold_back(self, lane: Lane, position: int) -> None:
        mark = self._find_mark(position) or self.mark()
        lane.close_gate()
        lane.backend.wait_on_stream(mark.event, lane.handle)
        lane.learn(mark.clock | {self: mark.position})

    def learn(self, order: Clock) -> None:
        clock = {timeline: at for timeline, at in self.clock.items() if at > timeline.done}
        for timeline, at in order.items():
            if at > timeline.done and at > clock.get(timeline, 0):
                clock[timeline] = at
        self.clock = clock

    def is_done(self, position: int) -> bool:
        if position <= self.done:
            return True
        if self._find_mark(position) is None:
            if self.backend.is_capturing(self.handle):
                return False  # Asking would spoil another library's graph capture.
            if self.backend.is_idle(self.handle):
                self._finish(self.position, self.clock)
                return True
            if len(self._marks) < _MANY_MARKS:  # Or polling in a loop would flood the stream.
                self.mark()
        self._poll()
        return position <= self.done

    def is_idle(self) -> bool:
        if not self.backend.is_idle(self.handle):
            return False
        self._finish(self.position, self.clock)
        return True

    def refuse_foreign_capture(self, what: str) -> None:
        """For work that borrows scratch memory, which a replay would find in other use."""
        if self is not self.device._default_lane and self.backend.is_capturing(self.handle):
            raise ValueError(
                f"{what} cannot join another library's graph; do it before or after the capture"
            )

    def wait(self, position: int, deadline: Deadline) -> None:
        while position > self.done:
            with _runtime.lock:
                if self.is_done(position):
                    return
                is_flooded = len(self._marks) >= _MANY_MARKS
                mark = self._find_mark(position) or (self._marks[0] if is_flooded else self.mark())
            self.backend.wait_on_host(mark.event, deadline)
            with _runtime.lock:
                self._finish(mark.position, mark.clock)

    def note_reached(self, position: int) -> None:
        """For work that tells the host itself that it has finished."""
        if position > self.done:
            self._finish(position, self.clock_at(position))

    def _poll(self) -> None:
        reached = None
        for mark in self._marks:
            if not self.backend.is_reached(mark.event):
                break
            reached = mark
        if reached is not None:
            self._finish(reached.position, reached.clock)

    def _finish(self, position: int, waited_for: Clock) -> None:
        if waited_for:  # Nobody else may ever poll a stream that was only waited for.
            for timeline, at in waited_for.items():
                if isinstance(timeline, Lane):
                    timeline._finish(at, {})
            self.learn({})
        if position <= self.done:
            return
        self.done = position
        del self._marks[: bisect_left(self._marks, position + 1, key=_position)]
        for key in [key for key, entry in self.kept.items() if entry.position <= position]:
            entry = self.kept.pop(key)
            self._kept_weight -= entry.weight
            _runtime.discarded.append(entry.owner)
            entry.owner = entry.array = None

    def keep(self, owner: object, nbytes: int, key: object = None, array: object = None) -> Kept:
        """Keep another library's array alive until the current position is done."""
        key = key or id(owner)
        if (entry := self.kept.get(key)) is None:
            entry = self.kept[key] = Kept(self.position, owner, nbytes + _KEEP_WEIGHT)
            self._kept_weight += entry.weight
            self._weight_since_relief += entry.weight
            self.crowded = self._weight_since_relief > _RELIEVE_EVERY
            _keeping.add(self)
        entry.position = self.position
        if array is not None:
            entry.array = array
        return entry

    def relieve(self, may_wait: bool) -> None:
        """Let finished arrays go. The caller does not hold the lock.

        A loop that makes a temporary for each launch would otherwise run far ahead of the device
        and exhaust its library's memory, so past an eighth of the device the host waits.
        """
        with _runtime.lock:
            self.crowded, self._weight_since_relief = False, 0
            if not self.is_done(self.position) and not self.backend.is_capturing(self.handle):
                self.seal()
            is_full = self._kept_weight > self.backend.total_memory // 8 and len(self._marks) > 2
            position = self._marks[-3].position if is_full and may_wait else 0
        self.wait(position, Deadline())
        _runtime.finish_outside_lock()


_keeping: set[Lane] = set()


def _release_kept() -> None:
    for lane in list(_keeping):
        if lane.backend.failure is None and lane.is_done(lane.position):
            _keeping.discard(lane)


_runtime.collectors.append(_release_kept)
_native.leak(_keeping)
