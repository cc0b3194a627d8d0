"""The kernels that write a pattern of bytes and check it."""

from numba import cuda
from numpy import float64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import ACTUAL, EXPECTED, RAMP, Report, Walk
from nkcore.kernels.tally import EMPTY, end_pass, first_mismatch, note, publish
from nkcore.kernels.walk import BYTE, device_function, locate_row, runs, tile

_EACH_BYTE = uint64(0x0101010101010101)
_STEPS = uint64(0x0706050403020100)
_TOPS = uint64(0x8080808080808080)
_ODD_1, _ODD_2 = uint64(0x9E3779B97F4A7C15), uint64(0xD6E8FEB86659FD93)


@device_function
def _word(kind: int, key: uint64, number: int) -> uint64:
    """Bytes `8 * number` onwards."""
    if kind == RAMP:
        firsts = ((key + uint64(8 * number)) & BYTE) * _EACH_BYTE
        return ((firsts & ~_TOPS) + _STEPS) ^ (firsts & _TOPS)
    # Every step can be undone, so no word comes twice.
    mixed = (uint64(number) * _ODD_1) ^ key
    mixed = (mixed ^ mixed >> 32) * _ODD_2
    return mixed ^ mixed >> 32


@device_function
def _byte(kind: int, key: uint64, index: int) -> uint64:
    return _word(kind, key, index >> 3) >> 8 * (index & 7) & BYTE


@device_function
def _vector(kind: int, key: uint64, number: int, shift: int) -> tuple[uint64, uint64]:
    """From bit `shift` of a word. The shift is the same along a row, so callers find it once."""
    low, high = _word(kind, key, number), _word(kind, key, number + 1)
    if shift:
        beyond = _word(kind, key, number + 2)
        return low >> shift | high << 64 - shift, high >> shift | beyond << 64 - shift
    return low, high


def fill_pattern(walk: Walk, kind: int, key: uint64) -> None:
    line = walk.line
    row, rows_end, start, end = tile(walk.tiling, line)
    while row < rows_end:
        a, _, index = locate_row(walk.axes, row, walk.a, walk.b)
        index += walk.origin
        at, stop, step = runs(line, a, start, end)
        last, shift = min(stop - 1, line.last_whole), 8 * ((index + at) & 7)
        while at < stop:
            while 0 <= at <= last:
                low, high = _vector(kind, key, (index + at) >> 3, shift)
                op.store_vector(a + at, low, high)
                at += step
            position = max(at, 0)
            while position < min(at + line.per_run, stop):
                op.store_8(a + position * line.a_stride, _byte(kind, key, index + position))
                position += 1
            at += step
        row += cuda.blockDim.y


@device_function
def _next_doubtful(
    kind: int, key: uint64, a: int, index: int, at: int, last: int, step: int
) -> int:
    """The hot loop. One load for each thread would not keep the memory busy, so it makes two."""
    shift = 8 * ((index + at) & 7)
    while at <= last:
        other = at + step if at + step <= last else at
        first, second = op.load_vector(a + at), op.load_vector(a + other)
        low, high = _vector(kind, key, (index + at) >> 3, shift)
        differing = (first[0] ^ low) | (first[1] ^ high)
        low, high = _vector(kind, key, (index + other) >> 3, shift)
        if differing | (second[0] ^ low) | (second[1] ^ high):
            return at if differing else other
        at = other + step
    return at


def verify_pattern(walk: Walk, kind: int, key: uint64, report: Report) -> None:
    tally, line = EMPTY, walk.line
    row, rows_end, start, end = tile(walk.tiling, line)
    while row < rows_end:
        a, _, index = locate_row(walk.axes, row, walk.a, walk.b)
        index += walk.origin
        at, stop, step = runs(line, a, start, end)
        while at < stop:
            if at >= 0:
                at = _next_doubtful(kind, key, a, index, at, min(stop - 1, line.last_whole), step)
            position = max(at, 0)
            while position < min(at + line.per_run, stop):
                actual = float64(op.load_8(a + position * line.a_stride))
                wanted = float64(_byte(kind, key, index + position))
                if actual != wanted:
                    tally = note(tally, index + position, abs(actual - wanted), wanted)
                position += 1
            at += step
        row += cuda.blockDim.y
    if publish(tally, report.totals):
        index, a, _ = first_mismatch(walk.axes, walk.origin, report.totals)
        if index >= 0:
            op.store_64(report.outcome + 8 * ACTUAL, op.load_8(walk.a + a))
            op.store_64(report.outcome + 8 * EXPECTED, _byte(kind, key, walk.origin + index))
        end_pass(report, walk.is_last)
