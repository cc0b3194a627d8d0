"""Elements inside an allocation: what arrays, buffers and other libraries' arrays all are."""

from __future__ import annotations

from typing import Any

import numpy as np

from nkcore._dtypes import HostArray
from nkcore._errors import closed
from nkcore._history import NO_USE
from nkcore._lane import Lane
from nkcore._layout import Layout
from nkcore._memory.allocation import Allocation, Anchor


class Source:
    """The other library's array that a view was made from."""

    has_current_stream = False

    def __init__(self, owner: object, lane: Lane | None = None) -> None:
        self.owner = owner
        self.key: object = id(owner)  # The same for every use of one array.
        self._lane = lane

    def lane(self) -> Lane | None:
        """The stream to order against, both ways."""
        return self._lane

    def note_write(self) -> None:
        pass


class SourceAnchor(Anchor):
    __slots__ = ("source",)

    def __init__(self, allocation: Allocation, source: Source) -> None:
        super().__init__(allocation)
        self.source = source


class View:
    __slots__ = ("__weakref__", "_anchor", "_layout", "_ptr", "_readonly", "_use")

    def __init__(self, anchor: Anchor, ptr: int, layout: Layout, readonly: bool = False) -> None:
        self._anchor: Anchor | None = anchor
        self._ptr = ptr
        self._layout = layout
        self._readonly = readonly
        self._use = NO_USE

    def _open_anchor(self) -> Anchor:
        anchor = self._anchor
        if anchor is None:
            raise closed(type(self).__name__)
        if anchor.allocation.device._backend.failure is not None:
            anchor.allocation.device._check()
        return anchor

    def _allocation(self) -> Allocation:
        return self._open_anchor().allocation

    def _span(self) -> tuple[int, int]:
        return self._ptr + self._layout.low, self._ptr + self._layout.high

    def _part(self, offset: int, layout: Layout) -> View:
        return View(self._open_anchor(), self._ptr + offset, layout, self._readonly)

    def _host_array(self) -> HostArray:
        """The memory as NumPy sees it, with no ordering. The host must be able to reach it."""
        return host_array(self._ptr, self._layout, self._readonly, self._open_anchor())


class _Described:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def host_array(ptr: int, layout: Layout, readonly: bool, owner: object) -> HostArray:
    if not layout.size:
        empty = np.empty(layout.shape, layout.dtype)
        empty.flags.writeable = not readonly
        return empty
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.dtype.itemsize}",
        "data": (ptr, readonly),
    }
    return np.asarray(_Described(interface, owner)).view(layout.dtype)
