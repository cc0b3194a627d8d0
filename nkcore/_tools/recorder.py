"""Puts a timing event on each side of every operation, and turns them into a `Recording`."""

from __future__ import annotations

import functools
import sys
import time
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

from nkcore._base import Deadline
from nkcore._memory.allocation import Allocation
from nkcore._memory.callers import OUR_FILES, CallSite
from nkcore._memory.heap import heaps
from nkcore._runtime import blockers, process
from nkcore._runtime.context import Context
from nkcore._runtime.observers import Observer
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline
from nkcore._runtime.work import KernelLaunch, LatchLaunch, Work
from nkcore._tools.timeline import Allocated, Recording, Row, Span, StreamWait

MOST_RECORDS = 200_000
_READ_AFTER = 64  # Unread operations on a stream, past which their events are used again.
_TOOLS = f"{Path(__file__).parent}/"


@dataclass(slots=True)
class _Operation:
    name: str
    site: CallSite
    is_latch: bool
    position: int = 0
    queued: float = 0.0
    start: float | None = None  # By the device's clock.
    seconds: float = 0.0
    held_until: float = 0.0  # When the host last saw this latch still held.


@dataclass
class _Track:
    number: int
    context: Context
    label: str
    operations: list[_Operation] = field(default_factory=list)
    unread: deque[tuple[_Operation, StreamState, Any, Any]] = field(default_factory=deque)


class _Timed(Work):
    def __init__(self, recorder: Recorder, work: Work, operation: _Operation) -> None:
        self._parts, self.operations = (recorder, work, operation), work.operations + 2

    def issue(self, stream: StreamState) -> None:
        recorder, work, operation = self._parts
        recorder.issue(stream, work, operation)


class Recorder(Observer):
    def __init__(self) -> None:
        self.is_recording = True
        self._began = time.perf_counter()
        self._tracks: dict[tuple[Context, int, str], _Track] = {}
        self._origins: dict[Context, Any] = {}  # The event at which each device's clock is zero.
        self._latches: dict[tuple[int, int], _Operation] = {}  # by the stream's id and position
        self._waits: list[tuple[float, _Track, int, _Track | None, int]] = []
        self._allocations: list[tuple[float, str, int, CallSite]] = []
        self._memory = {context: [(0.0, nbytes)] for context, nbytes in _in_use().items()}
        self._records = 0

    def _now(self) -> float:
        return time.perf_counter() - self._began

    def _admit(self) -> bool:
        self._records += self.is_recording
        return self.is_recording and self._records <= MOST_RECORDS

    def _track(self, stream: StreamState) -> _Track:
        key = stream.context, stream.handle, stream.label  # A reused stream has a new label.
        if key not in self._tracks:
            self._tracks[key] = _Track(len(self._tracks), stream.context, stream.label)
        return self._tracks[key]

    def wrap(self, stream: StreamState, work: Work, wrapped: Work) -> Work:
        # Freeing may ask the driver about other streams, which would spoil a graph capture.
        if process.dropped and not stream.is_capturing():
            self.sample_memory()
        (name, site), is_latch = _call(), isinstance(work, LatchLaunch)
        builtins = tuple(stream.context.builtins.values())
        if isinstance(work, KernelLaunch) and (is_latch or work.function not in builtins):
            name = stream.backend.kernel_names[work.function.handle]
        return _Timed(self, wrapped, _Operation(name, site, is_latch))

    def issue(self, stream: StreamState, work: Work, operation: _Operation) -> None:
        # Inside another library's graph nothing runs yet, and an event would become part of it.
        if stream.is_capturing() or not self._admit():
            work.issue(stream)
            return
        track = self._track(stream)
        start, end = stream.context.take_event(timing=True), stream.context.take_event(timing=True)
        operation.position, operation.queued = stream.position, self._now()
        if operation.is_latch:
            self._latches[id(stream), stream.position] = operation
        self._note_held(operation.queued)
        stream.backend.record(start, stream.handle)
        work.issue(stream)
        stream.backend.record(end, stream.handle)
        track.operations.append(operation)
        track.unread.append((operation, stream, start, end))
        if len(track.unread) > _READ_AFTER:
            self._read(track)

    def _note_held(self, now: float) -> None:
        for blocker in blockers.listed:
            if blocker.is_latch and blocker.is_active():
                latch = self._latches.get((id(blocker.timeline), blocker.position))
                if latch is not None:
                    latch.held_until = now

    def waits(self, stream: StreamState, other: Timeline, position: int) -> None:
        if self._admit():
            source = self._track(other) if isinstance(other, StreamState) else None
            earlier = [] if source is None else source.operations
            last = bisect_right(earlier, position, key=attrgetter("position")) - 1
            track = self._track(stream)
            self._waits.append((self._now(), track, len(track.operations), source, last))

    def allocated(self, allocation: Allocation) -> None:
        with process.lock:
            if self._admit():
                made = self._now(), allocation.context.name, allocation.nbytes, _call()[1]
                self._allocations.append(made)
                self.sample_memory()

    def sample_memory(self) -> None:
        with process.lock:
            if not self.is_recording or self._records > MOST_RECORDS:
                return
            for context, nbytes in (dict.fromkeys(self._memory, 0) | _in_use()).items():
                curve = self._memory.setdefault(context, [(0.0, 0)])
                if curve[-1][1] != nbytes:
                    curve.append((self._now(), nbytes))

    def _read(self, track: _Track) -> None:
        """Take the times of what has finished. The caller holds the lock."""
        context, backend = track.context, track.context.backend
        while track.unread and backend.failure is None and backend.is_reached(track.unread[0][3]):
            operation, _, start, end = track.unread.popleft()
            origin = self._origins.setdefault(context, start)
            operation.seconds = backend.elapsed(start, end)
            operation.start = 0.0 if start is origin else backend.elapsed(origin, start)
            context.spare_events[True].extend([end] if start is origin else [start, end])

    def __del__(self) -> None:
        for context, origin in self._origins.items():
            context.spare_events[True].append(origin)

    def wait(self) -> None:
        """Block for the work that nothing holds. This is not order, and raises no `KernelError`."""
        with process.lock:
            ends = [(track, _last_not_held(track)) for track in self._tracks.values()]
        for track, end in ends:
            if end is not None:
                self._wait_for(track, end)

    def _wait_for(self, track: _Track, end: _Operation) -> None:
        def is_read() -> bool:  # Not the event itself, which is used again once it has been read.
            with process.lock:
                self._read(track)
            return end.start is not None or track.context.backend.failure is not None

        Deadline().poll(is_read)

    def timeline(self) -> Recording:
        """What is known now."""
        with process.lock:
            tracks = list(self._tracks.values())
            for track in tracks:
                self._read(track)
            offsets, describe = _clock_offsets(tracks), functools.cache(str)
            rows = [_row(track, offsets.get(track.context, 0.0), describe) for track in tracks]
            waits = [
                StreamWait(
                    queued,
                    track.number,
                    rows[track.number].spans[target] if target < len(track.operations) else None,
                    None if source is None else source.number,
                    None if source is None or last < 0 else rows[source.number].spans[last],
                )
                for queued, track, target, source, last in self._waits
            ]
            made = [Allocated(*made[:3], describe(made[3])) for made in self._allocations]
            memory = {context.name: list(curve) for context, curve in self._memory.items()}
            return Recording(rows, waits, made, memory, max(0, self._records - MOST_RECORDS))


def _in_use() -> dict[Context, int]:
    """The caller holds the lock."""
    process.drain()
    in_use: dict[Context, int] = {}
    for heap in heaps():
        if (nbytes := heap.live + heap.pending) and not heap.is_internal:
            in_use[heap.context] = in_use.get(heap.context, 0) + nbytes
    return in_use


def _last_not_held(track: _Track) -> _Operation | None:
    newest_first = (entry[:2] for entry in reversed(track.unread))
    return next((op for op, on in newest_first if not blockers.is_blocked(on, op.position)), None)


def _clock_offsets(tracks: list[_Track]) -> dict[Context, float]:
    """From each device's clock to the host's.

    It is the least at which nothing starts before its call, and no latch ends while it was held.
    """
    offsets: dict[Context, float] = {}
    for track in tracks:
        gaps = [
            max(one.queued, one.held_until - one.seconds) - one.start
            for one in track.operations
            if one.start is not None
        ]
        if gaps:
            offsets[track.context] = max(*gaps, offsets.get(track.context, gaps[0]))
    return offsets


def _row(track: _Track, offset: float, describe: Any) -> Row:
    spans, end = [], 0.0
    for one in track.operations:
        start = max(end, one.queued if one.start is None else one.start + offset)
        end, is_done = start + one.seconds, one.start is not None
        spans.append(
            Span(one.name, describe(one.site), one.is_latch, one.queued, start, end, is_done)
        )
    return Row(track.context.name, track.label, spans)


def _call() -> tuple[str, CallSite]:
    """The function of nkcore's that the program called, and the line that called it."""
    name, is_named = "", False
    frame: FrameType = sys._getframe(2)
    while frame.f_code.co_filename.startswith(OUR_FILES) and frame.f_back is not None:
        is_named = is_named or frame.f_code.co_filename.startswith(_TOOLS)
        if not is_named:
            name = frame.f_code.co_qualname
        frame = frame.f_back
    return name, CallSite(frame.f_code.co_filename, frame.f_lineno)
