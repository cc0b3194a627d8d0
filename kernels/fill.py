"""The kernel that sets every element to one value."""

from numba import cuda
from numpy import uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.elements import store
from nkcore.kernels.long_runs import fill_past_cache
from nkcore.kernels.params import Bits, Walk
from nkcore.kernels.walk import device_function, locate_row, runs, tile

_BEYOND_CACHE = 32 << 20


@device_function
def _from_byte(value: Bits, offset: int) -> tuple[uint64, uint64]:
    low, high = (value.high, value.low) if offset & 8 else (value.low, value.high)
    shift = 8 * (offset & 7)
    return op.shifted_in(low, high, shift), op.shifted_in(high, low, shift)


def fill(walk: Walk, value: Bits) -> None:
    """`value` repeats along each row. The host walks misaligned elements as bytes, where it can."""
    line = walk.line
    row, rows_end, start, end = tile(walk.tiling, line)
    while row < rows_end:
        a = locate_row(walk.axes, row, walk.a, walk.b)[0]
        at, stop, step = runs(line, a, start, end)
        low, high = _from_byte(value, at * line.a_size)
        if line.extent * line.a_size >= _BEYOND_CACHE and 0 <= at <= line.last_whole:
            nbytes = (stop - at) * line.a_size
            at += fill_past_cache(a + at * line.a_size, nbytes, low, high) >> line.a_size_log2
        while at < stop:
            if 0 <= at <= line.last_whole:
                op.store_vector(a + at * line.a_stride, low, high)
            else:
                position = max(at, 0)
                while position < min(at + line.per_run, line.extent):
                    part = _from_byte(value, position * line.a_size)
                    store(a + position * line.a_stride, line.a_size, part[0], part[1])
                    position += 1
            at += step
        row += cuda.blockDim.y
