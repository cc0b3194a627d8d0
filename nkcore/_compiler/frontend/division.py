"""`//` and `%` of 64-bit integers, done in 32 bits when both fit and neither is negative.

A GPU has no divider, and takes about five times as long for 64 bits and Python's signs. LLVM drops
the test where it can prove the ranges, as it can for a thread's index and a short array's extent.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.translate import translator_of

_QUOTIENTS = operator.floordiv, operator.ifloordiv
_REMAINDERS = operator.mod, operator.imod

_i32, _i64 = ir.IntType(32), ir.IntType(64)


class ShortDivision:
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any

    def lower_binop(self, kind: Any, node: Any, operation: Any) -> Any:
        lower: Any = super()
        translator, builder = translator_of(self.func_ir.func_id.func), self.builder
        signature = self.fndesc.calltypes[node]
        given = [lower.typeof(each.name) for each in (node.lhs, node.rhs)]
        result = signature.return_type
        if not (
            translator
            and translator.options.optimize
            and operation in (*_QUOTIENTS, *_REMAINDERS)
            and all(isinstance(each, types.Integer) for each in (*given, *signature.args, result))
            and result.bitwidth == 64
        ):
            return lower.lower_binop(kind, node, operation)

        a, b = (
            self.context.cast(builder, lower.loadvar(each.name), its_kind, result)
            for each, its_kind in zip((node.lhs, node.rhs), given, strict=True)
        )
        divisor, is_quotient = getattr(given[1], "literal_value", 0), operation in _QUOTIENTS
        if 0 < divisor < 1 << 63 and divisor.bit_count() == 1:
            shift = builder.ashr if result.signed else builder.lshr
            bits = _i64(divisor.bit_length() - 1)
            found = shift(a, bits) if is_quotient else builder.and_(a, _i64(divisor - 1))
            return self.context.cast(builder, found, result, kind)

        slot = cgutils.alloca_once(builder, self.context.get_value_type(kind))
        fits = builder.icmp_unsigned("<", builder.or_(a, b), _i64(1 << 32))
        is_short = builder.and_(fits, cgutils.is_not_null(builder, b))
        with builder.if_else(is_short, likely=True) as (short, long):
            with short:
                divide = builder.udiv if is_quotient else builder.urem
                found = builder.zext(divide(builder.trunc(a, _i32), builder.trunc(b, _i32)), _i64)
                builder.store(self.context.cast(builder, found, result, kind), slot)
            with long:
                builder.store(lower.lower_binop(kind, node, operation), slot)
        return builder.load(slot)
