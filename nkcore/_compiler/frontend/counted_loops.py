"""`for ... in range(...)` as a plain counted loop, which visits the same values as `ranges` does.

Numba divides to count the steps, and reads the counter under a branch. That leaves LLVM a chain of
selects, and hides that an index is not negative.
"""

import functools
from typing import Any

from numba.core import cgutils

from nkcore._compiler.frontend import ranges
from nkcore._compiler.frontend.definitions import operation
from nkcore._compiler.frontend.range_bounds import Bounds, Extremes, Ranges
from nkcore._compiler.frontend.translate import translator_of

_UNITS = Extremes(1, 1), Extremes(-1, -1)
_SHORT_STEP = Extremes(-(1 << 16), 1 << 16)
_SHORT_GRID_STEP = Extremes(0, 1 << 48)


class CountedLoops:
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    builder: Any
    context: Any
    fndesc: Any
    func_ir: Any
    loadvar: Any
    typeof: Any

    @functools.cached_property
    def _ranges(self) -> Ranges | None:
        translator = translator_of(self.func_ir.func_id.func)
        if translator is None or not translator.options.optimize:
            return None
        return Ranges(self.func_ir, self.fndesc.typemap, self.fndesc.calltypes)

    def lower_assign(self, kind: Any, inst: Any) -> Any:
        node, step = inst.value, operation(inst.value)
        if step in ("getiter", "iternext") and self._ranges is not None:
            iterator = inst.target if step == "getiter" else node.value
            if bounds := self._ranges.bounds(iterator.name):
                held = self.typeof(node.value.name), self.loadvar(node.value.name)
                lower = self._start if step == "getiter" else self._advance
                return lower(kind, self.context.make_helper(self.builder, *held), bounds)
        return super().lower_assign(kind, inst)  # type: ignore[misc]

    def _start(self, kind: Any, given: Any, bounds: Bounds) -> Any:
        builder, start, step, counter = self.builder, given.start, given.step, kind.yield_type
        if bounds.step.low <= 0 <= bounds.step.high:
            ranges.refuse_zero(self.context, builder, step)
        loop = self.context.make_helper(builder, kind)
        loop.iter, loop.stop, loop.step = (
            cgutils.alloca_once_value(builder, start),
            given.stop,
            step,
        )
        comparison = _comparison(bounds, counter)
        if comparison in ("<", ">"):
            return loop._getvalue()
        room = ranges.distance(builder, given, counter.signed)
        if comparison:
            loop.stop = builder.select(cgutils.is_null(builder, room), start, given.stop)
            return loop._getvalue()
        # Comparing the counter itself would miss the end where a step overflows, so the loop uses
        # up the distance instead. That is cheaper where it may end below zero.
        if _has_signed_room(bounds, counter):
            most = step.type((1 << counter.bitwidth - 1) - 1)
            is_too_far = cgutils.is_neg_int(builder, room)
            room = builder.select(is_too_far, most, builder.sub(room, step.type(1)))
        loop.count, loop.stop = (
            cgutils.alloca_once_value(builder, room),
            ranges.stride(builder, step),
        )
        return loop._getvalue()

    def _advance(self, pair: Any, loop: Any, bounds: Bounds) -> Any:
        builder, index, counter = self.builder, self.builder.load(loop.iter), pair.first_type
        result = self.context.make_helper(builder, pair)
        result.first = index
        if comparison := _comparison(bounds, counter):
            result.second = builder.icmp_signed(comparison, index, loop.stop)
        elif _has_signed_room(bounds, counter):
            room = builder.load(loop.count)
            result.second = builder.icmp_signed(">=", room, room.type(0))
            builder.store(builder.add(room, builder.neg(loop.stop), flags=["nsw"]), loop.count)
        else:
            room = builder.load(loop.count)
            result.second = cgutils.is_not_null(builder, room)
            used = builder.select(builder.icmp_unsigned("<", room, loop.stop), room, loop.stop)
            builder.store(builder.sub(room, used), loop.count)
        # The value after the last may overflow, but then nothing reads it.
        flags = ["nsw"] if counter.signed else []
        builder.store(builder.add(index, loop.step, flags=flags), loop.iter)
        if counter.signed and bounds.start.low >= 0 and bounds.step.low >= 0:
            with builder.if_then(result.second):
                builder.assume(builder.icmp_signed(">=", index, index.type(0)))
        return result._getvalue()


def _has_signed_room(bounds: Bounds, counter: Any) -> bool:
    """The distance fits, or a thread or the whole grid would need 2⁴⁶ steps to use up what does."""
    spans = Extremes(bounds.stop.low - bounds.start.high, bounds.stop.high - bounds.start.low)
    steps = _SHORT_GRID_STEP if bounds.strides_grid else _SHORT_STEP
    is_slow = counter.bitwidth == 64 and bounds.step.within(steps)
    return bool(not counter.signed or spans.within(Extremes.of_type(counter)) or is_slow)


def _comparison(bounds: Bounds, counter: Any) -> str | None:
    """What holds between the counter and the end until the loop is over, if anything does."""
    stop, step, whole = bounds.stop, bounds.step, Extremes.of_type(counter)
    if not counter.signed:
        return "!=" if step in _UNITS else None
    if step.low >= 0 and stop.high - 1 + step.high <= whole.high:
        return "<"
    if step.high <= 0 and stop.low + 1 + step.low >= whole.low:
        return ">"
    return None
