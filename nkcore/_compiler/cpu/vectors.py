"""`cuda.float32x4` and its kin, as named tuples."""

import functools
import re
from collections import namedtuple
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

_NAME = re.compile(r"(u?int\d+|float\d+)x([1-4])")


def _parts(kind: Any) -> list[Any]:
    return list(kind) if isinstance(kind, types.NamedUniTuple) else [kind]


@functools.cache
def constructor(name: str) -> Any:
    """It takes numbers and shorter vectors. `None` if no vector has this name."""
    if not (match := _NAME.fullmatch(name)):
        return None
    element, count = getattr(types, match[1]), int(match[2])
    fields = namedtuple(name, list("xyzw"[:count]))  # type: ignore[misc]
    vector = types.NamedUniTuple(element, count, fields)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = []
        given = cgutils.unpack_tuple(builder, values[0])
        for kind, value in zip(signature.args[0], given, strict=True):
            is_vector = isinstance(kind, types.NamedUniTuple)
            items = cgutils.unpack_tuple(builder, value) if is_vector else [value]
            numbers += [context.cast(builder, item, _parts(kind)[0], element) for item in items]
        return context.make_tuple(builder, vector, numbers)

    def typer(context: Any, *given: Any) -> tuple[Any, Any]:
        parts = [part for kind in given for part in _parts(kind)]
        if len(parts) != count or not all(isinstance(part, types.Number) for part in parts):
            raise TypingError(f"cuda.{name} takes {count} numbers, not {given}")
        return vector(types.StarArgTuple.from_types(given)), codegen

    typer.__name__ = name
    return intrinsic(typer)
