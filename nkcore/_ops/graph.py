"""`nk.capture`: lists the work for one stream, and launches it all at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from nkcore._base import closed
from nkcore._device import Stream, same_device, state_of
from nkcore._memory.view import ForeignArray, View
from nkcore._ops.operands import StreamChoice
from nkcore._ordering import submit
from nkcore._runtime import modes, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Batch, GraphLaunch, KernelLaunch, Work


class _Capture:
    def __init__(self, stream: StreamState) -> None:
        self.stream, self.is_listing = stream, True
        self.steps: list[Work] = []
        self.uses: dict[tuple[object, int, int], tuple[View, bool]] = {}
        self._versions: dict[ForeignArray, int] = {}
        self._saw_foreign_work = False

    def watch(self) -> None:
        """Have the driver hold back what other libraries queue on the stream, to tell of it."""
        stream = self.stream
        with process.lock:
            if stream.is_exposed and stream.end_own_capture is None and not stream.is_capturing():
                stream.record_if_needed()
                if stream.backend.begin_capture(stream.handle):
                    stream.end_own_capture = self._end_watch

    def _end_watch(self) -> None:
        with process.lock:
            if self.stream.end_own_capture == self._end_watch:
                self.stream.end_own_capture = None
                self._saw_foreign_work |= self.stream.backend.end_capture(self.stream.handle)

    def end(self) -> bool:
        """Returns whether another library queued work that the graph would lack."""
        self.is_listing = False
        self._end_watch()
        versions, self._versions = self._versions, {}
        return self._saw_foreign_work or any(s.version() != was for s, was in versions.items())

    def add(
        self, stream: StreamState, reads: Sequence[View], writes: Sequence[View], work: Work
    ) -> None:
        if stream is not self.stream:
            raise ValueError(
                f"this work is for {stream.label}, while {self.stream.label} is being captured; "
                "pass the captured stream to every call in the block"
            )
        # Views of our own, because the caller may close theirs.
        own = [(v.part(0, v.layout), w) for w, vs in ((False, reads), (True, writes)) for v in vs]
        self.steps += work.steps if isinstance(work, Batch) else [work]
        for view, write in own:
            key = view.ref, *view.span()
            if write or key not in self.uses:
                self.uses[key] = view, write
            if (source := view.open_ref().source) is not None:
                self._versions.setdefault(source, source.version())
        self.watch()


class _Built:
    """The work and its arrays. A launch holds this, so `close()` cannot free it under one."""

    _graph = None

    def __init__(self, capture: _Capture) -> None:
        context, batch = capture.stream.context, Batch(capture.steps)
        self._backend, self.size = context.backend, len(batch.steps)
        self.reads = [view for view, write in capture.uses.values() if not write]
        self.writes = [view for view, write in capture.uses.values() if write]
        views = *self.reads, *self.writes
        self.on_peers = [view for view in views if view.allocation().context is not context]
        self.work: Work = batch
        # Each launch of a kernel that can fail or print needs a report of its own.
        reports = (s.submit_with_report for s in batch.steps if isinstance(s, KernelLaunch))
        if batch.steps and not any(reports):
            with process.lock:
                self._graph = self._backend.create_graph(
                    lambda handle: batch.issue(StreamState(context, handle, 0))
                )
            self.work = GraphLaunch(batch, self._graph)

    def __del__(self, _drop: Any = process.dropped.append, _bind: Any = functools.partial) -> None:
        if self._graph is not None:
            _drop(_bind(self._backend.destroy_graph, self._graph))


class Graph:
    """Work that is listed inside `with nk.capture(stream)`, and can be launched after it.

    It keeps its arrays alive. Scalar arguments keep the values that they had in the block.
    """

    def __init__(self, stream: Any) -> None:
        state = StreamChoice(0 if stream is None else stream).choose({})
        self._stream: Stream | None = Stream(state)
        self._capture: _Capture | None = None
        self._built: _Built | None = None
        self._block = contextlib.ExitStack()

    def __enter__(self) -> Self:
        """The first `with` captures. A later one closes the graph at its end."""
        if self._stream is None:
            raise closed("Graph")
        if self._built is None:
            modes.refuse_in_capture("another capture")
            self._capture = _Capture(state_of(self._stream))
            self._capture.watch()
            self._block.enter_context(modes.changed(capture=self._capture))
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        capture, self._capture = self._capture, None
        self._block.close()
        if capture is None:
            self.close()
            return
        try:
            if capture.end() and kind is None:
                raise ValueError(
                    "another library's work in the `nk.capture` block cannot be part of the graph; "
                    "do it before or after the block, or capture with that library"
                )
            if kind is None and self._stream is not None:
                self._built = _Built(capture)
        finally:
            capture.uses.clear()  # A task that was made in the block still refers to the capture.
            if self._built is None:
                self.close()

    def launch(self, stream: Any = None) -> None:
        """Queue the work on `stream`, by default the captured one, in order as any call is."""
        own, built = self._stream, self._built
        if own is None:
            raise closed("Graph")
        if built is None:
            raise ValueError("a graph can be launched only after its `with nk.capture` block")
        state = state_of(own)
        if stream is not None:
            state = StreamChoice(stream).state or state.context.default_stream
            same_device("the graph", own.device, "the stream", state.context.owner)
        modes.refuse_in_capture("launching a graph")
        for view in built.on_peers:  # Access may have been revoked since the capture.
            StreamChoice(own).choose({"one of the graph's arrays": view})
        submit.enqueue(state, built.reads, built.writes, built.work)

    @property
    def closed(self) -> bool:
        return self._stream is None

    def close(self) -> None:
        """Let go of the arrays. Launches that are already queued still run."""
        self._stream = self._built = None
        process.collect(wait=False)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be pickled or copied; capture the work again there")

    def __repr__(self) -> str:
        built = self._built
        state = f"{built.size} operations" if built else "capturing"
        return f"<nkcore.Graph, {'closed' if self.closed else state}>"


def capture(stream: Any = None) -> Graph:
    """`with nk.capture(stream) as graph:` lists kernel launches, fills and device copies.

    Nothing runs until `graph.launch()`. Other work, or work for another stream, that this thread
    queues in the block raises `ValueError`, and leaves the stream usable.
    """
    return Graph(stream)
