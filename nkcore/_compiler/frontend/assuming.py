"""Puts assumptions into the parameters that a kernel's body is called with, for LLVM to use."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from nkcore._compiler.assumptions import INTEGER_BITS, SIZE_BITS, Assumptions

# Where Numba's ABI has them among an array's parameters. The strides follow the shape.
_SIZE, _ITEMSIZE, DATA, _SHAPE = 2, 3, 4, 5

_i64 = ir.IntType(64)


def array_starts(compiled: Any) -> list[tuple[int, Any]]:
    """The position of each array's first parameter, and its type."""
    return [(at, kind) for at, kind in _starts(compiled) if isinstance(kind, types.Array)]


def _integers(compiled: Any) -> list[int]:
    """The positions of those that `assumptions.is_integer` picks."""
    whole = ((at, kind) for at, kind in _starts(compiled) if isinstance(kind, types.Integer))
    return [at for at, kind in whole if kind.signed and kind.bitwidth > INTEGER_BITS]


def _starts(compiled: Any) -> Iterator[tuple[int, Any]]:
    at = 0
    for kind in _flattened(compiled.fndesc.argtypes):
        yield at, kind
        at += len(compiled.target_context.get_arg_packer([kind]).argument_types)


def _flattened(kinds: Any) -> Iterator[Any]:
    for kind in kinds:
        yield from _flattened(kind) if isinstance(kind, types.BaseTuple) else [kind]


def parameters(
    builder: Any, compiled: Any, given: Sequence[Any], assumed: Assumptions
) -> list[Any]:
    values, context = list(given), compiled.target_context

    def mask(at: int, bits: int) -> None:
        values[at] = builder.and_(values[at], values[at].type((1 << bits) - 1))

    def shorten(at: int, known: int | None) -> None:
        if known is not None:
            values[at] = _i64(known)
        elif assumed.is_short:
            mask(at, SIZE_BITS)

    integers = _integers(compiled)
    for number in assumed.sizelike:
        mask(integers[number], INTEGER_BITS)
    arrays = array_starts(compiled), assumed.shapes, assumed.strides
    for (at, kind), shape, strides in zip(*arrays, strict=True):
        values[at + _ITEMSIZE] = _i64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
            shorten(at + _SHAPE + axis, extent)
            if stride is not None:
                values[at + _SHAPE + kind.ndim + axis] = _i64(stride)
        known = [extent for extent in shape if extent is not None]
        if kind.ndim == 1:
            values[at + _SIZE] = values[at + _SHAPE]
        else:
            shorten(at + _SIZE, math.prod(known) if len(known) == kind.ndim else None)
    return values
