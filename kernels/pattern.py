"""The kernels that write a pattern of bytes and check it."""

from numpy import float64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import RAMP, VECTOR, Walk
from nkcore.kernels.tally import EMPTY, Tally, note, publish
from nkcore.kernels.walk import BYTE, device_function, locate, loose_index, share, vector_offset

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
def pattern_byte(kind: int, key: uint64, index: int) -> uint64:
    return _word(kind, key, index >> 3) >> 8 * (index & 7) & BYTE


@device_function
def _vector(kind: int, key: uint64, index: int) -> tuple[uint64, uint64]:
    number, shift = index >> 3, 8 * (index & 7)
    low, high = _word(kind, key, number), _word(kind, key, number + 1)
    if shift:
        beyond = _word(kind, key, number + 2)
        return low >> shift | high << 64 - shift, high >> shift | beyond << 64 - shift
    return low, high


def fill_pattern(walk: Walk, kind: int, key: uint64) -> None:
    vector, stop, step = share(walk, walk.vectors)
    while vector < stop:
        offset = vector_offset(walk, vector)
        low, high = _vector(kind, key, offset)
        op.store_vector(walk.a + offset, low, high)
        vector += step
    number, stop, step = share(walk, walk.loose)
    while number < stop:
        index = loose_index(walk, number)
        op.store_8(locate(walk, index)[0], pattern_byte(kind, key, walk.origin + index))
        number += step


@device_function
def _check_byte(tally: Tally, index: int, actual: uint64, expected: uint64) -> Tally:
    if actual == expected:
        return tally
    return note(tally, index, abs(float64(actual) - float64(expected)), float64(expected))


def verify_pattern(walk: Walk, kind: int, key: uint64, totals: int) -> None:
    tally = EMPTY
    vector, stop, step = share(walk, walk.vectors)
    while vector < stop:
        offset = vector_offset(walk, vector)
        low, high = op.load_vector(walk.a + offset)
        wanted_low, wanted_high = _vector(kind, key, offset)
        if (low ^ wanted_low) | (high ^ wanted_high):
            end = offset + VECTOR
            while offset < end:
                tally = _check_byte(tally, offset, low & BYTE, wanted_low & BYTE)
                low, high = low >> 8 | high << 56, high >> 8
                wanted_low, wanted_high = wanted_low >> 8 | wanted_high << 56, wanted_high >> 8
                offset += 1
        vector += step
    number, stop, step = share(walk, walk.loose)
    while number < stop:
        index = loose_index(walk, number)
        actual = op.load_8(locate(walk, index)[0])
        index += walk.origin
        tally = _check_byte(tally, index, actual, pattern_byte(kind, key, index))
        number += step
    publish(tally, totals)
