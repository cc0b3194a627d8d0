"""Puts a timing event on each side of every operation, and turns them into a `Timeline`."""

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

from nkcore import _holds, _lane, _runtime
from nkcore._deadline import Deadline
from nkcore._device import Device
from nkcore._lane import Lane
from nkcore._memory.allocation import Allocation
from nkcore._memory.heap import heaps
from nkcore._memory.sites import OUR_FILES, Site
from nkcore._observers import Issue, Observer
from nkcore._tools.timeline import Allocated, Row, Span, Timeline, Wait

MOST_RECORDS = 200_000
_READ_AFTER = 64  # Unread operations on a stream, past which their events are used again.
_TOOLS = f"{Path(__file__).parent}/"


@dataclass(slots=True)
class _Operation:
    name: str
    site: Site
    is_latch: bool
    position: int
    queued: float
    start: float | None = None  # By the device's clock.
    seconds: float = 0.0
    held_until: float = 0.0  # When the host last saw this latch still held.


@dataclass
class _Track:
    number: int
    device: Device
    label: str
    operations: list[_Operation] = field(default_factory=list)
    unread: deque[tuple[_Operation, Lane, Any, Any]] = field(default_factory=deque)


class Recorder(Observer):
    queue_slots = 2

    def __init__(self) -> None:
        self.is_recording = True
        self._began = time.perf_counter()
        self._tracks: dict[tuple[Device, int, str], _Track] = {}
        self._origins: dict[Device, Any] = {}  # The event at which each device's clock is zero.
        self._latches: dict[tuple[int, int], _Operation] = {}  # by the lane's id and position
        self._waits: list[tuple[float, _Track, int, _Track | None, int]] = []
        self._allocations: list[tuple[float, str, int, Site]] = []
        self._memory = {device: [(0.0, nbytes)] for device, nbytes in _in_use().items()}
        self._records = 0

    def _now(self) -> float:
        return time.perf_counter() - self._began

    def _admit(self) -> bool:
        self._records += self.is_recording
        return self.is_recording and self._records <= MOST_RECORDS

    def _track(self, lane: Lane) -> _Track:
        key = lane.device, lane.handle, lane.label  # A stream that is used again has a new label.
        if key not in self._tracks:
            self._tracks[key] = _Track(len(self._tracks), lane.device, lane.label)
        return self._tracks[key]

    def around(self, lane: Lane, issue: Issue, kernel: int | None) -> Issue:
        # Freeing may ask the driver about other streams, which would spoil a graph capture.
        if _runtime.dropped and not lane.backend.is_capturing(lane.handle):
            self.sample_memory()
        name, site = _call()
        if kernel and all(kernel != own.handle for own in tuple(lane.device._builtins.values())):
            name = lane.backend.kernel_names.get(kernel, name)
        return functools.partial(self._issue, lane, issue, name, site, False)

    def around_latch(self, lane: Lane, issue: Issue) -> Issue:
        return functools.partial(self._issue, lane, issue, "latch", _call()[1], True)

    def _issue(self, lane: Lane, issue: Issue, name: str, site: Site, is_latch: bool) -> None:
        # Inside another library's graph nothing runs yet, and an event would become part of it.
        if lane.backend.is_capturing(lane.handle) or not self._admit():
            issue()
            return
        track = self._track(lane)
        start, end = lane.device._take_event(timing=True), lane.device._take_event(timing=True)
        operation = _Operation(name, site, is_latch, lane.position, self._now())
        if is_latch:
            self._latches[id(lane), lane.position] = operation
        self._note_held(operation.queued)
        lane.backend.record(start, lane.handle)
        issue()
        lane.backend.record(end, lane.handle)
        track.operations.append(operation)
        track.unread.append((operation, lane, start, end))
        if len(track.unread) > _READ_AFTER:
            self._read(track)

    def _note_held(self, now: float) -> None:
        for hold in _holds.holds:
            if hold.is_latch and hold.is_active():
                latch = self._latches.get((id(hold.timeline), hold.position))
                if latch is not None:
                    latch.held_until = now

    def waits(self, lane: Lane, other: _lane.Timeline, position: int) -> None:
        if self._admit():
            source = self._track(other) if isinstance(other, Lane) else None
            earlier = [] if source is None else source.operations
            last = bisect_right(earlier, position, key=attrgetter("position")) - 1
            track = self._track(lane)
            self._waits.append((self._now(), track, len(track.operations), source, last))

    def allocated(self, allocation: Allocation) -> None:
        with _runtime.lock:
            if not allocation.is_internal and self._admit():
                made = self._now(), allocation.device.name, allocation.nbytes, _call()[1]
                self._allocations.append(made)
                self.sample_memory()

    def sample_memory(self) -> None:
        with _runtime.lock:
            if not self.is_recording or self._records > MOST_RECORDS:
                return
            for device, nbytes in (dict.fromkeys(self._memory, 0) | _in_use()).items():
                curve = self._memory.setdefault(device, [(0.0, 0)])
                if curve[-1][1] != nbytes:
                    curve.append((self._now(), nbytes))

    def _read(self, track: _Track) -> None:
        """Take the times of what has finished. The caller holds the lock."""
        device, backend = track.device, track.device._backend
        while track.unread and backend.failure is None and backend.is_reached(track.unread[0][3]):
            operation, _, start, end = track.unread.popleft()
            origin = self._origins.setdefault(device, start)
            operation.seconds = backend.elapsed(start, end)
            operation.start = 0.0 if start is origin else backend.elapsed(origin, start)
            device._spare_events[True].extend([end] if start is origin else [start, end])

    def __del__(self) -> None:
        for device, origin in self._origins.items():
            device._spare_events[True].append(origin)

    def wait(self) -> None:
        """Block for the work that nothing holds. This is not order, and raises no `KernelError`."""
        with _runtime.lock:
            ends = [(track, _last_not_held(track)) for track in self._tracks.values()]
        for track, end in ends:
            if end is not None:
                self._wait_for(track, end)

    def _wait_for(self, track: _Track, end: _Operation) -> None:
        def is_read() -> bool:  # Not the event itself, which is used again once it has been read.
            with _runtime.lock:
                self._read(track)
            return end.start is not None or track.device._backend.failure is not None

        Deadline().poll(is_read)

    def timeline(self) -> Timeline:
        """What is known now."""
        with _runtime.lock:
            tracks = list(self._tracks.values())
            for track in tracks:
                self._read(track)
            offsets, describe = _clock_offsets(tracks), functools.cache(str)
            rows = [_row(track, offsets.get(track.device, 0.0), describe) for track in tracks]
            waits = [
                Wait(
                    queued,
                    track.number,
                    rows[track.number].spans[target] if target < len(track.operations) else None,
                    None if source is None else source.number,
                    None if source is None or last < 0 else rows[source.number].spans[last],
                )
                for queued, track, target, source, last in self._waits
            ]
            made = [Allocated(*made[:3], describe(made[3])) for made in self._allocations]
            memory = {device.name: list(curve) for device, curve in self._memory.items()}
            return Timeline(rows, waits, made, memory, max(0, self._records - MOST_RECORDS))


def _in_use() -> dict[Device, int]:
    """The caller holds the lock."""
    _runtime.drain()
    in_use: dict[Device, int] = {}
    for heap in heaps():
        if (nbytes := heap.live + heap.pending) and not heap.is_internal:
            in_use[heap.device] = in_use.get(heap.device, 0) + nbytes
    return in_use


def _last_not_held(track: _Track) -> _Operation | None:
    newest_first = (entry[:2] for entry in reversed(track.unread))
    return next((one for one, lane in newest_first if not _holds.is_held(lane, one.position)), None)


def _clock_offsets(tracks: list[_Track]) -> dict[Device, float]:
    """From each device's clock to the host's.

    It is the least at which nothing starts before its call, and no latch ends while it was held.
    """
    offsets: dict[Device, float] = {}
    for track in tracks:
        gaps = [
            max(one.queued, one.held_until - one.seconds) - one.start
            for one in track.operations
            if one.start is not None
        ]
        if gaps:
            offsets[track.device] = max(*gaps, offsets.get(track.device, gaps[0]))
    return offsets


def _row(track: _Track, offset: float, describe: Any) -> Row:
    spans, end = [], 0.0
    for one in track.operations:
        start = max(end, one.queued if one.start is None else one.start + offset)
        end, is_done = start + one.seconds, one.start is not None
        spans.append(
            Span(one.name, describe(one.site), one.is_latch, one.queued, start, end, is_done)
        )
    return Row(track.device.name, track.label, spans)


def _call() -> tuple[str, Site]:
    """The function of nkcore's that the program called, and the line that called it."""
    name, is_named = "", False
    frame: FrameType = sys._getframe(2)
    while frame.f_code.co_filename.startswith(OUR_FILES) and frame.f_back is not None:
        is_named = is_named or frame.f_code.co_filename.startswith(_TOOLS)
        if not is_named:
            name = frame.f_code.co_qualname
        frame = frame.f_back
    return name, Site(frame.f_code.co_filename, frame.f_lineno)
