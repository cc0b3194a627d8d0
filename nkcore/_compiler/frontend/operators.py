"""Operators that would silently mean something else here than in numba-cuda or Python."""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from nkcore._compiler.frontend.integers import FRACTION, POWERS, is_fraction
from nkcore._compiler.frontend.translate import refuses_zero_divisors, translator_of

_QUOTIENTS = operator.truediv, operator.itruediv
_DIVISIONS = *_QUOTIENTS, operator.floordiv, operator.ifloordiv, operator.mod, operator.imod


class OperatorChecks:
    """Mixed into a target's `Lower` class, after `Checks`."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any
    loc: Any
    _fail: Any
    _stop: Any
    _warn: Any

    def lower_binop(self, kind: Any, node: Any, operation: Any) -> Any:
        lower: Any = super()
        function = self.func_ir.func_id.func
        if translator := translator_of(function):
            given = [lower.typeof(each.name) for each in (node.lhs, node.rhs)]
            if operation in (operator.is_, operator.is_not):
                self._refuse_identity_of_members(given, translator.has_member)
            elif operation in POWERS and all(isinstance(kind, types.Integer) for kind in given):
                options = translator.options
                if options.checked and given[1].signed and not options.jit.is_served:
                    self._report_fraction(node, given, bool(options.inspect))
            elif operation in _DIVISIONS and refuses_zero_divisors(function) and self._raises(node):
                divisor = lower.loadvar(node.rhs.name)
                is_nonzero = self.context.cast(self.builder, divisor, given[1], types.boolean)
                with cgutils.if_unlikely(self.builder, self.builder.not_(is_nonzero)):
                    if translator.checked:
                        self._fail(("raised ZeroDivisionError: division by zero", "", []))
                    self._stop(ZeroDivisionError)
        return lower.lower_binop(kind, node, operation)

    def _refuse_identity_of_members(self, given: list[Any], is_one_passed: bool) -> None:
        """An `IntEnum` argument arrives as an int64, which has lost its class."""
        has_member = any(isinstance(kind, types.IntEnumMember) for kind in given)
        if types.int64 in given and (has_member or (is_one_passed and given[0] == given[1])):
            raise TypingError("compare integers and IntEnum arguments with ==, not `is`", self.loc)

    def _report_fraction(self, power: Any, given: list[Any], is_inspected: bool) -> None:
        """A launch only warns, because a right program may compute one and not use it."""
        lower: Any = super()
        base, exponent = (
            self.context.cast(self.builder, lower.loadvar(each.name), kind, types.int64)
            for each, kind in zip((power.lhs, power.rhs), given, strict=True)
        )
        is_wrong = is_fraction(self.builder, base, exponent, given[0].signed)
        with cgutils.if_unlikely(self.builder, is_wrong):
            if is_inspected:
                self._fail((FRACTION, "", []))
                self._stop(ValueError)
            else:
                self._warn(FRACTION)

    def _raises(self, division: Any) -> bool:
        signature = self.fndesc.calltypes[division]
        is_fast = division.fn in _QUOTIENTS and self.context.fastmath
        if is_fast and signature.return_type == types.float32:
            return False
        return all(isinstance(kind, (types.Integer, types.Float)) for kind in signature.args)
