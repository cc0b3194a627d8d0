"""Which of a function's `i += step` cannot overflow. Without `nsw`, LLVM cannot count their turns.

On every path to one, `i` has been an index or has been found below a limit.
"""

import enum
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from numba import types

from nkcore._compiler.frontend.copies import Copies
from nkcore._compiler.frontend.definitions import (
    computed_by,
    operation,
    operator_of,
    ordered,
    variables_in,
)
from nkcore._compiler.frontend.range_bounds import INT64, Extremes, Ranges
from nkcore._compiler.reachability import closure

LOW = 1 << 62  # A number up to this has room for a step below it.


class _Is(enum.Enum):
    NOT_HIGHEST = enum.auto()
    LOW_IF_LIMITS_ARE = enum.auto()
    LOW = enum.auto()


_Facts = set[tuple[object, _Is]]  # Of variables between blocks, and of `Copies.origins` inside one.


class Counters:
    """Expressions go by their `id`."""

    def __init__(self, code: Any, typemap: Any, ranges: Ranges) -> None:
        self._typemap, self._ranges = typemap, ranges
        self._increments = dict(self._find_increments())
        self._names = closure((name for name, _ in self._increments.values()), self._copied_from)
        self._known: dict[int, set[_Is]] = {}  # Of the counter at each increment.
        self.limits: dict[int, list[str]] = {}  # Those of each comparison that may not be low.
        if self._increments:
            self._follow(code.blocks)

    def never_overflows(self, node: Any) -> bool:
        if not (known := self._known.get(id(node))):
            return False
        step = self._ranges.extremes(self._increments[id(node)][1])
        most = LOW - 1 if _Is.LOW in known else 1 if _Is.NOT_HIGHEST in known else 0
        return step.within(Extremes(0, most))

    def step_to_test(self, node: Any) -> str | None:
        """If this is from 0 up to LOW, and all `limits` have been low, the sum does not overflow.

        A test that lasts until run time would hide a constant step, which LLVM can use as it is.
        """
        if _Is.LOW_IF_LIMITS_ARE not in self._known.get(id(node), ()):
            return None
        step = self._ranges.extremes(name := self._increments[id(node)][1])
        return name if step.low < step.high and self._is_steady(name) else None

    def _find_increments(self) -> Iterator[tuple[int, tuple[str, str]]]:
        """Each with its counter and its step."""
        for name, nodes in self._ranges.assigned.items():
            for node in (each for each in nodes if operator_of(each) is operator.add):
                sides = node.lhs.name, node.rhs.name
                for counter, step in sides, sides[::-1]:
                    is_wide = self._typemap[counter] == types.int64 and self._fits(step)
                    if is_wide and name in closure([counter], self._copied_from):
                        yield id(node), (counter, step)

    def _copied_from(self, name: str) -> list[str]:
        nodes = self._ranges.assigned.get(name, ())
        return [node.name for node in nodes if operation(node) == "Var"]

    def _fits(self, name: str) -> bool:
        return Extremes.of_type(self._typemap[name]).within(INT64)

    def _is_steady(self, name: str) -> bool:
        """Made of arguments, extents and the like, so that a launch's assumptions settle a test."""
        assigned = self._ranges.assigned

        def inputs(each: str) -> list[str]:
            return [read.name for node in assigned.get(each, ()) for read in variables_in(node)]

        for nodes in (assigned.get(each, ()) for each in closure([name], inputs)):
            if len(nodes) != 1 or operation(nodes[0]) in ("getitem", "iternext"):
                return False
        return True

    def _follow(self, blocks: Any) -> None:
        """A loop starts with all that holds on entry, and facts drop out until the rest last."""
        arriving: dict[int, dict[object, _Facts]] = defaultdict(dict)  # By each way into a block.
        arriving[min(blocks)]["entry"], pending = set(), {min(blocks)}
        while pending:
            pending.remove(label := min(pending))
            leaving = self._through(blocks[label], set.intersection(*arriving[label].values()))
            for way, target in enumerate(blocks[label].terminator.get_targets()):
                if arriving[target].get((label, way)) != leaving[way]:
                    arriving[target][label, way] = leaving[way]
                    pending.add(target)

    def _through(self, block: Any, facts: _Facts) -> list[_Facts]:
        """What holds if its branch is taken, and what if not."""
        copies, test = Copies(self._typemap), self._ranges.comparison(block)
        outcomes: list[_Facts] = [set(), set()]
        for statement in block.body:
            node = computed_by(statement)
            if id(node) in self._increments:
                (value,) = copies.origins(self._increments[id(node)][0])
                self._known[id(node)] = {fact for fact in _Is if (value, fact) in facts}
            if index := self._ranges.index_in(node):
                facts.update(itertools.product(copies.origins(index.name), _Is))
            if node is test and all(self._fits(each.name) for each in variables_in(test)):
                outcomes = list(self._outcomes(test, copies))
            copies.note(statement)
        held = [(name, value) for name in self._names for value in copies.origins(name)]
        return [
            {(name, fact) for name, value in held for fact in _Is if (value, fact) in found}
            for found in (facts | each for each in outcomes)
        ]

    def _outcomes(self, test: Any, copies: Copies) -> Iterator[_Facts]:
        """What follows for the lesser side if it holds, and for the other if it does not."""
        sides, is_strict = ordered(test), operator_of(test) in (operator.lt, operator.gt)
        self.limits[id(test)] = []
        for (lesser, limit), is_less in (sides, is_strict), (sides[::-1], not is_strict):
            value, found = copies.origins(lesser.name), [_Is.NOT_HIGHEST] * is_less
            is_counter = any(value == copies.origins(name) for name in self._names)
            if self._ranges.extremes(limit.name).high <= LOW:
                found = list(_Is)
            elif is_counter and self._is_steady(limit.name):
                found.append(_Is.LOW_IF_LIMITS_ARE)
                self.limits[id(test)].append(limit.name)
            yield set(itertools.product(value, found))
