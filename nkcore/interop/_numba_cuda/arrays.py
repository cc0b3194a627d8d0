"""Device arrays and records."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import config, types
from numba.np import numpy_support

from nkcore._array.array import Array
from nkcore._array.creation import asarray, to_device
from nkcore._base import HostArray, Layout
from nkcore._exchange import libraries
from nkcore._memory.view import HasView, view_of
from nkcore._ops.copy import copy
from nkcore.interop._numba_cuda import placing, selection, streams
from nkcore.interop._numba_cuda.errors import refusal, translating

_GAPS = (
    "Array contains non-contiguous buffer and cannot be transferred as a single memory region. "
    "Please ensure contiguous buffer with numpy .ascontiguousarray()"
)


class DevicePointer:
    """An array's `gpu_data`."""

    __cuda_memory__ = True

    def __init__(self, array: DeviceNDArray) -> None:
        self.owner, self.size = array, array.alloc_size

    @property
    def device_ctypes_pointer(self) -> ctypes.c_void_p:
        return self.owner.device_ctypes_pointer

    @property
    def device_pointer_value(self) -> int | None:
        return self.device_ctypes_pointer.value

    handle = device_pointer = device_ctypes_pointer

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DevicePointer) and self.handle.value == other.handle.value


class DeviceNDArray(HasView):
    """To the rest of nkcore it is one of its own arrays, so a launch converts nothing."""

    __cuda_ndarray__ = __cuda_memory__ = True

    @translating
    def __init__(
        self, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None
    ) -> None:
        layout = placing.layout_of(shape, dtype, strides)
        if gpu_data is None:
            array = placing.allocate(layout)
        elif isinstance(gpu_data, DevicePointer):
            array = placing.over(gpu_data.owner._array, layout)
        else:
            pointer = gpu_data.device_ctypes_pointer.value, False
            raw = {"version": 3, "typestr": "|u1", "shape": (layout.high,), "data": pointer}
            array = placing.over(placing.described(raw, gpu_data), layout)
        self._hold(array, stream)

    def _hold(self, array: Array, stream: Any) -> None:
        self._array, self._view, self.stream = array, view_of(array), stream
        layout = self._view.layout
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype
        self.ndim, self.size, self.nbytes = len(layout.shape), layout.size, layout.nbytes
        self.alloc_size = layout.high - layout.low

    @classmethod
    def of(cls, array: Array, stream: Any = 0) -> DeviceNDArray:
        made = cls.__new__(cls)
        made._hold(array, stream)
        return made

    def _with(self, array: Array, stream: Any = 0) -> DeviceNDArray:
        return DeviceNDArray.of(array, stream or self.stream)

    def _stream(self, stream: Any) -> streams.NumbaStream:
        return streams.given_or_default(stream or self.stream, self._array.device)

    def is_c_contiguous(self) -> bool:
        return self._view.layout.is_c_contiguous

    def is_f_contiguous(self) -> bool:
        return self._view.layout.is_f_contiguous

    @property
    def flags(self) -> dict[str, bool]:
        return {"C_CONTIGUOUS": self.is_c_contiguous(), "F_CONTIGUOUS": self.is_f_contiguous()}

    @property
    def _numba_type_(self) -> Any:
        order = "C" if self.is_c_contiguous() else "F" if self.is_f_contiguous() else "A"
        return types.Array(numpy_support.from_dtype(self.dtype), self.ndim, order)

    @property
    @translating
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._array.device.kind == "cuda":
            found = self._array.__cuda_array_interface__
        else:
            found = self._array.__array_interface__
            found["data"] = self._array.ptr, self._array.readonly
        return found | {"stream": int(self._stream(0)) or None}

    @property
    def device_ctypes_pointer(self) -> ctypes.c_void_p:
        return streams.Handle(self.__cuda_array_interface__["data"][0])

    @property
    def gpu_data(self) -> DevicePointer:
        return DevicePointer(self)

    get_ipc_handle = refusal("DeviceNDArray.get_ipc_handle", "send the array itself")

    @translating
    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        if not ary.size:
            return
        source = _core(on_device(ary) if is_cuda_array(ary) else np.asarray(ary))
        target = _core(self)
        require_dense(target)
        _require_match(target, source)
        if isinstance(source, DeviceNDArray):
            _require_same_order(target, source)
        if source.shape != target.shape:
            source, target = source.squeeze(), target.squeeze()
        inner = self._stream(stream).ready()
        pinned = None if isinstance(source, DeviceNDArray) else self._pinned(source)
        copy(target, source if pinned is None else pinned, stream=inner)
        if placing.host_sees_work and not (stream or self.stream):
            inner.synchronize()

    @translating
    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        if ary is None:
            ary = np.empty(self.shape, self.dtype, "F" if self.is_f_contiguous() else "C")
        else:
            _require_match(self, ary)
            _require_same_order(self, ary)
        inner, target = self._stream(stream).ready(), np.asarray(ary).reshape(self.shape)
        pinned = self._pinned(target) if stream or self.stream else None
        copy(target if pinned is None else pinned, self, stream=inner)
        return ary

    def _pinned(self, host: HostArray) -> Array | None:
        """A copy to or from such memory is only queued."""
        found = placing.behind(host)
        if found is None or found.device is not self._array.device:
            return None
        placing.host_sees_work = True
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("`copy=False` is not supported. A copy is always created.")
        return np.asarray(self.copy_to_host(), dtype)

    def __len__(self) -> int:
        return len(self._array)

    def getitem(self, item: Any, stream: Any = 0) -> Any:
        part = self._with(self._array[item], stream)
        if part.ndim:
            return part
        return DeviceRecord.of(part) if self.dtype.names else part.copy_to_host()[()]

    @translating
    def setitem(self, key: Any, value: Any, stream: Any = 0) -> None:
        target = self._array[key]
        source = on_device(value) if is_cuda_array(value) else np.asarray(value)
        if source.ndim > target.ndim:
            raise ValueError(f"Can't assign {source.ndim}-D array to {target.ndim}-D self")
        for axis, given in enumerate(source.shape, target.ndim - source.ndim):
            if given not in (1, target.shape[axis]):
                raise ValueError(
                    f"Can't copy sequence with size {given} to array axis {axis} with dimension "
                    f"{target.shape[axis]}"
                )
        if source.dtype != self.dtype:
            source = np.asarray(source).astype(self.dtype)
        inner = self._stream(stream).ready()
        if isinstance(source, np.ndarray) and source.size >= target.size:
            copy(target, np.broadcast_to(source, target.shape), stream=inner)
        else:  # Spread on the host, `a[:] = 0` would send every element.
            small = to_device(source, stream=inner) if isinstance(source, np.ndarray) else source
            spread = placing.over(asarray(small), view_of(small).layout.broadcast(target.shape))
            copy(target, spread, stream=inner)
        if placing.host_sees_work and not (stream or self.stream):
            inner.synchronize()

    __getitem__, __setitem__ = getitem, setitem

    def bind(self, stream: Any = 0) -> DeviceNDArray:
        return DeviceNDArray.of(self._array, stream)

    def reshape(self, *shape: Any, order: str = "C") -> DeviceNDArray:
        """As in numba-cuda, memory without gaps is read anew in that order, whichever it had."""
        if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
            shape = tuple(shape[0])
        if shape == self.shape:
            return self._with(self._array)
        if sum(extent < 0 for extent in shape) > 1:
            raise ValueError("can only specify one unknown dimension")
        shape = (
            Layout(self.dtype, (self.size,)).reshape(tuple(max(int(n), -1) for n in shape)).shape
        )
        if self._order(order) == "F":
            flipped = self._with(self._array.T).reshape(shape[::-1])
            return self._with(flipped._array.T)
        if self.is_c_contiguous() or self.is_f_contiguous():
            return self._with(placing.over(self._array, Layout(self.dtype, shape)))
        try:
            return self._with(self._array.reshape(shape))
        except ValueError:
            raise NotImplementedError("reshape would require copy") from None

    def _order(self, order: str) -> str:
        if order not in ("C", "F", "A"):
            raise ValueError("order not C|F|A")
        return order if order != "A" else "F" if self.is_f_contiguous() else "C"

    def ravel(self, order: str = "C", stream: Any = 0) -> DeviceNDArray:
        if not self.flags[f"{self._order(order)}_CONTIGUOUS"]:
            raise NotImplementedError("ravel on non-contiguous array")
        return self._with(placing.over(self._array, Layout(self.dtype, (self.size,))), stream)

    def squeeze(self, axis: Any = None, stream: Any = 0) -> DeviceNDArray:
        ones = [at for at, extent in enumerate(self.shape) if extent == 1]
        axes = ones if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, self.ndim)
        if not set(axes) <= set(ones):
            raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
        key = tuple(0 if at in axes else slice(None) for at in range(self.ndim))
        return self._with(self._array[key], stream)

    def view(self, dtype: Any) -> DeviceNDArray:
        if np.dtype(dtype).itemsize != self.dtype.itemsize and not self.is_c_contiguous():
            raise ValueError(
                "To change to a dtype of a different size, the array must be C-contiguous"
            )
        return self._with(self._array.view(np.dtype(dtype)))

    def split(self, section: int, stream: Any = 0) -> Iterator[DeviceNDArray]:
        if self.ndim != 1 or self.strides[0] != self.dtype.itemsize:
            raise ValueError(f"only support {'unit stride' if self.ndim == 1 else '1d array'}")
        for number in range(math.ceil(self.size / section)):
            yield self._with(self._array[number * section : (number + 1) * section], stream)

    def transpose(self, axes: Any = None) -> DeviceNDArray:
        """A copy, as in numba-cuda."""
        if axes and tuple(axes) == tuple(range(self.ndim)):
            return self
        if self.ndim != 2:
            raise NotImplementedError("transposing a non-2D DeviceNDArray isn't supported")
        if axes is not None and set(axes) != {0, 1}:
            raise ValueError(f"invalid axes list {axes!r}")
        return transpose(self)

    T = property(transpose)

    def __copy__(self) -> DeviceNDArray:
        return self._with(self._array)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceNDArray.of, (self._array,)


def transpose(a: DeviceNDArray, b: DeviceNDArray | None = None) -> DeviceNDArray:
    b = DeviceNDArray(a.shape[::-1], None, a.dtype, a.stream) if b is None else b
    b.setitem(..., DeviceNDArray.of(asarray(a).T), a.stream)
    return b


class DeviceRecord:
    """One record. A launch passes it by way of the host."""

    __cuda_ndarray__ = True

    def __init__(self, dtype: Any, stream: Any = 0, gpu_data: Any = None) -> None:
        self.whole = DeviceNDArray((), (), dtype, stream, gpu_data)

    @classmethod
    def of(cls, whole: DeviceNDArray) -> DeviceRecord:
        return cls(whole.dtype, whole.stream, whole.gpu_data)

    @property
    def _numba_type_(self) -> Any:
        return numpy_support.from_dtype(self.dtype)

    def _field(self, name: str) -> DeviceNDArray:
        kind, offset = self.dtype.fields[name][:2]
        part = placing.over(asarray(self.whole), Layout(kind.base, kind.shape), offset)
        return DeviceNDArray.of(part, self.stream)

    def getitem(self, item: str, stream: Any = 0) -> Any:
        return self._field(item).getitem((), stream)

    def setitem(self, key: str, value: Any, stream: Any = 0) -> None:
        self._field(key).setitem((), value, stream)

    __getitem__, __setitem__ = getitem, setitem

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "whole"), name)


def is_cuda_array(obj: Any) -> bool:
    return isinstance(obj, DeviceNDArray) or hasattr(obj, "__cuda_array_interface__")


@translating
def from_cuda_array_interface(desc: Any, owner: object = None, sync: bool = True) -> DeviceNDArray:
    array, handle = placing.described(desc, owner), desc.get("stream")
    made = DeviceNDArray.of(array, streams.external_stream(int(handle)) if handle else 0)
    if sync and handle and config.CUDA_ARRAY_INTERFACE_SYNC:
        made.stream.synchronize()
    return made


@translating
def as_cuda_array(obj: Any, sync: bool = True) -> DeviceNDArray:
    """On the CPU device, PyTorch's tensors stand in for those of a GPU."""
    if isinstance(obj, DeviceRecord):
        obj = obj.whole
    if isinstance(obj, HasView):
        return DeviceNDArray.of(asarray(obj), getattr(obj, "stream", 0))
    if isinstance(obj, np.ndarray) and hasattr(obj, "on_device") and is_cuda_array(obj):
        return obj.on_device()  # type: ignore[no-any-return]
    if libraries.is_tensor(obj) and obj.device.type == selection.current().kind:
        return DeviceNDArray.of(asarray(obj))
    if (description := getattr(obj, "__cuda_array_interface__", None)) is None:
        raise TypeError("*obj* doesn't implement the cuda array interface.")
    return from_cuda_array_interface(description, obj, sync)


def on_device(obj: Any) -> DeviceNDArray:
    return obj if isinstance(obj, DeviceNDArray) else as_cuda_array(obj)


def _core(array: Any) -> Any:
    """Without the axes along which it is broadcast."""
    if 0 not in array.strides or not array.size:
        return array
    key = (*(slice(None) if step else 0 for step in array.strides), ...)
    return array[key] if isinstance(array, np.ndarray) else DeviceNDArray.of(asarray(array)[key])


def require_dense(array: Any) -> None:
    flags = _core(array).flags
    if not (flags["C_CONTIGUOUS"] or flags["F_CONTIGUOUS"]):
        raise ValueError(_GAPS)


def _long_axes(array: Any, values: tuple[int, ...]) -> list[int]:
    return [value for extent, value in zip(array.shape, values, strict=True) if extent != 1]


def _require_match(ours: DeviceNDArray, other: Any) -> None:
    if ours.dtype != other.dtype:
        raise TypeError(f"incompatible dtype: {ours.dtype} vs. {other.dtype}")
    if _long_axes(ours, ours.shape) != _long_axes(other, other.shape):
        raise ValueError(f"incompatible shape: {ours.shape} vs. {other.shape}")


def _require_same_order(ours: DeviceNDArray, other: Any) -> None:
    """nkcore could copy these, but a program that passes here must not fail on numba-cuda."""
    is_dense = ours.size and (ours.is_c_contiguous() or ours.is_f_contiguous())
    if is_dense and _long_axes(ours, ours.strides) != _long_axes(other, other.strides):
        raise ValueError(f"incompatible strides: {ours.strides} vs. {other.strides}")
