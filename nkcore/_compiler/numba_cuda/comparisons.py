"""Keeps a NaN unequal to itself when it comes from constants alone, as `0.0 / N` can.

NVVM leaves such an operation unevaluated, and then takes two copies of it for equal numbers.
"""

import contextlib
from typing import Any

from llvmlite import ir

from nkcore._compiler.frontend.patching import patched

_FALSE_FOR_NANS, _TRUE_FOR_NANS = ("oeq", "ole", "oge", "ord"), ("une", "ult", "ugt", "uno")


def minding_nans() -> contextlib.AbstractContextManager[None]:
    ordered, unordered = ir.IRBuilder.fcmp_ordered, ir.IRBuilder.fcmp_unordered

    def guarded(theirs: Any) -> Any:
        def compare(builder: Any, how: str, lhs: Any, rhs: Any, *args: Any, **named: Any) -> Any:
            found = theirs(builder, how, lhs, rhs, *args, **named)
            if isinstance(lhs, ir.Constant) or isinstance(rhs, ir.Constant):
                return found
            # The right side is the likelier to be the same in every turn of a loop.
            if found.op in _FALSE_FOR_NANS:
                return builder.and_(found, ordered(builder, "ord", rhs, rhs.type(0)))
            if found.op in _TRUE_FOR_NANS:
                return builder.or_(found, unordered(builder, "uno", rhs, rhs.type(0)))
            return found

        return compare

    return patched(ir.IRBuilder, fcmp_ordered=guarded(ordered), fcmp_unordered=guarded(unordered))
