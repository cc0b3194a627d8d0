"""Chooses the one stream on which a call can use all its arrays."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from nkcore._device import Stream, as_stream, default_context, state_of
from nkcore._exchange.inbound import Operand
from nkcore._memory.access import can_use
from nkcore._memory.view import ForeignArray, ForeignView, HasView, View
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState


class StreamChoice:
    """A call's `stream=` argument."""

    def __init__(self, stream: Any) -> None:
        self.given: Stream | None = as_stream(stream)
        self.follows_library = stream is None

    @property
    def state(self) -> StreamState | None:
        return None if self.given is None else state_of(self.given)

    def choose(self, operands: Mapping[str, Operand]) -> StreamState:
        """The stream for these operands, whose names are for error messages."""
        views = {name: view for name, view in operands.items() if isinstance(view, View)}
        context = self.common_device(views.values())
        if context is None:
            raise self._conflict(views)
        if self.given is not None:
            return state_of(self.given)
        stream = library_stream(views.values()) if self.follows_library else None
        if stream is not None and stream.context is context:
            return stream
        context.check()
        return context.default_stream

    def common_device(self, views: Collection[View]) -> Context | None:
        """The stream's device, or else the first view's, that may use all the views."""
        allocations = [view.allocation() for view in views]
        devices = [allocation.context for allocation in allocations]
        candidates = devices if (state := self.state) is None else [state.context]
        if not candidates:
            return default_context()
        if devices.count(candidates[0]) == len(devices):
            return candidates[0]
        with process.lock:
            return next((d for d in candidates if all(can_use(d, a) for a in allocations)), None)

    def _conflict(self, views: Mapping[str, View]) -> ValueError:
        places = [(name, view.allocation().context) for name, view in views.items()]
        state = self.state
        first, context = places[0] if state is None else ("the stream", state.context)
        with process.lock:
            others = [place for place in places if place[1] is not context]
            barred = (o for o in others if not can_use(context, views[o[0]].allocation()))
            name, other = next(barred, others[0])
        peer = f", or call allow_access({context.name!r}) on its pool"
        return ValueError(
            f"{first} is on {context.name} but {name} is on {other.name}; move data between "
            f"devices with nk.to_device or nk.copy{peer * (other.kind == context.kind)}"
        )


def usual_case(stream: Any, a: Any, b: Any) -> tuple[StreamState, View, View] | None:
    """The stream and views, if all three are nkcore's own, open, and on one sound device."""
    if not (isinstance(a, HasView) and isinstance(b, HasView)):
        return None
    one, other = (a := a._view).ref, (b := b._view).ref
    if one is None or other is None or one.source is not None or other.source is not None:
        return None
    context = one.allocation.context
    if other.allocation.context is not context or context.backend.failure is not None:
        return None
    if stream is None:
        return context.default_stream, a, b
    state = stream._state if type(stream) is Stream else None
    return (state, a, b) if state is not None and state.context is context else None


def library_stream(operands: Collection[Operand]) -> StreamState | None:
    """The current stream of the library of the first CuPy or PyTorch GPU array."""
    for view in operands:
        source: ForeignArray | None = view.open_ref().source if type(view) is ForeignView else None
        if source is not None and source.has_current_stream:
            return source.stream()
    return None


def _source_of(operand: Operand) -> ForeignArray | None:
    holder: Any = operand.ref if isinstance(operand, View) else operand
    return None if holder is None else holder.source


def require_writable(name: str, target: Operand, inputs: Iterable[Operand] = ()) -> None:
    if target.readonly:
        raise ValueError(f"{name} is read-only, and this call writes to it; pass a .copy()")
    if (written := _source_of(target)) is not None and written.is_tensor:
        for source in filter(None, (written, *map(_source_of, inputs))):
            source.refuse_if_recorded()
