"""Launches that may fail or print, and which work and which waits come after each.

The ordinary records forget work once it has finished, and a failure must outlast that, until a wait
raises it. So each such launch keeps its own list of the lanes that are ordered after it.
"""

from __future__ import annotations

import copy
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from nkcore import _runtime
from nkcore._deadline import Deadline
from nkcore._errors import DeviceError, KernelError

if TYPE_CHECKING:
    from nkcore._lane import Lane, Timeline

_EXIT_SECONDS = 10


class Watched:
    """One launch. `read` is called once, under the lock, when it has finished."""

    __slots__ = ("error", "first_after", "lane", "position")

    def __init__(self, lane: Lane) -> None:
        self.lane, self.position = lane, lane.position
        self.first_after: dict[Timeline, int] = {lane: lane.position}
        self.error: KernelError | None = None

    def read(self) -> None:
        raise NotImplementedError

    def precedes(self, points: Mapping[Timeline, int]) -> bool:
        return any(points.get(lane, 0) >= first for lane, first in self.first_after.items())


# For each lane, the launches that are still running, and those whose failure is yet to be raised.
# While this is empty, nothing else here needs calling.
watched: dict[Lane, tuple[deque[Watched], list[Watched]]] = {}
output: deque[Callable[[], object]] = deque()  # prints what a finished launch printed
_printing = threading.RLock()


def watch(launch: Watched) -> None:
    """The caller holds the lock."""
    watched.setdefault(launch.lane, (deque(), []))[0].append(launch)


def _launches() -> Iterator[Watched]:
    for running, failed in watched.values():
        yield from (*failed, *running)


def follow(lane: Lane, points: Mapping[Timeline, int]) -> None:
    """The lane's later work comes after these points. The caller holds the lock."""
    if any(other is not lane for other in points):
        for launch in _launches():
            if lane not in launch.first_after and launch.precedes(points):
                launch.first_after[lane] = lane.position + 1


def lies_behind_one(lane: Lane) -> bool:
    """Whether a wait on this idle lane would raise a failure. The caller holds the lock."""
    read_finished()
    return any(lane in launch.first_after for launch in _launches())


class Ahead:
    """The launches that some points come after."""

    def __init__(self, points: Mapping[Timeline, int]) -> None:
        with _runtime.lock:
            self._launches = [launch for launch in _launches() if launch.precedes(points)]

    def check(self, again: bool = False) -> None:
        """Call once the points are reached. With `again`, a raised failure still counts."""
        errors = self._take_errors(again) if self._launches else []
        _print_output()
        if errors:
            error = copy.copy(errors[0])  # The original must not keep a traceback's arrays alive.
            if len(errors) > 1:
                error.add_note(_others(errors))
            raise error

    def _take_errors(self, again: bool) -> list[KernelError]:
        with _runtime.lock:
            for lane, position in {one.lane: one.position for one in self._launches}.items():
                if lane in watched and lane.is_done(position):
                    _read_done(lane)
            self._launches = [launch for launch in self._launches if launch.error]
            ours, new = set(self._launches), set[Watched]()
            for lane, (running, failed) in list(watched.items()):
                new |= ours.intersection(failed)
                failed[:] = [launch for launch in failed if launch not in ours]
                if not running and not failed:
                    del watched[lane]
        # A failure that follows from another has fewer lanes after it.
        in_order = sorted(self._launches, key=lambda launch: -len(launch.first_after))
        return [launch.error for launch in in_order if launch.error and (again or launch in new)]

    @property
    def has_failed(self) -> bool:
        """Call once the points are reached. This is a poll, so it leaves the failure."""
        with _runtime.lock:
            read_finished()
        return any(launch.error for launch in self._launches)


def _others(errors: list[KernelError]) -> str:
    places = dict.fromkeys(f"{e.kernel} at {e.filename}:{e.line}" for e in errors[1:])
    return f"{len(errors)} launches failed in all; the others in {', '.join(places)}"


def _read_done(lane: Lane) -> None:
    running, failed = watched[lane]
    while running and running[0].position <= lane.done:
        launch = running.popleft()
        launch.read()
        if launch.error is not None:
            failed.append(launch)
    if not running and not failed:
        del watched[lane]


def read_finished() -> None:
    for lane, (running, _) in list(watched.items()):
        if running and lane.backend.failure is None:
            lane.is_done(running[-1].position)
            _read_done(lane)


def _print_output() -> None:
    # A wait must not return while the service thread is halfway through its kernel's lines.
    with _printing:
        while output:
            try:
                output[0]()
            finally:  # Only now, so that an empty queue means that all is printed.
                output.popleft()


def _report_at_exit() -> None:
    deadline = Deadline(_EXIT_SECONDS)
    with _runtime.lock:
        ends = {launch.lane: launch.position for launch in _launches()}
    for lane, position in ends.items():
        try:
            lane.wait(position, deadline)
        except (TimeoutError, DeviceError):
            continue  # Whatever it has to say is lost with the process.
    with _runtime.lock:
        read_finished()
        errors = [launch.error for launch in _launches() if launch.error]
    _print_output()
    if errors:
        rest = f"\n{_others(errors)}" if len(errors) > 1 else ""
        warnings.warn(f"a KernelError was never raised: {errors[0]}{rest}", RuntimeWarning, 1)


_runtime.collectors.append(read_finished)
_runtime.tickers.append(_print_output)
_runtime.last_exit_steps.append(_report_at_exit)
