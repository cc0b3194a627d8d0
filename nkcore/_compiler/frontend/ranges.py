"""Python's `range` for signed bounds of any distance, wherever no counted loop stands in for it.

Numba takes `stop - start` as a signed number. Where that overflows, `range(-1, INT_MAX)` is empty
and `range(INT_MAX, INT_MIN)` is not. Unsigned bounds keep that meaning, because Numba's `-radius`
is unsigned too, and `range(-radius, radius)` relies on it.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from nkcore._compiler.frontend.patching import patched


def distance(builder: Any, given: Any, is_signed: bool) -> Any:
    """How far `stop` lies in the direction of the step, as an unsigned number, or 0."""
    span, zero = builder.sub(given.stop, given.start), given.step.type(0)
    start, stop = (given.start, given.stop) if is_signed else (zero, span)
    up = builder.select(builder.icmp_signed("<", start, stop), span, zero)
    down = builder.select(builder.icmp_signed(">", start, stop), builder.neg(span), zero)
    return builder.select(cgutils.is_neg_int(builder, given.step), down, up)


def stride(builder: Any, step: Any) -> Any:
    """The size of the step, as an unsigned number."""
    return builder.select(cgutils.is_neg_int(builder, step), builder.neg(step), step)


def refuse_zero(context: Any, builder: Any, step: Any) -> None:
    # numba-cuda has a calling convention for each function, and Numba one for the target.
    convention = getattr(context.fndesc, "call_conv", None) or context.call_conv
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, step)):
        convention.return_user_exc(builder, ValueError, ("range() arg 3 must not be zero",))


def _len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    given = context.make_helper(builder, signature.args[0], values[0])
    refuse_zero(context, builder, given.step)
    far, one = distance(builder, given, is_signed=True), given.step.type(1)
    after_first = builder.udiv(builder.sub(far, one), stride(builder, given.step))
    return builder.select(cgutils.is_null(builder, far), far, builder.add(after_first, one))


def _getiter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    given = context.make_helper(builder, signature.args[0], values[0])
    loop = context.make_helper(builder, signature.return_type)
    loop.iter, loop.step = cgutils.alloca_once_value(builder, given.start), given.step
    loop.count = cgutils.alloca_once_value(builder, _len(context, builder, signature, values))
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


def _contains(theirs: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    given = context.make_helper(builder, signature.args[0], values[0])
    start, step = given.start, given.step
    refuse_zero(context, builder, step)
    falls = cgutils.is_neg_int(builder, step)
    given.step = builder.select(falls, step.type(-1), step.type(1))
    is_between = theirs(builder, [given._getvalue(), values[1]])
    number = context.cast(builder, values[1], signature.args[1], signature.args[0].dtype)
    far = builder.select(falls, builder.sub(start, number), builder.sub(number, start))
    is_on_a_step = cgutils.is_null(builder, builder.urem(far, stride(builder, step)))
    return builder.select(is_between, is_on_a_step, is_between)


def _ours(key: Any, kinds: Any, theirs: Any) -> Any:
    match kinds:
        case [types.RangeIteratorType(yield_type=types.Integer(signed=True))]:
            return {"iternext": _iternext}.get(key)
        case [types.RangeType(dtype=types.Integer(signed=True))]:
            return {"getiter": _getiter, len: _len}.get(key)
        case [types.RangeType(dtype=types.Integer(signed=True)), types.Integer() | types.Float()]:
            return functools.partial(_contains, theirs) if key is operator.contains else None
    return None


@contextlib.contextmanager
def as_in_python(context: Any) -> Iterator[None]:
    theirs = type(context).get_function

    def find(self: Any, function: Any, signature: Any, *rest: Any, **keywords: Any) -> Any:
        found = theirs(self, function, signature, *rest, **keywords)
        ours = _ours(getattr(function, "typing_key", function), signature.args, found)
        if ours is None:
            return found
        return lambda builder, values, *_: ours(self, builder, signature, values)

    with patched(type(context), get_function=find):
        yield
