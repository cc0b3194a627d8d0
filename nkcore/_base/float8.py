"""How each 8-bit float of `ml_dtypes` spends its bits."""

import functools
from typing import Any, NamedTuple

import numpy as np


class Float8Format(NamedTuple):
    """The last four fields are bit patterns."""

    mantissa: int  # bits
    min_exponent: int  # of a normal number
    has_zero: bool  # and subnormal numbers
    sign: int  # 0 if there are no negative numbers
    largest: int
    overflow: int  # infinity, or else NaN
    nan: int  # In the `fnuz` formats it stands where -0 would.

    @property
    def has_infinity(self) -> bool:
        return self.overflow != self.nan


@functools.cache
def format_of(name: str) -> Float8Format:
    import ml_dtypes

    kind, finfo = getattr(ml_dtypes, name), vars(ml_dtypes)["finfo"]
    limits: Any = finfo(kind)
    samples = np.array([0, -1, limits.max, np.inf, np.nan], np.float32).astype(kind)
    zero, minus_one = samples[:2].astype(np.float32).tolist()
    patterns = samples[2:].view(np.uint8).tolist()
    sign = 0x80 if minus_one < 0 else 0
    return Float8Format(int(limits.nmant), int(limits.minexp), zero == 0, sign, *patterns)
