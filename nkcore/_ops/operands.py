"""Brings the arrays of one call onto one stream: chooses it, and copies host arrays in and out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nkcore._base import Layout, dense_layout
from nkcore._device import Stream, as_stream, default_context, state_of
from nkcore._exchange.inbound import Host, Operand
from nkcore._memory.access import can_use
from nkcore._memory.view import ForeignArray, ForeignView, HasView, View, host_array
from nkcore._ops import transfer
from nkcore._ops.device_copy import temporary
from nkcore._ordering.host import refuse_behind_latch
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore.kernels.params import VECTOR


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


def require_writable(name: str, target: Operand) -> None:
    if target.readonly:
        raise ValueError(f"{name} is read-only, and this call writes to it; pass a .copy()")


class Staging:
    """Device copies of a call's host arrays. Arrays that overlap on the host overlap there too."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._operands = operands
        self.layouts = [found.layout for found in operands]
        self._groups: list[tuple[int, int, list[int]]] = []
        hosts = [(found, i) for i, found in enumerate(operands) if isinstance(found, Host)]
        spans = sorted((*np.lib.array_utils.byte_bounds(host.array), i) for host, i in hosts)
        for low, high, index in spans:
            if self._groups and low < self._groups[-1][1] and self.layouts[index].size:
                start, end, members = self._groups.pop()
                self._groups.append((start, max(end, high), [*members, index]))
            else:
                self._groups.append((low, high if self.layouts[index].size else low, [index]))
        for _, _, (index, *others) in self._groups:
            layout = self.layouts[index]
            if not others and not layout.is_f_contiguous:
                self.layouts[index] = Layout(layout.dtype, layout.shape)
        self._views: list[Any] = list(operands)
        self._results: list[tuple[Host, View]] = []

    def views(self, stream: StreamState, written: Collection[int] = ()) -> list[View]:
        if not self._groups:
            return self._views
        if any(isinstance(self._operands[index], Host) for index in written):
            on_device = [(i, view) for i, view in enumerate(self._views) if isinstance(view, View)]
            reads = [view for i, view in on_device if i not in written]
            refuse_behind_latch(stream, reads, [view for i, view in on_device if i in written])
        for low, high, members in self._groups:
            hosts = [self._views[index] for index in members]
            if len(members) == 1:
                views = [temporary(stream, self.layouts[members[0]])]
                transfer.upload(views[0], hosts[0].array, stream)
            elif all(host.array.flags.aligned for host in hosts):
                views = _stage_together(low, high, hosts, stream)
            elif any(index in written for index in members):
                raise ValueError("host arrays that overlap must be aligned; pass a .copy()")
            else:  # Apart, each can start at an aligned address.
                views = [_stage_apart(host, stream) for host in hosts]
            for index, host, view in zip(members, hosts, views, strict=True):
                self._views[index] = view
                if index in written:
                    self._results.append((host, view))
        return self._views

    def copy_back(self) -> None:
        for host, view in self._results:
            transfer.download(view, host.array)
            host.source.note_write()


def _stage_apart(host: Host, stream: StreamState) -> View:
    low, high = np.lib.array_utils.byte_bounds(host.array)
    return _stage_together(low, high, [host], stream, keep_alignment=False)[0]


def _stage_together(
    low: int, high: int, hosts: list[Host], stream: StreamState, keep_alignment: bool = True
) -> list[View]:
    skew, span = low % VECTOR * keep_alignment, dense_layout(high - low, np.uint8)
    whole = temporary(stream, dense_layout(skew + high - low, np.uint8)).part(skew, span)
    transfer.upload(whole, host_array(low, span, True, hosts), stream)
    return [whole.part(host.array.ctypes.data - low, host.layout) for host in hosts]
