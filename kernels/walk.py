"""Device functions that share out a `Walk` and move elements of any size and alignment."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import cuda
from numpy import int64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import MAX_AXES, VECTOR, Walk

F = TypeVar("F", bound=Callable[..., Any])

# Numba turns a mix of signed and unsigned 64-bit integers into floats, so bits stay unsigned.
ZERO, ONE, BYTE = uint64(0), uint64(1), uint64(0xFF)


def device_function(function: F) -> F:
    compiled: F = cuda.jit(device=True)(function)
    return compiled


@device_function
def share(walk: Walk, count: int) -> tuple[int, int, int]:
    """This thread's `(start, stop, step)`: coalesced on a GPU, and one run on the CPU device."""
    begin = cuda.blockIdx.x * walk.chunk
    return begin + cuda.threadIdx.x, min(begin + walk.chunk, count), cuda.blockDim.x


@device_function
def vector_offset(walk: Walk, vector: int) -> int:
    return walk.head * walk.a_size + vector * VECTOR


@device_function
def loose_index(walk: Walk, number: int) -> int:
    return number if number < walk.head else number + walk.vectors * walk.per_vector


@device_function
def locate(walk: Walk, index: int) -> tuple[int, int]:
    """The addresses of an element in `a` and in `b`."""
    a, b = walk.a, walk.b
    for axis in range(MAX_AXES):
        if axis == walk.ndim - 1:
            return a + index * walk.a_strides[axis], b + index * walk.b_strides[axis]
        outer: Any = int64(uint64(index) // uint64(walk.shape[axis]))
        position = index - outer * walk.shape[axis]
        a += position * walk.a_strides[axis]
        b += position * walk.b_strides[axis]
        index = outer
    return a, b


@device_function
def load(address: int, size: int) -> tuple[uint64, uint64]:
    if address & (size - 1):
        low = high = ZERO
        while size:
            size -= 1
            high = high << 8 | low >> 56
            low = low << 8 | op.load_8(address + size)
        return low, high
    if size == 4:
        return op.load_32(address), ZERO
    if size == 1:
        return op.load_8(address), ZERO
    if size == 8:
        return op.load_64(address), ZERO
    if size == 2:
        return op.load_16(address), ZERO
    low, high = op.load_vector(address)
    return low, high


@device_function
def store(address: int, size: int, low: uint64, high: uint64) -> None:
    if address & (size - 1):
        end = address + size
        while address < end:
            op.store_8(address, low)
            low = low >> 8 | high << 56
            high >>= 8
            address += 1
    elif size == 4:
        op.store_32(address, low)
    elif size == 1:
        op.store_8(address, low)
    elif size == 8:
        op.store_64(address, low)
    elif size == 2:
        op.store_16(address, low)
    else:
        op.store_vector(address, low, high)
