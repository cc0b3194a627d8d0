"""The kernels that compare two operands in one pass, and report the outcome to the host."""

import math
from typing import Any

from numpy import float32, int64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.closeness import judge
from nkcore.kernels.params import (
    ACTUAL,
    COUNT,
    EXPECTED,
    FLOAT,
    NOT_FIRST,
    VECTOR,
    Bits,
    Rule,
    Screen,
    Walk,
)
from nkcore.kernels.pattern import pattern_byte
from nkcore.kernels.tally import EMPTY, Tally, note, publish
from nkcore.kernels.walk import (
    ZERO,
    device_function,
    load,
    locate,
    loose_index,
    share,
    vector_offset,
)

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
def _float_close(a: uint64, b: uint64, rtol: float32, atol: float32) -> Any:
    x, y = op.as_float(a), op.as_float(b)
    return (abs(x - y) <= atol + op.float_product(rtol, abs(y))) & (abs(y) < _INFINITY)


@device_function
def _surely_close(
    rule: Rule, screen: Screen, a: tuple[uint64, uint64], b: tuple[uint64, uint64]
) -> Any:
    if not _differing(screen, a[0], b[0]) | _differing(screen, a[1], b[1]):
        return True
    if rule.a_kind == FLOAT:
        rtol, atol = float32(rule.rtol), float32(rule.atol)
        return (
            _float_close(a[0], b[0], rtol, atol)
            & _float_close(a[0] >> 32, b[0] >> 32, rtol, atol)
            & _float_close(a[1], b[1], rtol, atol)
            & _float_close(a[1] >> 32, b[1] >> 32, rtol, atol)
        )
    if screen.slack:
        return not _distant(screen, a[0], b[0]) | _distant(screen, a[1], b[1])
    return False


@device_function
def _next_doubtful(
    walk: Walk, rule: Rule, screen: Screen, repeated: Bits, offset: int, end: int, step: int
) -> int:
    """The hot loop, apart from the rest so that it has the registers to itself."""
    while offset < end:
        a = op.load_vector(walk.a + offset)
        b = op.load_vector(walk.b + offset) if walk.b else (repeated.low, repeated.high)
        if not _surely_close(rule, screen, a, b):
            break
        offset += step
    return offset


@device_function
def _check(
    tally: Tally, walk: Walk, rule: Rule, scalar: Bits, index: int, a_at: int, b_at: int
) -> Tally:
    b = load(b_at, walk.b_size) if walk.b else (scalar.low, scalar.high)
    close, error, scale = judge(rule, walk.a_size, load(a_at, walk.a_size), walk.b_size, b)
    return tally if close else note(tally, walk.origin + index, error, scale)


def compare(
    walk: Walk, rule: Rule, screen: Screen, scalar: Bits, repeated: Bits, totals: int
) -> None:
    """Compare `a` with `b` or, where `walk.b` is null, with `scalar`.

    There are vectors only if the dtypes are the same. `repeated` is then a vector of the scalar.
    """
    tally = EMPTY
    vector, stop, step = share(walk, walk.vectors)
    offset, end = vector_offset(walk, vector), vector_offset(walk, stop)
    while True:
        offset = _next_doubtful(walk, rule, screen, repeated, offset, end, step * VECTOR)
        if offset >= end:
            break
        index = walk.head + ((offset - vector_offset(walk, 0)) >> 4) * walk.per_vector
        at = offset
        while at < offset + VECTOR:
            tally = _check(tally, walk, rule, scalar, index, walk.a + at, walk.b + at)
            at += walk.a_size
            index += 1
        offset += step * VECTOR
    number, stop, step = share(walk, walk.loose)
    while number < stop:
        index = loose_index(walk, number)
        a_at, b_at = locate(walk, index)
        tally = _check(tally, walk, rule, scalar, index, a_at, b_at)
        number += step
    publish(tally, totals)


def report(walk: Walk, pattern: int, key: uint64, last: int, totals: int, outcome: int) -> None:
    """One thread, after each pass: note the first mismatch's values while they are still there.

    After the last pass it moves the totals to the host and zeroes them for the next comparison.
    `pattern` is negative unless the pass verified one.
    """
    index: Any = int64(~op.load_64(totals + 8 * NOT_FIRST)) - walk.origin
    if op.load_64(totals + 8 * COUNT) and index >= 0:
        a_at, b_at = locate(walk, index)
        low, high = load(a_at, walk.a_size)
        op.store_vector(outcome + 8 * ACTUAL, low, high)
        if pattern >= 0:
            op.store_64(outcome + 8 * EXPECTED, pattern_byte(pattern, key, walk.origin + index))
        elif walk.b:
            low, high = load(b_at, walk.b_size)
            op.store_vector(outcome + 8 * EXPECTED, low, high)
    if last:
        for offset in range(0, 8 * ACTUAL, 16):
            low, high = op.load_vector(totals + offset)
            op.store_vector(outcome + offset, low, high)
            op.store_vector(totals + offset, ZERO, ZERO)
