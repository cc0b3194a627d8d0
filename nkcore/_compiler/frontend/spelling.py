"""Spells a typed statement out as its `Conversions` say, in operations that Numba has."""

import operator
from typing import Any

from numba import types

from nkcore._compiler.frontend.definitions import ir_module, operation
from nkcore._compiler.frontend.integers import POWERS
from nkcore._compiler.frontend.numpy_rules import COMPARISONS, Conversions
from nkcore._compiler.frontend.promotion import is_16_bit_float
from nkcore._compiler.frontend.weak import Weak

_FIELDS = {"binop": ("lhs", "rhs"), "inplace_binop": ("lhs", "rhs"), "unary": ("value",)}
_LONGEST_PRODUCT = 64


class Speller:
    def __init__(self, context: Any, code: Any, typemap: Any, calls: Any) -> None:
        self._context, self._code, self._typemap, self._calls = context, code, typemap, calls
        self._ir = ir_module(code)

    def run(self) -> None:
        for block in self._code.blocks.values():
            old, block.body = block.body, []
            for statement in old:
                if operation(statement) == "Assign":
                    self._block, self._loc = block, statement.loc
                    self._spell(statement)
                block.body.append(statement)

    def _spell(self, statement: Any) -> None:
        node = statement.value
        if fields := _FIELDS.get(operation(node)):
            function = self._context.resolve_value_type(node.fn)
            given = [getattr(node, name) for name in fields]
        elif operation(node) == "call" and not node.kws and not node.vararg:
            function, given = self._typemap[node.func.name], node.args
        else:
            return
        kinds = [self._typemap[each.name] for each in given]
        if (plan := self._context.plan(function, kinds)) is None:
            return
        key, operands = function.typing_key, self._converted(given, plan)
        if key in POWERS and 1 <= getattr(kinds[1], "literal_value", 0) <= _LONGEST_PRODUCT:
            result = self._power(operands[0], kinds[1].literal_value)
        elif key in COMPARISONS and set(plan.computed) == {types.int64, types.uint64}:
            result = self._comparison(key, operands, plan.computed.index(types.int64))
        else:
            for name, value in (
                zip(fields, operands, strict=True) if fields else [("args", operands)]
            ):
                setattr(node, name, value)
            result = self._typed(node, function, operands)
        statement.value = self._as(result, plan.result) if plan.result else result
        definitions = self._code._definitions[statement.target.name]
        definitions[:] = [statement.value if each is node else each for each in definitions]

    def _converted(self, given: list[Any], plan: Conversions) -> list[Any]:
        found = []
        for value, first, then in zip(given, plan.operands, plan.computed, strict=True):
            # A GPU would convert even a constant from double precision as it runs.
            is_indirect = is_16_bit_float(first) and isinstance(self._typemap[value.name], Weak)
            source = self._as(value, types.float32) if is_indirect else value
            found.append(self._as(self._as(source, first), then))
        return found

    def _power(self, base: Any, exponent: int) -> Any:
        """Once converted to a float, the exponent would cost a call of `pow`."""
        if exponent == 1:
            return base
        rest = self._power(base, exponent // 2)
        square = self._binary(operator.mul, rest, rest)
        return self._binary(operator.mul, square, base) if exponent % 2 else square

    def _comparison(self, compare: Any, operands: list[Any], signed: int) -> Any:
        """Of an int64 with a uint64, which numba-cuda also does in float64."""
        unsigned = self._binary(compare, *(self._as(each, types.uint64) for each in operands))
        zero = self._hold(self._ir.Const(0, self._loc), types.int64)
        if compare(signed, 1 - signed):  # So it holds for any negative number.
            test, combine = operator.lt, operator.or_
        else:
            test, combine = operator.ge, operator.and_
        return self._binary(combine, unsigned, self._binary(test, operands[signed], zero))

    def _binary(self, function: Any, *operands: Any) -> Any:
        node = self._ir.Expr.binop(function, *operands, self._loc)
        return self._typed(node, self._context.resolve_value_type(function), operands)

    def _typed(self, node: Any, function: Any, operands: Any) -> Any:
        kinds = tuple(self._typemap[each.name] for each in operands)
        signature = self._context.theirs.resolve_function_type(function, kinds, {})
        dict.__setitem__(self._calls, node, signature)  # Numba's own refuses to replace one.
        return self._hold(node, signature.return_type)

    def _as(self, variable: Any, kind: Any) -> Any:
        return variable if self._typemap[variable.name] == kind else self._hold(variable, kind)

    def _hold(self, value: Any, kind: Any) -> Any:
        variable = self._block.scope.redefine("$promoted", self._loc)
        while variable.name in self._typemap:  # Inlined code has a scope of its own.
            variable = self._block.scope.redefine("$promoted", self._loc)
        self._typemap[variable.name], self._code._definitions[variable.name] = kind, [value]
        self._block.body.append(self._ir.Assign(value, variable, self._loc))
        return variable
