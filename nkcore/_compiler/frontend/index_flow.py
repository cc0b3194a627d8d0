"""Which of a function's integers serve only as indices, here or in the helpers that it calls."""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

from numba import types

from nkcore._compiler.frontend.definitions import operation, operator_of, variables_in
from nkcore._compiler.frontend.range_bounds import Ranges
from nkcore._compiler.frontend.sure_indices import RETURNS, Effect, Names, SureIndices
from nkcore._compiler.frontend.wrap_flow import WrapFlow
from nkcore._compiler.reachability import closure

ARITHMETIC = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_MOVES = "Var", "cast", "build_tuple", "exhaust_iter"


class Reached(NamedTuple):
    """The variables that reach each kind of use, through copies, tuples, `+`, `-` and `*`."""

    result: Names
    others: Names  # Any use but as the result or an index, unless `SureIndices` excuses it.
    sure_indices: Names  # On every path from the entry.


class IndexFlow:
    def __init__(self, code: Any, typemap: Any, ranges: Ranges, calls: WrapFlow) -> None:
        self._typemap, self._ranges, self._calls = typemap, ranges, calls
        self._inputs: dict[str | int, list[str | int]] = defaultdict(list)
        self._returned: Names = set()
        self._others: Names = set()
        sure = SureIndices(code.blocks, typemap, self._effect)
        for block in code.blocks.values():
            for statement in block.body:
                self._note(statement, sure.excused(statement))
        ends = self._returned, self._others
        result, others = (set(closure(each, self._inputs.__getitem__)) for each in ends)
        self.reached = Reached(result, others, sure.on_entry)

    def _effect(self, statement: Any) -> Effect:
        node = statement.value if operation(statement) == "Assign" else statement
        if inside := self._inside(node):
            operands = enumerate(self._calls.operands(node))
            parts = (part for at, given in operands if at in inside.sure_indices for part in given)
            whole = [part.name for part in parts if part.item is None]
            return Effect(whole, RETURNS not in inside.sure_indices)
        index, is_call = self._index_in(node), operation(node) == "call"
        may_leave = operation(node) == "Yield" or (is_call and self._calls.is_opaque(node))
        return Effect([index.name] if index else [], may_leave)

    def _inside(self, node: Any) -> Reached | None:
        helper = self._calls.helper_in(node)
        return None if helper is None else helper.metadata.get(Reached.__name__)

    def _note(self, statement: Any, excused: Names) -> None:
        node = statement.value if operation(statement) == "Assign" else statement
        names = [each.name for each in variables_in(statement) if each.name not in excused]
        if operation(node) == "Arg":
            self._inputs[statement.target.name].append(node.index)
        elif node is not statement and self._passes_on(node, statement.target.name):
            self._inputs[statement.target.name] += names
        elif inside := self._inside(node):
            self._note_call(node, statement.target.name, inside, excused)
        elif operation(node) == "Return":
            self._returned.update(names)
        else:
            self._others.update(names)

    def _note_call(self, call: Any, target: str, inside: Reached, excused: Names) -> None:
        for position, parts in enumerate(self._calls.operands(call)):
            names = [part.name for part in parts if part.name not in excused]
            self._others.update(names * (position in inside.others))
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
