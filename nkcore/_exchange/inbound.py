"""The one path by which other libraries' arrays are validated and become views."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkcore._backends.cuda import driver
from nkcore._base import HostArray, Layout, as_dtype
from nkcore._device import context_of
from nkcore._exchange import dlpack, interface, libraries
from nkcore._memory.allocation import AllocationRef, ForeignAllocation, exported
from nkcore._memory.view import ForeignArray, ForeignView, HasView, View, host_array
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState


@dataclass(frozen=True, eq=False)
class Host:
    """An array in ordinary host memory, which calls copy in and out."""

    array: HostArray
    source: ForeignArray

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.array.dtype, self.array.shape, self.array.strides)

    @property
    def readonly(self) -> bool:
        return not self.array.flags.writeable

    def as_view(self) -> View:
        ptr = self.array.ctypes.data
        return _adopt(context_of("cpu"), "device", ptr, self.layout, self.readonly, self.source)


Operand = View | Host


def operand(obj: Any, stream: StreamState | None = None) -> Operand:
    """Read any array. `stream` is the stream that it will be used on, if that is known yet."""
    if (found := find_operand(obj, stream)) is None:
        raise TypeError(
            f"expected an array (nkcore, NumPy, CUDA Array Interface or DLPack), not "
            f"{type(obj).__name__}"
        )
    return found


def operand_or_values(obj: Any, stream: StreamState | None = None, dtype: Any = None) -> Operand:
    """Like `operand`, but nested lists and scalars will do."""
    found = find_operand(obj, stream)
    return _from_numpy(np.asarray(obj, dtype)) if found is None else found


def find_operand(obj: Any, stream: StreamState | None) -> Operand | None:
    obj = obj._view if isinstance(obj, HasView) else obj
    if isinstance(obj, View):
        obj.open_ref()
        return obj
    if isinstance(obj, np.ndarray):
        return _from_numpy(obj)
    if libraries.is_tensor(obj):
        return _from_tensor(obj)
    if libraries.is_cupy_array(obj):
        gpu = context_of(f"cuda:{obj.data.device_id}")
        layout = Layout(as_dtype(obj.dtype), obj.shape, obj.strides)
        return _adopt(gpu, "device", obj.data.ptr, layout, False, libraries.CupyArray(obj, gpu))
    if dlpack.is_capsule(obj):
        if isinstance(found := _from_capsule(obj, None), Host):
            found.source.is_tensor = True  # It may be, and then calls must wait as for one.
        return found
    described = getattr(obj, "__cuda_array_interface__", None)
    has_dlpack = hasattr(obj, "__dlpack__")
    if described is not None and not (has_dlpack and interface.is_untyped(described)):
        return _from_interface(obj, interface.read(described))
    if has_dlpack:
        return _from_dlpack(obj, stream)
    if hasattr(obj, "__array_interface__") and not isinstance(obj, np.generic):
        return _from_numpy(np.asarray(obj))
    if isinstance(obj, (memoryview, bytearray)):
        return _from_numpy(np.asarray(memoryview(obj)))
    return None


def _adopt(
    where: Context, kind: str, ptr: int, layout: Layout, readonly: bool, source: ForeignArray
) -> View:
    low, high = ptr + layout.low, ptr + layout.high
    with process.lock:
        # Memory of ours that comes back keeps its history.
        ours = exported.covering(low, high) if layout.size else None
        if ours is not None:
            ours.revive()
            return ForeignView(AllocationRef(ours, source), ptr, layout, readonly)
    # PyTorch's and CuPy's arrays go when their last view does, and not at the next collection.
    owner = None if source.has_current_stream else source.owner
    allocation = ForeignAllocation(where, kind, low, high - low, owner)
    return ForeignView(AllocationRef(allocation, source), ptr, layout, readonly)


def _from_numpy(array: HostArray) -> Host:
    if type(array) is not np.ndarray and hasattr(array, "mask"):
        raise TypeError("a masked array would lose its mask; pass .filled(value) or .data")
    as_dtype(array.dtype)
    return Host(np.asarray(array), libraries.NumpyArray(array))


def _from_tensor(tensor: Any) -> Operand:
    layout = libraries.tensor_layout(tensor)
    gpu = context_of(f"cuda:{tensor.get_device()}") if tensor.is_cuda else None
    source = libraries.TorchArray(tensor, layout, gpu)
    if gpu is None:
        return Host(host_array(tensor.data_ptr(), layout, False, source.owner), source)
    return _adopt(gpu, "device", tensor.data_ptr(), layout, False, source)


def _locate(ptr: int, layout: Layout, index_if_empty: int = 0) -> tuple[Context, str]:
    if not layout.size:
        return context_of(f"cuda:{index_if_empty}"), "device"
    first, last = (driver.locate_pointer(ptr + end) for end in (layout.low, layout.high - 1))
    if first is None or first != last:
        raise ValueError(
            f"the {layout.high - layout.low} bytes at {ptr + layout.low:#x} are not all memory "
            "that CUDA knows; check the producer's pointer, shape and strides"
        )
    return context_of(f"cuda:{first[0]}"), first[1]


def _from_interface(owner: object, found: interface.Description) -> View:
    gpu, kind = _locate(found.ptr, found.layout)
    # Numba names no stream for an array on the default one, whatever is queued there.
    handle = found.stream or hasattr(owner, "__cuda_ndarray__")
    stream = gpu.stream_for(handle) if handle else None
    return _adopt(gpu, kind, found.ptr, found.layout, found.readonly, ForeignArray(owner, stream))


def _from_dlpack(producer: Any, stream: StreamState | None) -> Operand:
    match producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else None:
        case (dlpack.CUDA | dlpack.CUDA_MANAGED, int(index)):
            gpu = context_of(f"cuda:{index}")
            stream = stream if stream is not None and stream.context is gpu else gpu.default_stream
            keywords = {"stream": stream.handle}
        case (int(), int()):
            stream, keywords = None, {}
        case answer:
            raise TypeError(f"__dlpack_device__ must give (type, id), not {answer!r}")
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = producer.__dlpack__(**keywords)
    return _from_capsule(capsule, stream)


def _from_capsule(capsule: Any, stream: StreamState | None) -> Operand:
    found = dlpack.consume(capsule)
    if found.device_type in (dlpack.CPU, dlpack.CUDA_HOST):
        array = host_array(found.ptr, found.layout, found.readonly, found.owner)
        return Host(array, ForeignArray(found.owner))
    gpu, kind = _locate(found.ptr, found.layout, found.device_id)
    source = ForeignArray(found.owner, stream or gpu.default_stream)
    return _adopt(gpu, kind, found.ptr, found.layout, found.readonly, source)
