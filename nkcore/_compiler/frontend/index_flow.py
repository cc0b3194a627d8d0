"""Which of a function's integers serve only as indices, here or in the helpers that it calls."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types

from nkcore._compiler.frontend.definitions import (
    computed_by,
    operation,
    operator_of,
    ordered,
    variables_in,
)
from nkcore._compiler.frontend.origins import Origins
from nkcore._compiler.frontend.range_bounds import Ranges
from nkcore._compiler.frontend.wrap_flow import WrapFlow
from nkcore._compiler.reachability import closure

ARITHMETIC = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_MOVES = "Var", "cast", "build_tuple", "exhaust_iter"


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
        self._blocks = code.blocks
        for block in code.blocks.values():
            for statement in block.body:
                self._note(block, statement)
        self.reached = Reached(
            *(set(closure(ends, self._inputs.__getitem__)) for ends in self._ends)
        )

    def _note(self, block: Any, statement: Any) -> None:
        node = computed_by(statement)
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
            if index := self._ranges.index_in(node) or self._guarded_index(block, node):
                names.remove(index.name)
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

    def _guarded_index(self, block: Any, node: Any) -> Any:
        """The `i` of an `i < n` that leads straight to `x[i]`, where a wrapped one would fail."""
        if not ordered(node) or node is not self._ranges.comparison(block):
            return None
        origins, (lesser, _), compared = Origins(self._typemap), ordered(node), None
        for statement in self._if_true(block):
            index = self._ranges.index_in(computed_by(statement))
            if computed_by(statement) is node:
                compared = compared or origins.of(lesser.name)
            elif compared and index and compared <= origins.of(index.name):
                return lesser
            origins.note(statement)
        return None

    def _if_true(self, block: Any) -> Iterator[Any]:
        """Its statements, and those that surely follow if its branch is taken."""
        yield from block.body
        labels = [block.terminator.truebr]
        for label in labels:
            yield from self._blocks[label].body
            last = self._blocks[label].terminator
            if operation(last) == "Jump" and last.target not in labels:
                labels.append(last.target)
