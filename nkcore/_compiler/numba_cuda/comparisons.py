"""Keeps a NaN unequal to itself when it comes from constants alone, as `0.0 / N` can.

NVVM leaves such an operation unevaluated, and then takes two copies of it for equal.
"""

import contextlib
import operator
from typing import Any

from numba import types

from nkcore._compiler.frontend import definitions
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.references import is_builtin

_ASK_IF_EQUAL = operator.eq, operator.ne, operator.le, operator.ge
_FLOATS = types.float32, types.float64


class NanComparisons:
    """Mixed into numba-cuda's `Lower` class. It leaves alone what is not the user's code."""

    builder: Any
    func_ir: Any

    def lower_binop(self, kind: Any, node: Any, operation: Any) -> Any:
        lower: Any = super()
        found, function = lower.lower_binop(kind, node, operation), self.func_ir.func_id.func
        is_users = translator_of(function) is not None and not is_builtin(function)
        if not (is_users and operation in _ASK_IF_EQUAL and kind == types.boolean):
            return found
        if not (self._may_be_nan(node.lhs) and self._may_be_nan(node.rhs)):
            return found
        # The right side is the likelier to be the same in every turn of a loop.
        builder, value = self.builder, lower.loadvar(node.rhs.name)
        if lower.typeof(node.rhs.name) in _FLOATS:
            parts = [value, value.type(0)]
        else:
            parts = [builder.extract_value(value, at) for at in range(2)]
        if operation is operator.ne:
            return builder.or_(found, builder.fcmp_unordered("uno", *parts))
        return builder.and_(found, builder.fcmp_ordered("ord", *parts))

    def _may_be_nan(self, variable: Any) -> bool:
        """Whether it can be one of that kind. A NaN that is written out compares as it should."""
        lower: Any = super()
        if lower.typeof(variable.name) not in (*_FLOATS, *types.complex_domain):
            return False
        with contextlib.suppress(KeyError):  # It is assigned more than once.
            node = self.func_ir.get_definition(variable)
            return definitions.operation(node) not in ("Const", "Global", "FreeVar")
        return True
