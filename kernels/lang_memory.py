"""`lang.load` and `lang.store`: a test of the address, and one branch for each width.

The branches meet on 32-bit words. Elements are taken from those afterwards, so that nothing waits
for a load until its value is used. The CPU device runs the same branches.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from nkcore.kernels.lang_values import bits_in, is_number, parts_of

_i32, _i64 = ir.IntType(32), ir.IntType(64)
_WIDTHS = (16, 8, 4, 2, 1)  # bytes
_MOST_ELEMENTS = 1000  # in one of Numba's tuples
_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)

# One instruction's pointer, the offset of its bytes among the elements', and their number.
Access = tuple[Any, int, int]


class _Words:
    """Bytes in registers."""

    def __init__(self, builder: Any, nbytes: int) -> None:
        self._builder = builder
        self.words = [_i32(0)] * -(-nbytes // 4)

    def put(self, offset: int, value: Any) -> None:
        builder, at = self._builder, offset // 4
        if isinstance(value.type, ir.VectorType):
            for k in range(value.type.count):
                self.words[at + k] = builder.extract_element(value, _i32(k))
        elif parts := parts_of(value.type):
            for k, part in enumerate(parts):
                self.put(offset + k * bits_in(part) // 8, builder.extract_value(value, k))
        elif (bits := bits_in(value.type)) == 64:
            self.put(offset, builder.bitcast(value, _carrier(8)))
        else:
            word = builder.zext(builder.bitcast(value, ir.IntType(bits)), _i32)
            self.words[at] = builder.or_(self.words[at], builder.shl(word, _i32(offset % 4 * 8)))

    def take(self, offset: int, shape: Any) -> Any:
        builder, at, value = self._builder, offset // 4, ir.Constant(shape, None)
        if isinstance(shape, ir.VectorType):
            for k in range(shape.count):
                value = builder.insert_element(value, self.words[at + k], _i32(k))
        elif parts := parts_of(shape):
            for k, part in enumerate(parts):
                item = self.take(offset + k * bits_in(part) // 8, part)
                value = builder.insert_value(value, item, k)
        elif (bits := bits_in(shape)) == 64:
            value = builder.bitcast(self.take(offset, _carrier(8)), shape)
        else:
            word = builder.lshr(self.words[at], _i32(offset % 4 * 8))
            value = builder.bitcast(builder.trunc(word, ir.IntType(bits)), shape)
        return value


def _carrier(width: int) -> Any:
    return ir.VectorType(_i32, width // 4) if width > 4 else ir.IntType(8 * width)


class _Elements:
    """The elements of one array, as code is written for them."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, index: Any) -> None:
        view = context.make_array(kind)(context, builder, array)
        self._builder, self._model = builder, context.data_model_manager[kind.dtype]
        self._shape = self._model.get_data_type()
        parts = parts_of(self._shape) or [self._shape]
        self.size = sum(map(bits_in, parts)) // 8
        self._alignment = self.size // len(parts) if kind.aligned else 1
        self._data = builder.bitcast(view.data, cgutils.voidptr_t)
        self._stride = _i64(self.size) if kind.is_contig else builder.extract_value(view.strides, 0)
        self._length = builder.extract_value(view.shape, 0)
        self._is_signed = index.signed

    def load(self, first: Any, count: int) -> list[Any]:
        builder, arrivals = self._builder, []
        for accesses in self._branches(first, count):
            part = _Words(builder, count * self.size)
            for pointer, offset, width in accesses:
                part.put(offset, builder.load(pointer, align=width))
            arrivals.append((part.words, builder.block))
        loaded = _Words(builder, count * self.size)
        for at in range(len(loaded.words)):
            loaded.words[at] = builder.phi(_i32)
            for words, block in arrivals:
                loaded.words[at].add_incoming(words[at], block)
        stored = [loaded.take(k * self.size, self._shape) for k in range(count)]
        return [self._model.from_data(builder, item) for item in stored]

    def store(self, first: Any, items: list[Any]) -> None:
        builder, words = self._builder, _Words(self._builder, len(items) * self.size)
        for k, item in enumerate(items):
            words.put(k * self.size, self._model.as_data(builder, item))
        for accesses in self._branches(first, len(items)):
            for pointer, offset, width in accesses:
                builder.store(words.take(offset, _carrier(width)), pointer, align=width)

    def _branches(self, first: Any, count: int) -> Iterator[list[Access]]:
        """The accesses of each branch, with the builder inside it. It ends where they meet."""
        builder, nbytes = self._builder, count * self.size
        start, done = self._pointer(first), builder.append_basic_block("accessed")
        # A run from a negative index to zero or more lies at both ends of the array.
        is_split = builder.icmp_unsigned(">", first, _i64(-count))
        in_one_piece = builder.and_(
            builder.not_(is_split) if self._is_signed else cgutils.true_bit,
            builder.icmp_signed("==", self._stride, _i64(self.size)),
        )
        address = builder.trunc(builder.ptrtoint(start, _i64), _i32)
        for width in (width for width in _WIDTHS if self._alignment < width <= nbytes):
            is_aligned = cgutils.is_null(builder, builder.and_(address, _i32(width - 1)))
            with builder.if_then(builder.and_(in_one_piece, is_aligned), likely=True):
                yield list(self._cover(start, 0, nbytes, width))
                builder.branch(done)
        pointers = [self._pointer(builder.add(first, _i64(k))) for k in range(count)]
        each = (
            self._cover(p, k * self.size, self.size, self._alignment)
            for k, p in enumerate(pointers)
        )
        yield list(itertools.chain(*each))
        builder.branch(done)
        builder.position_at_end(done)

    def _pointer(self, index: Any) -> Any:
        builder = self._builder
        if self._is_signed:
            from_end = builder.add(index, self._length)
            index = builder.select(cgutils.is_neg_int(builder, index), from_end, index)
        return builder.gep(self._data, [builder.mul(index, self._stride)])

    def _cover(self, start: Any, offset: int, nbytes: int, widest: int) -> Iterator[Access]:
        builder, covered = self._builder, 0
        for width in _WIDTHS:
            while width <= min(widest, nbytes - covered):
                pointer = builder.gep(start, [_i64(covered)])
                yield (
                    builder.bitcast(pointer, _carrier(width).as_pointer()),
                    offset + covered,
                    width,
                )
                covered += width


def _is_vector(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.ndim == 1 and is_number(kind.dtype)


def _index_type(name: str, a: Any, i: Any) -> Any:
    if not _is_vector(a):
        raise TypingError(f"lang.{name} takes a 1-D array of numbers; pass a view, such as x[row]")
    if not isinstance(i, types.Integer):
        raise TypingError(f"the index of lang.{name} must be an integer; convert it with int()")
    return types.int64 if i.signed else types.uint64


@_intrinsic
def load(typing: Any, a: Any, i: Any, n: Any) -> Any:
    index = _index_type("load", a, i)
    if not isinstance(n, types.IntegerLiteral) or not 0 < n.literal_value <= _MOST_ELEMENTS:
        raise TypingError(
            f"the count of lang.load must be a constant from 1 to {_MOST_ELEMENTS}; make it of "
            "literals, globals, closure variables and parameters annotated nk.Const"
        )
    result = types.UniTuple(a.dtype, n.literal_value)

    def codegen(context: Any, builder: Any, _: Any, given: Any) -> Any:
        elements = _Elements(context, builder, a, given[0], index)
        return context.make_tuple(builder, result, elements.load(given[1], len(result)))

    return result(a, index, n), codegen


@_intrinsic
def store(typing: Any, a: Any, i: Any, values: Any) -> Any:
    index, is_tuple = _index_type("store", a, i), isinstance(values, types.BaseTuple)
    if not a.mutable:
        raise TypingError("lang.store cannot write a constant array; pass one as an argument")
    if not (all(map(is_number, values)) if is_tuple else _is_vector(values)):
        raise TypingError("lang.store takes a tuple of numbers or a 1-D local array, as in (x, y)")
    for kind in values if is_tuple else [values.dtype]:
        if isinstance(kind, types.Complex) and not isinstance(a.dtype, types.Complex):
            raise TypingError("lang.store cannot make a complex number real; store its .real")

    def from_tuple(context: Any, builder: Any, _: Any, given: Any) -> Any:
        items = zip(cgutils.unpack_tuple(builder, given[2], len(values)), values, strict=True)
        cast = [context.cast(builder, item, kind, a.dtype) for item, kind in items]
        _Elements(context, builder, a, given[0], index).store(given[1], cast)
        return context.get_dummy_value()

    def from_array(context: Any, builder: Any, _: Any, given: Any) -> Any:
        """Its length is not in its type, but LLVM knows it, and drops the loops."""
        elements = _Elements(context, builder, a, given[0], index)
        source = context.make_array(values)(context, builder, given[2])

        def item(at: Any) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, values, source, [at])
            value = context.unpack_value(builder, values.dtype, pointer)
            return context.cast(builder, value, values.dtype, a.dtype)

        start = _i64(0)
        for count in (width // elements.size for width in _WIDTHS if width >= elements.size):
            stop = builder.and_(source.nitems, _i64(-count))
            with cgutils.for_range_slice(builder, start, stop, _i64(count)) as (at, _):
                items = [item(builder.add(at, _i64(k))) for k in range(count)]
                elements.store(builder.add(given[1], at), items)
            start = stop
        return context.get_dummy_value()

    return types.none(a, index, values), from_tuple if is_tuple else from_array
