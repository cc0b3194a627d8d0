"""`cuda.libdevice`, `cuda.fp16` and `cuda.bf16`, from the C library where it has the same."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cuda.libdevicefuncs import functions
from numba.extending import intrinsic

from nkcore._compiler.cpu import bits, maths
from nkcore._compiler.cpu.narrow import bfloat16, float16
from nkcore._compiler.cpu.pipeline import jit

_IN_LIBM = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|cbrt|ceil|copysign|erfc?|exp|exp2|exp10|expm1|fabs|fdim|floor|fma"
    r"|fmax|fmin|fmod|hypot|ilogb|j0|j1|jn|ldexp|lgamma|llrint|llround|log|log10|log1p|log2|logb"
    r"|nearbyint|nextafter|pow|remainder|rint|round|scalbn|sqrt|tgamma|trunc|y0|y1|yn)f?"
)
_REINTERPRETS = ("float_as_int", "int_as_float", "double_as_longlong", "longlong_as_double")
_CONVERSION = re.compile(r"(?:float|double)2u?(?:int|ll)_r([nzdu])")
_ROUNDED = re.compile(r"[fd](add|sub|mul|div|rcp|sqrt)_rn")

_popc, _clz, _brev, _ffs, _fma = (bits.NAMES[n] for n in ("popc", "clz", "brev", "ffs", "fma"))
_modf, _cbrt = maths.REPLACEMENTS[math.modf], maths.cbrt
_SLOPE = 2 / math.sqrt(math.pi)  # of erf, at zero


@jit
def _erfcinv(y: float) -> float:
    """Newton's method on log(erfc), which is concave, from a start that is never too small."""
    tail = min(y, 2 - y)
    x = math.sqrt(-math.log(tail))
    for _ in range(8 if tail > 0 else 0):
        x += math.log(math.erfc(x) / tail) * math.erfc(x) / (_SLOPE * math.exp(-x * x))
    return x if y <= 1 else -x


@jit
def _erfinv(y: float) -> float:
    x = math.copysign(_erfcinv(1.0 - abs(y)), y)
    if abs(y) < 0.5:  # The subtraction has lost digits, and one more step gets them back.
        x -= (math.erf(x) - y) / (_SLOPE * math.exp(-x * x))
    return x


# Arguments and results are cast to libdevice's types. A trailing f, d or ll is left off.
_FORMULAS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("abs", "llabs"), lambda x: abs(x)),
    **dict.fromkeys(("max", "llmax"), lambda x, y: max(x, y)),
    **dict.fromkeys(("min", "llmin"), lambda x, y: min(x, y)),
    **dict.fromkeys(("finite", "isfinite"), lambda x: math.isfinite(x)),
    **dict.fromkeys(("div", "fdivide"), lambda x, y: x / y),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / math.sqrt(x)),
    **dict.fromkeys(("fma_rn", "fmaf_rn"), lambda x, y, z: _fma(x, y, z)),
    **dict.fromkeys(
        ("int2float_rn", "int2double_rn", "ll2float_rn", "ll2double_rn", "double2float_rn"),
        lambda x: x,
    ),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "rcp": lambda x: 1 / x,
    "sqrt": lambda x: math.sqrt(x),
    "umax": lambda x, y: max(np.uint32(x), np.uint32(y)),
    "umin": lambda x, y: min(np.uint32(x), np.uint32(y)),
    "uint2float_rn": lambda x: np.uint32(x),
    "uint2double_rn": lambda x: np.uint32(x),
    "popc": lambda x: _popc(x),
    "clz": lambda x: _clz(x),
    "brev": lambda x: _brev(x),
    "ffs": lambda x: _ffs(x),
    "mul24": lambda x, y: (x << 40 >> 40) * (y << 40 >> 40),
    "umul24": lambda x, y: (x & 0xFFFFFF) * (y & 0xFFFFFF),
    "mulhi": lambda x, y: x * y >> 32,
    "umulhi": lambda x, y: (x & 0xFFFFFFFF) * (y & 0xFFFFFFFF) >> 32,
    "hadd": lambda x, y: (x + y) >> 1,
    "rhadd": lambda x, y: (x + y + 1) >> 1,
    "sad": lambda x, y, z: abs(x - y) + z,
    "isnan": lambda x: math.isnan(x),
    "isinf": lambda x: math.isinf(x),
    "signbit": lambda x: math.copysign(1.0, x) < 0,
    "saturate": lambda x: min(x, 1.0) if x > 0 else 0.0,
    "rcbrt": lambda x: 1 / _cbrt(x),
    "powi": lambda x, y: math.pow(x, np.float64(y)),
    "sinpi": lambda x: math.sin(math.pi * np.fmod(x, 2.0)),
    "cospi": lambda x: math.cos(math.pi * np.fmod(x, 2.0)),
    "normcdf": lambda x: math.erfc(-x / math.sqrt(2.0)) / 2,
    "erfinv": lambda x: _erfinv(np.float64(x)),
    "erfcinv": lambda x: _erfcinv(np.float64(x)),
    "normcdfinv": lambda x: -math.sqrt(2.0) * _erfcinv(2.0 * x),
    "sincos": lambda x: (math.sin(x), math.cos(x)),
    "frexp": lambda x: math.frexp(x),
    "modf": lambda x: _modf(x),
}


def _typed(name: str, signature: Any, codegen: Any) -> Any:
    typers: list[Callable[..., Any]] = [
        lambda _, x: (signature, codegen),
        lambda _, x, y: (signature, codegen),
        lambda _, x, y, z: (signature, codegen),
    ]
    typer = typers[len(signature.args) - 1]
    typer.__name__ = name
    return intrinsic(typer)


def _formula(name: str, signature: Any, formula: Callable[..., Any]) -> Any:
    helper = jit(formula)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        helper.compile(signature)
        compiled = helper.overloads[signature.args]
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    return _typed(name, signature, codegen)


def _call(context: Any, builder: Any, symbol: str, result: Any, values: Any) -> Any:
    declared = ir.FunctionType(context.get_value_type(result), [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, symbol), values)


def _to_integer(name: str, mode: str) -> Any:
    rounding = {"n": "rint", "z": "trunc", "d": "floor", "u": "ceil"}[mode]

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (real,), result = signature.args, signature.return_type
        whole = _call(context, builder, f"llvm.{rounding}.f{real.bitwidth}", real, values)
        convert = f"llvm.fpto{'u' if '2u' in name else 's'}i.sat.i{result.bitwidth}"
        return _call(context, builder, f"{convert}.f{real.bitwidth}", result, [whole])

    return codegen


def from_libdevice(name: str) -> Any:
    """`None` if the CPU device does not have it."""
    if f"__nv_{name}" not in functions:
        return None
    result, parameters = functions[f"__nv_{name}"]
    if outputs := [parameter.ty for parameter in parameters if parameter.is_ptr]:
        result = types.Tuple(outputs if result == types.void else [result, *outputs])
    signature = result(*(parameter.ty for parameter in parameters if not parameter.is_ptr))
    plain = name.removeprefix("fast_")
    if _IN_LIBM.fullmatch(plain):
        return _typed(name, signature, lambda c, b, _, values: _call(c, b, plain, result, values))
    if name in _REINTERPRETS:
        return _typed(name, signature, lambda c, b, _, v: b.bitcast(v[0], c.get_value_type(result)))
    if match := _CONVERSION.fullmatch(name):
        return _typed(name, signature, _to_integer(name, match[1]))
    if match := _ROUNDED.fullmatch(name):
        plain = match[1]
    for stem in (plain, *(plain.removesuffix(suffix) for suffix in ("f", "d", "ll"))):
        if stem in _FORMULAS:
            return _formula(name, signature, _FORMULAS[stem])
    return None


_C_TYPES = {
    "float": types.float32,
    "double": types.float64,
    "bfloat16": bfloat16,
    "char": types.int8,
    "uchar": types.uint8,
    "short": types.int16,
    "int": types.int32,
    "ll": types.int64,
    "ushort": types.uint16,
    "uint": types.uint32,
    "ull": types.uint64,
}
_BF16_CONVERSION = re.compile(r"__({0})(2|_as_)({0})(?:_r([nzdu]))?".format("|".join(_C_TYPES)))


def from_bf16(name: str) -> Any:
    if not (match := _BF16_CONVERSION.fullmatch(name)):
        return from_fp16(name.removeprefix("__").removesuffix("_rn"), bfloat16)
    source, target, mode = _C_TYPES[match[1]], _C_TYPES[match[3]], match[4] or "n"

    def reinterpret(context: Any, builder: Any, _: Any, values: Any) -> Any:
        models = context.data_model_manager
        return models[target].from_data(builder, models[source].as_data(builder, values[0]))

    if match[2] == "_as_":
        return _typed(name, target(source), reinterpret)
    if isinstance(target, types.Integer):
        return _typed(name, target(source), _to_integer(name, mode))
    if source in (types.float64, bfloat16):
        return _formula(name, target(source), lambda x: x)
    return _typed(name, target(source), _to_bfloat16(mode))


def _to_bfloat16(mode: str) -> Any:
    """Cut the bits that do not fit, after adding what makes that round in the right direction."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (source,), word = signature.args, ir.IntType(32)
        single = (
            values[0] if source == types.float32 else _to_odd(context, builder, source, *values)
        )
        bits = builder.bitcast(single, word)
        is_negative = builder.icmp_signed("<", bits, word(0))
        carry = {
            "n": builder.add(builder.and_(builder.lshr(bits, word(16)), word(1)), word(0x7FFF)),
            "z": word(0),
            "d": builder.select(is_negative, word(0xFFFF), word(0)),
            "u": builder.select(is_negative, word(0), word(0xFFFF)),
        }[mode]
        cut = builder.and_(builder.add(bits, carry), word(0xFFFF0000))
        is_nan = builder.icmp_unsigned(">", builder.shl(bits, word(1)), word(0xFF000000))
        return builder.bitcast(builder.select(is_nan, word(0x7FFF0000), cut), single.type)

    return codegen


def _to_odd(context: Any, builder: Any, source: Any, value: Any) -> Any:
    """An integer as a float32 whose last bit says if any were lost, so that it rounds once."""
    wide = types.int64 if source.signed else types.uint64
    value = context.cast(builder, value, source, wide)
    word = value.type
    is_negative = builder.icmp_signed("<", value, word(0)) if source.signed else cgutils.false_bit
    size = builder.select(is_negative, builder.neg(value), value)
    surplus = builder.sub(
        word(40), builder.ctlz(builder.or_(size, word(1 << 23)), cgutils.false_bit)
    )
    lost = builder.sub(builder.shl(word(1), surplus), word(1))
    odd = builder.and_(
        builder.or_(size, builder.add(builder.and_(size, lost), lost)), builder.not_(lost)
    )
    single = builder.uitofp(odd, ir.FloatType())
    return builder.select(is_negative, builder.fneg(single), single)


_HALF_TESTS = {
    **{f"h{name}": getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt")},
    "hne": jit(lambda x, y: x < y or x > y),  # Unlike `!=`, it is false for a NaN.
}
_HALF_BINARY = {
    **{f"h{name}": getattr(operator, name) for name in ("add", "sub", "mul")},
    "hdiv": operator.truediv,
    "hmax": np.fmax,
    "hmin": np.fmin,
}
_HALF_UNARY = {
    **{f"h{name}": getattr(np, name) for name in ("sin", "cos", "exp", "exp2", "sqrt", "abs")},
    **{f"h{name}": getattr(np, name) for name in ("log", "log2", "log10")},
    **{f"h{name}": getattr(np, name) for name in ("floor", "ceil", "rint", "trunc")},
    "hneg": operator.neg,
    "hrcp": jit(_FORMULAS["rcp"]),
    "hrsqrt": jit(_FORMULAS["rsqrt"]),
    "hexp10": jit(lambda x: 10.0**x),
}


def from_fp16(name: str, half: Any = float16) -> Any:
    """Each is worked out in double precision and rounded once."""
    wide = np.float64
    if name == "hfma":
        return _formula(name, half(half, half, half), lambda x, y, z: wide(x) * wide(y) + wide(z))
    if unary := _HALF_UNARY.get(name):
        return _formula(name, half(half), lambda x: unary(wide(x)))
    if binary := (_HALF_TESTS | _HALF_BINARY).get(name):
        result = types.boolean if name in _HALF_TESTS else half
        return _formula(name, result(half, half), lambda x, y: binary(wide(x), wide(y)))
    return None
