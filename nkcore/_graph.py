"""`nk.capture`: lists the work for one stream, and launches it all at once."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from nkcore import _modes, _order, _runtime
from nkcore._backends import STREAM_AT, Backend
from nkcore._errors import closed
from nkcore._lane import Lane
from nkcore._ops.operands import Target
from nkcore._stream import Stream, same_device
from nkcore._view import View

_STREAM = struct.Struct("@Q")

Step = Callable[[int], None]  # queues one operation on the stream with this handle


class _Lister:
    """Stands in for a back end, and lists what it is asked to queue."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.steps: list[Step] = []
        self.has_reports = False

    def submit(self, command: bytes, submit: Callable[[bytes], int] | None = None) -> int:
        backend = self._backend
        chosen = submit or backend.submit
        self.has_reports |= chosen is not backend.submit
        before, after = command[:STREAM_AT], command[STREAM_AT + _STREAM.size :]

        def step(stream: int) -> None:
            if status := chosen(before + _STREAM.pack(stream) + after):
                backend.launch_failed(status)

        self.steps.append(step)
        return 0

    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        self.steps.append(functools.partial(self._backend.copy, dst=dst, src=src, nbytes=nbytes))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class _Capture:
    def __init__(self, lane: Lane) -> None:
        self.lane, self.is_listing = lane, True
        self.lister = _Lister(lane.device._backend)  # The lane's may be another thread's lister.
        self.uses: dict[tuple[object, int, int], tuple[View, bool]] = {}

    def add(
        self, lane: Lane, reads: Sequence[View], writes: Sequence[View], work: _order.Work
    ) -> None:
        if lane is not self.lane:
            raise ValueError(
                f"this work is for {lane.label}, while {self.lane.label} is being captured; pass "
                "the captured stream to every call in the block"
            )
        # Views of our own, because the caller may close theirs.
        own = [(v._part(0, v._layout), w) for w, vs in ((False, reads), (True, writes)) for v in vs]
        if isinstance(work, tuple):
            self.lister.submit(*work)
        else:
            with _runtime.lock:
                backend, lane.backend = lane.backend, self.lister  # type: ignore[assignment]
                try:
                    work()
                finally:
                    lane.backend = backend
        for view, write in own:
            key = view._anchor, *view._span()
            if write or key not in self.uses:
                self.uses[key] = view, write


class _Built:
    """The work and its arrays. A launch holds this, so `close()` cannot free it under one."""

    _native = None

    def __init__(self, capture: _Capture) -> None:
        self._backend, self._steps = capture.lane.device._backend, capture.lister.steps
        self.reads = [view for view, write in capture.uses.values() if not write]
        self.writes = [view for view, write in capture.uses.values() if write]
        self.on_peers = [
            view
            for view, _ in capture.uses.values()
            if view._allocation().device is not capture.lane.device
        ]
        # Each launch of a kernel that can fail or print needs a report of its own.
        self.operations = len(self._steps) if capture.lister.has_reports else 1
        if self._steps and not capture.lister.has_reports:
            with _runtime.lock:
                self._native = self._backend.create_graph(self._replay)

    def _replay(self, stream: int) -> None:
        for step in self._steps:
            step(stream)

    def queue(self, stream: int) -> None:
        if self._native is None:
            self._replay(stream)
        else:
            self._backend.launch_graph(self._native, stream)

    def __del__(self, _drop: Any = _runtime.dropped.append, _bind: Any = functools.partial) -> None:
        if self._native is not None:
            _drop(_bind(self._backend.destroy_graph, self._native))


class Graph:
    """Work that is listed inside `with nk.capture(stream)`, and can be launched after it.

    It keeps its arrays alive. Scalar arguments keep the values that they had in the block.
    """

    def __init__(self, stream: Any) -> None:
        self._stream: Stream | None = Stream(Target(0 if stream is None else stream).choose({}))
        self._capture: _Capture | None = None
        self._built: _Built | None = None
        self._block = contextlib.ExitStack()

    def __enter__(self) -> Self:
        """The first `with` captures. A later one closes the graph at its end."""
        if self._stream is None:
            raise closed("Graph")
        if self._built is None:
            _modes.refuse_in_capture("another capture")
            self._capture = _Capture(self._stream._open_lane())
            self._block.enter_context(_modes.changed(capture=self._capture))
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        capture, self._capture = self._capture, None
        self._block.close()
        if capture is None:
            self.close()
            return
        capture.is_listing = False
        try:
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
        lane = own._open_lane()
        if stream is not None:
            lane = Target(stream).lane or own.device._default_lane
            same_device("the graph", own.device, "the stream", lane.device)
        _modes.refuse_in_capture("launching a graph")
        for view in built.on_peers:  # Access may have been revoked since the capture.
            Target(own).choose({"one of the graph's arrays": view})
        work = functools.partial(built.queue, lane.handle)
        _order.enqueue(lane, built.reads, built.writes, work, built.operations)

    @property
    def closed(self) -> bool:
        return self._stream is None

    def close(self) -> None:
        """Let go of the arrays. Launches that are already queued still run."""
        self._stream = self._built = None
        _runtime.collect(wait=False)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be pickled or copied; capture the work again there")

    def __repr__(self) -> str:
        built = self._built
        state = f"{len(built._steps)} operations" if built else "capturing"
        return f"<nkcore.Graph, {'closed' if self.closed else state}>"


def capture(stream: Any = None) -> Graph:
    """`with nk.capture(stream) as graph:` lists kernel launches, fills and device copies.

    Nothing runs until `graph.launch()`. Other work, or work for another stream, that this thread
    queues in the block raises `ValueError`, and leaves the stream usable.
    """
    return Graph(stream)
