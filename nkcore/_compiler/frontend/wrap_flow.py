"""The ways in a function's typed code from an integer that may have wrapped to a `range`.

They end at memory: an array holds an int64, whatever was computed on the way to it.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from numba import types
from numba.core.typing import fold_arguments

from nkcore._compiler.frontend.bindings import is_kernel
from nkcore._compiler.frontend.definitions import callee_type, operation, operator_of, variables_in
from nkcore._compiler.frontend.range_bounds import INT64, Extremes, Ranges
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.references import is_builtin

_GROWING = operator.add, operator.sub, operator.mul, operator.lshift, operator.neg, abs
_GROWING_IN_A_LOOP = operator.pow, pow, sum  # No flag follows their steps.
_ITERATING = types.Pair, types.Generator, types.UniTupleIter, types.EnumerateType, types.ZipType


class Passing(NamedTuple):
    """What a helper and its callers tell each other. Parameters go by their positions."""

    to_ranges: frozenset[int]
    to_result: frozenset[int]
    wraps_result: bool


class Part(NamedTuple):
    """A variable, or one item of it."""

    name: str
    item: int | None = None


def needs_flags(passing: Passing | None) -> bool:
    return passing is not None and any(passing)


def _is_followed(function: Any) -> bool:
    """A program's own code. The bounds in nkcore's do not wrap."""
    return translator_of(function) is not None and not is_builtin(function)


class WrapFlow:
    def __init__(self, code: Any, typemap: Any, calltypes: Any, ranges: Ranges) -> None:
        self._function, self._typemap, self._calltypes = code.func_id.func, typemap, calltypes
        self._ranges, self._assigned = ranges, ranges.assigned
        self._users: dict[str, set[str]] = defaultdict(set)
        recurs = any(isinstance(kind, types.RecursiveCall) for kind in typemap.values())
        self._is_cut_off = recurs or code.is_generator  # Not inlined, so flags would cost time.
        self.passing: Passing | None = None  # Stays so for a kernel, or a helper that is cut off.
        self.flagged: list[str] = []
        if _is_followed(self._function):
            self._follow(code)

    def _follow(self, code: Any) -> None:
        ends = [name for name, kind in self._typemap.items() if kind == types.range_state64_type]
        for node in (node for nodes in self._assigned.values() for node in nodes):
            if passing := self.passing_of(node):
                ends += self._given_for(node, passing.to_ranges)
        feeding = self._feeding(ends)
        if not (is_kernel(self._function) or self._is_cut_off):
            last = (block.terminator for block in code.blocks.values())
            returned = self._feeding(one.value.name for one in last if operation(one) == "Return")
            wraps = any(self._may_wrap(node) for name in returned for node in self._assigned[name])
            self.passing = Passing(self._parameters(feeding), self._parameters(returned), wraps)
            feeding += returned
        sources = (name for name in feeding if any(map(self._is_source, self._assigned[name])))
        self.flagged = list(dict.fromkeys(sources))
        seen = set(self.flagged)
        for name in self.flagged:
            users = self._users[name] - seen
            self.flagged += sorted(users)
            seen.update(users)

    def _feeding(self, ends: Iterable[str]) -> list[str]:
        """Those variables and all that they are computed from, if they can have wrapped."""
        found = list(filter(self._is_unbounded, dict.fromkeys(ends)))
        seen = set(found)
        for name in found:
            inputs = (each for node in self._assigned[name] for each in self.inputs(node))
            for each in filter(self._is_unbounded, inputs):
                self._users[each].add(name)
                if each not in seen:
                    seen.add(each)
                    found.append(each)
        return found

    def _parameters(self, names: list[str]) -> frozenset[int]:
        nodes = (node for name in names for node in self._assigned[name])
        return frozenset(node.index for node in nodes if operation(node) == "Arg")

    def is_uint64(self, name: str) -> bool:
        return bool(types.unliteral(self._typemap[name]) == types.uint64)

    def _is_unbounded(self, name: str) -> bool:
        is_held = name in self._assigned and _holds_int64(self._typemap[name])
        return is_held and INT64.within(self._ranges.extremes(name))

    def _is_source(self, node: Any) -> bool:
        is_passed = operation(node) == "Arg" and not is_kernel(self._function)
        return is_passed or self._may_wrap(node)

    def _may_wrap(self, node: Any) -> bool:
        """Even if none of its inputs is flagged."""
        passing = self.passing_of(node)
        grows = passing.wraps_result if passing else self.growth(node) is not None
        return grows or self.is_opaque(node) or any(map(self.is_uint64, self.inputs(node)))

    def growth(self, node: Any) -> Any:
        """Its operator or built-in function, if that can overflow."""
        return applied if (applied := self._applied(node)) in _GROWING else None

    def _applied(self, node: Any) -> Any:
        return operator_of(node) or self._ranges.callee(node)

    def inputs(self, node: Any) -> list[str]:
        """Those whose wrapping carries over to its value."""
        names = [each.name for each in variables_in(node)]
        if passing := self.passing_of(node):
            return self._given_for(node, passing.to_result)
        if self._ranges.callee(node) is range:
            return [each.name for each in (*node.args[:2], node.vararg) if each]
        if operation(node) in ("getitem", "static_getitem"):
            return [node.value.name]
        is_masked = operator_of(node) is operator.and_ and any(map(self._is_mask, names))
        is_loaded = any(isinstance(self._typemap[name], types.Array) for name in names)
        return [] if is_masked or is_loaded or operator_of(node) is operator.mod else names

    def is_copy(self, node: Any) -> bool:
        return operation(node) in ("Var", "cast") or self._ranges.callee(node) in (range, int)

    def picked(self, node: Any) -> list[Part]:
        """If it only makes a tuple or takes one apart: what each item of its value is."""
        step = operation(node)
        if step == "build_tuple":
            return [Part(each.name) for each in node.items]
        if isinstance(callee_type(node, self._typemap), types.NamedTupleClass):
            return [part for given in self.operands(node) for part in given]
        if step in ("Var", "cast", "exhaust_iter"):
            return self._items(node.name if step == "Var" else node.value.name)
        if step not in ("static_getitem", "getattr") or not (items := self._items(node.value.name)):
            return []
        key = node.attr if step == "getattr" else node.index
        if isinstance(key, str):
            fields = getattr(self._typemap[node.value.name], "fields", ())
            return [items[fields.index(key)]] if key in fields else []
        return items[key] if isinstance(key, slice) else [items[key]]

    def _items(self, name: str) -> list[Part]:
        kind = self._typemap[name]
        count = len(kind) if isinstance(kind, types.BaseTuple) else 0
        return [Part(name, at) for at in range(count)]

    def _is_mask(self, name: str) -> bool:
        """One that clears the sign, and all that wrapping lost."""
        return self._ranges.extremes(name).within(Extremes(0, INT64.high))

    def helper_in(self, node: Any) -> Any:
        """What was compiled for a call of a program's helper."""
        dispatcher = getattr(callee_type(node, self._typemap), "dispatcher", None)
        if dispatcher is None or not _is_followed(dispatcher.py_func):
            return None
        return dispatcher.overloads.get(self._calltypes[node].args)

    def passing_of(self, node: Any) -> Passing | None:
        helper = self.helper_in(node)
        return None if helper is None else helper.metadata.get(Passing.__name__)

    def operands(self, call: Any) -> tuple[list[Part], ...]:
        """For each parameter, what it is made of."""
        spread = self._items(call.vararg.name) if call.vararg else []
        found: tuple[list[Part], ...] = fold_arguments(
            self._calltypes[call].pysig,
            [*(Part(each.name) for each in call.args), *spread],
            {keyword: Part(each.name) for keyword, each in call.kws},
            normal_handler=lambda _, __, part: [part],
            default_handler=lambda *_: [],
            stararg_handler=lambda _, __, parts: list(parts),
        )
        return found

    def _given_for(self, call: Any, parameters: frozenset[int]) -> list[str]:
        given = self.operands(call) if parameters else ()
        return [part.name for at in sorted(parameters) for part in given[at]]

    def is_opaque(self, node: Any) -> bool:
        """Whether its value comes from Python code that cannot say if it has wrapped."""
        if operation(node) == "Arg":
            return self._is_cut_off
        if self.helper_in(node) is not None:
            return self.passing_of(node) is None
        applied = self._applied(node)
        if applied in _GROWING_IN_A_LOOP or (applied is enumerate and node.args[1:]):
            return True
        callee = callee_type(node, self._typemap)
        translator, name = translator_of(self._function), _overloadable_name(node, callee)
        assert translator is not None
        is_overloaded = any(name == known for known, _ in translator.overloaded)
        return is_overloaded or isinstance(callee, (types.RecursiveCall, types.FunctionType))


def _overloadable_name(node: Any, callee: Any) -> Any:
    if applied := operator_of(node):
        return applied.__name__
    if callee is None:
        step = operation(node)
        return node.attr if step == "getattr" else step.removeprefix("static_")
    key = getattr(callee, "typing_key", None)
    return key[-1] if isinstance(key, tuple) else getattr(key, "__name__", None)


def _holds_int64(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_holds_int64, kind))
    if isinstance(kind, types.Optional):
        return _holds_int64(kind.type)
    if isinstance(kind, types.Integer):
        return bool(kind.signed and kind.bitwidth == 64)
    return isinstance(kind, _ITERATING) or kind == types.range_state64_type
