"""nkcore's record of one stream: how much was queued, what is done, and what it waits for.

Work is tracked by its position on the stream, which costs no driver call. An event is recorded only
when somebody needs one. Methods expect the lock to be held, except where they say otherwise.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from nkcore._backends import PER_THREAD_STREAM
from nkcore._base import Deadline, MiB, native
from nkcore._runtime import faults, hooks, libraries, observers, process
from nkcore._runtime.happens_before import Order
from nkcore._runtime.history import Stamp
from nkcore._runtime.timeline import Positions, RecordedEvent, Timeline

if TYPE_CHECKING:
    from nkcore._runtime.context import Context


_MANY_EVENTS = 16
_MANY_DEPENDENCIES = 64
_BATCH = 250  # Operations between two looks at how full the driver's queue is.
_NEVER = 1 << 62  # with room to move in 64 bits
_IDLE_EVENT_SECONDS = 0.0001  # Even on an idle stream, an event takes a moment.
_CAPTURE_SECONDS = 10  # How long a wait gives another thread to end its capture.
_KEEP_WEIGHT = MiB // 4  # Charged for each kept object, so that many small ones count too.
_RELEASE_EVERY = 64 * MiB

_numbers = itertools.count()
_position = attrgetter("position")


@dataclass(slots=True)
class KeepAlive:
    """Another library's array, which a stream keeps alive until `position` is done."""

    position: int
    owner: object
    weight: int


class StreamState(Timeline):
    __slots__ = ("captured_handle", "done", "full_at", "is_retired", "position")  # read most

    def __init__(self, context: Context, handle: int, priority: int | None) -> None:
        self.context, self.backend, self.handle = context, context.backend, handle
        self.priority = priority  # None for the default stream and other libraries' streams
        self.owner: object = None  # Keeps another library's stream alive.
        self.users = 0
        self.forget_name()
        self.position, self.done, self.is_retired = 0, 0, False
        self.order = Order()
        self.last_wait_at = 0  # The latest latch or wait came after this position.
        self.last_latch_at = 0
        self.dependencies: Positions = {}  # Replaced and never changed, so events can share it.
        self.kept: dict[object, KeepAlive] = {}
        self.contested = 0  # How often its work could not go without a look at other streams'.
        self.scratch: list[Any] = []  # Idle running totals for comparisons.
        self._events: list[RecordedEvent] = []
        self._kept_weight = self._new_weight = 0
        # From this position on, the driver's queue may be full. Events and waits bring it nearer.
        self.full_at = _BATCH if self.backend.queue_depth else _NEVER
        self._batch_ends: deque[int] = deque()
        self.exports = 0  # How many of `users` only remember it, and can queue nothing.
        self._is_abandoned = False

        self.is_exposed = priority is None  # Other libraries know its handle, so can capture it.
        # Gives the stream on which a graph is being captured, this one or a library's current one.
        self.captured_handle: Callable[[], int] | None = None
        self.end_own_capture: Callable[[], None] | None = None
        self.thread = threading.get_ident()  # that used it last

    def expose(self) -> None:
        self.is_exposed, self.thread = True, threading.get_ident()
        is_default = self is self.context.default_stream
        if not (self.captured_handle or is_default or self.backend.is_host):
            self.captured_handle = libraries.capture_probe(self.context, self.handle)

    def is_capturing(self) -> bool:
        """Whether it is out of bounds. The default stream is while a blocking one is captured."""
        if self.end_own_capture is not None and not process.is_own_thread():
            self.end_own_capture()
        return self.is_exposed and not self.is_retired and self.backend.is_capturing(self.handle)

    def refuse_in_capture(self) -> NoReturn:
        raise ValueError(
            f"another library is capturing a graph, so {self.label} cannot wait or be waited for; "
            "synchronize before the capture, or do this after it"
        )

    def forget_name(self) -> None:
        self.label = f"stream {next(_numbers)}"

    def advance(self) -> int:
        """A new position, after everything that any library has queued so far."""
        self.position += not self.is_retired
        return self.position

    def can_forget(self, position: int) -> bool:
        if position > self.done or self in faults.watched:
            return not position
        return type(position) is not Stamp or position <= self.order.seen

    def observe(self, position: int) -> None:
        self.order.observe(position)

    def record(self, timing: bool = False) -> RecordedEvent:
        """Record an event at the current position, which must not have one yet."""
        return self._try_record(timing) or self.refuse_in_capture()

    def _try_record(self, timing: bool = False) -> RecordedEvent | None:
        """A capture can begin on another thread at any instant, and this cannot spoil it."""
        if len(self._events) > _MANY_EVENTS:
            self._poll()
        handle, is_default = self.handle, self is self.context.default_stream
        if is_default and not self.backend.is_host:
            if process.is_own_thread() or self.is_capturing():
                handle = PER_THREAD_STREAM  # It comes after the default stream, and is ours alone.
        elif self.is_exposed and self.is_capturing():
            return None
        event = RecordedEvent(self, timing)
        self.backend.record(event.handle, handle)
        if self.is_exposed and not is_default and self.backend.was_captured(event.handle, handle):
            return None
        self._events.append(event)
        self.full_at -= 1
        return event

    def find_room(self) -> bool:
        """Call at `full_at`. False if the driver's queue is full.

        The driver would then block, out of Ctrl-C's reach and with the lock held.
        """
        ends, most = self._batch_ends, self.backend.queue_depth // _BATCH
        if len(ends) < most:  # Otherwise this batch was counted by the last call.
            self.record_if_needed()
            ends.append(self.position)
        if len(ends) == most:
            if not self.is_done(ends[0]):
                return False
            ends.popleft()
        self.full_at = self.position + _BATCH
        return True

    def wait_for_room(self) -> None:
        """The caller does not hold the lock."""
        while True:
            with process.lock:
                if self.position < self.full_at or self.find_room():
                    return
                oldest = self._batch_ends[0]
            self.synchronize(oldest, Deadline())

    def _find_event(self, position: int) -> RecordedEvent | None:
        events = self._events
        if not events or (last := events[-1]).position < position:
            return None
        if last.position == position:
            return last
        return events[bisect_left(events, position, key=_position)]

    def dependencies_at(self, position: int) -> Positions:
        event = self._find_event(position)
        return self.dependencies if event is None else event.dependencies

    def record_if_needed(self) -> None:
        """Make sure that the work so far can be waited for without any that comes later."""
        if self.position > self.done and self._find_event(self.position) is None:
            self._try_record()

    def record_before_wait(self) -> None:
        """Call before queuing a latch or a wait, or a late event would land behind it."""
        if self.is_exposed and self.is_capturing():
            self.refuse_in_capture()
        self.record_if_needed()
        self.last_wait_at = self.position
        self.full_at -= 1

    def wait_for(self, other: Timeline, position: int) -> None:
        """Order this stream's later work after a position on another timeline."""
        if faults.watched:
            faults.note_wait(self, {other: position})
        if other is not self and type(other) is StreamState:
            self.order.wait_for(self.position + 1, other.order, position)
        self.wait_internally(other, position)

    def wait_internally(self, other: Timeline, position: int) -> None:
        """A wait of the allocator's, which the program cannot count on."""
        if other is not self and other.done < position > self.dependencies.get(other, 0):
            other.enqueue_wait(self, position)
            for observer in observers.active:
                observer.waits(self, other, position)

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        if stream.is_exposed and stream.is_capturing() and self.is_done(position):
            return
        event = self._find_event(position) or self.record()
        stream.record_before_wait()
        stream.backend.wait_on_stream(event.handle, stream.handle)
        stream.depend_on(event.dependencies | {self: event.position})

    def depend_on(self, order: Positions) -> None:
        pending: Positions = {}
        before = self.dependencies
        for timeline, at in (before | order).items():
            if timeline in before and before[timeline] > at:
                at = before[timeline]
            if at > timeline.done:
                pending[timeline] = at
        if len(pending) > _MANY_DEPENDENCIES:  # Or a chain of streams would cost its square.
            for timeline in list(pending)[: -_MANY_DEPENDENCIES // 2]:
                if isinstance(timeline, StreamState) and timeline.last_latch_at <= timeline.done:
                    del pending[timeline]
        self.dependencies = pending

    def is_done(self, position: int) -> bool:
        if position <= self.done:
            return True
        if self._find_event(position) is None:
            may_ask = self._may_ask()
            if may_ask and self.is_idle():
                return True
            # With more events, polling in a loop would flood the stream.
            event = self._try_record() if len(self._events) < _MANY_EVENTS else None
            if event and not may_ask and not process.is_own_thread():
                end = time.perf_counter() + _IDLE_EVENT_SECONDS
                while not self.backend.is_reached(event.handle) and time.perf_counter() < end:
                    pass
        self._poll()
        return position <= self.done

    def _may_ask(self) -> bool:
        """Asking a stream spoils a capture, which may begin unless the stream is this thread's."""
        if not self.is_exposed or self.backend.is_host:
            return True
        is_mine = self is self.context.default_stream or self.thread == threading.get_ident()
        return is_mine and not process.is_own_thread()

    def is_idle(self) -> bool:
        if self.is_capturing() or not self.backend.is_idle(self.handle):
            return False
        self._finish(self.position, self.dependencies)
        return True

    def refuse_foreign_capture(self, what: str) -> None:
        """For work that borrows scratch memory, which a replay would find in other use."""
        ask = self.captured_handle if self is self.context.default_stream else self.is_capturing
        if ask is not None and ask():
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
                event = event or (self._events[0] if is_flooded else self._try_record())
            if event is None:
                self._outlast_capture(deadline)
                continue
            self.backend.wait_on_host(event.handle, deadline)
            with process.lock:
                self._finish(event.position, event.dependencies)

    def _outlast_capture(self, deadline: Deadline) -> None:
        mine = libraries.current_streams(self.context)
        is_mine = self.thread == threading.get_ident() or self in mine
        patience = Deadline(0 if is_mine else _CAPTURE_SECONDS)
        deadline.poll(lambda: not (self.is_capturing() and patience.remaining()))
        if not patience.remaining() and self.is_capturing():
            self.refuse_in_capture()

    def note_reached(self, position: int) -> None:
        """For work that tells the host itself that it has finished."""
        if position > self.done:
            self._finish(position, self.dependencies_at(position))

    def _poll(self) -> None:
        events, is_reached = self._events, self.backend.is_reached
        # They are reached in order, and mostly either none or nearly all of them are.
        if events and is_reached(events[0].handle):
            count, step = len(events), 1
            while count > 1 and not is_reached(events[count - 1].handle):
                count, step = max(1, count - step), 2 * step
            while step > 2 and is_reached(events[count].handle) and count + 1 < len(events):
                count += 1
            self._finish(events[count - 1].position, events[count - 1].dependencies)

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
        for key in self.kept and [key for key, it in self.kept.items() if it.position <= position]:
            entry = self.kept.pop(key)
            self._kept_weight -= entry.weight
            process.discarded.append(entry.owner)

    def keep(self, owner: object, nbytes: int, key: Any = None) -> None:
        """Keep another library's array alive until the current position is done."""
        if (entry := self.kept.get(key := key or id(owner))) is not None:
            entry.position = self.position
        elif self.position > self.done:
            entry = self.kept[key] = KeepAlive(self.position, owner, nbytes + _KEEP_WEIGHT)
            self._kept_weight += entry.weight
            self._new_weight += entry.weight
            _keeping.add(self)

    def release_kept(self, is_held: bool) -> None:
        """Let finished arrays go. The caller does not hold the lock.

        A loop that makes a temporary for each launch would otherwise run far ahead of the device
        and exhaust its library's memory, so past an eighth of the device the host waits.
        """
        if self._new_weight > _RELEASE_EVERY:
            with process.lock:
                self._new_weight = 0
                if not self.is_done(self.position):
                    self.record_if_needed()
                is_full = self._kept_weight > self.backend.total_memory // 8
                may_wait = is_full and len(self._events) > 2 and not is_held
                position = self._events[-3].position if may_wait else 0
            self.synchronize(position, Deadline())
        elif is_held or not process.discarded:
            return
        process.finish_outside_lock()

    def try_retire(self) -> bool:
        """Let another library's stream be destroyed, once only we have it and its work is done."""
        if self.users > self.exports or sys.getrefcount(self.owner) > 2:
            return False
        if not self._is_abandoned:
            self._is_abandoned = True
            self.advance()
        if self.is_done(self.position):
            process.discarded.append(self.owner)
            self.owner, self.is_retired, self.captured_handle = None, True, None
        return self.is_retired


_keeping: set[StreamState] = set()


@hooks.POLL.add
def _poll_keeping() -> None:
    for stream in list(_keeping):
        if stream.backend.failure is None and stream.is_done(stream.position):
            _keeping.discard(stream)


native.leak(_keeping)
