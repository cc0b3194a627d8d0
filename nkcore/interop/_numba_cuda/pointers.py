"""Memory by its address: kernels that take pointers, and the driver's copies of bytes.

Each address becomes an array again, so it is ordered, kept alive and checked as one.
"""

import operator
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.np import numpy_support

from nkcore._array.array import Array
from nkcore._array.creation import asarray
from nkcore._base import DType, Layout
from nkcore._memory.view import view_of
from nkcore._ops.fill import fill
from nkcore.interop._numba_cuda import placing, streams
from nkcore.interop._numba_cuda.arrays import DeviceNDArray, DevicePointer, on_device
from nkcore.interop._numba_cuda.errors import not_served, translating


def among(signatures: list[Any]) -> dict[int, DType]:
    """What a kernel's parameters point at, by their positions."""
    kinds = signatures[0].args if len(signatures) == 1 else ()
    return {
        position: numpy_support.as_dtype(kind.dtype)
        for position, kind in enumerate(kinds)
        if isinstance(kind, types.CPointer) and isinstance(kind.dtype, (types.Number, types.Record))
    }


def as_arrays(kinds: Any, positions: Any) -> tuple[Any, ...]:
    return tuple(kind.dtype[::1] if at in positions else kind for at, kind in enumerate(kinds))


def caller_of(helper: Any, positions: Any) -> FunctionType:
    """A kernel that takes arrays at these positions, and passes their addresses on."""
    code, names = helper.py_func.__code__, {"__name__": __name__, "__helper": helper}
    parameters = code.co_varnames[: code.co_argcount]
    passed = (f"{name}.ctypes" if at in positions else name for at, name in enumerate(parameters))
    exec(f"def caller({', '.join(parameters)}): __helper({', '.join(passed)})", names)
    place = {"co_filename": code.co_filename, "co_firstlineno": code.co_firstlineno}
    return FunctionType(names["caller"].__code__.replace(co_name=code.co_name, **place), names)


def array_at(address: Any, dtype: DType) -> Array:
    """From there to the end of its allocation."""
    if not (address := operator.index(address)):
        return placing.allocate(Layout(dtype, (0,)))
    byte = {"version": 3, "typestr": "|u1", "shape": (1,), "data": (address, False)}
    whole = view_of(first := placing.described(byte, None)).allocation()
    if whole.is_foreign:  # Its end is unknown, and the optimiser and the checks go by that.
        raise not_served("a pointer to another library's memory", "pass the array")
    count = (whole.ptr + whole.nbytes - address) // dtype.itemsize
    return placing.over(first, Layout(dtype, (count,)))


def _on_device(memory: Any, size: int) -> DeviceNDArray:
    owner = memory.owner if isinstance(memory, DevicePointer) else on_device(memory)
    return DeviceNDArray.of(placing.over(asarray(owner), placing.layout_of(size, np.uint8)))


def _on_host(buffer: Any, size: int) -> Any:
    if isinstance(buffer, int):
        raise not_served("a copy to or from an address on the host", "pass the array")
    return np.ndarray(size, np.uint8, buffer)


def host_to_device(dst: Any, src: Any, size: int, stream: Any = 0) -> None:
    _on_device(dst, size).copy_to_device(_on_host(src, size), stream)


def device_to_host(dst: Any, src: Any, size: int, stream: Any = 0) -> None:
    _on_device(src, size).copy_to_host(_on_host(dst, size), stream)


def device_to_device(dst: Any, src: Any, size: int, stream: Any = 0) -> None:
    _on_device(dst, size).copy_to_device(_on_device(src, size), stream)


@translating
def device_memset(dst: Any, val: int, size: int, stream: Any = 0) -> None:
    inner = streams.given_or_default(stream).ready()
    fill(_on_device(dst, size), np.uint8(val & 0xFF), stream=inner)
    if placing.host_sees_work and not stream:
        inner.synchronize()


def device_memory_size(devmem: Any) -> int:
    return int(devmem.size if isinstance(devmem, DevicePointer) else devmem.alloc_size)
