"""The type of a variable that is a 16-bit float on one path and another number on the next."""

import contextlib
from typing import Any

from numba import types

from nkcore._compiler.frontend.patching import patched


def is_16_bit_float(kind: Any) -> bool:
    return isinstance(kind, types.Number) and kind.name.endswith("float16")


def as_in_numpy(typing: Any) -> contextlib.AbstractContextManager[None]:
    """Numba has no rule for these, and numba-cuda's for bfloat16 calls itself without end."""
    theirs = typing.unify_pairs

    def unify(first: Any, second: Any) -> Any:
        for short, other in ((first, second), (second, first)):
            is_number = isinstance(other, (types.Number, types.Boolean))
            if is_16_bit_float(short) and is_number and other != short:
                fits = getattr(other, "bitwidth", 1) <= 8
                return short if fits else unify(types.float32, _widened(other))
        return theirs(first, second)

    return patched(typing, unify_pairs=unify)


def _widened(kind: Any) -> Any:
    return types.float32 if is_16_bit_float(kind) else kind
