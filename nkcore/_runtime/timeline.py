"""Anything that work can wait for, and the events that mark places on a stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nkcore._base import Deadline

if TYPE_CHECKING:
    from nkcore._runtime.stream_state import StreamState

Positions = dict["Timeline", int]


class Timeline:
    """Work that finishes in order: a stream here, or a counter that another process advances."""

    done = 0
    is_retired = False  # It is done for good, so records of it can go.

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


class CapturedEvent(Timeline):
    """An event in another library's graph. Only that capture's streams can wait for it."""

    def __init__(self, stream: StreamState) -> None:
        self._event = RecordedEvent(stream, False)
        stream.backend.record(self._event.handle, stream.handle)

    def is_done(self, position: int) -> bool:
        raise ValueError("this event is part of another library's graph; wait for its replay")

    def synchronize(self, position: int, deadline: Deadline) -> None:
        self.is_done(position)

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        if stream is stream.context.default_stream:
            raise ValueError("the default stream cannot join a graph; use a stream of your own")
        stream.expose()  # It is now part of the capture.
        stream.backend.wait_on_stream(self._event.handle, stream.handle)
