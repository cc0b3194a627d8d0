"""Works out with Python what a variable holds, if it is made of constants alone."""

import contextlib
import enum
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numba import cuda, types

from nkcore._compiler.frontend.definitions import (
    assignments,
    definitions,
    operation,
    operator_of,
    read_counts,
    variables_in,
)
from nkcore._compiler.frontend.translate import Translator
from nkcore.kernels.lang_memory import load

_PURE = (
    *(abs, bool, divmod, float, int, len, max, min, pow, round, sum),
    *(math.ceil, math.floor, math.gcd, math.isqrt, math.lcm, math.log2, math.prod, math.sqrt),
    *(np.ceil, np.floor, np.prod, *{np.dtype(code).type for code in np.typecodes["AllInteger"]}),
)
_READABLE = (ModuleType, tuple, np.ndarray, np.dtype)  # The cache's key covers what these hold.


class NotConstant(Exception):
    pass


class Overflows(NotConstant):
    pass


class Constants:
    """`admit` sees each value with the node that made it, and may convert or refuse it."""

    def __init__(
        self, code: Any, translator: Translator, typevars: Any, admit: Callable[[Any, Any], Any]
    ) -> None:
        self._assigned, self._typevars, self._admit = definitions(code), typevars, admit
        self._pure = {id(translator.stand_in(function)): function for function in _PURE}
        self._pure[id(translator.builtin("sum") or sum)] = sum
        self._allocators = [translator.stand_in(s.array) for s in (cuda.shared, cuda.local)]
        self._open: set[str] = set()
        self._known: dict[str, Any] = {}

    def size_in(self, node: Any) -> Any:
        """The variable that a call gives as the shape, if it declares an array."""
        if operation(node) != "call":
            return None
        try:
            callee = self.of(node.func)
        except NotConstant:
            return None
        if not any(callee is each for each in self._allocators):
            return None
        return node.args[0] if node.args else dict(node.kws).get("shape")

    def count_in(self, node: Any) -> tuple[Any, int] | None:
        """The variable and the value of a `lang.load`'s count, if that is a constant integer."""
        with contextlib.suppress(NotConstant, TypeError):
            if operation(node) == "call" and self.of(node.func) is load:
                count = node.args[2] if node.args[2:] else dict(node.kws).get("n")
                return (count, operator.index(self.of(count))) if count else None
        return None

    def node_of(self, variable: Any) -> Any:
        """What is assigned to it, if that happens only once."""
        nodes = self._assigned.get(variable.name, ())
        return nodes[0] if len(nodes) == 1 else None

    def of(self, variable: Any) -> Any:
        if variable.name in self._known:
            return self._known[variable.name]
        if (node := self.node_of(variable)) is None or variable.name in self._open:
            raise NotConstant
        self._open.add(variable.name)
        try:
            with np.errstate(over="raise"):
                value = self._admit(self._evaluate(node), node)
        except (FloatingPointError, OverflowError):
            raise Overflows from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise NotConstant from None
        finally:
            self._open.remove(variable.name)
        return self._known.setdefault(variable.name, value)

    def _evaluate(self, node: Any) -> Any:
        match operation(node):
            case "Const" | "Global" | "FreeVar":
                return node.value
            case "Var":
                return self.of(node)
            case "Arg":
                return _literal(self._typevars[f"arg.{node.name}"].type)
            case "binop" | "inplace_binop":
                return operator_of(node)(self.of(node.lhs), self.of(node.rhs))
            case "unary":
                value = self.of(node.value)
                is_negated = node.fn is operator.invert and isinstance(value, bool)
                return not value if is_negated else node.fn(value)  # as in a kernel
            case "build_tuple":
                return tuple(map(self.of, node.items))
            case "exhaust_iter":
                return tuple(self.of(node.value))
            case "static_getitem":
                return self._readable(node.value)[node.index]
            case "getitem":
                return self._readable(node.value)[self.of(node.index)]
            case "getattr":
                return self._attribute(node.value, node.attr)
            case "call" if not node.kws and not node.vararg:
                callee = self.of(node.func)
                is_cast = isinstance(callee, types.Integer)
                pure: Any = np.dtype(callee.name).type if is_cast else self._pure[id(callee)]
                return pure(*map(self.of, node.args))
        raise NotConstant

    def _readable(self, variable: Any) -> Any:
        if not isinstance(value := self.of(variable), _READABLE):
            raise NotConstant
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        if name in ("shape", "size"):
            if operation(node := self.node_of(owner)) == "Var":
                return self._attribute(node, name)
            if (size := self.size_in(node)) and all(shape := extents(self.of(size))):
                return shape if name == "shape" else math.prod(shape)
        value = self.of(owner)
        is_member = isinstance(value, enum.EnumType) and name in value.__members__
        is_value = isinstance(value, enum.Enum) and name == "value"
        if is_member or is_value or value is cuda.shared or value is cuda.local:
            return getattr(value, name)
        if name == "warpsize" and isinstance(value, ModuleType) and value.__name__ == cuda.__name__:
            return 32
        return getattr(self._readable(owner), name)


def _literal(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_literal, kind))
    return kind.value if isinstance(kind, types.Omitted) else kind.literal_value


def extents(size: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, size if isinstance(size, tuple) else (size,)))


def drop_unused(code: Any, variables: list[Any]) -> None:
    """What only a constant needed, such as `math.prod`, may be something that a kernel lacks."""
    if not variables:
        return
    uses = read_counts(code)
    places = {statement.target.name: (block, statement) for block, statement in assignments(code)}
    while variables:
        name = variables.pop().name
        if uses[name] or name not in places:
            continue
        block, statement = places.pop(name)
        if operation(statement.value) == "Arg":
            continue
        block.body = [each for each in block.body if each is not statement]
        read = variables_in(statement)
        uses.subtract(each.name for each in read)
        variables += read
