"""Which arguments a compiled kernel may write, read from Numba's typed IR.

Each variable that can point into an array carries the set of arguments it may have come from. A
store through it, or a call that is not known to be harmless, marks those arguments as written.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from numba import types

_STORES = {"SetItem", "StaticSetItem", "SetAttr"}
_ADDRESS_ATTRIBUTES = {"ctypes", "data"}
_READERS = {
    "builtins": "len iter enumerate zip min max sum bool isinstance print",
    "numpy": "min max sum",
    "numba.misc.special": "literal_unroll",
    "numba.cuda.misc.special": "literal_unroll",
    "numba.cuda.cache_hints": "ldca ldcg ldcs ldcv ldlu",
}
_READING_METHODS = {
    *("view", "reshape", "ravel", "transpose", "item"),
    *("sum", "prod", "mean", "min", "max", "argmin", "argmax", "any", "all"),
}
_VALUES = (types.Number, types.Boolean, types.NoneType, types.Callable, types.Module)


def written_arguments(compiled: Any) -> tuple[int, ...]:
    return tuple(sorted(_WriteFinder(compiled, ()).written()))


def _can_point(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_can_point, kind))
    return isinstance(kind, types.BoundFunction) or not isinstance(kind, _VALUES)


class _WriteFinder:
    def __init__(self, compiled: Any, callers: tuple[Any, ...]) -> None:
        typed = compiled.type_annotation
        self._callers = (*callers, compiled)
        self._types = typed.typemap
        self._calls = typed.calltypes
        self._statements = [s for block in typed.blocks.values() for s in block.body]
        self._origins: dict[str, set[int]] = defaultdict(set)
        while self._spread_origins():
            pass

    def _origins_of(self, variables: Iterable[Any]) -> set[int]:
        return {origin for variable in variables for origin in self._origins[variable.name]}

    def _spread_origins(self) -> bool:
        changed = False
        for statement in self._statements:
            if type(statement).__name__ != "Assign":
                continue
            target = statement.target.name
            if not _can_point(self._types.get(target)):
                continue
            found = self._origins_of(statement.list_vars())
            if type(statement.value).__name__ == "Arg":
                found.add(statement.value.index)
            changed |= found != self._origins[target]
            self._origins[target] = found
        return changed

    def written(self) -> set[int]:
        written: set[int] = set()
        for statement in self._statements:
            if type(statement).__name__ in _STORES:
                written |= self._origins[statement.target.name]
            elif type(statement).__name__ == "Assign":
                written |= self._origins_of(self._written_by(statement.value))
        return written

    def _written_by(self, expression: Any) -> list[Any]:
        operation = expression.op if type(expression).__name__ == "Expr" else None
        if operation == "inplace_binop":
            return [expression.lhs]
        if operation == "getattr" and expression.attr in _ADDRESS_ATTRIBUTES:
            return [expression.value]
        if operation != "call":
            return []
        everything: list[Any] = expression.list_vars()
        if not self._origins_of(everything):
            return []
        callee = self._types[expression.func.name]
        if hasattr(callee, "dispatcher"):
            return self._written_by_helper(callee.dispatcher, expression)
        name = getattr(callee, "typing_key", None)
        if isinstance(callee, types.BoundFunction):
            method = str(name[-1] if isinstance(name, tuple) else name).rpartition(".")[2]
            if method in _READING_METHODS:
                return [variable for variable in everything if variable is not expression.func]
        elif _only_reads(name):
            return []
        return everything

    def _written_by_helper(self, dispatcher: Any, call: Any) -> list[Any]:
        helper = dispatcher.overloads.get(self._calls[call].args)
        code = dispatcher.py_func.__code__
        parameters = code.co_varnames[: code.co_argcount]
        is_plain = call.vararg is None and len(call.args) <= len(parameters)
        if helper is None or not is_plain or any(helper is caller for caller in self._callers):
            return list(call.list_vars())
        passed = dict(zip(parameters, call.args, strict=False)) | dict(call.kws)
        written = {code.co_varnames[at] for at in _WriteFinder(helper, self._callers).written()}
        return [variable for name, variable in passed.items() if name in written]


def _only_reads(function: Any) -> bool:
    """By identity, because `cuda.atomic.max` has a reader's name."""
    return any(
        function is getattr(sys.modules.get(module), name, _READERS)
        for module, names in _READERS.items()
        for name in names.split()
    )
