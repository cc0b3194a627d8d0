"""The parameters of the built-in kernels, shared with the host. This module needs no Numba.

Kernels take addresses and scalars, and treat the element type as a run-time switch, so that seven
of them serve every dtype and layout and can all be loaded before the first latch.
"""

from typing import NamedTuple

from numpy import uint64

VECTOR = 16
MAX_AXES = 6

Axes = tuple[int, int, int, int, int, int]

# Kinds of element. The last three are also precisions.
BOOL, SIGNED, UNSIGNED, BFLOAT, COMPLEX, COMPLEX_DOUBLE, HALF, FLOAT, DOUBLE = range(9)

# Kinds of pattern.
HASH, RAMP = range(2)

# A latch's cell, in 64-bit words.
RELEASED, TIMED_OUT = range(2)

# A comparison's words. The first four accumulate, so each of them starts from zero.
COUNT, NOT_FIRST, MAX_ABS, MAX_REL, ACTUAL, EXPECTED, REPORT_WORDS = 0, 1, 2, 3, 4, 6, 8


class Walk(NamedTuple):
    """A pass over the elements of one or two operands, `a` and `b`, in step.

    Where they are contiguous, `vectors` aligned 16-byte vectors follow the first `head` elements.
    The `loose` elements outside those are found through the axes, which are innermost first.
    """

    a: int
    b: int
    a_size: int
    b_size: int
    chunk: int  # vectors, and loose elements, for each block
    head: int
    vectors: int
    per_vector: int
    loose: int
    origin: int  # this pass's first element, counted through the whole array
    ndim: int
    shape: Axes
    a_strides: Axes
    b_strides: Axes


class Bits(NamedTuple):
    """Up to 16 bytes, little-endian."""

    low: uint64
    high: uint64


class Rule(NamedTuple):
    """`numpy.isclose`, with the precisions that NumPy would work in."""

    a_kind: int
    b_kind: int
    exact: int  # compare as integers
    equal_nan: int
    difference_precision: int
    tolerance_precision: int
    rtol: float
    atol: float


class Screen(NamedTuple):
    """Masks, repeated for each number in a word, that clear whole vectors without decoding them."""

    top: uint64
    nan_bias: uint64  # carries into the top bit from a NaN's magnitude; zero if NaNs do not matter
    sign_flip: uint64  # maps signed integers onto unsigned ones, in order
    slack: uint64  # integers at most this far apart are close; zero if unused
