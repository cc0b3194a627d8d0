"""Memory that another library has been given."""

from typing import Any

from nkcore._memory.allocation import Allocation, Span, VersionCounter, exported
from nkcore._memory.view import View
from nkcore._ordering import foreign_graphs
from nkcore._ordering.submit import note_unseen, prepare, unfinished
from nkcore._runtime import modes, process
from nkcore._runtime.stream_state import StreamState


class _Traces:
    """What an export has left on its allocation. This holds a reference of its own."""

    def __init__(self, allocation: Allocation, span: Span) -> None:
        self.allocation, self.span = allocation, span
        self.streams: set[StreamState] = set()
        self.counter: VersionCounter | None = None
        allocation.revive()  # In a cycle the export's may be finalized before the export is.

    def add(self, stream: StreamState) -> None:
        for retired in [one for one in self.streams if one.is_retired]:
            self._remove(retired)
        self.streams.add(stream)
        self.allocation.count_export(stream, 1)

    def _remove(self, stream: StreamState) -> None:
        self.streams.remove(stream)
        self.allocation.count_export(stream, -1)

    def erase(self) -> None:
        """The other library's queued work on each stream is now the last use there."""
        allocation, context = self.allocation, self.allocation.context
        for stream in list(self.streams):
            note_unseen(allocation, self.span, stream, write=True)
            self._remove(stream)
        if allocation.tensors and self.counter:
            del allocation.tensors[self.counter]
            allocation.open_history().revoke_repeats()
        if allocation.kind != "device" and any(context.libraries):
            # They queue copies of a host array on any stream, and do not keep it alive for those.
            has_events = context.backend.has_context_events
            timeline: Any = context.everything if has_events else context.default_stream
            allocation.in_flight = timeline, timeline.advance()
        allocation.drop_ref()


class Export:
    """Keeps memory alive for another library, and remembers the streams that it is used on."""

    def __init__(self, view: View) -> None:
        self._ref = view.open_ref()
        allocation = self._ref.allocation
        with process.lock:
            if allocation.nbytes and not allocation.is_foreign:
                allocation.open_history()
                exported.add(allocation)
            self._traces = _Traces(allocation, view.span())

    def remember(self, view: View, stream: StreamState) -> None:
        """Make the stream wait for the view's pending work, and later work wait for the stream."""
        modes.refuse_in_capture("handing an array to another library")
        prepare(stream, [view], 1)
        allocation, is_off = self._ref.allocation, modes.ordering_now() is modes.OFF
        if stream is not stream.context.default_stream and stream.is_capturing():
            foreign_graphs.lend(stream, [allocation], None)
        else:
            with process.lock:
                process.drain()
                if allocation.ready_after is not None:
                    stream.wait_internally(*allocation.ready_after)
                needs = {} if is_off else unfinished(view, not view.readonly)
                for timeline, position in needs.items():
                    stream.wait_for(timeline, position)
        with process.lock:
            if stream not in self._traces.streams:
                self._traces.add(stream)

    def count_writes(self, counter: VersionCounter) -> None:
        """For a tensor: autograd must hear of every write that nkcore makes to these bytes."""
        allocation = self._ref.allocation
        with process.lock:
            self._traces.counter = counter
            allocation.tensors = allocation.tensors or {}
            allocation.tensors[counter] = self._traces.span
            if not allocation.is_foreign:
                allocation.open_history().revoke_repeats()

    def __del__(self, _drop: Any = process.dropped.append) -> None:
        if traces := getattr(self, "_traces", None):
            _drop(traces.erase)
