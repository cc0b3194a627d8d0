"""Counting mismatches: in registers for each thread, then in four words for the whole grid."""

from numpy import uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import COUNT, MAX_ABS, MAX_REL, NOT_FIRST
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
def _raise_to(address: int, word: uint64) -> None:
    if word > op.load_64(address):
        op.atomic_max(address, word)


@device_function
def publish(tally: Tally, totals: int) -> None:
    count, not_first, max_abs, max_rel = tally
    if count:
        op.atomic_add(totals + 8 * COUNT, count)
        _raise_to(totals + 8 * NOT_FIRST, not_first)
        _raise_to(totals + 8 * MAX_ABS, max_abs)
        _raise_to(totals + 8 * MAX_REL, max_rel)
