"""States for `numba.cuda.random`, worked out with NumPy, so that nothing is compiled.

State `i` is the seed's, moved on by `i` jumps of 2**64 steps. The generator is linear over bits, so
a jump is a 128 by 128 bit matrix, and each squaring of it doubles the number of known states.
"""

import functools
from typing import Any

import numpy as np

from nkcore._array.array import Array
from nkcore._array.creation import DeviceLike, to_device
from nkcore._base import HostArray, as_int

STATE = np.dtype([("s0", np.uint64), ("s1", np.uint64)], align=True)

_WORD = (1 << 64) - 1
_WORDS = np.dtype("<u8")


def random_states(n: int, seed: int, *, device: DeviceLike = None, stream: Any = None) -> Array:
    """`n` xoroshiro128+ states, equal to Numba's `create_xoroshiro128p_states(n, seed)`."""
    n, seed = as_int(n, "n"), as_int(seed, "seed")
    if n < 0:
        raise ValueError(f"n must be zero or more, not {n}")
    if not -(1 << 63) <= seed <= _WORD:
        raise ValueError(f"the seed must fit in 64 bits, and {seed} does not")
    states = np.empty((n, 2), _WORDS)
    states[:1] = _split_mix(seed)
    known = 1
    while known < n:
        count = min(known, n - known)
        states[known : known + count] = _times(_jumps(known.bit_length() - 1), states[:count])
        known += count
    return to_device(states.astype(np.uint64).view(STATE).reshape(n), device=device, stream=stream)


def _split_mix(seed: int) -> int:
    word = (seed + 0x9E3779B97F4A7C15) & _WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = (word ^ word >> shift) * factor & _WORD
    return word ^ word >> 31


def _times(matrix: HostArray, states: HostArray) -> HostArray:
    """Row `i` of the matrix is what becomes of bit `i`. Each byte of a state is one look-up."""
    tables = np.zeros((16, 256, 2), _WORDS)
    for bit in range(8):
        tables[:, 1 << bit : 2 << bit] = tables[:, : 1 << bit] ^ matrix[bit::8, None]
    result = np.zeros_like(states)
    for table, column in zip(tables, states.view(np.uint8).T, strict=True):
        result ^= table.take(column, axis=0)
    return result


@functools.cache
def _jumps(doublings: int) -> HostArray:
    """The matrix of `2 ** doublings` jumps."""
    if doublings:
        return _times(_jumps(doublings - 1), _jumps(doublings - 1))
    low, high = np.packbits(np.eye(128, dtype=np.uint8), 1, "little").view(_WORDS).T
    high = high ^ low
    step = (low << 55 | low >> 9) ^ high ^ high << 14, high << 36 | high >> 28
    matrix: HostArray = np.stack(step, axis=1).astype(_WORDS)
    for _ in range(64):
        matrix = _times(matrix, matrix)
    return matrix
