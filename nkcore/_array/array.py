"""`Array` and `Buffer`."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from nkcore._array.base import ArrayBase, where
from nkcore._base import DeviceError, Displayed, format_bytes, parse_bytes
from nkcore._base.dtypes import DType, HostArray, as_dtype, is_scalar
from nkcore._base.layout import Layout, as_shape, dense_layout
from nkcore._device import Device, MemoryResource, as_peer, context_of, place
from nkcore._exchange import outbound, pointer
from nkcore._exchange.inbound import Host, Operand, operand, operand_or_values
from nkcore._memory import access
from nkcore._memory.view import NOT_PACKED, ForeignView, View
from nkcore._ops import transfer
from nkcore._ops.copy import check_match, copy, copy_operands, to_host
from nkcore._ops.device_copy import copy_views, temporary
from nkcore._ops.fill import fill
from nkcore._ops.operands import StreamChoice, library_stream
from nkcore._ordering import host
from nkcore._runtime import process
from nkcore._runtime.stream_state import StreamState

_new = object.__new__


class Array(ArrayBase, Displayed):
    """Typed elements in device or pinned memory. Make one with `nk.empty` and its relatives.

    Indexing, `reshape`, `transpose` and `view` always give views, which keep the memory alive.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.layout.shape

    @property
    def dtype(self) -> DType:
        return self._view.layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._view.layout.strides

    @property
    def ndim(self) -> int:
        return len(self._view.layout.shape)

    @property
    def size(self) -> int:
        return self._view.layout.size

    @property
    def readonly(self) -> bool:
        return self._view.readonly

    @property
    def buffer(self) -> Buffer:
        """The whole allocation. It is read-only if this array is."""
        with process.lock:
            view = self._view
            allocation = view.allocation()
            buffer = None if allocation.buffer is None else allocation.buffer()
            if buffer is None or buffer.closed or buffer._view.readonly != view.readonly:
                buffer = buffer_over(view, allocation.ptr, allocation.nbytes)
                allocation.buffer = weakref.ref(buffer)
            return buffer

    def __len__(self) -> int:
        if not self._view.layout.shape:
            raise TypeError("a 0-d array has no length")
        return self._view.layout.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def _viewed(self, layout: Layout, offset: int = 0) -> Array:
        # The constructors would double the time of a view.
        whole, array = self._view, _new(Array)
        if (ref := whole.ref) is None or ref.source or ref.allocation.context.backend.failure:
            ref = whole.open_ref()
        array._view = view = _new(View)
        view.ref, view.layout, view.readonly = ref, layout, whole.readonly
        view.ptr, view.packed = whole.ptr + offset, NOT_PACKED
        return array

    def __getitem__(self, key: Any) -> Array:
        offset, layout = self._view.layout.index(key)
        return self._viewed(layout, offset)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Queue a fill, or a broadcast copy. Values from the host are cast as NumPy casts them."""
        target = self[key]
        if is_scalar(value):
            fill(target, value)
            return
        part, shape = target._view, target._view.layout.shape
        if type(value) is Array and value._view.layout.shape == shape:
            copy(target, value)
            return
        source = operand_or_values(value, dtype=self.dtype)
        layout = source.layout.broadcast(shape)
        if isinstance(source, Host):
            host.wait_for_aliases(source.array, write=False)
            values = source.array.astype(self.dtype, copy=False)
            values = values.reshape(values.shape[max(0, values.ndim - len(shape)) :])
            source = Host(np.broadcast_to(values, shape), source.source)
        else:
            source = source.part(0, layout)
        copy_operands(part, source, StreamChoice(None))

    def reshape(self, *shape: Any) -> Array:
        """Raises `ValueError` where NumPy would copy."""
        wanted = as_shape(shape[0] if len(shape) == 1 else shape)
        return self._viewed(self._view.layout.reshape(wanted))

    def transpose(self, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 else axes or None
        return self._viewed(self._view.layout.transpose(None if order is None else as_shape(order)))

    @property
    def T(self) -> Array:
        return self._viewed(self._view.layout.transpose(None))

    def view(self, dtype: Any) -> Array:
        """The same bytes as another dtype."""
        return self._viewed(self._view.layout.view(as_dtype(dtype)))

    def as_readonly(self) -> Array:
        return Array(View(self._view.open_ref(), self._view.ptr, self._view.layout, True))

    def copy(self, *, stream: Any = None) -> Array:
        """Queue a C-contiguous copy, in the device's default memory of the same kind."""
        return copy_of(self._view, None, self._like_memory(), stream)

    def to_numpy(self, out: Any = None) -> HostArray:
        """A host copy. It waits for the work that writes this array, and for no other."""
        if out is None:
            copied: HostArray = to_host(self._view)
            return copied
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        check_match(operand(out), self._view)
        transfer.download(self._view, np.asarray(out))
        return out

    def to_cupy(self) -> Any:
        """A CuPy view, ordered on CuPy's current stream. The host does not block."""
        return outbound.to_cupy(self._view)

    def to_torch(self) -> Any:
        """A PyTorch view, ordered on PyTorch's current stream.

        Pinned memory and the CPU device's give a CPU tensor, after waiting for pending work.
        """
        return outbound.to_torch(self._view)

    def item(self) -> Any:
        """The value of a one-element array. It blocks."""
        if self._view.layout.size != 1:
            raise ValueError(
                f"only an array of one element has a value, and this has shape {self.shape}; "
                "use nk.compare or .to_numpy()"
            )
        return to_host(self._view).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only a 0-d array of integers can be an index")
        return operator.index(self.item())

    def __eq__(self, other: object) -> Any:
        if isinstance(other, (int, float, complex, list, tuple, np.generic, np.ndarray)):
            raise TypeError("== does not compare an Array's values; use nk.compare(a, b)")
        return self is other

    __hash__ = ArrayBase.__hash__

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, _by_value(self._view, is_buffer=False)

    def __repr__(self) -> str:
        return f"<nkcore.Array {self.dtype} {self.shape}{where(self._view)}>"


class Buffer(ArrayBase):
    """One allocation, not initialised. Other libraries see it as a vector of `uint8`."""

    __slots__ = ()

    def __init__(
        self,
        nbytes: int | str,
        *,
        device: Device | str | None = None,
        memory: MemoryResource | None = None,
        stream: Any = None,
    ) -> None:
        layout = dense_layout(parse_bytes(nbytes, "nbytes"), np.uint8)
        memory, state = place(device, memory, stream)
        super().__init__(temporary(state, layout, memory))
        self._view.allocation().buffer = weakref.ref(self)

    @classmethod
    def from_pointer(
        cls,
        ptr: int,
        nbytes: int | str,
        *,
        device: Device | str | None = None,
        memory: MemoryResource | None = None,
        owner: object = None,
    ) -> Buffer:
        """Wrap memory that exists already. With no device given or implied, it is host memory.

        `memory` frees it exactly once, unless this call raises. `owner` is only kept alive, until
        the last use has finished. Declare work that is still queued on it with `record_stream`.
        """
        view = pointer.view_at(ptr, nbytes, device, memory, owner)
        return buffer_over(view, view.ptr, view.layout.nbytes, cls)

    def allow_access(self, device: Device | str) -> None:
        """Let another device's streams use this allocation, which may be another process's."""
        self._set_access(device, True)

    def revoke_access(self, device: Device | str) -> None:
        """Refuse the device's later work on this allocation. Queued work stays valid."""
        self._set_access(device, False)

    def _set_access(self, device: Device | str, allowed: bool) -> None:
        peer = as_peer(device)
        with process.lock:
            access.set_for_allocation(self._view.allocation(), peer, allowed)

    def view(self, dtype: Any, shape: Any = None) -> Array:
        """An array over the start of the buffer; without a shape, a vector over all of it."""
        ref, dtype = self._view.open_ref(), as_dtype(dtype)
        if shape is None and self.nbytes % dtype.itemsize:
            raise ValueError(f"{self.nbytes} bytes are not a whole number of {dtype}; give a shape")
        layout = dense_layout(self.nbytes // dtype.itemsize if shape is None else shape, dtype)
        if layout.nbytes > self.nbytes:
            raise ValueError(
                f"{dtype} {layout.shape} needs {layout.nbytes} bytes; the buffer has {self.nbytes}"
            )
        return Array(View(ref, self._view.ptr, layout, self._view.readonly))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, _by_value(self._view, is_buffer=True)

    def __repr__(self) -> str:
        return f"<nkcore.Buffer {format_bytes(self.nbytes)}{where(self._view)}>"


def buffer_over(view: View, ptr: int, nbytes: int, kind: type[Buffer] = Buffer) -> Buffer:
    buffer = kind.__new__(kind)
    buffer._view = View(view.open_ref(), ptr, dense_layout(nbytes, np.uint8), view.readonly)
    return buffer


def allocate_like(
    like: Operand, device: Any, memory: MemoryResource | None, stream: Any, dtype: Any = None
) -> tuple[View, StreamState]:
    own = None if isinstance(like, Host) else like.allocation().context
    if own is not None and device is stream is None and (memory is None or memory is own.memory):
        memory, state = own.memory, own.default_stream
    else:
        memory, state = place(device, memory, stream, own)
    if type(like) is ForeignView and stream is None and state.context is own:
        state = library_stream([like]) or state
    layout = like.layout
    if dtype is not None or not layout.is_c_contiguous or 1 in layout.shape or not layout.size:
        layout = dense_layout(layout.shape, layout.dtype if dtype is None else dtype)
    return temporary(state, layout, memory), state


def copy_of(source: Operand, device: Any, memory: MemoryResource | None, stream: Any) -> Array:
    duplicate, state = allocate_like(source, device, memory, stream)
    if type(source) is View and source.allocation().context is state.context:
        copy_views(duplicate, source, state)
    else:
        copy_operands(duplicate, source, StreamChoice(stream))
    return Array(duplicate)


def _by_value(view: View, is_buffer: bool) -> tuple[Any, ...]:
    allocation = view.allocation()
    return to_host(view), allocation.context.name, allocation.kind, is_buffer


def _unpickle(values: HostArray, device_name: str, kind: str, is_buffer: bool) -> Array | Buffer:
    """Stored pickles name this function and its arguments, so neither may change."""
    try:
        context = context_of(device_name)
    except DeviceError:
        context = context_of(None)
    memory = context.pinned_memory if kind == "pinned" else context.memory
    array = copy_of(operand(values), None, memory, None)
    return array.buffer if is_buffer else array
