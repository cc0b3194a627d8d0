"""Counting mismatches: in each thread, in each warp, for the whole grid, and then for the host."""

from typing import Any

from numba import cuda
from numpy import int64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import (
    BLOCKS_DONE,
    COUNT,
    MAX_ABS,
    MAX_AXES,
    MAX_REL,
    NOT_FIRST,
    Axes,
    Report,
)
from nkcore.kernels.walk import ONE, ZERO, device_function

# Count, complement of the first index, and the bits of the two largest errors. The bits of
# numbers that are not negative sort as the numbers do, with NaN above all.
Tally = tuple[uint64, uint64, uint64, uint64]

EMPTY = (ZERO, ZERO, ZERO, ZERO)
_MAGNITUDE = uint64((1 << 63) - 1)


@device_function
def note(tally: Tally, index: int, error: float, scale: float) -> Tally:
    count, not_first, max_abs, max_rel = tally
    if not error < op.as_double(max_rel) * scale * 0.999:  # Dividing is slow; rule most out.
        max_rel = max(max_rel, op.as_word(error / scale) & _MAGNITUDE)
    max_abs = max(max_abs, op.as_word(error) & _MAGNITUDE)
    return count + ONE, max(not_first, ~uint64(index)), max_abs, max_rel


@device_function
def publish(tally: Tally, totals: int) -> bool:
    """Every thread calls this. It is true for one of them, once all the others have published."""
    count, not_first, max_abs, max_rel = tally
    thread = cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
    if op.any_in_warp(count != ZERO):
        distance = 16
        while distance:
            count += op.from_lane_above(count, distance)
            not_first = max(not_first, op.from_lane_above(not_first, distance))
            max_abs = max(max_abs, op.from_lane_above(max_abs, distance))
            max_rel = max(max_rel, op.from_lane_above(max_rel, distance))
            distance >>= 1
        if not thread & 31:
            op.atomic_add(totals + 8 * COUNT, count)
            op.atomic_max(totals + 8 * NOT_FIRST, not_first)
            op.atomic_max(totals + 8 * MAX_ABS, max_abs)
            op.atomic_max(totals + 8 * MAX_REL, max_rel)
    op.wait_for_block()
    is_last: bool = thread == 0 and op.take_ticket(totals + 8 * BLOCKS_DONE) == cuda.gridDim.x - 1
    return is_last


@device_function
def first_mismatch(axes: Axes, origin: int, totals: int) -> tuple[int, int, int]:
    """Its index in this pass, negative if it is in no pass or an earlier one; and its offsets."""
    index: Any = int64(~op.load_64(totals + 8 * NOT_FIRST)) - origin
    a = b = axis = 0
    while index >= 0 and axis < MAX_AXES:
        steps = op.quotient(index, axes.index_strides[axis])
        position = steps - op.quotient(steps, axes.shape[axis]) * axes.shape[axis]
        a += position * axes.a_strides[axis]
        b += position * axes.b_strides[axis]
        axis += 1
    return index, a, b


@device_function
def end_pass(report: Report, is_last: int) -> None:
    """After the last pass, move the totals to the host and leave zeros for the next comparison."""
    totals, outcome = report
    op.store_64(totals + 8 * BLOCKS_DONE, ZERO)
    if not is_last:
        return
    count, not_first = op.load_vector(totals + 8 * COUNT)
    if not count:
        op.store_release(outcome + 8 * COUNT, ONE)
        return
    max_abs, max_rel = op.load_vector(totals + 8 * MAX_ABS)
    op.store_64(outcome + 8 * NOT_FIRST, not_first)
    op.store_vector(outcome + 8 * MAX_ABS, max_abs, max_rel)
    op.store_vector(totals + 8 * COUNT, ZERO, ZERO)
    op.store_vector(totals + 8 * MAX_ABS, ZERO, ZERO)
    op.store_release(outcome + 8 * COUNT, count + ONE)
