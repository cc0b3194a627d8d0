"""What a function's typed code shows of the bounds and steps of its `range` loops."""

import itertools
import operator
from collections.abc import Container
from typing import Any, NamedTuple

from numba import types

from nkcore._compiler.frontend.definitions import (
    callee_type,
    computed_by,
    definitions,
    operation,
    ordered,
)
from nkcore._compiler.reachability import closure


class Extremes(NamedTuple):
    """The least and the greatest value that an integer can have."""

    low: int
    high: int

    @classmethod
    def of_type(cls, kind: Any) -> "Extremes":
        if isinstance(kind, types.IntegerLiteral):
            return cls(kind.literal_value, kind.literal_value)
        return cls(kind.minval, kind.maxval) if isinstance(kind, types.Integer) else _ANY

    def within(self, other: "Extremes") -> bool:
        return other.low <= self.low and self.high <= other.high

    def cast(self, kind: Any) -> "Extremes":
        whole = Extremes.of_type(kind)
        return self if isinstance(kind, types.Integer) and self.within(whole) else whole


class Bounds(NamedTuple):
    start: Extremes
    stop: Extremes
    step: Extremes
    strides_grid: bool  # The step is a multiple of the number of blocks.
    may_wrap: bool  # A bound is unsigned, or may be past int64.

    @property
    def spans(self) -> Extremes:
        return Extremes(self.stop.low - self.start.high, self.stop.high - self.start.low)


INT64 = Extremes.of_type(types.int64)
NEAR = Extremes(-(3 << 61), 3 << 61)
_SHORT_STEP, _SHORT_GRID_STEP = Extremes(-(1 << 16), 1 << 16), Extremes(0, 1 << 48)
_ANY = Extremes(-(1 << 64), 1 << 64)
_EXTENT = Extremes(0, 1 << 62)
_THREADS, _BLOCKS = Extremes(0, 1 << 10), Extremes(0, (1 << 31) - 1)
_POSITION = Extremes(0, _BLOCKS.high * _THREADS.high)
_ARITHMETIC = (operator.add, operator.sub, operator.mul)
_DEEPEST = 64  # How many steps of arithmetic are followed, well within Python's stack.


def is_short_step(step: Extremes, strides_grid: bool) -> bool:
    """From NEAR, a thread needs 2⁴⁴ to pass an int64, or the blocks that many between them."""
    return step.within(_SHORT_GRID_STEP if strides_grid else _SHORT_STEP)


class Ranges:
    def __init__(self, code: Any, typemap: Any, calltypes: Any) -> None:
        self.assigned, self._typemap, self._calltypes = definitions(code), typemap, calltypes
        self._known: dict[str, Extremes] = {}
        # An iterator that shares a variable with another must work as that one does.
        self._shared = {
            id(node)
            for name in self.assigned
            if isinstance(typemap.get(name), types.RangeIteratorType)
            and len(sources := self._sources(name)) > 1
            for node in sources
        }

    def bounds(self, iterator: str, wrapping: Container[str] = ()) -> Bounds | None:
        """If the variable is a loop's own iterator over one call of `range`."""
        node = self._source(iterator)
        if operation(node) != "getiter" or id(node) in self._shared:
            return None
        call = self._source(node.value.name)
        if self.callee(call) is not range or call.vararg:
            return None
        counter = self._calltypes[call].return_type.dtype
        given = [self.extremes(each.name).cast(counter) for each in call.args]
        start, stop = given[:2] if given[1:] else (Extremes(0, 0), given[0])
        may_wrap = not counter.signed or node.value.name in wrapping
        if not given[2:]:
            return Bounds(start, stop, Extremes(1, 1), False, may_wrap)
        return Bounds(start, stop, given[2], self.counts_blocks(call.args[2]), may_wrap)

    def extremes(self, name: str, depth: int = 0) -> Extremes:
        if name not in self._known:
            nodes, kind = self.assigned.get(name, ()), self._typemap[name]
            found = (
                self._computed(nodes[0], depth + 1)
                if len(nodes) == 1 and depth < _DEEPEST
                else _ANY
            )
            is_tuple = isinstance(kind, types.UniTuple)
            self._known[name] = found.cast(kind.dtype if is_tuple else kind)
        return self._known[name]

    def _computed(self, node: Any, depth: int) -> Extremes:
        """For a tuple, over all its items."""
        match operation(node):
            case "Var":
                return self.extremes(node.name, depth)
            case "static_getitem" | "exhaust_iter":
                return self.extremes(node.value.name, depth)
            case "Const" | "Global" | "FreeVar" if type(node.value) is int:
                return Extremes(node.value, node.value)
            case "binop" if node.fn in _ARITHMETIC:
                sides = (self.extremes(each.name, depth) for each in (node.lhs, node.rhs))
                corners = itertools.product(*sides)
                values = list(itertools.starmap(node.fn, corners))
                return Extremes(min(values), max(values)).cast(self._calltypes[node].return_type)
            case "getattr" if self._is_array(node.value) and node.attr in ("shape", "size"):
                return _EXTENT
            case "getattr" if register := self._register(node):
                return _THREADS if register in ("threadIdx", "blockDim") else _BLOCKS
            case "call" if self.callee(node) is len and any(map(self._is_array, node.args)):
                return _EXTENT
            case "call" if self.intrinsic(node) in ("grid", "gridsize"):
                return _POSITION
        return _ANY

    def counts_blocks(self, variable: Any) -> bool:
        nodes = map(self._source, closure([variable.name], self._factors))
        return any(self.intrinsic(n) == "gridsize" or self._register(n) == "gridDim" for n in nodes)

    def _factors(self, name: str) -> list[str]:
        node = self._source(name)
        if operation(node) in ("static_getitem", "exhaust_iter"):
            return [node.value.name]
        is_product = operation(node) == "binop" and node.fn is operator.mul
        return [node.lhs.name, node.rhs.name] if is_product else []

    def _is_array(self, variable: Any) -> bool:
        return isinstance(self._typemap[variable.name], types.Array)

    def _register(self, node: Any) -> str | None:
        """Such as "blockDim" for `cuda.blockDim.x`."""
        if operation(node) != "getattr":
            return None
        if "Dim3" not in type(self._typemap[node.value.name]).__name__:
            return None
        return str(getattr(self._source(node.value.name), "attr", "unknown"))

    def intrinsic(self, node: Any) -> str | None:
        callee = self.callee(node)
        is_ours = str(getattr(callee, "__module__", "")).startswith(("numba.", "nkcore."))
        return str(getattr(callee, "__name__", "")).lstrip("_") if is_ours else None

    def index_in(self, node: Any) -> Any:
        """Atomics, cache hints and `lang`'s accesses start with an array and an index."""
        if operation(node) in ("getitem", "SetItem"):
            array, index = node.value if operation(node) == "getitem" else node.target, node.index
        elif self.intrinsic(node) not in (None, "compare_and_swap") and node.args[1:]:
            array, index = node.args[:2]
        else:
            return None
        return index if self._is_array(array) else None

    def comparison(self, block: Any) -> Any:
        """The block's own `<`, `<=`, `>` or `>=` that decides its branch, if any."""
        if operation(block.terminator) != "Branch":
            return None
        as_bool = self._source(block.terminator.cond.name)
        test = self._source(as_bool.args[0].name) if self.callee(as_bool) is bool else None
        return (
            test if ordered(test) and any(computed_by(one) is test for one in block.body) else None
        )

    def callee(self, node: Any) -> Any:
        function = callee_type(node, self._typemap)
        return function.typing_key if isinstance(function, types.Function) else None

    def _source(self, name: str) -> Any:
        sources = self._sources(name)
        return sources[0] if len(sources) == 1 else None

    def _sources(self, name: str) -> list[Any]:
        """The expressions that a variable may hold, through any copies."""
        found, names = [], [name]
        for each in names:
            for node in self.assigned.get(each, ()):
                if operation(node) != "Var":
                    found.append(node)
                elif node.name not in names:
                    names.append(node.name)
        return found
