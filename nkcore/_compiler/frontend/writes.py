"""Which arguments a compiled kernel may write, read from Numba's typed IR.

Each variable that can point into an array carries the set of arguments it may have come from.
Whatever is done with such a variable counts as a write, unless it is known here to be harmless.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from numba import types

from nkcore._compiler import extensions
from nkcore._compiler.frontend import definitions, lang
from nkcore._compiler.frontend.translate import Translator

_HARMLESS = {
    *("Arg", "Var", "Const", "Global", "FreeVar", "Yield", "Del", "Jump", "Branch", "Return"),
    *("Print", "cast", "phi", "build_tuple", "pair_first", "pair_second", "exhaust_iter"),
    *("getiter", "iternext", "getitem", "static_getitem", "typed_getitem", "binop", "unary"),
    "arrayexpr",
}
_STORES = {"SetItem", "StaticSetItem", "SetAttr"}
_CONTAINERS = (types.Array, types.Record, types.NumpyFlatType)
_ATTRIBUTES = {
    *("shape", "strides", "size", "ndim", "dtype", "itemsize", "nbytes", "flags"),
    *("T", "real", "imag", "flat", "c_contiguous", "f_contiguous", "contiguous"),
}
_READERS = {
    "builtins": "len iter enumerate zip min max sum bool isinstance print",
    "numba.misc.special": "literal_unroll",
    "numba.cuda.misc.special": "literal_unroll",
    "numba.cuda.cache_hints": "ldca ldcg ldcs ldcv ldlu",
    "nkcore.kernels.python_builtins": "of_one_type",
}
_READERS_OF_THE_FIRST = {"numpy": "min max sum ndenumerate"}  # A later argument may be `out`.
_READING_METHODS = {
    *("view", "reshape", "ravel", "transpose", "item"),
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
}
_VALUES = (types.Number, types.Boolean, types.NoneType, types.Callable, types.Module, types.DType)


def written_arguments(compiled: Any, translator: Translator) -> tuple[int, ...]:
    lowered = {(each.name, None) for each in extensions.registered() if not each.template}
    replaced = translator.overloaded | lowered
    return tuple(sorted(_WriteFinder(compiled, (), replaced).written()))


def _can_point(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_can_point, kind))
    return isinstance(kind, types.BoundFunction) or not isinstance(kind, _VALUES)


def _name_of(node: Any) -> str:
    """The operator or attribute that Numba looks up for it."""
    operation = definitions.operation(node)
    if operation in ("binop", "inplace_binop", "unary"):
        return str(node.fn.__name__)
    if operation in ("getattr", "SetAttr"):
        return str(node.attr)
    return operation.lower().removeprefix("static").removeprefix("_")


class _WriteFinder:
    def __init__(
        self, compiled: Any, callers: tuple[Any, ...], replaced: set[tuple[Any, Any]]
    ) -> None:
        """`replaced` has the names that are a program's own code for a type, or for any."""
        typed = compiled.type_annotation
        self._callers, self._replaced = (*callers, compiled), replaced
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
        nodes = (s.value if definitions.operation(s) == "Assign" else s for s in self._statements)
        return self._origins_of(variable for node in nodes for variable in self._written_by(node))

    def _kind(self, variable: Any) -> Any:
        kind = self._types[variable.name]
        kind = kind.this if isinstance(kind, types.BoundFunction) else kind
        return kind.type if isinstance(kind, types.Optional) else kind

    def _is_replaced(self, name: Any, variables: list[Any]) -> bool:
        kinds = (None, *map(self._kind, variables))
        return name is not None and any((name, kind) in self._replaced for kind in kinds)

    def _written_by(self, node: Any) -> list[Any]:
        everything: list[Any] = node.list_vars() if hasattr(node, "list_vars") else []
        if not self._origins_of(everything):
            return []
        operation = definitions.operation(node)
        if operation == "call":
            return self._written_by_call(node, everything)
        if self._is_replaced(_name_of(node), everything):
            return everything
        if operation in _STORES:  # Anything but an array or a record may keep what it is given.
            return [node.target] if isinstance(self._kind(node.target), _CONTAINERS) else everything
        if operation == "inplace_binop":
            is_replaced = self._is_replaced(node.immutable_fn.__name__, everything)
            return everything if is_replaced else [node.lhs]
        if operation == "getattr":
            return [] if self._is_harmless_attribute(node) else everything
        return [] if operation in _HARMLESS else everything

    def _is_harmless_attribute(self, node: Any) -> bool:
        """Not `ctypes`, for one: its address would be lost among the integers."""
        kind = self._kind(node.value)
        record = kind.dtype if isinstance(kind, types.Array) else kind
        if node.attr in _ATTRIBUTES or node.attr in getattr(record, "fields", ()):
            return True
        return isinstance(kind, types.Array) and node.attr in _READING_METHODS

    def _written_by_call(self, call: Any, everything: list[Any]) -> list[Any]:
        callee = self._types[call.func.name]
        if hasattr(callee, "dispatcher"):
            return self._written_by_helper(callee.dispatcher, call)
        if isinstance(callee, types.BoundFunction):  # Its owner was judged as it was looked up.
            return [variable for variable in everything if variable is not call.func]
        if isinstance(callee, types.NamedTupleClass):
            return []
        if access := lang.access_in(call, callee):
            return access[1][:1] if access[0] == "store" else []
        function = getattr(callee, "typing_key", None)
        if self._is_replaced(getattr(function, "__name__", None), everything):
            return everything
        if _is_among(function, _READERS_OF_THE_FIRST):
            return [*call.args[1:], *dict(call.kws).values(), *filter(None, [call.vararg])]
        return [] if _is_among(function, _READERS) and "key" not in dict(call.kws) else everything

    def _written_by_helper(self, dispatcher: Any, call: Any) -> list[Any]:
        helper = dispatcher.overloads.get(self._calls[call].args)
        code = dispatcher.py_func.__code__
        parameters = code.co_varnames[: code.co_argcount]
        is_plain = call.vararg is None and len(call.args) <= len(parameters)
        if helper is None or not is_plain or any(helper is caller for caller in self._callers):
            return list(call.list_vars())
        passed = dict(zip(parameters, call.args, strict=False)) | dict(call.kws)
        written = _WriteFinder(helper, self._callers, self._replaced).written()
        names = {list(dispatcher._compiler.pysig.parameters)[at] for at in written}
        return [variable for name, variable in passed.items() if name in names]


def _is_among(function: Any, table: dict[str, str]) -> bool:
    """By identity, because `cuda.atomic.max` has a reader's name."""
    return any(
        function is getattr(sys.modules.get(module), name, table)
        for module, names in table.items()
        for name in names.split()
    )
