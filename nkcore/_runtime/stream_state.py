"""nkcore's record of one stream: how much was queued, what is done, and what it waits for.

Work is tracked by its position on the stream, which costs no driver call. An event is recorded only
when somebody needs one. Methods expect the lock to be held, except where they say otherwise.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from nkcore._base import Deadline, MiB, native
from nkcore._runtime import faults, hooks, observers, process
from nkcore._runtime.history import LastAccess, Stamp
from nkcore._runtime.vector_clock import VectorClock

if TYPE_CHECKING:
    from nkcore._runtime.context import Context

Positions = dict["Timeline", int]

_MANY_EVENTS = 16
_KEEP_WEIGHT = MiB // 4  # Charged for each kept object, so that many small ones count too.
_RELEASE_EVERY = 64 * MiB

_numbers = itertools.count()
_position = attrgetter("position")


class Timeline:
    """Work that finishes in order: a stream here, or a counter that another process advances."""

    done = 0

    def is_done(self, position: int) -> bool:
        raise NotImplementedError

    def synchronize(self, position: int, deadline: Deadline) -> None:
        """Block the host. The caller does not hold the lock."""
        raise NotImplementedError

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        raise NotImplementedError

    def can_forget(self, position: int) -> bool:
        return position <= self.done

    def can_wait(self, position: int) -> bool:
        """Whether, for a timeline that is not a stream, a wait is sure to end by itself."""
        return False

    def observe(self, position: int) -> None:
        """The program has been told that this position is done, which counts as order."""

    def dependencies_at(self, position: int) -> Positions:
        """What a wait for this position would also wait for."""
        return {self: position}


class RecordedEvent:
    """The native event is used again once nobody refers to this."""

    __slots__ = ("_spares", "dependencies", "handle", "position")

    def __init__(self, stream: StreamState, timing: bool) -> None:
        self._spares = stream.context.spare_events[timing]
        self.position, self.dependencies = stream.position, stream.dependencies
        self.handle = stream.context.take_event(timing)

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._spares.append(self.handle)


class KeepAlive:
    """Another library's array, which a stream keeps alive until `position` is done."""

    __slots__ = ("array", "owner", "position", "weight")

    def __init__(self, position: int, owner: object, weight: int) -> None:
        self.position, self.owner, self.weight = position, owner, weight
        self.array: object = None  # While this is set, raising `position` keeps it longer.


@dataclass(slots=True)
class ForeignAccess:
    """Stands for a view of another library's array, which gets a new view at each call."""

    last: LastAccess
    kept: KeepAlive


class StreamState(Timeline):
    def __init__(self, context: Context, handle: int, priority: int | None, owner: object) -> None:
        self.context, self.backend, self.handle = context, context.backend, handle
        self.priority = priority  # None for the default stream and other libraries' streams
        self.owner = owner
        self.users = 0
        self.forget_name()
        self.position = 0
        self.clock = VectorClock()
        self.last_wait_at = 0  # The latest latch or wait came after this position.
        self.dependencies: Positions = {}  # Replaced and never changed, so events can share it.
        self.kept: dict[object, KeepAlive] = {}
        self.foreign_accesses: dict[tuple[int, int, int], ForeignAccess] = {}  # by ptr, low, high
        self.keeps_much = False
        self.scratch: list[Any] = []  # Idle running totals for comparisons.
        self._events: list[RecordedEvent] = []
        self._kept_weight = self._new_weight = 0

    def forget_name(self) -> None:
        self.label = f"stream {next(_numbers)}"

    def advance(self) -> int:
        """A new position, after everything that any library has queued so far."""
        self.position += 1
        return self.position

    def can_forget(self, position: int) -> bool:
        if position > self.done or self in faults.watched:
            return not position
        return type(position) is not Stamp or position <= self.clock.seen

    def observe(self, position: int) -> None:
        self.clock.observe(position)

    def record(self, timing: bool = False) -> RecordedEvent:
        """Record an event at the current position, which must not have one yet."""
        if len(self._events) > _MANY_EVENTS:
            self._poll()
        event = RecordedEvent(self, timing)
        self.backend.record(event.handle, self.handle)
        self._events.append(event)
        return event

    def _find_event(self, position: int) -> RecordedEvent | None:
        index = bisect_left(self._events, position, key=_position)
        return self._events[index] if index < len(self._events) else None

    def dependencies_at(self, position: int) -> Positions:
        event = self._find_event(position)
        return self.dependencies if event is None else event.dependencies

    def record_if_needed(self) -> None:
        """Make sure that the work so far can be waited for without any that comes later."""
        if self.position > self.done and self._find_event(self.position) is None:
            self.record()

    def record_before_wait(self) -> None:
        """Call before queuing a latch or a wait, or a late event would land behind it."""
        self.record_if_needed()
        self.last_wait_at = self.position

    def wait_for(self, other: Timeline, position: int) -> None:
        """Order this stream's later work after a position on another timeline."""
        if faults.watched:
            faults.note_wait(self, {other: position})
        if other is not self and type(other) is StreamState:
            self.clock.wait_for(self.position + 1, other.clock, position)
        self.wait_internally(other, position)

    def wait_internally(self, other: Timeline, position: int) -> None:
        """A wait of the allocator's, which the program cannot count on."""
        if other is not self and other.done < position > self.dependencies.get(other, 0):
            other.enqueue_wait(self, position)
            for observer in observers.active:
                observer.waits(self, other, position)

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        event = self._find_event(position) or self.record()
        stream.record_before_wait()
        stream.backend.wait_on_stream(event.handle, stream.handle)
        stream.depend_on(event.dependencies | {self: event.position})

    def depend_on(self, order: Positions) -> None:
        pending = {timeline: at for timeline, at in self.dependencies.items() if at > timeline.done}
        for timeline, at in order.items():
            if at > timeline.done and at > pending.get(timeline, 0):
                pending[timeline] = at
        self.dependencies = pending

    def is_done(self, position: int) -> bool:
        if position <= self.done:
            return True
        if self._find_event(position) is None:
            if self.backend.is_capturing(self.handle):
                return False  # Asking would spoil another library's graph capture.
            if self.is_idle():
                return True
            if len(self._events) < _MANY_EVENTS:  # Or polling in a loop would flood the stream.
                self.record()
        self._poll()
        return position <= self.done

    def is_idle(self) -> bool:
        if not self.backend.is_idle(self.handle):
            return False
        self._finish(self.position, self.dependencies)
        return True

    def refuse_foreign_capture(self, what: str) -> None:
        """For work that borrows scratch memory, which a replay would find in other use."""
        if self is not self.context.default_stream and self.backend.is_capturing(self.handle):
            raise ValueError(
                f"{what} cannot join another library's graph; do it before or after the capture"
            )

    def synchronize(self, position: int, deadline: Deadline) -> None:
        while position > self.done:
            with process.lock:
                if self.is_done(position):
                    return
                is_flooded = len(self._events) >= _MANY_EVENTS
                event = self._find_event(position)
                event = event or (self._events[0] if is_flooded else self.record())
            self.backend.wait_on_host(event.handle, deadline)
            with process.lock:
                self._finish(event.position, event.dependencies)

    def note_reached(self, position: int) -> None:
        """For work that tells the host itself that it has finished."""
        if position > self.done:
            self._finish(position, self.dependencies_at(position))

    def _poll(self) -> None:
        reached = None
        for event in self._events:
            if not self.backend.is_reached(event.handle):
                break
            reached = event
        if reached is not None:
            self._finish(reached.position, reached.dependencies)

    def _finish(self, position: int, waited_for: Positions) -> None:
        if waited_for:  # Nobody else may ever poll a stream that was only waited for.
            for timeline, at in waited_for.items():
                if isinstance(timeline, StreamState):
                    timeline._finish(at, {})
            self.depend_on({})
        if position <= self.done:
            return
        self.done = position
        del self._events[: bisect_left(self._events, position + 1, key=_position)]
        for key in [key for key, entry in self.kept.items() if entry.position <= position]:
            entry = self.kept.pop(key)
            self._kept_weight -= entry.weight
            process.discarded.append(entry.owner)
            entry.owner = entry.array = None

    def keep(self, owner: object, nbytes: int, key: Any = None, array: Any = None) -> KeepAlive:
        """Keep another library's array alive until the current position is done."""
        key = key or id(owner)
        if (entry := self.kept.get(key)) is None:
            entry = self.kept[key] = KeepAlive(self.position, owner, nbytes + _KEEP_WEIGHT)
            self._kept_weight += entry.weight
            self._new_weight += entry.weight
            self.keeps_much = self._new_weight > _RELEASE_EVERY
            _keeping.add(self)
        entry.position = self.position
        if array is not None:
            entry.array = array
        return entry

    def release_kept(self, may_wait: bool) -> None:
        """Let finished arrays go. The caller does not hold the lock.

        A loop that makes a temporary for each launch would otherwise run far ahead of the device
        and exhaust its library's memory, so past an eighth of the device the host waits.
        """
        with process.lock:
            self.keeps_much, self._new_weight = False, 0
            if not self.is_done(self.position) and not self.backend.is_capturing(self.handle):
                self.record_if_needed()
            is_full = self._kept_weight > self.backend.total_memory // 8 and len(self._events) > 2
            position = self._events[-3].position if is_full and may_wait else 0
        self.synchronize(position, Deadline())
        process.finish_outside_lock()


_keeping: set[StreamState] = set()


@hooks.POLL.add
def _poll_keeping() -> None:
    for stream in list(_keeping):
        if stream.backend.failure is None and stream.is_done(stream.position):
            _keeping.discard(stream)


native.leak(_keeping)
