"""Python's `range` for signed bounds of any distance, wherever no counted loop stands in for it.

Numba takes `stop - start` as a signed number. Where that overflows, `range(-1, INT_MAX)` is empty
and `range(INT_MAX, INT_MIN)` is not. But it is right for a bound that has itself wrapped, so it
stays for any that may have, and for unsigned ranges: Numba's `-radius` is unsigned if `radius` is.
"""

import builtins
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError

from nkcore._compiler.frontend.patching import lowered_first, patched

FLAG = ir.IntType(8)
# Flags combine by `or`. A bound that is JUST_PAST has wrapped once, so its sign shows which way.
INSIDE, JUST_PAST, ANYWHERE = FLAG(0), FLAG(1), FLAG(3)


def forwards(builder: Any, step: Any, difference: Any) -> Any:
    """In the direction of the step."""
    return builder.select(cgutils.is_neg_int(builder, step), builder.neg(difference), difference)


class RangeValue:
    """The code for one value of a range type."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        fields = context.make_helper(builder, kind, value)
        self._context, self._builder = context, builder
        self.start, self.stop, self.step = fields.start, fields.stop, fields.step
        if_unknown = {types.int32: INSIDE, types.uint64: JUST_PAST}.get(kind.dtype, ANYWHERE)
        self._flag = getattr(value, "wrap_flag", if_unknown)
        self.has_wrapped = cgutils.is_not_null(builder, self._flag)

    def refuse_zero_step(self) -> None:
        context, builder = self._context, self._builder
        # numba-cuda has a calling convention for each function, and Numba one for the target.
        convention = getattr(context.fndesc, "call_conv", None) or context.call_conv
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, self.step)):
            convention.return_user_exc(builder, ValueError, ("range() arg 3 must not be zero",))

    def forwards(self, difference: Any) -> Any:
        return forwards(self._builder, self.step, difference)

    def distance(self) -> Any:
        """How far `stop` lies ahead, as an unsigned number, or 0."""
        builder, span = self._builder, self._builder.sub(self.stop, self.start)
        exactly = self._in_direction(lambda way: builder.icmp_signed(way, self.stop, self.start))
        is_ahead = cgutils.alloca_once_value(builder, exactly)
        # Nearer to zero the two rules agree, and LLVM can leave out much of the flag's work.
        with cgutils.if_unlikely(builder, self._has_far_bound()):
            wrapped = self._is_ahead_by(span)
            builder.store(builder.select(self.has_wrapped, wrapped, exactly), is_ahead)
        return builder.select(builder.load(is_ahead), self.forwards(span), span.type(0))

    def _has_far_bound(self) -> Any:
        builder, quarter = self._builder, self.step.type(1 << self.step.type.width - 2)
        moved = (builder.add(each, quarter) for each in (self.start, self.stop))
        return cgutils.is_neg_int(builder, builder.or_(*moved))

    def _in_direction(self, holds: Callable[[str], Any]) -> Any:
        falls = cgutils.is_neg_int(self._builder, self.step)
        return self._builder.select(falls, holds("<"), holds(">"))

    def _is_ahead_by(self, span: Any) -> Any:
        """Numba's rule."""
        builder = self._builder
        is_half_way = builder.icmp_signed("==", span, span.type(-1 << span.type.width - 1))
        is_just_past = builder.icmp_unsigned("==", self._flag, JUST_PAST)
        # Half way round, Numba's count overflows to no steps if it divides by -1.
        is_counted = builder.icmp_signed("!=", self.step, span.type(-1))

        def holds(order: str) -> Any:
            wrapped = builder.icmp_signed(order, span, span.type(0))
            as_unsigned = builder.icmp_unsigned(order, self.stop, self.start)
            half_way = builder.select(is_just_past, as_unsigned, builder.and_(wrapped, is_counted))
            return builder.select(is_half_way, half_way, wrapped)

        return self._in_direction(holds)

    def count(self) -> Any:
        """As an unsigned number."""
        builder, far, one = self._builder, self.distance(), self.step.type(1)
        after_first = builder.udiv(builder.sub(far, one), self.forwards(self.step))
        return builder.select(cgutils.is_null(builder, far), far, builder.add(after_first, one))


def _given(context: Any, builder: Any, signature: Any, values: Any) -> RangeValue:
    given = RangeValue(context, builder, signature.args[0], values[0])
    given.refuse_zero_step()
    return given


def _len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    count = _given(context, builder, signature, values).count()
    return builder.zext(count, context.get_value_type(signature.return_type))


def _getiter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    given = _given(context, builder, signature, values)
    loop = context.make_helper(builder, signature.return_type)
    loop.iter, loop.step = cgutils.alloca_once_value(builder, given.start), given.step
    loop.count = cgutils.alloca_once_value(builder, given.count())
    return loop._getvalue()


def _iternext(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    loop = context.make_helper(builder, signature.args[0], values[0])
    result, left = context.make_helper(builder, signature.return_type), builder.load(loop.count)
    result.second = has_next = cgutils.is_not_null(builder, left)
    with builder.if_then(has_next):
        result.first = index = builder.load(loop.iter)
        builder.store(builder.sub(left, left.type(1)), loop.count)
        builder.store(builder.add(index, loop.step), loop.iter)
    return result._getvalue()


def _as_counter(context: Any, builder: Any, value: Any, kind: Any, counter: Any) -> tuple[Any, Any]:
    """The number, and whether the counter's type holds it exactly."""
    if isinstance(kind, types.Optional):
        held = context.make_helper(builder, kind, value)
        number, is_exact = _as_counter(context, builder, held.data, kind.type, counter)
        return number, builder.and_(is_exact, held.valid)
    if isinstance(kind, types.Array):
        held = context.make_array(kind)(context, builder, value)
        element = context.unpack_value(builder, kind.dtype, held.data, 1)
        return _as_counter(context, builder, element, kind.dtype, counter)
    if isinstance(kind, types.Complex):
        parts = context.make_helper(builder, kind, value)
        number, is_exact = _as_counter(context, builder, parts.real, kind.underlying_float, counter)
        return number, builder.and_(is_exact, cgutils.is_scalar_zero(builder, parts.imag))
    if isinstance(kind, types.Float):
        real = context.cast(builder, value, kind, types.float64)
        low, end = real.type(float(counter.minval)), real.type(float(counter.maxval + 1))
        fits = builder.and_(
            builder.fcmp_ordered(">=", real, low), builder.fcmp_ordered("<", real, end)
        )
        number = context.cast(builder, builder.select(fits, real, low), types.float64, counter)
        back = context.cast(builder, number, counter, types.float64)
        return number, builder.fcmp_ordered("==", back, real)
    wide = context.cast(builder, value, kind, types.int64)
    number = context.cast(builder, wide, types.int64, counter)
    is_exact = builder.icmp_signed("==", builder.sext(number, wide.type), wide)
    if (types.unliteral(kind) == types.uint64) == counter.signed:
        is_exact = builder.and_(is_exact, builder.not_(cgutils.is_neg_int(builder, wide)))
    return number, is_exact


def _contains(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    given, (among, kind) = _given(context, builder, signature, values), signature.args
    number, is_exact = _as_counter(context, builder, values[1], kind, among.dtype)
    far = given.forwards(builder.sub(number, given.start))
    is_between = builder.icmp_unsigned("<", far, given.distance())
    is_on_a_step = cgutils.is_null(builder, builder.urem(far, given.forwards(given.step)))
    return builder.and_(is_exact, builder.and_(is_between, is_on_a_step))


def _is_number(kind: Any) -> bool:
    held = kind.type if isinstance(kind, types.Optional) else kind
    if isinstance(held, types.Array) and held is kind and not held.ndim:
        held = held.dtype
    return isinstance(held, (types.Number, types.Boolean, types.IntEnumMember))


def _ours(key: Any, signature: Any) -> Any:
    match signature.args:
        case [types.RangeIteratorType()]:
            return {"iternext": _iternext}.get(key)
        case [types.RangeType()]:
            return {"getiter": _getiter, len: _len}.get(key)
        case [types.RangeType(), kind] if _is_number(kind):
            return {operator.contains: _contains}.get(key)
    return None


@contextlib.contextmanager
def as_in_python(context: Any) -> Iterator[None]:
    typing = context.typing_context
    resolves = typing.resolve_function_type

    def resolve(function: Any, kinds: Any, named: Any) -> Any:
        found = resolves(function, kinds, named)
        match getattr(function, "typing_key", function), kinds:
            case builtins.len, [types.range_state32_type]:
                return found.replace(return_type=types.int64)
            case operator.contains, [types.RangeType(), kind] if _is_number(kind):
                return found.replace(return_type=types.boolean)  # Numba's may be a literal False.
            case operator.contains, [types.RangeType(), types.Array() | types.Optional() as kind]:
                # Numba answers False, whatever the value.
                raise TypingError(f"`in range(...)` needs a number, not {kind}")
        return found

    with patched(typing, resolve_function_type=resolve), lowered_first(context, _ours):
        yield
