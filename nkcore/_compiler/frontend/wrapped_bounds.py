"""Notes at run time whether a bound of a `range` has wrapped, as `last + 1` or a uint64 can.

Its value alone cannot tell: `range(5, INT64_MAX + 1)` and `range(5, INT64_MIN)` are the same bits.
"""

import functools
import operator
from collections import defaultdict
from typing import Any

from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.definitions import operation, operator_of
from nkcore._compiler.frontend.range_bounds import INT64, Extremes, Ranges

_CHECKED = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_GROWING = (*_CHECKED, operator.lshift, operator.pow, operator.neg)
_BITWISE = (operator.and_, operator.or_, operator.xor)


class WrappedBounds:
    """Mixed into a target's `Lower` class. A range that it loads gets `has_wrapped`."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any
    typeof: Any

    @functools.cached_property
    def _all_ranges(self) -> Ranges:
        return Ranges(self.func_ir, self.fndesc.typemap, self.fndesc.calltypes)

    @functools.cached_property
    def _flags(self) -> dict[str, Any]:
        """For each variable on a way from a wrapped value to a range, the range included."""
        waiting = [n for n, kind in self.fndesc.typemap.items() if kind == types.range_state64_type]
        users, wrapping, feeding = defaultdict(list), [], set(waiting)
        for name in waiting:
            for node in self._all_ranges.assigned.get(name, ()):
                inputs = [each.name for each in self._inputs(node)]
                if operator_of(node) in _GROWING or any(map(self._is_uint64, inputs)):
                    wrapping.append(name)
                for each in filter(self._is_unbounded, inputs):
                    users[each].append(name)
                    if each not in feeding:
                        feeding.add(each)
                        waiting.append(each)
        flags = {}
        for name in wrapping:
            if name not in flags:
                flags[name] = cgutils.alloca_once(self.builder, cgutils.bool_t)
                wrapping += users[name]
        return flags

    def _is_uint64(self, name: str) -> bool:
        return bool(types.unliteral(self.typeof(name)) == types.uint64)

    def _is_unbounded(self, name: str) -> bool:
        holds_integers = isinstance(
            self.typeof(name), (types.Integer, types.BaseTuple, types.RangeType)
        )
        return holds_integers and INT64.within(self._all_ranges.extremes(name))

    def _is_mask(self, variable: Any) -> bool:
        """One that clears the sign, and all that wrapping lost."""
        return self._all_ranges.extremes(variable.name).within(Extremes(0, INT64.high))

    def _inputs(self, node: Any) -> list[Any]:
        """Those whose wrapping carries over to its value."""
        match operation(node):
            case "Var":
                return [node]
            case "binop" | "inplace_binop" if operator_of(node) in _GROWING:
                return [node.lhs, node.rhs]
            case "binop" | "inplace_binop" if operator_of(node) in _BITWISE:
                sides = [node.lhs, node.rhs]
                is_cut = operator_of(node) is operator.and_ and any(map(self._is_mask, sides))
                return [] if is_cut else sides
            case "unary" | "static_getitem" | "getitem" | "exhaust_iter":
                return [node.value]
            case "build_tuple":
                return list(node.items)
            case "call":
                callee, given = self._all_ranges.callee(node), [*node.args, node.vararg]
                is_cast = isinstance(self.typeof(node.func.name), types.NumberClass)
                if is_cast or callee is range or callee is int:
                    return [each for each in given[: 2 if callee is range else None] if each]
        return []

    def loadvar(self, name: str) -> Any:
        value = super().loadvar(name)  # type: ignore[misc]
        if self.typeof(name) == types.range_state64_type and name in self._flags:
            value.has_wrapped = self.builder.load(self._flags[name])
        return value

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        value = super().lower_assign(kind, inst)  # type: ignore[misc]
        if (flag := self._flags.get(inst.target.name)) is not None:
            causes = [self._has_wrapped(each.name) for each in self._inputs(inst.value)]
            if kind == types.int64 and operator_of(inst.value) in _GROWING:
                causes.append(self._overflows(inst.value, value))
            self.builder.store(functools.reduce(self.builder.or_, causes, cgutils.false_bit), flag)
        return value

    def _has_wrapped(self, name: str) -> Any:
        if self._is_uint64(name):
            return cgutils.is_neg_int(self.builder, self.loadvar(name))
        return self.builder.load(self._flags[name]) if name in self._flags else cgutils.false_bit

    def _overflows(self, node: Any, result: Any) -> Any:
        builder, names = self.builder, [each.name for each in self._inputs(node)]
        # 2⁶³ is the one end past the type that leaves all of a loop's values inside it.
        is_just_past = builder.icmp_signed("==", result, result.type(INT64.low))
        are_integers = all(
            isinstance(self.typeof(n), (types.Integer, types.Boolean)) for n in names
        )
        if not are_integers or operator_of(node) is operator.neg:
            return is_just_past
        a, b = (
            self.context.cast(builder, self.loadvar(n), self.typeof(n), types.int64) for n in names
        )
        if checked := _CHECKED.get(operator_of(node)):
            return builder.extract_value(getattr(builder, f"{checked}_with_overflow")(a, b), 1)
        return builder.and_(is_just_past, builder.not_(cgutils.is_neg_int(builder, a)))
