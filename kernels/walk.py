"""Device functions that share out a `Walk`. Every built-in kernel has the same two loops:

row, rows_end, start, end = tile(walk.tiling, walk.line)
while row < rows_end:
    a, b, index = locate_row(walk.axes, row, walk.a, walk.b)
    at, stop, step = runs(walk.line, a, start, end)
    while at < stop:
        ...  # one vector if `0 <= at <= walk.line.last_whole`, else element by element
        at += step
    row += cuda.blockDim.y
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import cuda
from numpy import uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import Axes, Line, Tiling

F = TypeVar("F", bound=Callable[..., Any])

# Numba turns a mix of signed and unsigned 64-bit integers into floats, so bits stay unsigned.
ZERO, ONE, BYTE = uint64(0), uint64(1), uint64(0xFF)


def device_function(function: F) -> F:
    compiled: F = cuda.jit(device=True)(function)
    return compiled


@device_function
def tile(tiling: Tiling, line: Line) -> tuple[int, int, int, int]:
    """This thread's first row and the end of its rows, then the same for positions in a row."""
    band = op.quotient(cuda.blockIdx.x, tiling.across)
    top, left = band * tiling.height, (cuda.blockIdx.x - band * tiling.across) * tiling.width
    rows_end = min(top + tiling.height, tiling.rows)
    return (
        top + cuda.threadIdx.y,
        rows_end,
        left + cuda.threadIdx.x * line.per_run,
        left + tiling.width,
    )


@device_function
def locate_row(axes: Axes, row: int, a: int, b: int) -> tuple[int, int, int]:
    """The addresses of a row's first element in `a` and in `b`, and its index in the pass."""
    index, axis = 0, axes.last_row_axis
    while axis:
        outer = op.quotient(row, axes.shape[axis])
        position = row - outer * axes.shape[axis]
        a += position * axes.a_strides[axis]
        b += position * axes.b_strides[axis]
        index += position * axes.index_strides[axis]
        row = outer
        axis -= 1
    return (
        a + row * axes.a_strides[0],
        b + row * axes.b_strides[0],
        index + row * axes.index_strides[0],
    )


@device_function
def runs(line: Line, a: int, start: int, end: int) -> tuple[int, int, int]:
    """`(start, stop, step)` for this thread's runs, moved back so that they are aligned in `a`."""
    lead = (a & line.alignment_mask) >> line.a_size_log2
    return start - lead, min(end - lead, line.extent), cuda.blockDim.x * line.per_run
