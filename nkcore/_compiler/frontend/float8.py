"""8-bit floats in kernels: a byte when it is loaded or stored, and a float32 for any other use.

The conversions are integer operations, the same on both targets, and round as `ml_dtypes` does.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import models, register_model

from nkcore._base.float8 import Float8Format, format_of
from nkcore._compiler.frontend.patching import patched

_i8, _i32, _f32 = ir.IntType(8), ir.IntType(32), ir.FloatType()
_INFINITY, _NAN = 0x7F800000, 0x7FC00000
_KEEP_THE_BYTE = (operator.setitem, "static_setitem")


class Float8(types.Number):  # type: ignore[misc]
    bitwidth = 8

    def cast_python_value(self, value: Any) -> Any:
        return np.dtype(self.name).type(value)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        conversion = context.can_convert(types.float32, other)
        return conversion and max(conversion, Conversion.safe)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_number = isinstance(other, (types.Number, types.Boolean))
        return Conversion.unsafe if is_number and not isinstance(other, types.Complex) else None


TYPES = {name: Float8(name) for name in dir(ml_dtypes) if name.startswith("float8_")}
BY_CLASS = {id(getattr(ml_dtypes, name)): kind for name, kind in TYPES.items()}


def model(primitive: Any) -> Any:
    """Each target has its own registry of models, and its own base class."""
    return lambda manager, kind: primitive(manager, kind, _i8)


register_model(Float8)(model(models.PrimitiveModel))


@contextlib.contextmanager
def known_to(context: Any) -> Iterator[None]:
    typing, casts = context.typing_context, type(context).cast
    resolves, unifies = typing.resolve_function_type, typing.unify_pairs

    def resolve(function: Any, kinds: Any, named: Any) -> Any:
        has_float8 = any(isinstance(kind, Float8) for kind in kinds)
        if has_float8 and getattr(function, "typing_key", function) not in _KEEP_THE_BYTE:
            kinds = tuple(map(_widened, kinds))
        return resolves(function, kinds, named)

    def unify(first: Any, second: Any) -> Any:
        if first != second and types.undefined not in (first, second):
            first, second = _widened(first), _widened(second)
        return unifies(first, second)

    def cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
        if source == target or target == types.Any:
            return casts(context, builder, value, source, target)
        if isinstance(source, Float8):
            value, source = _decode(builder, value, format_of(source.name)), types.float32
        if not isinstance(target, Float8):
            return casts(context, builder, value, source, target)
        # Not by way of float32, which would round twice.
        wide = types.float32 if source == types.float32 else types.float64
        value = casts(context, builder, value, source, wide)
        return _encode(builder, value, np.finfo(wide.name), format_of(target.name))

    with (
        patched(typing, resolve_function_type=resolve, unify_pairs=unify),
        patched(type(context), cast=cast),
    ):
        yield


def _widened(kind: Any) -> Any:
    return types.float32 if isinstance(kind, Float8) else kind


def _decode(builder: Any, byte: Any, form: Float8Format) -> Any:
    def where(value: Any, relation: str, bound: int, chosen: Any, other: Any) -> Any:
        return builder.select(builder.icmp_unsigned(relation, value, _i32(bound)), chosen, other)

    code = builder.zext(byte, _i32)
    sign = builder.and_(code, _i32(form.sign))
    size = builder.xor(code, sign)
    rebias = 127 + form.min_exponent - form.has_zero
    bits = builder.add(builder.shl(size, _i32(23 - form.mantissa)), _i32(rebias << 23))
    if form.has_zero:  # Converting the integer normalises a subnormal number.
        small = builder.bitcast(builder.sitofp(size, _f32), _i32)
        small = builder.sub(small, _i32((form.mantissa - form.min_exponent) << 23))
        bits = where(size, "<", 1 << form.mantissa, where(size, "==", 0, size, small), bits)
    else:  # 2 ** -127 is subnormal as a float32.
        bits = where(size, "==", 0, _i32(1 << 22), bits)
    bits = where(size, ">", form.largest, _i32(_NAN), bits)
    if form.has_infinity:
        bits = where(size, "==", form.overflow, _i32(_INFINITY), bits)
    elif form.nan == form.sign:
        bits = where(code, "==", form.nan, _i32(_NAN), bits)
    return builder.bitcast(builder.or_(bits, builder.shl(sign, _i32(24))), _f32)


def _encode(builder: Any, value: Any, source: Any, form: Float8Format) -> Any:
    """To nearest, with ties to even. Nothing saturates."""
    word, digits, bias = ir.IntType(source.bits), int(source.nmant), int(source.maxexp) - 1

    def where(value: Any, relation: str, bound: int, chosen: Any, other: Any) -> Any:
        return builder.select(builder.icmp_signed(relation, value, word(bound)), chosen, other)

    bits = builder.bitcast(value, word)
    size = builder.and_(bits, word((1 << source.bits - 1) - 1))
    above = builder.sub(builder.lshr(size, word(digits)), word(bias + form.min_exponent))
    vanishes = form.mantissa + 2  # This many halvings below the least normal number leave zero.
    below = where(above, "<", -vanishes, word(vanishes), builder.neg(above))
    shift = builder.add(where(above, "<", 0, below, word(0)), word(digits - form.mantissa))
    significand = builder.or_(builder.and_(size, word((1 << digits) - 1)), word(1 << digits))
    is_odd = builder.and_(builder.lshr(significand, shift), word(1))
    under_half = builder.sub(builder.shl(word(1), builder.sub(shift, word(1))), word(1))
    rounded = builder.lshr(builder.add(builder.add(significand, under_half), is_odd), shift)
    code = builder.add(
        builder.shl(where(above, "<", 0, word(0), above), word(form.mantissa)), rounded
    )
    if not form.has_zero:
        code = where(above, "<", 0, word(0), builder.sub(code, word(1)))
        if source.bits == 32:  # Its least number is a subnormal float32.
            code = where(size, "<", 3 << 21, word(0), where(above, "==", 0, word(1), code))
        code = where(size, "==", 0, word(form.nan), code)
    code = where(code, ">", form.largest, word(form.overflow), code)
    code = where(size, ">", (2 * bias + 1) << digits, word(form.nan), code)
    negative = builder.or_(code, word(form.sign))
    if not form.sign:
        negative = where(size, "==", 0, code, word(form.nan))
    elif form.nan == form.sign:
        negative = where(code, "==", 0, code, negative)
    return builder.trunc(where(bits, "<", 0, negative, code), _i8)
