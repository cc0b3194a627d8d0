"""All the work in a GPU's context, on any library's streams, as one timeline."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from nkcore._base import Deadline
from nkcore._runtime import blockers, libraries, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline

if TYPE_CHECKING:
    from nkcore._runtime.context import Context

_IDLE_EVENT_SECONDS = 0.0002  # Even in an idle context, the event takes a moment.


class WholeContext(Timeline):
    def __init__(self, context: Context) -> None:
        self._context, self._backend = context, context.backend
        self._position = self._recorded = 0
        self._event = (
            self._backend.create_event(False) if self._backend.has_context_events else None
        )

    def advance(self) -> int:
        self._position += 1
        return self._position

    def can_wait(self, position: int) -> bool:
        # Asking about the whole context ruins a graph capture, which only its own thread can see.
        context = self._context
        if process.is_own_thread() or self._backend.failure or blockers.active(context):
            return False
        streams = *libraries.current_streams(context), *context.streams.values()
        return not any(stream.is_capturing() for stream in (context.default_stream, *streams))

    def is_done(self, position: int) -> bool:
        if position <= self.done or self._event is None:
            return position <= self.done
        if self._recorded > self.done and self._backend.is_reached(self._event):
            self.done = self._recorded
        if self._recorded == self.done < position and self.can_wait(position):
            self._backend.record_context(self._event)
            self._recorded, end = self._position, time.monotonic() + _IDLE_EVENT_SECONDS
            may_be_idle = self._context.default_stream.is_idle()
            while may_be_idle and self.done < self._recorded and time.monotonic() < end:
                if self._backend.is_reached(self._event):
                    self.done = self._recorded
        return position <= self.done

    def synchronize(self, position: int, deadline: Deadline) -> None:
        if self._event is None:
            reached = self._position
            self._backend.synchronize()
            self.done = max(self.done, reached)
            return

        def is_done() -> bool:
            with process.lock:
                return self.is_done(position)

        deadline.poll(is_done)

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        """Only an `Array` that outlived Numba's own can get here. Like CAI, it is not ordered."""
