"""Reads a 0-d array where Numba wants a number."""

import contextlib
import math
import operator
from typing import Any

import numpy as np
from numba import types

from nkcore._compiler.frontend.bindings import only_element
from nkcore._compiler.frontend.definitions import add_before, definitions, operation
from nkcore._compiler.frontend.promotion import is_16_bit_float
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.weak_typing import has_weak_numbers

_OF_NUMBERS = (
    *(abs, bool, complex, divmod, float, int, max, min, pow, range, round),
    *filter(callable, vars(math).values()),
    *(np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]),
)
_OF_OBJECTS = operator.is_, operator.is_not, operator.contains


class ZeroDimensions:
    """Mixed into a target's `TypeInferer`, which knows the types of a helper's arguments."""

    func_ir: Any
    typevars: Any

    def build_constraint(self) -> None:
        code = self.func_ir
        self._assigned = definitions(code)
        if any(_is_0d(self.typevars[f"arg.{name}"].type) for name in code.arg_names):
            for block in code.blocks.values():
                for statement in list(block.body):
                    self._read_numbers(block, statement)
            code._definitions.update(definitions(code))
        super().build_constraint()  # type: ignore[misc]

    def _read_numbers(self, block: Any, statement: Any) -> None:
        def as_number(variable: Any) -> Any:
            if self._dtype_if_0d(variable) is None:
                return variable
            return add_before(block, statement, only_element(block, statement, variable))

        def as_operand(variable: Any) -> Any:
            """Numba's operators take the array too, by its rules for arrays and for its dtypes."""
            is_weak = has_weak_numbers(self.func_ir.func_id.func)
            must_read = is_weak or is_16_bit_float(self._dtype_if_0d(variable))
            return as_number(variable) if must_read else variable

        node = statement.value if operation(statement) == "Assign" else statement
        if operation(statement) in ("SetItem", "StaticSetItem", "SetAttr"):
            statement.value = as_number(statement.value)
        elif operation(node) == "call" and self._takes_numbers(node.func):
            node.args = list(map(as_number, node.args))
        elif operation(node) == "inplace_binop":
            node.rhs = as_number(node.rhs)
        elif operation(node) == "binop" and node.fn not in _OF_OBJECTS:
            node.lhs, node.rhs = as_operand(node.lhs), as_operand(node.rhs)
        elif operation(node) == "unary":
            node.value = as_operand(node.value)

    def _dtype_if_0d(self, variable: Any) -> Any:
        node = self._source(variable)
        kind: Any = self.typevars[f"arg.{node.name}"].type if operation(node) == "Arg" else None
        return kind.dtype if _is_0d(kind) else None

    def _source(self, variable: Any) -> Any:
        """The one expression that it holds, through copies and `a, b = c, d`."""
        for _ in self._assigned:
            nodes = self._assigned.get(variable.name, ())
            node: Any = nodes[0] if len(nodes) == 1 else None
            if operation(node) == "exhaust_iter":
                node = node.value
            elif operation(node) == "static_getitem" and isinstance(node.index, int):
                whole = self._source(node.value)
                if operation(whole) == "build_tuple" and node.index in range(len(whole.items)):
                    node = whole.items[node.index]
            if operation(variable := node) != "Var":
                return node
        return None

    def _value(self, variable: Any) -> Any:
        node = self._source(variable)
        if operation(node) == "getattr":
            with contextlib.suppress(AttributeError):
                return getattr(self._value(node.value), node.attr)
        return node.value if operation(node) in ("Global", "FreeVar") else None

    def _takes_numbers(self, callee: Any) -> bool:
        function, translator = self._value(callee), translator_of(self.func_ir.func_id.func)
        assert translator is not None
        known = (*_OF_NUMBERS, *map(translator.stand_in, _OF_NUMBERS))
        return isinstance(function, types.Number) or any(function is each for each in known)


def _is_0d(kind: Any) -> bool:
    return isinstance(kind, types.Array) and not kind.ndim
