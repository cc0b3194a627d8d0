"""All the work in a GPU's context, on any library's streams, as one timeline."""

import time
from typing import Any

from cuda.bindings import driver as cu

from nkcore._backends.cuda import driver
from nkcore._base import Deadline
from nkcore._exchange.libraries import current_streams
from nkcore._memory.allocation import Allocation
from nkcore._runtime import blockers, process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState, Timeline

_CONTEXT_EVENTS_SINCE = 12, 5
_IDLE_EVENT_SECONDS = 0.0002  # Even in an idle context, the event takes a moment.


class WholeContext(Timeline):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._backend: Any = context.backend
        self._position = self._recorded = 0
        has_events = (driver.version() or (0, 0)) >= _CONTEXT_EVENTS_SINCE
        self._event = self._backend.create_event(False) if has_events else None

    def note_use(self, allocation: Allocation) -> None:
        self._position += 1
        span = allocation.ptr, allocation.ptr + allocation.nbytes
        allocation.open_history().note(*span, self, self._position, write=True)

    def can_wait(self, position: int) -> bool:
        # Asking about the whole context ruins a graph capture, which only its own thread can see.
        if process.is_own_thread() or self._backend.failure or blockers.active(self._context):
            return False
        streams = current_streams(self._context)
        return not any(self._backend.is_capturing(stream.handle) for stream in streams)

    def is_done(self, position: int) -> bool:
        if position <= self.done or self._event is None:
            return position <= self.done
        if self._recorded > self.done and self._backend.is_reached(self._event):
            self.done = self._recorded
        if self._recorded == self.done < position and self.can_wait(position):
            self._backend.call(cu.cuCtxRecordEvent, self._backend.context, self._event)
            self._recorded, end = self._position, time.monotonic() + _IDLE_EVENT_SECONDS
            may_be_idle = self._backend.is_idle(self._context.default_stream.handle)
            while may_be_idle and self.done < self._recorded and time.monotonic() < end:
                if self._backend.is_reached(self._event):
                    self.done = self._recorded
        return position <= self.done

    def synchronize(self, position: int, deadline: Deadline) -> None:
        if self._event is None:
            reached = self._position
            self._backend.call(cu.cuCtxSynchronize)
            self.done = max(self.done, reached)
            return

        def is_done() -> bool:
            with process.lock:
                return self.is_done(position)

        deadline.poll(is_done)

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        """Only an `Array` that outlived Numba's own can get here. Like CAI, it is not ordered."""
