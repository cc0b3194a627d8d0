"""Elements inside an allocation: what arrays, buffers and other libraries' arrays all are."""

from __future__ import annotations

from typing import Any

import numpy as np

from nkcore._base import HostArray, Layout, closed, dense_layout
from nkcore._memory.allocation import Allocation, AllocationRef
from nkcore._runtime import process
from nkcore._runtime.stream_state import StreamState

NOT_PACKED = (None,) * 6


class ForeignArray:
    """The other library's array that a view was made from."""

    has_current_stream = False
    is_tensor = False

    def __init__(self, owner: object, stream: StreamState | None = None) -> None:
        self.owner = owner
        self.key: object = id(owner)  # The same for every use of one array.
        self._stream = stream

    def stream(self) -> StreamState | None:
        """The stream to order against, both ways."""
        return self._stream

    def check(self) -> None:
        """Raise if its library has since moved or freed the memory."""

    def refuse_if_recorded(self) -> None:
        """For a call that writes a tensor, and that PyTorch's tracing or tangents would miss."""

    def is_safe_to_drop(self, allocation: Allocation) -> bool:
        """Whether its memory, were it dropped now, would outlast the work so far on `stream()`."""
        return False

    def note_write(self) -> None:
        pass

    def version(self) -> int:
        """It changes when its library writes to it, if that library counts."""
        return 0


class View:
    __slots__ = ("_closed_as", "layout", "packed", "ptr", "readonly", "ref")

    def __init__(
        self, ref: AllocationRef, ptr: int, layout: Layout, readonly: bool = False
    ) -> None:
        self.ref: AllocationRef | None = ref
        self.ptr, self.layout, self.readonly = ptr, layout, readonly
        self.packed: tuple[Any, ...] = NOT_PACKED  # as a launcher passes it

    def open_ref(self) -> AllocationRef:
        if (ref := self.ref) is None:
            raise closed(self._closed_as)
        if ref.allocation.context.backend.failure is not None:
            ref.allocation.context.check()
        if ref.source is not None:
            ref.source.check()
        return ref

    def close(self, name: str) -> None:
        self._closed_as, self.ref = name, None

    def allocation(self) -> Allocation:
        if (ref := self.ref) is None or ref.source or ref.allocation.context.backend.failure:
            ref = self.open_ref()
        return ref.allocation

    def span(self) -> tuple[int, int]:
        return self.ptr + self.layout.low, self.ptr + self.layout.high

    def part(self, offset: int, layout: Layout) -> View:
        return type(self)(self.open_ref(), self.ptr + offset, layout, self.readonly)

    def spanned_bytes(self) -> View:
        """From its lowest byte to its highest, with any gaps."""
        layout = self.layout
        return self.part(layout.low, dense_layout(layout.high - layout.low, np.uint8))

    def note_write(self) -> None:
        """Tell autograd, should it have saved the old values."""
        ref = self.open_ref()
        if ref.source is not None:
            ref.source.note_write()
        if ref.allocation.tensors:
            with process.lock:
                ref.allocation.count_write(self.span())

    def host_array(self) -> HostArray:
        """The memory as NumPy sees it, with no ordering. The host must be able to reach it."""
        return host_array(self.ptr, self.layout, self.readonly, self.open_ref())


class ForeignView(View):
    """Of an array that was passed to a call as it is, so the call follows its library's stream."""

    __slots__ = ()


class HasView:
    """An `Array` or a `Buffer`, as the packages below them know it. Each has a view of its own."""

    __slots__ = ("__weakref__", "_view")
    _view: View


def view_of(array: HasView) -> View:
    return array._view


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
        "typestr": (raw := f"|V{layout.dtype.itemsize}"),
        "descr": [("", raw)],  # NumPy 2.1.0 crashes on raw bytes without this.
        "data": (ptr, readonly),
    }
    return np.asarray(_Described(interface, owner)).view(layout.dtype)
