"""Work as records, which can be queued now, listed for a graph, or wrapped by an observer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nkcore._backends import HEAD, Function

if TYPE_CHECKING:
    from nkcore._runtime.stream_state import StreamState


class Work:
    __slots__ = ()
    operations = 1  # The slots that it takes in the driver's queue.

    def issue(self, stream: StreamState) -> None:
        """Hand it to the back end. The caller holds the lock, and has queued its waits."""
        raise NotImplementedError


@dataclass(slots=True)
class KernelLaunch(Work):
    function: Function
    geometry: bytes
    parameters: bytes
    # For a kernel that can fail or print, this takes the place of the back end's `submit`.
    submit_with_report: Callable[[StreamState, bytes], int] | None = None

    def issue(self, stream: StreamState) -> None:
        command = HEAD.pack(self.function.handle, stream.handle, self.geometry) + self.parameters
        submit = self.submit_with_report
        if status := submit(stream, command) if submit else stream.backend.submit(command):
            stream.backend.launch_failed(status)


class LatchLaunch(KernelLaunch):
    __slots__ = ()


@dataclass(slots=True)
class Copy(Work):
    dst: int
    src: int
    nbytes: int

    def issue(self, stream: StreamState) -> None:
        stream.backend.copy(stream.handle, self.dst, self.src, self.nbytes)


class Batch(Work):
    """The steps of one call, with one position between them. There may be none."""

    def __init__(self, steps: Sequence[Work]) -> None:
        self.steps, self.operations = steps, sum(step.operations for step in steps)

    def issue(self, stream: StreamState) -> None:
        for step in self.steps:
            step.issue(stream)


@dataclass(slots=True)
class GraphLaunch(Work):
    batch: Batch
    graph: Any  # The back end's form of the batch, if it has one.

    def issue(self, stream: StreamState) -> None:
        # No graph can be launched into one that is being captured.
        if self.graph is None or (stream.captured_handle and stream.captured_handle()):
            self.batch.issue(stream)
        else:
            stream.backend.launch_graph(self.graph, stream.handle)


NO_WORK = Batch(())
