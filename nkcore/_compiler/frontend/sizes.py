"""Works out the sizes of shared and local arrays, and `lang.load`'s count, as literals."""

import contextlib
import math
import operator
from collections import Counter
from types import ModuleType
from typing import Any

import numpy as np
from numba import cuda, types
from numba.core.errors import TypingError

from nkcore._compiler.frontend.definitions import (
    assignments,
    definitions,
    ir_module,
    operation,
    variables_in,
)
from nkcore._compiler.frontend.translate import Translator, translator_of
from nkcore.kernels.lang_memory import load

_PURE = (
    *(abs, bool, divmod, float, int, len, max, min, pow, round, sum),
    *(math.ceil, math.floor, math.gcd, math.isqrt, math.lcm, math.log2, math.prod, math.sqrt),
    *(np.ceil, np.floor, np.prod, *{np.dtype(code).type for code in np.typecodes["AllInteger"]}),
)
_READABLE = (ModuleType, tuple, np.ndarray, np.dtype)  # The cache's key covers what these hold.
_REMEDY = (
    "make it of literals, globals, closure variables and parameters annotated nk.Const, or for a "
    "size that changes use cuda.shared.array(0, dtype) and the launch's sharedmem"
)


class _NotConstant(Exception):
    pass


class _Constants:
    """Evaluates a function's variables with Python."""

    def __init__(self, code: Any, translator: Translator, typevars: Any) -> None:
        self._assigned, self._typevars = definitions(code), typevars
        self._pure = {id(translator.stand_in(function)): function for function in _PURE}
        self._pure[id(translator.builtin("sum") or sum)] = sum
        self._allocators = [translator.stand_in(s.array) for s in (cuda.shared, cuda.local)]
        self._open: set[str] = set()

    def size_in(self, node: Any) -> Any:
        """The variable that a call gives as the shape, if it declares an array."""
        if operation(node) != "call":
            return None
        try:
            callee = self.of(node.func)
        except _NotConstant:
            return None
        if not any(callee is each for each in self._allocators):
            return None
        return node.args[0] if node.args else dict(node.kws).get("shape")

    def count_in(self, node: Any) -> tuple[Any, int] | None:
        """The variable and the value of a `lang.load`'s count, if that is a constant integer."""
        with contextlib.suppress(_NotConstant, TypeError):
            if operation(node) == "call" and self.of(node.func) is load:
                count = node.args[2] if node.args[2:] else dict(node.kws).get("n")
                return (count, operator.index(self.of(count))) if count else None
        return None

    def of(self, variable: Any) -> Any:
        nodes = self._assigned.get(variable.name, ())
        if len(nodes) != 1 or variable.name in self._open:
            raise _NotConstant
        self._open.add(variable.name)
        try:
            value = self._evaluate(nodes[0])
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise _NotConstant from None
        finally:
            self._open.remove(variable.name)
        return int(value) if isinstance(value, np.integer) else value  # A kernel has 64 bits.

    def _evaluate(self, node: Any) -> Any:
        match operation(node):
            case "Const" | "Global" | "FreeVar":
                return node.value
            case "Var":
                return self.of(node)
            case "Arg":
                return _literal(self._typevars[f"arg.{node.name}"].type)
            case "binop" | "inplace_binop":
                function = node.fn if node.op == "binop" else node.immutable_fn
                return function(self.of(node.lhs), self.of(node.rhs))
            case "unary":
                return node.fn(self.of(node.value))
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
                pure: Any = int if is_cast else self._pure[id(callee)]
                return pure(*map(self.of, node.args))
        raise _NotConstant

    def _readable(self, variable: Any) -> Any:
        if not isinstance(value := self.of(variable), _READABLE):
            raise _NotConstant
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        nodes = self._assigned.get(owner.name, ())
        if name in ("shape", "size") and len(nodes) == 1:
            if operation(nodes[0]) == "Var":
                return self._attribute(nodes[0], name)
            if (size := self.size_in(nodes[0])) and all(shape := _extents(self.of(size))):
                return shape if name == "shape" else math.prod(shape)
        value = self.of(owner)
        if value is cuda.shared or value is cuda.local:
            return getattr(value, name)
        if name == "warpsize" and isinstance(value, ModuleType) and value.__name__ == cuda.__name__:
            return 32
        return getattr(self._readable(owner), name)


def _literal(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_literal, kind))
    return kind.value if isinstance(kind, types.Omitted) else kind.literal_value


def _extents(size: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, size if isinstance(size, tuple) else (size,)))


class ConstantSizes:
    """Mixed into a target's `TypeInferer`, because only that knows a helper's literal arguments."""

    func_ir: Any
    typevars: Any
    _skip_recursion: bool

    def build_constraint(self) -> None:
        code, ir = self.func_ir, ir_module(self.func_ir)
        translator = translator_of(code.func_id.func)
        assert translator is not None
        constants, replaced = _Constants(code, translator, self.typevars), list[Any]()
        self._allocators: list[str] = []
        found = []
        for block, statement in assignments(code):
            if size := constants.size_in(statement.value):
                self._allocators.append(statement.value.func.name)
                try:
                    found.append((block, statement, size, _extents(constants.of(size))))
                except (_NotConstant, TypeError):
                    continue  # Its type may yet be a literal.
            elif count := constants.count_in(statement.value):
                found.append((block, statement, count[0], (max(count[1], 0),)))
        # A recursive call is typed by a copy, which must leave the original's code as it is.
        for block, statement, size, shape in () if self._skip_recursion else found:
            call, loc = statement.value, statement.loc
            if min(shape, default=0) < 0:
                raise TypingError(f"a shared or local array cannot have the shape {shape}", loc)
            literal = block.scope.redefine(f"{statement.target.name}$size", loc)
            value = ir.Global("size", shape[0] if len(shape) == 1 else shape, loc)
            at = next(at for at, each in enumerate(block.body) if each is statement)
            block.body.insert(at, ir.Assign(value, literal, loc))
            code._definitions[literal.name] = [value]
            place, keyword = (0, "shape") if call.func.name in self._allocators else (2, "n")
            call.args = [literal if at == place else each for at, each in enumerate(call.args)]
            call.kws = [(name, literal if name == keyword else each) for name, each in call.kws]
            replaced.append(size)
        _drop_unused(code, replaced)
        super().build_constraint()  # type: ignore[misc]

    def resolve_call(self, function: Any, kinds: Any, named: Any) -> Any:
        if any(self.typevars[name].type == function for name in self._allocators):
            size = kinds[0] if kinds else dict(named).get("shape", types.Tuple([]))
            parts = size if isinstance(size, types.BaseTuple) else [size]
            if not all(isinstance(part, types.IntegerLiteral) for part in parts):
                raise TypingError(
                    f"the shape of a shared or local array must be constant integers; {_REMEDY}"
                )
        return super().resolve_call(function, kinds, named)  # type: ignore[misc]


def _drop_unused(code: Any, variables: list[Any]) -> None:
    """What only a size needed, such as `math.prod`, may be something that a kernel lacks."""
    if not variables:
        return
    uses = Counter(v.name for b in code.blocks.values() for s in b.body for v in variables_in(s))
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
