"""Which of a function's integers serve only as indices, here or in the helpers that it calls."""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

from numba import types

from nkcore._compiler.frontend.definitions import operation, operator_of, variables_in
from nkcore._compiler.frontend.range_bounds import Ranges
from nkcore._compiler.frontend.wrap_flow import WrapFlow

ARITHMETIC = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_MOVES = "Var", "cast", "build_tuple", "exhaust_iter"
_BELOW, _ABOVE = (operator.lt, operator.le), (operator.gt, operator.ge)


class Reached(NamedTuple):
    """The variables that reach each kind of use, through copies, tuples, `+`, `-` and `*`.

    An argument is the variable that has its position for a name.
    """

    result: set[str | int]
    others: set[str | int]  # Any use but as the result or an index.


class IndexFlow:
    def __init__(self, code: Any, typemap: Any, ranges: Ranges, calls: WrapFlow) -> None:
        self._typemap, self._ranges, self._calls = typemap, ranges, calls
        self._inputs: dict[str | int, list[str | int]] = defaultdict(list)
        self._ends = Reached(set(), set())
        self._indices: list[str] = []
        self._limited: set[str] = set()  # as `i` is by `i < n`
        for block in code.blocks.values():
            for statement in block.body:
                self._note(statement)
        # An index that had wrapped would pass that test, and then be out of bounds anyway.
        self._ends.others.update(self._limited - self._as_they_are(self._indices))
        self.reached = Reached(*map(self._reaching, self._ends))

    def _note(self, statement: Any) -> None:
        node = statement.value if operation(statement) == "Assign" else statement
        names = [each.name for each in variables_in(statement)]
        helper = self._calls.helper_in(node)
        if operation(node) == "Arg":
            self._inputs[statement.target.name].append(node.index)
        elif node is not statement and self._passes_on(node, statement.target.name):
            self._inputs[statement.target.name] += names
        elif helper is not None and (inside := helper.metadata.get(Reached.__name__)):
            self._note_call(node, statement.target.name, inside)
        elif operation(node) == "Return":
            self._ends.result.update(names)
        else:
            if index := self._index_in(node):
                names.remove(index.name)
                self._indices.append(index.name)
            elif limited := self._limited_by(node):
                names.remove(limited.name)
                self._limited.add(limited.name)
            self._ends.others.update(names)

    def _note_call(self, call: Any, target: str, inside: Reached) -> None:
        for position, parts in enumerate(self._calls.operands(call)):
            names = [part.name for part in parts]
            self._ends.others.update(names * (position in inside.others))
            self._inputs[target] += names * (position in inside.result)

    def _passes_on(self, node: Any, target: str) -> bool:
        if operator_of(node) in ARITHMETIC:
            return bool(self._typemap[target] == types.int64)
        if operation(node) == "static_getitem":
            return isinstance(self._typemap[node.value.name], types.BaseTuple)
        return operation(node) in _MOVES

    def _index_in(self, node: Any) -> Any:
        """Atomics, cache hints and `lang`'s accesses start with an array and an index."""
        if operation(node) in ("getitem", "SetItem"):
            array, index = node.value if operation(node) == "getitem" else node.target, node.index
        elif self._ranges.intrinsic(node) not in (None, "compare_and_swap") and node.args[1:]:
            array, index = node.args[:2]
        else:
            return None
        return index if isinstance(self._typemap[array.name], types.Array) else None

    def _limited_by(self, node: Any) -> Any:
        """The lesser side of a comparison that is not a test of its sign."""
        if (applied := operator_of(node)) not in (*_BELOW, *_ABOVE):
            return None
        lesser, limit = (node.lhs, node.rhs) if applied in _BELOW else (node.rhs, node.lhs)
        return lesser if self._ranges.extremes(limit.name).high > 0 else None

    def _as_they_are(self, indices: list[str]) -> set[str]:
        """With the variables that they are copies of, and the items of those that are tuples."""
        for name in indices:
            for node in self._ranges.assigned.get(name, ()):
                if operation(node) in ("Var", "build_tuple"):
                    parts = [node] if operation(node) == "Var" else node.items
                    indices += [each.name for each in parts if each.name not in indices]
        return set(indices)

    def _reaching(self, ends: set[str | int]) -> set[str | int]:
        found, pending = set(ends), list(ends)
        while pending:
            new = set(self._inputs.get(pending.pop(), ())) - found
            found |= new
            pending += new
        return found
