"""`for ... in range(...)` as a plain counted loop, which visits the same values as Numba's.

Numba divides to count the steps, and reads the counter under a branch. That leaves LLVM a chain of
selects, and hides that an index is not negative.

Numba takes `stop - start` as a signed number that wraps. So where that overflows, a loop is empty
although Python's is not, or its counter wraps round on the way to `stop`. Both stay so here.
"""

import functools
from typing import Any

from numba.core import cgutils

from nkcore._compiler.frontend.definitions import operation
from nkcore._compiler.frontend.range_bounds import Bounds, Extremes, Ranges
from nkcore._compiler.frontend.translate import translator_of

_UNITS = Extremes(1, 1), Extremes(-1, -1)
_NEAR = Extremes(-(3 << 61), 3 << 61)
_SHORT_STEP = Extremes(-(1 << 16), 1 << 16)
_SHORT_GRID_STEP = Extremes(0, 1 << 48)


class CountedLoops:
    """Mixed into a target's `Lower` class. It leaves alone what is not a translator's copy."""

    builder: Any
    call_conv: Any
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
        builder, start, stop, step = self.builder, given.start, given.stop, given.step
        zero, span = step.type(0), builder.sub(stop, start)
        if bounds.step.low <= 0 <= bounds.step.high:
            with cgutils.if_unlikely(builder, builder.icmp_signed("==", step, zero)):
                message = ("range() arg 3 must not be zero",)
                self.call_conv.return_user_exc(builder, ValueError, message)
        loop = self.context.make_helper(builder, kind)
        loop.iter, loop.step = cgutils.alloca_once_value(builder, start), step
        falls = cgutils.is_neg_int(builder, step)
        rises = builder.icmp_signed(">", span, zero)
        if _comparison(bounds, counter := kind.yield_type):
            has_steps = builder.select(falls, cgutils.is_neg_int(builder, span), rises)
            is_exact = counter.signed and _spans(bounds).within(Extremes.of_type(counter))
            loop.stop = stop if is_exact else builder.select(has_steps, stop, start)
        else:
            # How far the counter may still move, which is negative when the loop is over. Comparing
            # the counter itself would miss the end where a step overflows.
            upwards = builder.sub(builder.select(rises, span, zero), step.type(1))
            room = builder.select(falls, builder.not_(span), upwards)
            loop.count = cgutils.alloca_once_value(builder, room)
            loop.stop = builder.select(falls, step, builder.neg(step))  # what a step adds to that
        return loop._getvalue()

    def _advance(self, pair: Any, loop: Any, bounds: Bounds) -> Any:
        builder, index = self.builder, self.builder.load(loop.iter)
        result = self.context.make_helper(builder, pair)
        result.first = index
        if comparison := _comparison(bounds, pair.first_type):
            result.second = builder.icmp_signed(comparison, index, loop.stop)
        else:
            room = builder.load(loop.count)
            result.second = builder.icmp_signed(">=", room, room.type(0))
            builder.store(builder.add(room, loop.stop, flags=["nsw"]), loop.count)
        # The value after the last may overflow, but then nothing reads it.
        stays = _stays_between(bounds, pair.first_type) or _is_too_slow_to_wrap(bounds, index.type)
        flags = ["nsw"] if stays and pair.first_type.signed else []
        builder.store(builder.add(index, loop.step, flags=flags), loop.iter)
        if flags and bounds.start.low >= 0 and bounds.step.low >= 0:
            with builder.if_then(result.second):
                builder.assume(builder.icmp_signed(">=", index, index.type(0)))
        return result._getvalue()


def _spans(bounds: Bounds) -> Extremes:
    return Extremes(bounds.stop.low - bounds.start.high, bounds.stop.high - bounds.start.low)


def _stays_between(bounds: Bounds, counter: Any) -> bool:
    """Whether `stop - start` cannot overflow into the sign of the step."""
    spans, whole = _spans(bounds), Extremes.of_type(counter)
    upwards = bounds.step.high <= 0 or spans.low >= whole.low
    downwards = bounds.step.low >= 0 or spans.high <= whole.high
    return bool(counter.signed and upwards and downwards)


def _is_too_slow_to_wrap(bounds: Bounds, register: Any) -> bool:
    """A thread, or the grid as a whole, would need 2⁴⁴ steps of a loop that Python skips."""
    steps = _SHORT_GRID_STEP if bounds.strides_grid else _SHORT_STEP
    return bool(register.width == 64 and bounds.start.within(_NEAR) and bounds.step.within(steps))


def _comparison(bounds: Bounds, counter: Any) -> str | None:
    """What holds between the counter and the end until the loop is over, if anything does."""
    stop, step = bounds.stop, bounds.step
    if _stays_between(bounds, counter):
        whole = Extremes.of_type(counter)
        if step.low >= 0 and stop.high - 1 + step.high <= whole.high:
            return "<"
        if step.high <= 0 and stop.low + 1 + step.low >= whole.low:
            return ">"
    return "!=" if step in _UNITS else None
