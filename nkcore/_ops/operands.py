"""Brings the arrays of one call onto one lane: chooses it, and copies host arrays in and out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nkcore import _order, _runtime
from nkcore._device import Device, default_device
from nkcore._exchange.inbound import Host, Operand
from nkcore._lane import Lane
from nkcore._layout import Layout, dense_layout
from nkcore._memory.access import can_use
from nkcore._ops import transfer
from nkcore._ops.device_copy import temporary
from nkcore._stream import Stream, as_stream
from nkcore._view import Source, View, host_array
from nkcore.kernels.params import VECTOR


class Target:
    """A call's `stream=` argument."""

    def __init__(self, stream: Any) -> None:
        self.stream: Stream | None = as_stream(stream)
        self.follows_library = stream is None

    @property
    def lane(self) -> Lane | None:
        return None if self.stream is None else self.stream._open_lane()

    def choose(self, operands: Mapping[str, Operand]) -> Lane:
        """The lane for these operands, whose names are for error messages."""
        views = {name: view for name, view in operands.items() if isinstance(view, View)}
        device = self.common_device(views.values())
        if device is None:
            raise self._conflict(views)
        if self.stream is not None:
            return self.stream._open_lane()
        lane = library_lane(views.values()) if self.follows_library else None
        if lane is not None and lane.device is device:
            return lane
        device._check()
        return device._default_lane

    def common_device(self, views: Collection[View]) -> Device | None:
        """The stream's device, or else the first view's, that may use all the views."""
        allocations = [view._allocation() for view in views]
        devices = [allocation.device for allocation in allocations]
        candidates = devices if self.stream is None else [self.stream._device]
        if not candidates:
            return default_device()
        if devices.count(candidates[0]) == len(devices):
            return candidates[0]
        with _runtime.lock:
            return next((d for d in candidates if all(can_use(d, a) for a in allocations)), None)

    def _conflict(self, views: Mapping[str, View]) -> ValueError:
        places = [(name, view._allocation().device) for name, view in views.items()]
        first, device = places[0] if self.stream is None else ("the stream", self.stream._device)
        with _runtime.lock:
            others = [place for place in places if place[1] is not device]
            barred = (o for o in others if not can_use(device, views[o[0]]._allocation()))
            name, other = next(barred, others[0])
        peer = f", or call allow_access({device.name!r}) on its pool" * (other.kind == device.kind)
        return ValueError(
            f"{first} is on {device.name} but {name} is on {other.name}; move data between "
            f"devices with nk.to_device or nk.copy{peer}"
        )


def usual_lane(stream: Any, a: Any, b: Any) -> Lane | None:
    """What `Target` would choose, if all three are nkcore's own, open, and on one sound device."""
    if not (isinstance(a, View) and isinstance(b, View)):
        return None
    one, other = a._anchor, b._anchor
    if one is None or other is None or one.source is not None or other.source is not None:
        return None
    device = one.allocation.device
    if other.allocation.device is not device or device._backend.failure is not None:
        return None
    if stream is None:
        return device._default_lane
    return stream._lane if type(stream) is Stream and stream._device is device else None


def library_lane(operands: Collection[Operand]) -> Lane | None:
    """The current stream of the library of the first CuPy or PyTorch GPU array."""
    for view in operands:
        source: Source | None = view._open_anchor().source if type(view) is View else None
        if source is not None and source.has_current_stream:
            return source.lane()
    return None


def require_writable(name: str, target: Operand) -> None:
    if target._readonly:
        raise ValueError(f"{name} is read-only, and this call writes to it; pass a .copy()")


class Staging:
    """Device copies of a call's host arrays. Arrays that overlap on the host overlap there too."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._operands = operands
        self.layouts = [found._layout for found in operands]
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

    def views(self, lane: Lane, written: Collection[int] = ()) -> list[View]:
        if not self._groups:
            return self._views
        if any(isinstance(self._operands[index], Host) for index in written):
            on_device = [(i, view) for i, view in enumerate(self._views) if isinstance(view, View)]
            reads = [view for i, view in on_device if i not in written]
            _order.refuse_behind_latch(lane, reads, [view for i, view in on_device if i in written])
        for low, high, members in self._groups:
            hosts = [self._views[index] for index in members]
            if len(members) == 1:
                views = [temporary(lane, self.layouts[members[0]])]
                transfer.upload(views[0], hosts[0].array, lane)
            elif all(host.array.flags.aligned for host in hosts):
                views = _stage_together(low, high, hosts, lane)
            elif any(index in written for index in members):
                raise ValueError("host arrays that overlap must be aligned; pass a .copy()")
            else:  # Apart, each can start at an aligned address.
                views = [_stage_apart(host, lane) for host in hosts]
            for index, host, view in zip(members, hosts, views, strict=True):
                self._views[index] = view
                if index in written:
                    self._results.append((host, view))
        return self._views

    def copy_back(self) -> None:
        for host, view in self._results:
            transfer.download(view, host.array)
            host.source.note_write()


def _stage_apart(host: Host, lane: Lane) -> View:
    low, high = np.lib.array_utils.byte_bounds(host.array)
    return _stage_together(low, high, [host], lane, keep_alignment=False)[0]


def _stage_together(
    low: int, high: int, hosts: list[Host], lane: Lane, keep_alignment: bool = True
) -> list[View]:
    skew, span = low % VECTOR * keep_alignment, dense_layout(high - low, np.uint8)
    whole = temporary(lane, dense_layout(skew + high - low, np.uint8))._part(skew, span)
    transfer.upload(whole, host_array(low, span, True, hosts), lane)
    return [whole._part(host.array.ctypes.data - low, host._layout) for host in hosts]
