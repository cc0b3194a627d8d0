"""The kernel that copies between any two layouts that do not overlap."""

from numba import cuda

from nkcore.kernels import primitives as op
from nkcore.kernels.elements import gather, load, store
from nkcore.kernels.params import Walk
from nkcore.kernels.walk import locate_row, runs, tile


def strided_copy(walk: Walk) -> None:
    """Copy `b` to `a`. The host picks the widest unit, up to 16 bytes, that both allow."""
    line = walk.line
    row, rows_end, start, end = tile(walk.tiling, line)
    while row < rows_end:
        a, b, _ = locate_row(walk.axes, row, walk.a, walk.b)
        at, stop, step = runs(line, a, start, end)
        while at < stop:
            if 0 <= at <= line.last_whole:
                low, high = gather(b + at * line.b_stride, line.b_stride, line.a_size)
                op.store_vector(a + at * line.a_stride, low, high)
            else:
                position = max(at, 0)
                while position < min(at + line.per_run, line.extent):
                    low, high = load(b + position * line.b_stride, line.a_size)
                    store(a + position * line.a_stride, line.a_size, low, high)
                    position += 1
            at += step
        row += cuda.blockDim.y
