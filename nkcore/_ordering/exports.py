"""Memory that another library has been given."""

from typing import Any

from nkcore._memory.allocation import AllocationRef, Span, VersionCounter, exported
from nkcore._memory.view import View
from nkcore._ordering import foreign_graphs
from nkcore._ordering.rule import take_unused
from nkcore._ordering.submit import note_unseen, prepare, unfinished
from nkcore._runtime import modes, process
from nkcore._runtime.stream_state import StreamState


class _Traces:
    """What an export has left on its allocation. This holds a reference of its own."""

    def __init__(self, ref: AllocationRef, span: Span) -> None:
        self.allocation, self.span = (allocation := ref.allocation), span
        self.owner = ref.source and ref.source.owner
        self.streams: set[StreamState] = set()
        self.counter: VersionCounter | None = None
        allocation.revive()  # In a cycle the export's may be finalized before the export is.

    def add(self, stream: StreamState) -> None:
        if stream in self.streams:
            return
        for retired in self.streams and [one for one in self.streams if one.is_retired]:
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
            if self.owner is not None:
                stream.keep(self.owner, allocation.nbytes)
            self._remove(stream)
        if self.owner is not None:
            process.discarded.append(self.owner)
            self.owner = None
        if allocation.tensors and self.counter:
            del allocation.tensors[self.counter]
            allocation.tensors = allocation.tensors or None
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
                exported.add(allocation)
            self._traces = _Traces(self._ref, view.span())

    def remember(self, view: View, stream: StreamState) -> None:
        """Make the stream wait for the view's pending work, and later work wait for the stream."""
        if modes.setting():
            modes.refuse_in_capture("handing an array to another library")
        allocation = self._ref.allocation
        if stream is not stream.context.default_stream and stream.is_capturing():
            foreign_graphs.lend(stream, [allocation], None)
        else:
            with process.lock:
                if self._ref.source is None and (
                    allocation.history.owner is stream or take_unused(allocation, stream)
                ):
                    self._traces.add(stream)
                    return
            self._wait(view, stream)
        with process.lock:
            self._traces.add(stream)

    def _wait(self, view: View, stream: StreamState) -> None:
        prepare(stream, [view], 1)
        with process.lock:
            process.drain()
            if (ready := self._ref.allocation.ready_after) is not None:
                stream.wait_internally(*ready)
            is_off = modes.ordering_now() is modes.OFF
            for timeline, position in (
                {} if is_off else unfinished(view, not view.readonly)
            ).items():
                stream.wait_for(timeline, position)

    def count_writes(self, counter: VersionCounter) -> None:
        """For a tensor: autograd must hear of every write that nkcore makes to these bytes."""
        allocation = self._ref.allocation
        with process.lock:
            self._traces.counter = counter
            allocation.tensors = allocation.tensors or {}
            allocation.tensors[counter] = self._traces.span
            if allocation.context.backend.is_host:
                allocation.disown()

    def __del__(self, _drop: Any = process.dropped.append) -> None:
        if traces := getattr(self, "_traces", None):
            _drop(traces.erase)
