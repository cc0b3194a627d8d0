"""Shifts and powers of integers, which give NumPy's results on both targets.

Numba leaves a shift by more than 63 undefined, and numba-cuda passes a power through a float64.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.patching import lowered_first, patched

POWERS = pow, operator.pow, operator.ipow
FRACTION = "an integer to a negative power gives 0; make the base a float, as in 2.0 ** -n"
_LEFT_SHIFTS = operator.lshift, operator.ilshift, np.left_shift
_RIGHT_SHIFTS = operator.rshift, operator.irshift, np.right_shift


@contextlib.contextmanager
def as_in_numpy(context: Any) -> Iterator[None]:
    theirs = type(context).get_ufunc_info

    def for_operator(function: Any, signature: Any) -> Any:
        kinds = *signature.args, signature.return_type
        is_plain = not isinstance(function, np.ufunc)  # A ufunc chooses one of its loops first.
        return is_plain and all(isinstance(k, types.Integer) for k in kinds) and _lowering(function)

    def loops(self: Any, ufunc: Any) -> Any:
        found, ours = theirs(self, ufunc), _lowering(ufunc)
        return found | {loop: ours for loop in found if ours and np.dtype(loop[0]).kind in "iu"}

    with lowered_first(context, for_operator), patched(type(context), get_ufunc_info=loops):
        yield


def _lowering(function: Any) -> Any:
    if function in (*POWERS, np.power):
        return _power
    is_left = function in _LEFT_SHIFTS
    return functools.partial(_shift, is_left) if is_left or function in _RIGHT_SHIFTS else None


def is_fraction(builder: Any, base: Any, exponent: Any, is_signed: bool) -> Any:
    """Whether the power is no integer. `is_signed` is of the base; the exponent must be."""
    is_unit = builder.icmp_signed("==", base, base.type(1))
    if is_signed:
        is_unit = builder.or_(is_unit, builder.icmp_signed("==", base, base.type(-1)))
    return builder.and_(cgutils.is_neg_int(builder, exponent), builder.not_(is_unit))


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """In the result's type. Numba gives a constant exponent as Python's number."""
    kind = signature.return_type
    return [
        context.get_constant(kind, v) if isinstance(v, int) else context.cast(builder, v, its, kind)
        for v, its in zip(values, signature.args, strict=True)
    ]


def _shift(is_left: bool, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value, count = _operands(context, builder, signature, values)
    most = value.type(value.type.width - 1)
    is_far = builder.icmp_unsigned(">", count, most)
    if signature.return_type.signed and not is_left:
        return builder.ashr(value, builder.select(is_far, most, count))
    shifted = (builder.shl if is_left else builder.lshr)(value, builder.and_(count, most))
    return builder.select(is_far, value.type(0), shifted)


def _power(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """By squaring. LLVM unrolls it for a constant exponent."""
    base, exponent = _operands(context, builder, signature, values)
    one, before = base.type(1), builder.block
    loop, after = (builder.append_basic_block(name) for name in ("power", "power.end"))
    builder.branch(loop)
    builder.position_at_end(loop)
    carried = product, square, rest = [builder.phi(base.type) for _ in range(3)]
    is_odd = builder.trunc(rest, cgutils.bool_t)
    found = builder.select(is_odd, builder.mul(product, square), product)
    following = found, builder.mul(square, square), builder.lshr(rest, one)
    for phi, first, then in zip(carried, (one, base, exponent), following, strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(then, loop)
    builder.cbranch(builder.icmp_unsigned(">", rest, one), loop, after)
    builder.position_at_end(after)
    if not signature.args[1].signed:
        return found
    is_zero = is_fraction(builder, base, exponent, signature.args[0].signed)
    return builder.select(is_zero, base.type(0), found)
