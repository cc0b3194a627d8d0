"""float16 and bfloat16: 16 bits in memory, and a float32 of the same value in registers.

The conversions are plain integer and float operations, so no processor feature is needed.
"""

import contextlib
import operator
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.errors import TypingError
from numba.core.typeconv import Conversion
from numba.core.typing import npydecl
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    overload,
    overload_method,
    register_model,
)
from numba.np import numpy_support

from nkcore._base import is_bfloat16
from nkcore._compiler.frontend import promotion
from nkcore._compiler.frontend.patching import patched

_i16, _i32, _i64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_f32, _f64 = ir.FloatType(), ir.DoubleType()
_EXACT = ("arcp",)  # A harmless flag: fastmath adds its own only to instructions that have none.
_HALF_SCALE = 2.0**112  # between the exponent biases of float16 and float32
_limits: Any = ml_dtypes.finfo
_INFINITY, _HALF_INFINITY = 0x7F800000, 0x7C00


class Narrow(types.Float):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        types.Number.__init__(self, name)
        self.bitwidth = 32

    def cast_python_value(self, value: Any) -> float:
        return float(_limits(self.name).dtype.type(value))

    def can_convert_to(self, context: Any, other: Any) -> Any:
        if isinstance(other, Narrow):
            return Conversion.unsafe
        if other == types.float32:
            return Conversion.promote
        conversion = context.can_convert(types.float32, other)
        return conversion and max(conversion, Conversion.safe)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_real = isinstance(other, (types.Integer, types.Float, types.Boolean))
        return Conversion.unsafe if is_real else None


float16, bfloat16 = Narrow("float16"), Narrow("bfloat16")
# What a GPU converts to the other operand's narrow type; anything else widens that operand.
_ABSORBED = {float16: {types.boolean, types.int8}, bfloat16: {types.int8, types.uint8}}


class _NarrowField(types.NestedArray):  # type: ignore[misc]
    """An array of them in a record. Numba would take its strides from `bitwidth`."""

    @property
    def size(self) -> int:
        return 2 if isinstance(self.dtype, Narrow) else int(self.dtype.size)


class _NarrowRecord(types.Record):  # type: ignore[misc]
    """Numba keeps one record for each name, and a GPU's float16 has the same name as ours."""


register_model(_NarrowField)(models.NestedArrayModel)
register_model(_NarrowRecord)(models.RecordModel)


@contextlib.contextmanager
def known_to(context: Any) -> Iterator[None]:
    """Teach Numba these dtypes, for arguments, globals and the fields of records."""
    numbas, find_loop = numpy_support.from_dtype, npydecl.ufunc_find_matching_loop
    make_constant = type(context).make_constant_array

    def from_dtype(spec: Any) -> Any:
        dtype = np.dtype(spec)
        if is_bfloat16(dtype) or dtype == np.float16:
            return bfloat16 if is_bfloat16(dtype) else float16
        if dtype.shape and isinstance(element := from_dtype(dtype.base), (Narrow, _NarrowRecord)):
            return _NarrowField(element, dtype.shape)
        fields: Any = dtype.fields or {}
        kinds = {name: from_dtype(field[0]) for name, field in fields.items()}
        if not any(isinstance(k, (Narrow, _NarrowField, _NarrowRecord)) for k in kinds.values()):
            return numbas(spec)
        members = [
            (name, {"type": kinds[name], "offset": fields[name][1]}) for name in dtype.names or ()
        ]
        return _NarrowRecord(members, dtype.itemsize, dtype.isalignedstruct)

    def constant(context: Any, builder: Any, kind: Any, array: Any) -> Any:
        has_no_buffer = is_bfloat16(array.dtype)
        return make_constant(context, builder, kind, array.view("u2") if has_no_buffer else array)

    def loop(ufunc: Any, kinds: Any) -> Any:  # Every operator is first tried as a ufunc.
        return None if bfloat16 in kinds else find_loop(ufunc, kinds)

    with (
        promotion.as_in_numpy(context.typing_context),
        patched(type(context), make_constant_array=constant),
        patched(numpy_support, from_dtype=from_dtype),
        patched(npydecl, ufunc_find_matching_loop=loop),
    ):
        yield


@register_model(Narrow)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Narrow) -> None:
        super().__init__(manager, kind, _f32)

    def get_data_type(self) -> Any:
        return _i16

    def as_data(self, builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, _i32)
        upper = builder.lshr(bits, _i32(16))
        if self.fe_type == bfloat16:
            return builder.trunc(upper, _i16)
        size = builder.and_(bits, _i32(0x7FFFFFFF))
        scaled = builder.fmul(builder.bitcast(size, _f32), _f32(1 / _HALF_SCALE), flags=_EXACT)
        half = builder.and_(builder.lshr(builder.bitcast(scaled, _i32), _i32(13)), _i32(0x7FFF))
        return builder.trunc(builder.or_(half, builder.and_(upper, _i32(0x8000))), _i16)

    def from_data(self, builder: Any, value: Any) -> Any:
        bits = builder.zext(value, _i32)
        if self.fe_type == bfloat16:
            return builder.bitcast(builder.shl(bits, _i32(16)), _f32)
        size = builder.and_(bits, _i32(0x7FFF))
        shifted = builder.shl(size, _i32(13))
        scaled = builder.fmul(builder.bitcast(shifted, _f32), _f32(_HALF_SCALE), flags=_EXACT)
        magnitude = builder.select(
            builder.icmp_unsigned(">=", size, _i32(_HALF_INFINITY)),
            builder.or_(shifted, _i32(_INFINITY)),
            builder.bitcast(scaled, _i32),
        )
        sign = builder.shl(builder.xor(bits, size), _i32(16))
        return builder.bitcast(builder.or_(magnitude, sign), _f32)

    get_argument_type = get_return_type = get_data_type
    as_argument = as_return = as_data
    from_argument = from_return = from_data


def _round(context: Any, builder: Any, source: Any, target: Narrow, value: Any) -> Any:
    """Adding a large power of two pushes the surplus bits out, rounding to nearest even."""
    limits = _limits(target.name)
    bits = builder.bitcast(context.cast(builder, value, source, types.float64), _i64)
    size = builder.and_(bits, _i64((1 << 63) - 1))
    exponent = builder.lshr(size, _i64(52))
    for beyond, limit in (("<", limits.minexp), (">", limits.maxexp)):
        bound = _i64(1023 + int(limit))
        exponent = builder.select(builder.icmp_signed(beyond, exponent, bound), bound, exponent)
    power = builder.shl(builder.add(exponent, _i64(52 - int(limits.nmant))), _i64(52))
    large = builder.bitcast(power, _f64)
    total = builder.fadd(builder.bitcast(size, _f64), large, flags=_EXACT)
    rounded = builder.fsub(total, large, flags=_EXACT)
    overflows = builder.fcmp_ordered(">", rounded, _f64(float(limits.max)), flags=_EXACT)
    magnitude = builder.bitcast(builder.select(overflows, _f64(float("inf")), rounded), _i64)
    signed = builder.or_(magnitude, builder.xor(bits, size))
    return builder.fptrunc(builder.bitcast(signed, _f64), _f32)


for _source in (types.Integer, types.IntegerLiteral, types.Float, types.Boolean):
    lower_cast(_source, Narrow)(_round)


def _keep_narrow(operation: Any, arity: int) -> None:
    """As on a GPU, arithmetic on one narrow type stays in it, and is rounded at each step."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        metadata = MappingProxyType({"target": "cpu"})  # Tried before the rules for float32.

        def generic(self, kinds: Any, keywords: Any) -> Any:
            for narrow, absorbed in _ABSORBED.items():
                if len(kinds) == arity and set(kinds) - absorbed == {narrow}:
                    return narrow(*[narrow] * arity)
            return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = context.get_function(operation, types.float32(*[types.float32] * arity))
        return _round(context, builder, types.float32, signature.args[0], wide(builder, values))

    infer_global(operation)(Template)
    lower_builtin(operation, *[Narrow] * arity)(lower)


for _name in ("add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"):
    _keep_narrow(getattr(operator, _name), 2)
for _operation in (operator.neg, operator.pos, abs):
    _keep_narrow(_operation, 1)


@overload(float, strict=False)  # type: ignore[untyped-decorator]
def _to_float(x: Any) -> Any:
    return (lambda x: types.float32(x)) if isinstance(x, Narrow) else None


@overload(int, strict=False)  # type: ignore[untyped-decorator]
def _to_int(x: Any) -> Any:
    return (lambda x: types.int64(x)) if isinstance(x, Narrow) else None


@intrinsic  # type: ignore[untyped-decorator]
def _bits(context: Any, x: Any) -> Any:
    return types.uint16(x), lambda c, b, _, values: c.data_model_manager[x].as_data(b, values[0])


@overload_method(Narrow, "view", strict=False, target="cpu")  # type: ignore[untyped-decorator]
def _view(x: Any, kind: Any) -> Any:
    if getattr(kind, "dtype", None) not in (types.int16, types.uint16):
        raise TypingError(f"a {x} can be viewed only as an int16 or a uint16")
    return lambda x, kind: kind(_bits(x))
