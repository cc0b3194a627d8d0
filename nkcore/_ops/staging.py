"""Copies a call's host arrays in and out. What is the same memory there is the same here too."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nkcore._base import Layout, dense_layout, overlapping
from nkcore._exchange.inbound import Host, Operand
from nkcore._memory.view import View, host_array
from nkcore._ops import transfer
from nkcore._ops.device_copy import temporary
from nkcore._ordering import host as on_host
from nkcore._runtime import modes
from nkcore._runtime.stream_state import StreamState
from nkcore.kernels.params import VECTOR


class Staging:
    def __init__(self, operands: Sequence[Operand], hosts_apart: bool = False) -> None:
        """`hosts_apart` is numba-cuda's way: each gets a copy, and all go back in their order."""
        self._operands = operands
        self.layouts = [found.layout for found in operands]
        self._groups = _overlapping(operands)
        self._always_back: list[int] = []
        if hosts_apart:
            hosts = [index for index, found in enumerate(operands) if isinstance(found, Host)]
            shared = {index for members in self._groups if members[1:] for index in members}
            self._always_back = [index for index in shared if not operands[index].readonly]
            self._groups = [[index] for index in hosts]
        self.packed: set[int] = set()  # Those that can have any layout on the device.
        for index, *others in self._groups:
            layout = self.layouts[index]
            if not others and (operands[index].readonly or not _may_overlap_itself(layout)):
                self.packed.add(index)
                if not layout.is_f_contiguous:
                    self.layouts[index] = Layout(layout.dtype, layout.shape)
        self._views: list[Any] = list(operands)
        self._results: list[tuple[Host, View]] = []
        self._in_place: list[tuple[Host, View, bool]] = []

    def views(self, stream: StreamState, written: Collection[int] = ()) -> list[View]:
        if not self._groups:
            return self._views
        if any(index in written for members in self._groups for index in members):
            on_device = [(i, view) for i, view in enumerate(self._views) if isinstance(view, View)]
            reads = [view for i, view in on_device if i not in written]
            writes = [view for i, view in on_device if i in written]
            on_host.refuse_behind_latch(stream, reads, writes)
        for members in self._groups:
            found = {index: self._operands[index] for index in members}
            hosts = {index: one for index, one in found.items() if isinstance(one, Host)}
            is_written = any(index in written for index in members)
            is_aligned = all(host.array.flags.aligned for host in hosts.values())
            for index, host in hosts.items():
                on_host.wait_for_aliases(host.array, index in written)
            if members[0] in self.packed:
                views = [temporary(stream, self.layouts[members[0]])]
                transfer.upload(views[0], hosts[members[0]].array, stream)
            elif is_written and not is_aligned:
                raise ValueError("host arrays that overlap must be aligned; pass a .copy()")
            elif is_written and len(hosts) < len(members):
                alias = next(one for one in found.values() if isinstance(one, View))
                self._use_in_place(alias, hosts, written, stream)
                continue
            elif is_aligned:
                views = _stage_together(list(hosts.values()), stream)
            else:  # Apart, each can start at an aligned address.
                views = [_stage_together([host], stream, False)[0] for host in hosts.values()]
            for (index, host), view in zip(hosts.items(), views, strict=True):
                self._views[index] = view
                if index in written or (written and index in self._always_back):
                    self._results.append((host, view))
        return self._views

    def _use_in_place(
        self, alias: View, hosts: dict[int, Host], written: Collection[int], stream: StreamState
    ) -> None:
        """Another argument is the same memory and gets no copy, so these cannot have one."""
        modes.refuse_in_capture("a host array as an argument")
        stream.refuse_foreign_capture("a host array as an argument")
        for index, host in hosts.items():
            view = self._views[index] = View(alias.open_ref(), host.array.ctypes.data, host.layout)
            self._in_place.append((host, view, index in written))

    def copy_back(self) -> None:
        for host, view, is_written in self._in_place:
            on_host.synchronize(view, write=True)
            if is_written:
                host.source.note_write()
        for host, view in self._results:
            transfer.download(view, host.array)
            host.source.note_write()


def _overlapping(operands: Sequence[Operand]) -> list[list[int]]:
    """The host arrays in groups, each with all the other operands that share its bytes."""
    hosts = {index for index, found in enumerate(operands) if isinstance(found, Host)}
    if not hosts:
        return []
    groups = [[index] for index in hosts if not operands[index].layout.size]
    spans = [byte_bounds(one.array) if isinstance(one, Host) else one.span() for one in operands]
    groups += overlapping(
        [span if one.layout.size else (0, 0) for span, one in zip(spans, operands, strict=True)]
    )
    return [members for members in groups if hosts.intersection(members)]


def _may_overlap_itself(layout: Layout) -> bool:
    extent = layout.dtype.itemsize
    for step, length in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if length > 1 and step < extent:
            return bool(layout.size)
        extent += step * (length - 1)
    return False


def _stage_together(
    hosts: list[Host], stream: StreamState, keep_alignment: bool = True
) -> list[View]:
    lows, highs = zip(*(byte_bounds(host.array) for host in hosts), strict=True)
    low, high = min(lows), max(highs)
    skew, span = low % VECTOR * keep_alignment, dense_layout(high - low, np.uint8)
    whole = temporary(stream, dense_layout(skew + high - low, np.uint8)).part(skew, span)
    transfer.upload(whole, host_array(low, span, True, hosts), stream)
    return [whole.part(host.array.ctypes.data - low, host.layout) for host in hosts]
