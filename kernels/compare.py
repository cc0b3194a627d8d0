"""The kernel that compares two operands in one pass, and reports the outcome to the host."""

import math

from numba import cuda
from numpy import float32, float64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.closeness import judge
from nkcore.kernels.elements import gather, load
from nkcore.kernels.long_runs import close_prefix, same_prefix
from nkcore.kernels.params import ACTUAL, EXPECTED, FLOAT, Bits, Line, Report, Rule, Screen, Walk
from nkcore.kernels.tally import EMPTY, Tally, end_pass, first_mismatch, note, publish
from nkcore.kernels.walk import device_function, locate_row, runs, tile

_INFINITY = float32(math.inf)


@device_function
def _differing(screen: Screen, a: uint64, b: uint64) -> uint64:
    """Zero if the words hold the same numbers and none of them is a NaN that matters."""
    return (a ^ b) | (((a & ~screen.top) + screen.nan_bias) & screen.top)


@device_function
def _distant(screen: Screen, a: uint64, b: uint64) -> uint64:
    """Zero if each pair of integers is within the slack, which is under an eighth of the range."""
    top, slack = screen.top, screen.slack
    difference = ((a | top) - (b & ~top)) ^ ((a ^ ~b) & top)
    shifted = ((difference & ~top) + slack) ^ (difference & top)  # Within 0..2 * slack if close.
    beyond = ((shifted & ~top) + (~top - slack - slack)) | shifted
    a ^= screen.sign_flip
    b ^= screen.sign_flip
    wrapped = (a ^ b) & ~(a ^ a << 1)  # Near only by way of the ends of the range.
    return (beyond | wrapped) & top


@device_function
def _check_float(tally: Tally, rule: Rule, index: int, a: uint64, b: uint64) -> Tally:
    """`judge` for two float32, short enough to keep up with the memory when all of them differ."""
    x, y = op.as_float(a), op.as_float(b)
    tolerance = float32(rule.atol) + op.float_product(float32(rule.rtol), abs(y))
    if (abs(x - y) <= tolerance) & (abs(y) < _INFINITY):
        return tally
    if (x == y) | ((rule.equal_nan != 0) & (x != x) & (y != y)):
        return tally
    return note(tally, index, abs(float64(x) - float64(y)), abs(float64(y)))


@device_function
def _check_vectors(
    tally: Tally,
    line: Line,
    rule: Rule,
    screen: Screen,
    repeated: Bits,
    row: tuple[int, int, int],
    at: int,
    last: int,
    step: int,
) -> tuple[Tally, int]:
    """The hot loop. It stops after `last`, or at a vector that needs `judge`."""
    a, b, index = row
    if line.b_stride == line.a_stride and at < last:
        offset, nbytes = at * line.a_size, (last - at) * line.a_size
        same = same_prefix(a + offset, b + offset, nbytes, screen.top, screen.nan_bias)
        if rule.a_kind == FLOAT:
            rtol, atol = float32(rule.rtol), float32(rule.atol)
            same += close_prefix(a + offset + same, b + offset + same, nbytes - same, rtol, atol)
        at += same >> line.a_size_log2
    while at <= last:
        x = op.load_vector(a + at * line.a_stride)
        y = repeated.low, repeated.high
        if b:
            y = gather(b + at * line.b_stride, line.b_stride, line.b_size)
        if _differing(screen, x[0], y[0]) | _differing(screen, x[1], y[1]):
            if rule.a_kind == FLOAT:
                stride = line.index_stride
                first = index + at * stride
                tally = _check_float(tally, rule, first, x[0], y[0])
                tally = _check_float(tally, rule, first + stride, x[0] >> 32, y[0] >> 32)
                tally = _check_float(tally, rule, first + 2 * stride, x[1], y[1])
                tally = _check_float(tally, rule, first + 3 * stride, x[1] >> 32, y[1] >> 32)
            elif not screen.slack or _distant(screen, x[0], y[0]) | _distant(screen, x[1], y[1]):
                break
        at += step
    return tally, at


# With an empty cache, other processes compile these. Their annotations must be exact.
SLOW_TO_COMPILE = judge, _check_vectors, publish, first_mismatch


def compare(
    walk: Walk, rule: Rule, screen: Screen, scalar: Bits, repeated: Bits, report: Report
) -> None:
    """Compare `a` with `b` or, where `walk.b` is null, with `scalar`.

    There are vectors only if the dtypes are the same. `repeated` is then a vector of the scalar.
    """
    tally, line = EMPTY, walk.line
    row, rows_end, start, end = tile(walk.tiling, line)
    while row < rows_end:
        a, b, index = locate_row(walk.axes, row, walk.a, walk.b)
        index += walk.origin
        at, stop, step = runs(line, a, start, end)
        while at < stop:
            if at >= 0:
                last = min(stop - 1, line.last_whole)
                tally, at = _check_vectors(
                    tally, line, rule, screen, repeated, (a, b, index), at, last, step
                )
            position = max(at, 0)
            while position < min(at + line.per_run, stop):
                x, y = load(a + position * line.a_stride, line.a_size), (scalar.low, scalar.high)
                if b:
                    y = load(b + position * line.b_stride, line.b_size)
                close, error, scale = judge(rule, line.a_size, x, line.b_size, y)
                if not close:
                    tally = note(tally, index + position * line.index_stride, error, scale)
                position += 1
            at += step
        row += cuda.blockDim.y
    if publish(tally, report.totals):
        # The values are noted now, because later work may overwrite them.
        index, a, b = first_mismatch(walk.axes, walk.origin, report.totals)
        if index >= 0:
            x = load(walk.a + a, line.a_size)
            op.store_vector(report.outcome + 8 * ACTUAL, x[0], x[1])
            if walk.b:
                y = load(walk.b + b, line.b_size)
                op.store_vector(report.outcome + 8 * EXPECTED, y[0], y[1])
        end_pass(report, walk.is_last)
