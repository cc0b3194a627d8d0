"""Whether two elements are close, decided as `numpy.isclose` decides it, rounding included."""

import math
from typing import Any

from numpy import float32, float64, int64, uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import (
    BFLOAT,
    BOOL,
    COMPLEX,
    COMPLEX_DOUBLE,
    DOUBLE,
    F8_BIAS,
    F8_INFINITY,
    F8_LACKS_ZERO,
    F8_LARGEST,
    F8_MANTISSA,
    F8_NAN,
    F8_SIGN,
    FLOAT,
    HALF,
    SIGNED,
    UNSIGNED,
    Rule,
)
from nkcore.kernels.walk import ONE, ZERO, device_function

_HALF_MAGNITUDE, _HALF_INFINITY, _HALF_SIGN = uint64(0x7FFF), uint64(0x7C00), uint64(0x8000)
_HALF_LARGEST, _HALF_SMALLEST_NORMAL = 65504.0, 2.0**-14
_HALF_TO_DOUBLE = 2.0**1008  # the difference between their exponent biases
_DOUBLE_EXPONENT = uint64(0x7FF << 52)
_EXTRA_DIGITS = 2.0**42


@device_function
def _integer(kind: int, size: int, bits: uint64) -> uint64:
    if kind == SIGNED:
        unused = 64 - 8 * size
        return uint64(int64(bits << unused) >> unused)
    return min(bits, ONE) if kind == BOOL else bits


@device_function
def _float8(kind: int, code: int64) -> Any:
    sign = code & (kind >> F8_SIGN)
    size = code ^ sign
    bits = (size + (kind >> F8_LACKS_ZERO)) << (52 - ((kind >> F8_MANTISSA) & 255))
    if (size > (kind >> F8_LARGEST) & 255) | (code == (kind >> F8_NAN) & 255):
        bits = (0x7FF << 52) | ((size ^ (kind >> F8_INFINITY)) & 255)  # Any payload makes a NaN.
    scale = (2046 - ((kind >> F8_BIAS) & 255)) << 52
    return op.as_double(uint64(sign << 56 | bits)) * op.as_double(uint64(scale))


@device_function
def _number(kind: int, size: int, low: uint64, high: uint64) -> tuple[Any, Any]:
    """The real and imaginary parts, as doubles."""
    if kind == FLOAT:
        return float64(op.as_float(low)), 0.0
    if kind == DOUBLE:
        return op.as_double(low), 0.0
    if kind == SIGNED:
        return float64(int64(_integer(kind, size, low))), 0.0
    if kind <= UNSIGNED:
        return float64(_integer(kind, size, low)), 0.0
    if kind == BFLOAT:
        return float64(op.as_float(low << 16)), 0.0
    if kind == HALF:
        magnitude = low & _HALF_MAGNITUDE
        bits = (low & _HALF_SIGN) << 48 | magnitude << 42
        if magnitude >= _HALF_INFINITY:
            bits |= _DOUBLE_EXPONENT
        return op.as_double(bits) * _HALF_TO_DOUBLE, 0.0
    if kind == COMPLEX:
        return float64(op.as_float(low)), float64(op.as_float(low >> 32))
    if kind == COMPLEX_DOUBLE:
        return op.as_double(low), op.as_double(high)
    return _float8(kind, int64(low)), 0.0


@device_function
def _rounded(magnitude: Any, precision: int) -> Any:
    if precision == FLOAT:
        return float64(float32(magnitude))
    if precision == HALF and magnitude < math.inf:
        # Adding and removing a number with 42 more digits rounds them away, to even.
        power = op.as_double(op.as_word(magnitude) & _DOUBLE_EXPONENT)
        large = max(power, _HALF_SMALLEST_NORMAL) * _EXTRA_DIGITS
        magnitude = (magnitude + large) - large
        return magnitude if magnitude <= _HALF_LARGEST else math.inf
    return magnitude


@device_function
def _modulus(real: Any, imaginary: Any) -> Any:
    return math.hypot(real, imaginary) if imaginary != 0 else abs(real)


@device_function
def judge(
    rule: Rule, a_size: int, a: tuple[uint64, uint64], b_size: int, b: tuple[uint64, uint64]
) -> tuple[bool, float, float]:
    """Whether `a` is close to `b`; if not, their distance and the magnitude of `b`."""
    x, x_imaginary = _number(rule.a_kind, a_size, a[0], a[1])
    y, y_imaginary = _number(rule.b_kind, b_size, b[0], b[1])
    if rule.exact:
        if (x < 0) != (y < 0):
            return False, abs(x - y), abs(y)
        m, n = _integer(rule.a_kind, a_size, a[0]), _integer(rule.b_kind, b_size, b[0])
        gap = max(m, n) - min(m, n)
        return gap == ZERO, float64(gap), abs(y)
    if x == y and x_imaginary == y_imaginary:
        return True, 0.0, 0.0
    if (
        rule.equal_nan
        and (x != x or x_imaginary != x_imaginary)
        and (y != y or y_imaginary != y_imaginary)
    ):
        return True, 0.0, 0.0
    real, imaginary = x - y, x_imaginary - y_imaginary
    error, scale = _modulus(real, imaginary), _modulus(y, y_imaginary)
    distance = error
    if rule.difference_precision == FLOAT and imaginary != 0:
        # NumPy rounds each part first, and one that overflows hides a NaN in the other.
        distance = math.hypot(float64(float32(real)), float64(float32(imaginary)))
    precision = rule.tolerance_precision
    relative = _rounded(op.double_product(rule.rtol, _rounded(scale, precision)), precision)
    tolerance = _rounded(rule.atol + relative, precision)
    finite = abs(y) < math.inf and abs(y_imaginary) < math.inf
    return finite and _rounded(distance, rule.difference_precision) <= tolerance, error, scale
