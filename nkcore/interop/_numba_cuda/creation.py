"""The functions that make device, pinned, mapped and managed arrays."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nkcore._array.array import Buffer
from nkcore._array.creation import asarray
from nkcore._array.random import random_states
from nkcore._base import HostArray, Layout
from nkcore._device import Device, Pool, context_of
from nkcore.interop._numba_cuda import placing, selection, streams
from nkcore.interop._numba_cuda.arrays import (
    DeviceNDArray,
    DeviceRecord,
    is_cuda_array,
    on_device,
    require_dense,
)
from nkcore.interop._numba_cuda.errors import invalid, translating
from nkcore.interop._numba_cuda.placing import dense_strides_like, layout_of

_OF_THE_DEVICE = (  # A mapped array has these too.
    *("__cuda_array_interface__", "__cuda_ndarray__", "copy_to_device", "copy_to_host", "bind"),
    "__cuda_memory__",
    *("gpu_data", "alloc_size", "device_ctypes_pointer", "is_c_contiguous", "is_f_contiguous"),
)


@translating
def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", stream: Any = 0
) -> DeviceNDArray:
    return DeviceNDArray.of(placing.allocate(layout_of(shape, dtype, strides, order)), stream)


def device_array_like(ary: Any, stream: Any = 0) -> DeviceNDArray:
    return device_array(ary.shape, ary.dtype, dense_strides_like(ary), stream=stream)


def from_array_like(ary: Any, stream: Any = 0, gpu_data: Any = None) -> DeviceNDArray:
    return DeviceNDArray(ary.shape, ary.strides, ary.dtype, stream, gpu_data)


def from_record_like(rec: Any, stream: Any = 0, gpu_data: Any = None) -> DeviceRecord:
    return DeviceRecord(rec.dtype, stream, gpu_data)


def auto_device(
    obj: Any, stream: Any = 0, copy: bool = True, user_explicit: bool = False
) -> tuple[Any, bool]:
    """The device's array, and whether it is a new one."""
    if is_cuda_array(obj):
        return obj if getattr(obj, "__cuda_ndarray__", False) else on_device(obj), False
    require_dense(host := np.asarray(obj))
    made = (from_record_like if isinstance(obj, np.void) else from_array_like)(host, stream)
    if copy:
        made.copy_to_device(host)
    return made, True


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    if to is None:
        return auto_device(obj, stream, copy)[0]
    if copy:
        to.copy_to_device(obj, stream=stream)
    return to


@translating
def create_xoroshiro128p_states(
    n: int, seed: int, subsequence_start: int = 0, stream: Any = 0
) -> DeviceNDArray:
    """For a start of 0, since that compiles nothing."""
    if subsequence_start:
        from numba.cuda import random

        states = device_array(n, random.xoroshiro128p_dtype, stream=stream)
        random.init_xoroshiro128p_states(states, seed, subsequence_start, stream)
        return states
    inner = streams.given_or_default(stream).ready()
    return DeviceNDArray.of(random_states(n, int(seed), stream=inner), stream)


class MappedNDArray(np.ndarray[Any, Any]):
    """Memory that the host and kernels both use in place. What NumPy computes from it is not."""

    stream: Any = 0

    def on_device(self) -> DeviceNDArray:
        array = placing.behind(self)
        return device_array_like(self) if array is None else DeviceNDArray.of(array, self.stream)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_DEVICE or (self.size and placing.behind(self) is None):
            raise AttributeError(f"this array has no attribute {name!r}")
        return getattr(self.on_device(), name)


class ManagedNDArray(MappedNDArray):
    pass


@translating
def _host_array(layout: Layout, memory: Any) -> HostArray:
    raw = placing.allocate(layout_of(layout.high - layout.low, np.uint8), memory)
    return np.ndarray(layout.shape, layout.dtype, np.asarray(raw), -layout.low, layout.strides)


def _mapped(kind: type[MappedNDArray], layout: Layout, memory: Any, stream: Any) -> MappedNDArray:
    array = _host_array(layout, memory).view(kind)
    array.stream, placing.host_sees_work = stream, True
    return array


def pinned_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C"
) -> HostArray:
    return _host_array(layout_of(shape, dtype, strides, order), selection.current().pinned_memory)


def pinned_array_like(ary: Any) -> HostArray:
    return pinned_array(ary.shape, ary.dtype, dense_strides_like(ary))


def mapped_array(
    shape: Any,
    dtype: Any = np.float64,
    strides: Any = None,
    order: str = "C",
    stream: Any = 0,
    portable: bool = False,
    wc: bool = False,
) -> MappedNDArray:
    layout = layout_of(shape, dtype, strides, order)
    return _mapped(MappedNDArray, layout, selection.current().pinned_memory, stream)


def mapped_array_like(
    ary: Any, stream: Any = 0, portable: bool = False, wc: bool = False
) -> MappedNDArray:
    return mapped_array(ary.shape, ary.dtype, dense_strides_like(ary), stream=stream)


@functools.cache
def _managed_pool(device: Device) -> Pool:
    return Pool(device, kind="managed")


def managed_array(
    shape: Any,
    dtype: Any = np.float64,
    strides: Any = None,
    order: str = "C",
    stream: Any = 0,
    attach_global: bool = True,
) -> MappedNDArray:
    layout = layout_of(shape, dtype, strides, order)
    return _mapped(ManagedNDArray, layout, _managed_pool(selection.current()), stream)


@contextlib.contextmanager
def pinned(*arylist: Any) -> Iterator[None]:
    """nkcore copies ordinary memory through pinned memory of its own."""
    yield


@contextlib.contextmanager
def mapped(*arylist: Any, stream: Any = 0) -> Iterator[Any]:
    placing.host_sees_work = True
    with contextlib.ExitStack() as mappings:
        arrays = [_map(each, stream, mappings) for each in arylist]
        mappings.callback(streams.synchronize)
        yield arrays[0] if len(arrays) == 1 else arrays


@translating
def _map(host: HostArray, stream: Any, mappings: contextlib.ExitStack) -> DeviceNDArray:
    require_dense(host)
    device, layout = selection.current(), Layout(host.dtype, host.shape, host.strides)
    if (array := placing.behind(host)) is None and device.kind == "cuda":
        backend = context_of(device).backend
        if not (address := backend.expose_host_memory(host.ctypes.data, layout.high)):
            raise invalid("this memory is already pinned or mapped")  # It is not ours to unmap.
        mappings.callback(backend.hide_host_memory, host.ctypes.data)
        raw = Buffer.from_pointer(address, layout.high, device=device, owner=host)
        array = placing.over(raw.view(np.uint8), layout)
    return DeviceNDArray.of(asarray(host) if array is None else array, stream)
