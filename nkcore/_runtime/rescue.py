"""After Ctrl-C in a wait, stops the CPU device's checked kernels that do not end by themselves."""

import contextlib
from collections.abc import Sequence

from nkcore._base import Deadline, KernelError
from nkcore._runtime import blockers, faults, process
from nkcore._runtime.faults import Watched

_GRACE_SECONDS = 0.5


def stop_endless(launches: Sequence[Watched]) -> list[KernelError]:
    """Those that are queued behind a stopped one are stopped too, since their inputs are spoilt."""
    stopped = []
    for stream in {launch.stream: 0 for launch in launches if launch.stream.backend.is_host}:
        with process.lock:
            here = _unfinished([launch for launch in launches if launch.stream is stream])
            here = [launch for launch in here if not blockers.is_blocked(stream, launch.position)]
        if not here or _ends_soon(here[0]):
            continue
        _ask_to_stop(here, True)
        try:
            _ends_soon(here[-1])
        finally:  # If none has stopped, something else holds the stream, and they may yet end well.
            _ask_to_stop(here, _ask_to_stop(here, True))
        stopped += here
    return [launch.error for launch in stopped if launch.error]


def _unfinished(launches: list[Watched]) -> list[Watched]:
    faults.read_finished()
    return [launch for launch in launches if launch.position > launch.stream.done]


def _ends_soon(launch: Watched) -> bool:
    with contextlib.suppress(TimeoutError):
        launch.stream.synchronize(launch.position, Deadline(_GRACE_SECONDS))
    return launch.position <= launch.stream.done


def _ask_to_stop(launches: list[Watched], is_wanted: bool) -> bool:
    """Returns whether any has stopped."""
    with process.lock:
        answers = [launch.ask_to_stop(is_wanted) for launch in _unfinished(launches)]
    return any(answers) or any(launch.error for launch in launches)
