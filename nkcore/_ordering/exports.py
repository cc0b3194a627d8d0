"""Memory that another library has been given."""

import functools
from typing import Any

from nkcore._memory.allocation import Allocation, exported
from nkcore._memory.view import View
from nkcore._ordering.submit import note_unseen, prepare, unfinished
from nkcore._runtime import modes, process
from nkcore._runtime.stream_state import StreamState


class Export:
    """Keeps memory alive for another library, and remembers the streams that it is used on."""

    def __init__(self, view: View) -> None:
        self._ref, self._span = view.open_ref(), view.span()
        self._streams: list[StreamState] = []
        allocation = self._ref.allocation
        if allocation.nbytes and not allocation.is_foreign:
            with process.lock:
                allocation.open_history()
                exported.add(allocation)

    def remember(self, view: View, stream: StreamState) -> None:
        """Make the stream wait for the view's pending work, and later work wait for the stream."""
        modes.refuse_in_capture("handing an array to another library")
        prepare(stream, [view], 1)
        allocation, is_off = self._ref.allocation, modes.ordering_now() is modes.OFF
        with process.lock:
            if allocation.ready_after is not None:
                stream.wait_internally(*allocation.ready_after)
            if not is_off and not stream.backend.is_capturing(stream.handle):
                for timeline, position in unfinished(view, not view.readonly).items():
                    stream.wait_for(timeline, position)
            if stream not in self._streams:
                if allocation.exports is None:
                    allocation.exports = {}
                allocation.exports[stream] = allocation.exports.get(stream, 0) + 1
                if not allocation.is_foreign:
                    allocation.open_history().revoke_repeats()
                if not self._streams:  # In a cycle `_ref` may be finalized before this is.
                    allocation.revive()
                stream.users += 1
                self._streams.append(stream)

    def __del__(self, _drop: Any = process.dropped.append, _bind: Any = functools.partial) -> None:
        if streams := getattr(self, "_streams", None):
            _drop(_bind(self._forget, self._ref.allocation, self._span, streams))

    @staticmethod
    def _forget(allocation: Allocation, span: tuple[int, int], streams: list[StreamState]) -> None:
        """The other library's queued work on each stream is now the last use there."""
        assert allocation.exports is not None
        for stream in streams:
            note_unseen(allocation, span, stream, write=True)
            allocation.exports[stream] -= 1
            if not allocation.exports[stream]:
                del allocation.exports[stream]
            stream.context.release_stream(stream)
        allocation.drop_ref()
