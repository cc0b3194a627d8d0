"""The values of a reduction or a scan: their type, and their form as 32-bit words."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

_i32, _i64 = ir.IntType(32), ir.IntType(64)
_MOST_WIDENINGS = 8
_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic


def is_number(kind: Any) -> bool:
    return isinstance(kind, (types.Number, types.Boolean))


def _widened(kind: Any) -> Any:
    """Floats of under 32 bits are combined as float32. `None` if it is not made of numbers."""
    if isinstance(kind, types.BaseTuple):
        items = [_widened(item) for item in kind]
        named = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types(items, named) if items and all(items) else None
    if not is_number(kind):
        return None
    return types.float32 if "float16" in kind.name or "float8" in kind.name else kind


def _common(typing: Any, old: Any, new: Any) -> Any:
    if not isinstance(old, types.BaseTuple):
        return typing.unify_pairs(old, _widened(new)) if is_number(new) else None
    if not isinstance(new, types.BaseTuple) or len(old) != len(new):
        return None
    items = [_common(typing, *pair) for pair in zip(old, new, strict=True)]
    named = getattr(old, "instance_class", None)
    return types.BaseTuple.from_types(items, named) if all(items) else None


def _cast(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Item by item, because Numba has no cast between named tuples."""
    if not isinstance(target, types.BaseTuple):
        return context.cast(builder, value, source, target)
    items = zip(cgutils.unpack_tuple(builder, value, len(source)), source, target, strict=True)
    return context.make_tuple(builder, target, [_cast(context, builder, *item) for item in items])


def _operation(typing: Any, function: Any, *kinds: Any) -> tuple[Any, Callable[..., Any]]:
    """The type that it gives, and `emit(context, builder, *values)`."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        # Again, because an intrinsic remembers the code of the target that typed it last.
        signature = typing.resolve_function_type(function, kinds, {})
        given = zip(values, kinds, signature.args, strict=True)
        arguments = [context.cast(builder, *argument) for argument in given]
        return context.get_function(function, signature)(builder, arguments)

    return typing.resolve_function_type(function, kinds, {}).return_type, emit


@_intrinsic
def _add_items(typing: Any, a: Any, b: Any) -> Any:
    adders = [_add_items if isinstance(item, types.BaseTuple) else operator.add for item in a]
    pairs = zip(map(typing.resolve_value_type, adders), a, b, strict=True)
    sums = [_operation(typing, *pair) for pair in pairs]
    result = types.BaseTuple.from_types([kind for kind, _ in sums])

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        items = [
            emit(context, builder, *(builder.extract_value(value, at) for value in values))
            for at, (_, emit) in enumerate(sums)
        ]
        return context.make_tuple(builder, result, items)

    return result(a, b), codegen


def _chooser(beats: Any) -> Any:
    def choose(typing: Any, a: Any, b: Any) -> Any:
        _, test = _operation(typing, typing.resolve_value_type(beats), b, a)

        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            first, second = values
            return builder.select(test(context, builder, second, first), second, first)

        return a(a, b), codegen

    return _intrinsic(choose)


_ON_TUPLES = {operator.add: _add_items, min: _chooser(operator.lt), max: _chooser(operator.gt)}


@_intrinsic
def prepared(typing: Any, value: Any, op: Any) -> Any:
    """`value` in the type that `value = op(value, value)` settles on, and the `op` to call."""
    value = types.unliteral(value)
    kind, combine = _widened(value), op
    if kind is None:
        raise TypingError(f"lang reduces and scans a number or a tuple of numbers, not {value}")
    if not isinstance(op, types.Callable):
        raise TypingError(f"op must be operator.add, min, max or a device function, not {op}")
    if isinstance(kind, types.BaseTuple) and getattr(op, "typing_key", None) in _ON_TUPLES:
        combine = typing.resolve_value_type(_ON_TUPLES[op.typing_key])
    for _ in range(_MOST_WIDENINGS):
        try:
            signature = typing.resolve_function_type(combine, (kind, kind), {})
        except Exception:  # Each target has its own classes.
            break  # The call itself fails too, and says why more clearly.
        returned = signature and types.unliteral(signature.return_type)
        before, kind = kind, _common(typing, kind, returned)
        if kind is None:
            raise TypingError(f"op must combine two of {before} into a third, not {returned}")
        if kind == before:
            break
    result = types.Tuple((kind, combine))

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        own = _cast(context, builder, values[0], value, kind)
        return context.make_tuple(builder, result, [own, context.get_constant_null(combine)])

    return result(value, op), codegen


@_intrinsic
def cast_like(typing: Any, value: Any, like: Any) -> Any:
    return like(value, like), lambda c, builder, _, v: _cast(c, builder, v[0], value, like)


def parts_of(shape: Any) -> list[Any]:
    """The LLVM types in a tuple or a complex number; none in anything else."""
    return list(shape.elements) if isinstance(shape, ir.Aggregate) else []


def bits_in(shape: Any) -> int:
    return int({ir.FloatType(): 32, ir.DoubleType(): 64}.get(shape) or shape.width)


def _split(builder: Any, value: Any) -> Iterator[Any]:
    if parts := parts_of(value.type):
        for at in range(len(parts)):
            yield from _split(builder, builder.extract_value(value, at))
    elif (bits := bits_in(value.type)) <= 32:
        yield builder.zext(builder.bitcast(value, ir.IntType(bits)), _i32)
    else:
        whole = builder.bitcast(value, _i64)
        yield from (builder.trunc(half, _i32) for half in (whole, builder.lshr(whole, _i64(32))))


def _joined(builder: Any, shape: Any, words: Iterator[Any]) -> Any:
    if parts := parts_of(shape):
        value = ir.Constant(shape, None)
        for at, part in enumerate(parts):
            value = builder.insert_value(value, _joined(builder, part, words), at)
        return value
    if (bits := bits_in(shape)) <= 32:
        return builder.bitcast(builder.trunc(next(words), ir.IntType(bits)), shape)
    low, high = builder.zext(next(words), _i64), builder.zext(next(words), _i64)
    return builder.bitcast(builder.or_(low, builder.shl(high, _i64(32))), shape)


def _count(kind: Any) -> int:
    if isinstance(kind, types.BaseTuple):
        return sum(map(_count, kind))
    return max(int(getattr(kind, "bitwidth", 1)) // 32, 1)


@_intrinsic
def word_count(typing: Any, value: Any) -> Any:
    return types.literal(_count(value))(value), lambda *_: _i64(_count(value))


@_intrinsic
def to_words(typing: Any, value: Any) -> Any:
    words = types.UniTuple(types.int32, _count(value))
    return words(value), lambda c, b, _, v: cgutils.pack_array(b, list(_split(b, v[0])))


@_intrinsic
def from_words(typing: Any, words: Any, like: Any) -> Any:
    """`words` is a local array."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(words)(context, builder, values[0]).data
        loaded = (builder.load(builder.gep(data, [_i32(at)])) for at in range(_count(like)))
        return _joined(builder, values[1].type, loaded)

    return like(words, like), codegen


@_intrinsic
def shuffled(typing: Any, shuffle: Any, value: Any, lane: Any) -> Any:
    """`shuffle(every lane, word, lane)` for each of a value's words."""
    _, emit = _operation(typing, shuffle, *[types.int32] * 3)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        moved = (emit(context, builder, _i32(-1), w, values[2]) for w in _split(builder, values[1]))
        return _joined(builder, values[1].type, moved)

    return value(shuffle, value, types.int32), codegen
