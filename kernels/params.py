"""The parameters of the built-in kernels, shared with the host. This module needs no Numba.

Kernels take addresses and scalars, and treat the element type as a run-time switch, so that six
of them serve every dtype and layout and can all be loaded before the first latch.
"""

from typing import NamedTuple

from numpy import uint64

VECTOR = 16
MAX_AXES = 6

PerAxis = tuple[int, int, int, int, int, int]

# Kinds of element. The last three are also precisions.
BOOL, SIGNED, UNSIGNED, BFLOAT, COMPLEX, COMPLEX_DOUBLE, HALF, FLOAT, DOUBLE = range(9)
# An 8-bit float's kind is larger than those: each of its bytes is one fact about the format.
F8_MANTISSA, F8_BIAS, F8_SIGN, F8_LARGEST, F8_INFINITY, F8_NAN, F8_LACKS_ZERO = range(0, 56, 8)

# Kinds of pattern.
HASH, RAMP = range(2)

# A latch's cell, in 64-bit words.
RELEASED, TIMED_OUT = range(2)

# A comparison's running totals, in 64-bit words. Each starts from zero.
COUNT, NOT_FIRST, MAX_ABS, MAX_REL, BLOCKS_DONE, TOTALS_WORDS = range(6)
# Its outcome has the first four, then two elements. `COUNT` is one more, and is stored last.
ACTUAL, EXPECTED, OUTCOME_WORDS = 4, 6, 8


class Line(NamedTuple):
    """The innermost axis, which is cut into runs of `per_run` elements."""

    extent: int
    a_size: int
    b_size: int
    a_stride: int
    b_stride: int
    index_stride: int
    per_run: int
    last_whole: int  # Runs that start from 0 to here are aligned vectors of `a`; -1 if none are.
    alignment_mask: int
    a_size_log2: int


class Tiling(NamedTuple):
    """Each block takes `height` rows of `width` positions, and `across` blocks span a row."""

    across: int
    width: int
    height: int
    rows: int


class Axes(NamedTuple):
    """The axes that number the rows, outermost first; padding; and last, the line's."""

    last_row_axis: int
    shape: PerAxis
    a_strides: PerAxis
    b_strides: PerAxis
    index_strides: PerAxis  # An element's index counts in C order, whatever the walk's order.


class Walk(NamedTuple):
    """A pass over the elements of one or two operands, `a` and `b`, in step."""

    a: int
    b: int
    origin: int  # the index of this pass's first element in the whole array
    is_last: int
    line: Line
    tiling: Tiling
    axes: Axes


class Report(NamedTuple):
    """The addresses of a comparison's words: on the device, and in pinned memory."""

    totals: int
    outcome: int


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
