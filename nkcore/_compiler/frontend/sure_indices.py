"""Which variables' values go into an index on every path through a statement.

An access is undefined if its index has overflowed, so no use of such a value has to wrap.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from numba import types

from nkcore._compiler.frontend.definitions import operation, operator_of, variables_in
from nkcore._compiler.reachability import closure

Names = set[str | int]  # An argument is the variable that has its position for a name.
RETURNS = "return"  # No variable has this name. It is in a set if no path from there raises.

_BELOW, _ABOVE = (operator.lt, operator.le), (operator.gt, operator.ge)


class Effect(NamedTuple):
    """Of one statement, or of the helper that it calls."""

    indices: Iterable[str]
    may_leave: bool


class SureIndices:
    def __init__(self, blocks: Any, typemap: Any, effect: Callable[[Any], Effect]) -> None:
        self._blocks, self._typemap = blocks, typemap
        self._effects = {id(each): effect(each) for one in blocks.values() for each in one.body}
        after = {label: block.terminator.get_targets() for label, block in blocks.items()}
        before = defaultdict(list)
        for label, successors in after.items():
            for successor in successors:
                before[successor].append(label)
        ending = closure((label for label in blocks if not after[label]), before.__getitem__)
        after |= {label: [] for label in blocks if label not in ending}
        self._made_for_index: dict[int, bool] = {}
        self._excused: dict[int, Names] = defaultdict(set)
        self._ahead = _on_every_path(sorted(blocks, reverse=True), after, self._backwards)
        _on_every_path(sorted(blocks), before, self._forwards)
        self.on_entry = self._ahead[min(blocks)]
        for block in blocks.values():
            for test, name in self._guards(block):
                self._excused[id(test)].add(name)

    def excused(self, statement: Any) -> Names:
        """Of the variables that it reads."""
        return self._excused[id(statement)]

    def _backwards(self, label: int, ahead: Names) -> Names:
        for statement in reversed(self._blocks[label].body):
            self._made_for_index[id(statement)] = _assigned_by(statement) in ahead
            self._step_back(statement, ahead)
        return ahead

    def _step_back(self, statement: Any, ahead: Names) -> None:
        effect = self._effects[id(statement)]
        if operation(statement) == "Return":
            ahead.add(RETURNS)
        elif _assigned_by(statement) in ahead:
            ahead.remove(statement.target.name)
            ahead.update(self._terms(statement))
        if effect.may_leave:
            ahead.clear()
        ahead.update(effect.indices)

    def _terms(self, statement: Any) -> list[str | int]:
        """Not those of a difference, which may be small although both have wrapped."""
        node = statement.value
        names: list[str | int] = [each.name for each in variables_in(statement)]
        if operation(node) == "build_tuple":
            return names
        kind = self._typemap[statement.target.name]
        if not (kind == types.int64 or isinstance(kind, types.BaseTuple)):
            return []  # A narrower index shows nothing of the high bits.
        if operation(node) == "Arg":
            return [node.index]
        is_sum_or_product = operator_of(node) in (operator.add, operator.mul)
        return names if operation(node) == "Var" or is_sum_or_product else []

    def _forwards(self, label: int, sure: Names) -> Names:
        sure |= self._ahead[label]
        for statement in self._blocks[label].body:
            read = self._excused[id(statement)] = sure & {v.name for v in variables_in(statement)}
            if operation(statement) == "Assign":
                is_copy = operation(statement.value) == "Var" and bool(read)
                keep = sure.add if is_copy or self._made_for_index[id(statement)] else sure.discard
                keep(statement.target.name)
        return sure

    def _guards(self, block: Any) -> Iterator[tuple[Any, str]]:
        """The `i` of an `i < n` that leads to `x[i]`, where one that has wrapped would go too."""
        if (test := _deciding(block)) is None:
            return
        sides, branch = (test.value.lhs, test.value.rhs), block.terminator
        lesser = sides if operator_of(test.value) in _BELOW else sides[::-1]
        for variable, label in zip(lesser, (branch.truebr, branch.falsebr), strict=True):
            if self._leads_to_index(block, test, variable.name, set(self._ahead[label])):
                yield test, variable.name

    def _leads_to_index(self, block: Any, test: Any, name: str, ahead: Names) -> bool:
        """It asks where the value is made, since the test and the index may each read a copy."""
        is_before_test = False
        for statement in reversed(block.body):
            if is_before_test and _assigned_by(statement) == name:
                if name in ahead or operation(statement.value) != "Var":
                    break
                name = statement.value.name
            self._step_back(statement, ahead)
            is_before_test |= statement is test
        return name in ahead


def _assigned_by(statement: Any) -> str | None:
    return statement.target.name if operation(statement) == "Assign" else None


def _deciding(block: Any) -> Any:
    """The assignment of a `<`, `<=`, `>` or `>=` whose `bool` the block branches on."""
    if operation(block.terminator) != "Branch":
        return None
    made = {_assigned_by(each): each for each in block.body}
    as_bool: Any = getattr(made.get(block.terminator.cond.name), "value", None)
    test = made.get(as_bool.args[0].name) if operation(as_bool) == "call" and as_bool.args else None
    return test if test and operator_of(test.value) in (*_BELOW, *_ABOVE) else None


def _on_every_path(
    labels: list[int], sources: Mapping[int, list[int]], through: Callable[[int, Names], Names]
) -> dict[int, Names]:
    """What each block passes on of the names that all its sources do. A loop is taken to end."""
    found: dict[int, Names] = {}
    is_settled = False
    while not is_settled:
        last = dict(found)
        for label in labels:
            known = [found[each] for each in sources[label] if each in found]
            if known or not sources[label]:
                found[label] = through(label, set.intersection(*known) if known else set())
        is_settled = found == last
    return found
