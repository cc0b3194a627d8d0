"""Turns two dtypes and the tolerances into the compare kernel's `Rule` and `Screen`."""

import numbers
import struct
from typing import Any

import numpy as np

from nkcore._base import DType, encode, is_bfloat16, is_float8, is_ml_float
from nkcore._base.dtypes import is_inexact
from nkcore._base.float8 import format_of
from nkcore.kernels import params

_PACKED = struct.Struct("@6q2d4Q")  # Rule, Screen
_FLOATS = {2: params.HALF, 4: params.FLOAT, 8: params.DOUBLE}
_KINDS = {
    "b1": params.BOOL,
    **{f"i{size}": params.SIGNED for size in (1, 2, 4, 8)},
    **{f"u{size}": params.UNSIGNED for size in (1, 2, 4, 8)},
    **{f"f{size}": kind for size, kind in _FLOATS.items()},
    "c8": params.COMPLEX,
    "c16": params.COMPLEX_DOUBLE,
}
# torch.testing's (rtol, atol). Other dtypes are compared exactly.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
}


def tolerances(rtol: float | None, atol: float | None, *dtypes: DType) -> tuple[float, float]:
    """One that is left out is the usual one for the least precise of the dtypes."""
    defaults = max(_TOLERANCES.get(dtype.name, (0.0, 0.0)) for dtype in dtypes)
    return defaults[0] if rtol is None else rtol, defaults[1] if atol is None else atol


def as_tolerance(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or more, not {value}")
    return float(value)


def _float8_kind(dtype: DType) -> int:
    form = format_of(dtype.name)
    facts = {
        params.F8_MANTISSA: form.mantissa,
        params.F8_BIAS: 1 - form.min_exponent,
        params.F8_SIGN: form.sign,
        params.F8_LARGEST: form.largest,
        params.F8_INFINITY: form.overflow if form.has_infinity else form.largest,
        params.F8_NAN: form.nan,
        params.F8_LACKS_ZERO: not form.has_zero,
    }
    return sum(fact << shift for shift, fact in facts.items())


def kind_of(dtype: DType) -> int:
    if is_float8(dtype):
        return _float8_kind(dtype)
    kind = params.BFLOAT if is_bfloat16(dtype) else _KINDS.get(f"{dtype.kind}{dtype.itemsize}")
    if kind is None:
        raise TypeError(f"cannot compare {dtype} as numbers; compare .view('uint8') instead")
    return kind


def as_expected_scalar(value: Any, actual: DType) -> Any:
    """A NumPy scalar, of `actual`'s dtype where NumPy would use that or nothing is lost."""
    if isinstance(value, np.generic):
        return value
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"expected must be an array or a number, not {value!r}")
    dtype = actual
    if is_inexact(actual):
        if isinstance(value, complex) and actual.kind != "c":
            dtype = np.dtype(np.complex128 if actual.itemsize == 8 else np.complex64)
    elif not isinstance(value, int):
        dtype = np.dtype(type(value))
    else:
        ranges = [(np.dtype(np.int64), -(1 << 63), 1 << 63), (np.dtype(np.uint64), 0, 1 << 64)]
        if actual.kind == "b":
            ranges.insert(0, (actual, 0, 2))
        else:
            ranges.insert(0, (actual, np.iinfo(actual).min, np.iinfo(actual).max + 1))
        fitting = [dtype for dtype, low, high in ranges if low <= value < high]
        if not fitting:
            raise ValueError(f"cannot compare integers with {value}, which does not fit in 64 bits")
        dtype = fitting[0]
    return np.frombuffer(encode(value, dtype), dtype)[0]


def packed_rule(actual: DType, expected: DType, rtol: float, atol: float, equal_nan: bool) -> bytes:
    a_kind, b_kind = kind_of(actual), kind_of(expected)
    exact = not (is_inexact(actual) or is_inexact(expected) or rtol or atol)
    # NumPy works out the tolerance in `expected`'s precision, and the difference in the common one.
    a, b = (np.dtype(np.float32) if is_ml_float(d) else d for d in (actual, expected))
    b = np.result_type(b, 1.0)
    tolerance, difference = np.finfo(b).dtype, np.finfo(np.result_type(a, b)).dtype
    with np.errstate(over="ignore"):
        rounded = float(tolerance.type(rtol)), float(tolerance.type(atol))
    precisions = _FLOATS[difference.itemsize], _FLOATS[tolerance.itemsize]
    rule = params.Rule(a_kind, b_kind, exact, equal_nan, *precisions, *rounded)
    return _PACKED.pack(*rule, *_screen(actual, atol if rtol < np.inf else 0, equal_nan))


def _screen(dtype: DType, atol: float, equal_nan: bool) -> tuple[int, int, int, int]:
    size = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    ones = ((1 << 64) - 1) // ((1 << 8 * size) - 1)
    top = 1 << 8 * size - 1
    nan_bias = slack = 0
    if is_float8(dtype) and not equal_nan:
        form = format_of(dtype.name)
        first_nan = form.overflow + form.has_infinity
        nan_bias = top - first_nan % top  # Where -0 is the NaN, this lets no vector through.
    elif is_inexact(dtype) and not equal_nan:
        real = dtype if dtype.kind != "c" else np.dtype(f"f{size}")
        nan_bias = top - 1 - int.from_bytes(encode(np.inf, real), "little")
    elif dtype.kind in "iu" and size <= 4:  # NumPy rounds wider integers before subtracting.
        slack = int(min(atol, top // 4 - 1))
    return top * ones, nan_bias * ones, top * ones * (dtype.kind == "i"), slack * ones
