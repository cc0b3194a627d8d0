"""nkcore's arrays with the strides that numba-cuda asks for, in new memory or in known memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from nkcore._array.array import Array
from nkcore._array.creation import asarray, empty
from nkcore._backends.cuda import driver
from nkcore._base import DType, Layout
from nkcore._base.layout import as_shape, c_strides
from nkcore._exchange import interface
from nkcore._memory.view import host_array, view_of
from nkcore.interop._numba_cuda import selection

# Once queued work uses memory that the host sees, a program can tell whether a call has waited.
host_sees_work = False


def layout_of(shape: Any, dtype: Any, strides: Any = None, order: str = "C") -> Layout:
    if order not in ("C", "F"):
        raise ValueError("must be either C/F order")
    shape, dtype = as_shape(shape), np.dtype(dtype)
    if strides is not None and (strides := as_shape(strides)):
        return Layout.checked(dtype, shape, strides)
    return Layout.checked(dtype, shape, f_strides(shape, dtype) if order == "F" else None)


def f_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return c_strides(shape[::-1], dtype.itemsize)[::-1]


def dense_strides_like(array: Any) -> tuple[int, ...] | None:
    """Without gaps, and with the axes in the same order in memory."""
    if array.flags["C_CONTIGUOUS"]:
        return None
    if array.flags["F_CONTIGUOUS"]:
        return f_strides(array.shape, array.dtype)
    strides, step = [0] * array.ndim, array.dtype.itemsize
    for axis in np.argsort(array.strides, kind="stable"):
        strides[axis], step = step, step * array.shape[axis]
    return tuple(strides)


def allocate(layout: Layout, memory: Any = None) -> Array:
    raw = empty(layout.high - layout.low, "u1", device=selection.current(), memory=memory)
    return over(raw, layout, -layout.low)


def over(array: Array, layout: Layout, offset: int = 0) -> Array:
    """Other elements in the same allocation, counted from the array's first."""
    view = view_of(array)
    whole, first = view.allocation(), view.ptr + offset
    if layout.size and not (
        whole.ptr <= first + layout.low and first + layout.high <= whole.ptr + whole.nbytes
    ):
        raise ValueError(f"shape {layout.shape} with strides {layout.strides} leaves its memory")
    return Array(view.part(offset, layout))


def behind(host: Any) -> Array | None:
    """A NumPy array as a device sees it, if it lies in pinned or managed memory of ours."""
    base = host
    while isinstance(base, np.ndarray):
        base = base.base
    if not isinstance(base, Array) or not host.size:
        return None
    return over(base, Layout(host.dtype, host.shape, host.strides), host.ctypes.data - base.ptr)


def described(description: Any, owner: object) -> Array:
    """The memory of a CUDA Array Interface. The CPU device's arrays offer one too."""
    if description.get("mask") is not None:
        raise NotImplementedError("Masked arrays are not supported")
    if selection.current().kind == "cuda":
        return asarray(SimpleNamespace(__cuda_array_interface__=description, owner=owner))
    found = interface.read(description)
    if (place := driver.locate_pointer(found.ptr)) is not None and place[1] == "device":
        raise TypeError("this array is on a GPU, and the program runs on nkcore's CPU device")
    return asarray(host_array(found.ptr, found.layout, found.readonly, owner))
