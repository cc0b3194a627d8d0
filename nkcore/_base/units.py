"""Whole numbers and byte sizes, read from arguments and written for people."""

import operator
import re
from fractions import Fraction
from typing import Any

KiB, MiB = 1 << 10, 1 << 20

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def as_int(value: Any, what: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, not {value!r}")


def parse_bytes(size: int | str, what: str) -> int:
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise ValueError(f"{what} {size!r} is not a size such as 4096, '512MiB' or '2 GB'")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    nbytes = as_int(size, what)
    if nbytes < 0:
        raise ValueError(f"{what} cannot be negative, but is {nbytes}")
    return nbytes


def format_bytes(nbytes: int) -> str:
    if nbytes < KiB:
        return f"{nbytes} B"
    power = min((nbytes.bit_length() - 1) // 10, 6)
    return f"{nbytes / (1 << 10 * power):.1f} {'KMGTPE'[power - 1]}iB"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
