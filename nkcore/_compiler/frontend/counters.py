"""Which of a function's `i += step` cannot overflow. Without `nsw`, LLVM cannot count their turns.

On every path there, `i` has been an index or has been found below a limit. If the sizes of that
limit and of the step depend on the arguments, the code tests them, and a launch's assumptions
remove the tests. A counter that takes short steps from near zero is taken not to reach int64's end.
"""

import enum
import itertools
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
from nkcore._compiler.frontend.range_bounds import INT64, NEAR, Extremes, Ranges, is_short_step
from nkcore._compiler.reachability import closure

HALF = 1 << 62  # A counter of at most this has room for any smaller step.
_FAR = "a start that may be far from zero"


class _Has(enum.Enum):
    LIMIT = enum.auto()  # It is at most something.
    ROOM_FOR_ONE = enum.auto()  # It is less than something.
    ROOM_IF_LIMITS_DO = enum.auto()  # It is at most one of `Counters.limits`, or has ROOM.
    ROOM = enum.auto()  # It is at most HALF.


class _Increment(NamedTuple):
    counter: str
    step: Any


_Facts = set[tuple[object, _Has]]  # Of variables between blocks, and of their origins inside one.


class Counters:
    """Expressions go by their `id`."""

    def __init__(self, code: Any, typemap: Any, ranges: Ranges) -> None:
        self._typemap, self._ranges = typemap, ranges
        self._increments = dict(self._find_increments())
        counters = (each.counter for each in self._increments.values())
        self._names = closure(counters, self._copied_from)
        self._known: dict[int, set[_Has]] = {}  # Of the counter at each increment.
        self.limits: dict[int, list[str]] = {}  # What each comparison must test against HALF.
        if self._increments:
            self._follow(code.blocks)

    def never_overflows(self, node: Any) -> bool:
        if _Has.LIMIT not in self._known.get(id(node), ()):
            return False
        (counter, step), known = self._increments[id(node)], self._known[id(node)]
        most = HALF - 1 if _Has.ROOM in known else 1 if _Has.ROOM_FOR_ONE in known else 0
        return self._ranges.extremes(step.name).within(Extremes(0, most)) or self._is_slow(counter)

    def step_to_test(self, node: Any) -> str | None:
        """The sum fits if this is at least 0 and below HALF, and no limit has been above HALF.

        A test that stays in the code would hide a constant step, which LLVM can use as it is.
        """
        if _Has.ROOM_IF_LIMITS_DO not in self._known.get(id(node), ()):
            return None
        step = self._ranges.extremes(name := self._increments[id(node)].step.name)
        return name if step.low != step.high and self._is_steady(name) else None

    def _find_increments(self) -> Iterator[tuple[int, _Increment]]:
        for name, nodes in self._ranges.assigned.items():
            for node in (each for each in nodes if operator_of(each) is operator.add):
                for counter, step in (node.lhs, node.rhs), (node.rhs, node.lhs):
                    is_wide = self._typemap[counter.name] == types.int64 and self._fits(step.name)
                    if is_wide and name in closure([counter.name], self._copied_from):
                        yield id(node), _Increment(counter.name, step)

    def _copied_from(self, name: str) -> list[str]:
        nodes = self._ranges.assigned.get(name, ())
        return [node.name for node in nodes if operation(node) == "Var"]

    def _fits(self, name: str) -> bool:
        return Extremes.of_type(self._typemap[name]).within(INT64)

    def _is_slow(self, counter: str) -> bool:
        """Whether all its values come by copies and short steps from a start near zero."""
        return _FAR not in closure([counter], self._earlier)

    def _earlier(self, name: str) -> Iterator[str]:
        """What it was a copy or a short step ago."""
        ranges = self._ranges
        if name == _FAR or ranges.extremes(name).within(NEAR):
            return
        for node in ranges.assigned[name]:
            last, step = self._increments.get(id(node), (_FAR, None))
            if step and is_short_step(ranges.extremes(step.name), ranges.counts_blocks(step)):
                yield last
            else:
                yield node.name if operation(node) == "Var" else _FAR

    def _is_steady(self, name: str) -> bool:
        """Whether it is made of arguments, extents and the like, with no load and no loop."""
        for each in closure([name], self._inputs):
            nodes = self._ranges.assigned.get(each, ())
            is_carried = len(nodes) > 1 and each in closure(self._inputs(each), self._inputs)
            if is_carried or (not self._is_array(each) and any(map(self._varies, nodes))):
                return False
        return True

    def _inputs(self, name: str) -> list[str]:
        nodes = () if self._is_array(name) else self._ranges.assigned.get(name, ())
        return [read.name for node in nodes for read in variables_in(node)]

    def _is_array(self, name: str) -> bool:
        return isinstance(self._typemap[name], types.Array)

    def _varies(self, node: Any) -> bool:
        has_array = any(self._is_array(each.name) for each in variables_in(node))
        is_extent = operation(node) == "getattr" or self._ranges.callee(node) is len
        return operation(node) == "iternext" or (has_array and not is_extent)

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
        origins, test = Origins(self._typemap), self._ranges.comparison(block)
        outcomes: list[_Facts] = [set(), set()]
        for statement in block.body:
            node = computed_by(statement)
            if id(node) in self._increments:
                (value,) = origins.of(self._increments[id(node)].counter)
                self._known[id(node)] = {fact for fact in _Has if (value, fact) in facts}
            if index := self._ranges.index_in(node):
                facts.update(itertools.product(origins.of(index.name), _Has))
            if node is test and all(self._fits(each.name) for each in variables_in(test)):
                outcomes = list(self._outcomes(test, origins))
            origins.note(statement)
        held = [(name, value) for name in self._names for value in origins.of(name)]
        return [
            {(name, fact) for name, value in held for fact in _Has if (value, fact) in found}
            for found in (facts | each for each in outcomes)
        ]

    def _outcomes(self, test: Any, origins: Origins) -> Iterator[_Facts]:
        """What follows for the lesser side if it holds, and for the other if it does not.

        It also notes the limits that those facts rest on.
        """
        sides, is_strict = ordered(test), operator_of(test) in (operator.lt, operator.gt)
        self.limits[id(test)] = []
        for (lesser, limit), is_less in (sides, is_strict), (sides[::-1], not is_strict):
            value, found = origins.of(lesser.name), [_Has.LIMIT, *[_Has.ROOM_FOR_ONE] * is_less]
            is_counter = any(value == origins.of(name) for name in self._names)
            if self._ranges.extremes(limit.name).high <= HALF:
                found = list(_Has)
            elif is_counter and self._is_steady(limit.name):
                found.append(_Has.ROOM_IF_LIMITS_DO)
                self.limits[id(test)].append(limit.name)
            yield set(itertools.product(value, found))
