"""Launches that may fail or print, and which work and which waits come after each.

The ordinary records forget work once it has finished, and a failure must outlast that, until a wait
raises it. So each such launch keeps its own list of the streams that are ordered after it.
"""

from __future__ import annotations

import copy
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from nkcore._base import Deadline, DeviceError, KernelError, MiB
from nkcore._runtime import hooks, modes, process

if TYPE_CHECKING:
    from nkcore._runtime.stream_state import StreamState
    from nkcore._runtime.timeline import Timeline

_EXIT_SECONDS = 10
_MOST_UNEXAMINED = 256 * MiB


class Evidence(Protocol):
    """What a launch leaves to be examined outside the lock."""

    nbytes: int

    def examine(self) -> KernelError | None: ...


class Watched:
    """One launch. `read` is called once, under the lock, when it has finished."""

    __slots__ = ("error", "evidence", "first_after", "position", "stream")

    def __init__(self, stream: StreamState, evidence: Evidence | None = None) -> None:
        self.stream, self.position, self.evidence = stream, stream.position, evidence
        self.first_after: dict[Timeline, int] = {stream: stream.position}
        self.error: KernelError | None = None

    def read(self) -> None:
        raise NotImplementedError

    def ask_to_stop(self, is_wanted: bool) -> bool:
        """Before `read`, and under the lock. Returns whether a thread has failed or stopped."""
        raise NotImplementedError

    def precedes(self, points: Mapping[Timeline, int]) -> bool:
        return any(points.get(stream, 0) >= first for stream, first in self.first_after.items())


# For each stream, the launches that are still running, and those whose failure is yet to be found
# or raised. While this is empty, nothing else here needs calling.
watched: dict[StreamState, tuple[deque[Watched], list[Watched]]] = {}
output: deque[Callable[[], object]] = deque()  # prints what a finished launch printed
_printing, _examining = threading.RLock(), threading.RLock()


def watch(launch: Watched) -> None:
    """The caller holds the lock."""
    watched.setdefault(launch.stream, (deque(), []))[0].append(launch)


def _launches() -> Iterator[Watched]:
    for running, failed in watched.values():
        yield from (*failed, *running)


def note_wait(stream: StreamState, points: Mapping[Timeline, int]) -> None:
    """The stream's later work comes after these points. The caller holds the lock."""
    if any(other is not stream for other in points):
        for launch in _launches():
            if stream not in launch.first_after and launch.precedes(points):
                launch.first_after[stream] = stream.position + 1


def lies_behind_one(stream: StreamState) -> bool:
    """Whether a wait on this idle stream would raise a failure. The caller holds the lock."""
    read_finished()
    return any(stream in launch.first_after for launch in _launches())


class Ahead:
    """The launches that some points come after."""

    def __init__(self, points: Mapping[Timeline, int]) -> None:
        with process.lock:
            self.launches = [launch for launch in _launches() if launch.precedes(points)]

    def check(self, again: bool = False) -> None:
        """Call once the points are reached. With `again`, a raised failure still counts."""
        errors = self._take_errors(again) if self.launches else []
        _print_output()
        if errors:
            error = copy.copy(errors[0])  # The original must not keep a traceback's arrays alive.
            if len(errors) > 1:
                error.add_note(_others(errors))
            raise error

    def _read(self) -> None:
        with process.lock:
            for stream, position in {one.stream: one.position for one in self.launches}.items():
                if stream in watched and stream.is_done(position):
                    _read_done(stream)
        _examine(self.launches)

    def _take_errors(self, again: bool) -> list[KernelError]:
        self._read()
        with process.lock:
            self.launches = [launch for launch in self.launches if launch.error]
            ours, new = set(self.launches), set[Watched]()
            for stream, (running, failed) in list(watched.items()):
                new |= ours.intersection(failed)
                failed[:] = [launch for launch in failed if launch not in ours]
                if not running and not failed:
                    del watched[stream]
        # A failure that follows from another has fewer streams after it.
        in_order = sorted(self.launches, key=lambda launch: -len(launch.first_after))
        return [launch.error for launch in in_order if launch.error and (again or launch in new)]

    @property
    def has_failed(self) -> bool:
        """Call once the points are reached. This is a poll, so it leaves the failure."""
        self._read()
        return any(launch.error for launch in self.launches)


def _examine(launches: list[Watched]) -> None:
    """Those that were read. One that cannot be examined raises, and is not tried again."""
    for launch in launches:
        if launch.evidence is None:
            continue
        with _examining:
            with process.lock:
                is_due = launch.stream in watched and launch in watched[launch.stream][1]
            try:
                if is_due and launch.evidence is not None and launch.error is None:
                    launch.error = launch.evidence.examine()
            finally:
                if is_due:
                    _settle(launch)


def _settle(launch: Watched) -> None:
    with process.lock:
        launch.evidence = None
        if launch.error is None:
            watched[launch.stream][1].remove(launch)
            _read_done(launch.stream)


def keep_up() -> None:
    """Examine what has finished, and wait rather than let evidence fill the memory."""
    with process.lock:
        pending = [launch for launch in _launches() if launch.evidence is not None]
        nbytes = sum(launch.evidence.nbytes for launch in pending if launch.evidence)
    if nbytes > _MOST_UNEXAMINED and not modes.slow_path:
        pending[-1].stream.synchronize(pending[-1].position, Deadline())
    with process.lock:
        read_finished()
    _examine(pending)


def _others(errors: list[KernelError]) -> str:
    places = dict.fromkeys(f"{e.kernel} at {e.filename}:{e.line}" for e in errors[1:])
    return f"{len(errors)} launches failed in all; the others in {', '.join(places)}"


def _read_done(stream: StreamState) -> None:
    running, failed = watched[stream]
    while running and running[0].position <= stream.done:
        launch = running.popleft()
        launch.read()
        if launch.error is not None or launch.evidence is not None:
            failed.append(launch)
    if not running and not failed:
        del watched[stream]


@hooks.POLL.add
def read_finished() -> None:
    for stream, (running, _) in list(watched.items()):
        if running and stream.backend.failure is None:
            stream.is_done(running[-1].position)
            _read_done(stream)


@hooks.TICK.add
def _print_output() -> None:
    # A wait must not return while the service thread is halfway through its kernel's lines.
    with _printing:
        while output:
            try:
                output[0]()
            finally:  # Only now, so that an empty queue means that all is printed.
                output.popleft()


@hooks.EXIT_FINISH.add
def _report_at_exit() -> None:
    deadline = Deadline(_EXIT_SECONDS)
    with process.lock:
        ends = {launch.stream: launch.position for launch in _launches()}
    for stream, position in ends.items():
        try:
            stream.synchronize(position, deadline)
        except (TimeoutError, DeviceError):
            continue  # Whatever it has to say is lost with the process.
    with process.lock:
        read_finished()
        launches = list(_launches())
    _examine(launches)
    errors = [launch.error for launch in launches if launch.error]
    _print_output()
    if errors:
        rest = f"\n{_others(errors)}" if len(errors) > 1 else ""
        warnings.warn(f"a KernelError was never raised: {errors[0]}{rest}", RuntimeWarning, 1)
