"""`for ... in range(...)` as a plain counted loop, which visits the same values as `ranges` does.

Numba divides to count the steps, and reads the counter under a branch. That leaves LLVM a chain of
selects, and hides that an index is not negative.
"""

import enum
import functools
from typing import Any

from numba.core import cgutils

from nkcore._compiler.frontend.definitions import operation
from nkcore._compiler.frontend.index_arithmetic import IndexArithmetic
from nkcore._compiler.frontend.range_bounds import (
    INT64,
    NEAR,
    Bounds,
    Extremes,
    Ranges,
    is_short_step,
)
from nkcore._compiler.frontend.ranges import RangeValue, forwards
from nkcore._compiler.frontend.translate import translator_of

_UNITS = Extremes(1, 1), Extremes(-1, -1)
_SHORT_SPAN = Extremes(-1024, 1024)


class _Test(enum.Enum):
    """What holds until the loop is over. All but the first two work where a step overflows."""

    BELOW = enum.auto()  # The counter is below the end.
    ABOVE = enum.auto()
    ROOM = enum.auto()  # How far the counter may still move is not negative.
    STEPS = enum.auto()  # Steps are left, of a number that took a division.
    DISTANCE = enum.auto()  # Some of an unsigned distance is left. No compiler unrolls this.


class CountedLoops(IndexArithmetic):
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    # Whether unrolling is worth a division. It lets a GPU's thread have several loads in flight.
    divides_to_unroll = False

    @functools.cached_property
    def _ranges(self) -> Ranges | None:
        translator = translator_of(self.func_ir.func_id.func)
        return self._all_ranges if translator and translator.options.optimize else None

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        node, step = inst.value, operation(inst.value)
        if step in ("getiter", "iternext") and self._ranges is not None:
            iterator = inst.target if step == "getiter" else node.value
            if bounds := self._ranges.bounds(iterator.name, self._flags):
                held = self.builder, self.typeof(node.value.name), self.loadvar(node.value.name)
                if step == "getiter":
                    return self._start(kind, RangeValue(self.context, *held), bounds)
                return self._advance(kind, self.context.make_helper(*held), bounds)
        return super().lower_assign(kind, inst)

    def _divides(self, bounds: Bounds) -> bool:
        is_grid_stride = bounds.strides_grid and _rises_from_zero(bounds)
        is_unrolled_anyway = bounds.step.low == bounds.step.high or is_grid_stride
        is_short = bounds.spans.within(_SHORT_SPAN)
        return self.divides_to_unroll and not (is_unrolled_anyway or is_short)

    def _test(self, bounds: Bounds, counter: Any) -> _Test:
        return _Test.STEPS if self._divides(bounds) else _cheapest_test(bounds, counter)

    def _start(self, kind: Any, given: RangeValue, bounds: Bounds) -> Any:
        builder, step, test = self.builder, given.step, self._test(bounds, kind.yield_type)
        if bounds.step.low <= 0 <= bounds.step.high:
            given.refuse_zero_step()
        loop = self.context.make_helper(builder, kind)
        loop.iter = cgutils.alloca_once_value(builder, given.start)
        loop.stop, loop.step = given.stop, step
        if test in (_Test.BELOW, _Test.ABOVE):
            if bounds.may_wrap:
                is_empty = cgutils.is_null(builder, given.distance())
                builder.store(builder.select(is_empty, given.stop, given.start), loop.iter)
            return loop._getvalue()
        left = given.count() if test is _Test.STEPS else given.distance()
        if test is _Test.ROOM:
            left = builder.sub(left, step.type(1))
        loop.count = cgutils.alloca_once_value(builder, left)
        if self._tests_sign(bounds, kind.yield_type):  # No end is compared, so its field is free.
            loop.stop = builder.zext(self._is_never_negative(given, bounds), step.type)
        return loop._getvalue()

    def _tests_sign(self, bounds: Bounds, counter: Any) -> bool:
        """Whether to ask before the loop if the counter is never negative.

        LLVM can often tell once helpers are inlined and assumptions made. If not, the question
        leaves unrolling to the assembler, which then issues the loads together, not one by one.
        """
        is_strided = self._divides(bounds) and not _rises_from_zero(bounds)
        return bool(counter.signed and (is_strided or _may_cross(bounds)))

    def _is_never_negative(self, given: RangeValue, bounds: Bounds) -> Any:
        builder, is_exact = self.builder, self.builder.not_(given.has_wrapped)

        def at_least(value: Any, least: int) -> Any:
            return builder.icmp_signed(">=", value, value.type(least))

        stops_in_time = builder.or_(is_exact, at_least(given.stop, 0))
        if _may_cross(bounds) and _has_short_steps(bounds):
            is_too_slow = builder.not_(at_least(given.start, NEAR.high))
            stops_in_time = builder.or_(stops_in_time, is_too_slow)
        rises = builder.and_(at_least(given.start, 0), at_least(given.step, 0))
        falls = builder.and_(cgutils.is_neg_int(builder, given.step), at_least(given.stop, -1))
        return builder.or_(builder.and_(rises, stops_in_time), builder.and_(falls, is_exact))

    def _advance(self, pair: Any, loop: Any, bounds: Bounds) -> Any:
        builder, index, counter = self.builder, self.builder.load(loop.iter), pair.first_type
        result = self.context.make_helper(builder, pair)
        result.first, result.second = index, self._goes_on(loop, index, self._test(bounds, counter))
        # The value after the last may overflow, but then nothing reads it.
        flags = ["nsw"] if counter.signed and not _may_cross(bounds) else []
        builder.store(builder.add(index, loop.step, flags=flags), loop.iter)
        if self._tests_sign(bounds, counter):
            was_never = cgutils.is_not_null(builder, loop.stop)
            with builder.if_then(builder.and_(result.second, was_never)):
                builder.assume(builder.icmp_signed(">=", index, index.type(0)))
        elif counter.signed and _rises_from_zero(bounds):
            with builder.if_then(result.second):
                builder.assume(builder.icmp_signed(">=", index, index.type(0)))
                builder.assume(builder.icmp_unsigned("<", index, loop.stop))  # Its high bits.
        return result._getvalue()

    def _goes_on(self, loop: Any, index: Any, test: _Test) -> Any:
        builder = self.builder
        if test in (_Test.BELOW, _Test.ABOVE):
            return builder.icmp_signed("<" if test is _Test.BELOW else ">", index, loop.stop)
        left, stride = builder.load(loop.count), forwards(builder, loop.step, loop.step)
        if test is _Test.ROOM:
            builder.store(builder.add(left, builder.neg(stride), flags=["nsw"]), loop.count)
            return builder.icmp_signed(">=", left, left.type(0))
        used = left.type(1)
        if test is _Test.DISTANCE:
            used = builder.select(builder.icmp_unsigned("<", left, stride), left, stride)
        builder.store(builder.sub(left, used), loop.count)
        return cgutils.is_not_null(builder, left)


def _rises_from_zero(bounds: Bounds) -> bool:
    return bounds.start.low >= 0 and bounds.step.low >= 0


def _has_short_steps(bounds: Bounds) -> bool:
    return is_short_step(bounds.step, bounds.strides_grid)


def _may_mislead(bounds: Bounds) -> bool:
    """Whether a wrapped bound, noted or not, can put the end ahead of a counter that is past it."""
    upwards = bounds.step.high > 0 and bounds.spans.low < INT64.low + bounds.may_wrap
    return upwards or (bounds.step.low < 0 and bounds.spans.high > INT64.high)


def _may_cross(bounds: Bounds) -> bool:
    """Whether the counter may wrap on its way to a bound that has."""
    is_too_slow = bounds.start.within(NEAR) and _has_short_steps(bounds)
    return bounds.may_wrap and _may_mislead(bounds) and not is_too_slow


def _cheapest_test(bounds: Bounds, counter: Any) -> _Test:
    stop, step, spans, whole = bounds.stop, bounds.step, bounds.spans, Extremes.of_type(counter)
    if counter.signed and not _may_mislead(bounds):
        if step.low >= 0 and stop.high - 1 + step.high <= whole.high:
            return _Test.BELOW
        if step.high <= 0 and stop.low + 1 + step.low >= whole.low:
            return _Test.ABOVE
    if step in _UNITS:
        return _Test.STEPS
    fits_upwards = step.high <= 0 or spans.high <= whole.high
    fits_downwards = step.low >= 0 or spans.low >= whole.low
    if not counter.signed or (fits_upwards and fits_downwards):
        return _Test.ROOM
    return _Test.STEPS if _has_short_steps(bounds) else _Test.DISTANCE
