"""The CPU device's loops over long contiguous runs, in its widest vectors.

Each gives the number of bytes that it dealt with. On a GPU that is always zero: there a thread's
vectors are not neighbours.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nkcore.kernels.primitives import on_gpu, primitive

_i32, _i64, _f32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_STEP = 128
_WORDS = ir.VectorType(_i64, _STEP // 8)
_LANES = _STEP // 4
_FLOATS = ir.VectorType(_f32, _LANES)
_address, _word = types.int64, types.uint64


def _repeated(builder: Any, low: Any, high: Any) -> Any:
    pair = builder.insert_element(ir.Constant(ir.VectorType(_i64, 2), None), low, _i32(0))
    pair = builder.insert_element(pair, high, _i32(1))
    picks = ir.Constant(ir.VectorType(_i32, _WORDS.count), [0, 1] * (_WORDS.count // 2))
    return builder.shuffle_vector(pair, pair, picks)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOATS, None), value, _i32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_i32, _LANES), None))


def _at(builder: Any, address: Any, step: Any) -> Any:
    return builder.inttoptr(
        builder.add(address, builder.mul(step, _i64(_STEP))), _WORDS.as_pointer()
    )


def _prefix(builder: Any, a: Any, b: Any, nbytes: Any, doubts: Callable[[Any, Any], Any]) -> Any:
    """The bytes before the first step for which `doubts(x, y)` is not zero."""
    clean = cgutils.alloca_once_value(builder, _i64(0))
    with cgutils.for_range(builder, builder.sdiv(nbytes, _i64(_STEP))) as loop:
        x, y = (builder.load(_at(builder, start, loop.index), align=1) for start in (a, b))
        with builder.if_then(cgutils.is_not_null(builder, doubts(x, y))):
            loop.do_break()
        builder.store(builder.add(builder.load(clean), _i64(_STEP)), clean)
    return builder.load(clean)


@primitive(types.int64(_address, types.int64, _word, _word))
def fill_past_cache(builder: Any, address: Any, nbytes: Any, low: Any, high: Any) -> Any:
    """Stores that do not first read the line that they replace. `address` is aligned to 16."""
    if on_gpu(builder):
        return _i64(0)
    words, steps = _repeated(builder, low, high), builder.sdiv(nbytes, _i64(_STEP))
    with cgutils.for_range(builder, steps) as loop:
        store = builder.store(words, _at(builder, address, loop.index), align=16)
        store.set_metadata("nontemporal", builder.module.add_metadata([_i32(1)]))
    builder.fence("seq_cst")
    return builder.mul(steps, _i64(_STEP))


@primitive(types.int64(_address, _address, types.int64, _word, _word))
def same_prefix(builder: Any, a: Any, b: Any, nbytes: Any, top: Any, nan_bias: Any) -> Any:
    """Bytes that are the same and hold no NaN, by the masks of a `Screen`."""
    if on_gpu(builder):
        return _i64(0)
    top, nan_bias = _repeated(builder, top, top), _repeated(builder, nan_bias, nan_bias)
    below_top = builder.xor(top, ir.Constant(_WORDS, [-1] * _WORDS.count))

    def doubts(x: Any, y: Any) -> Any:
        nans = builder.and_(builder.add(builder.and_(x, below_top), nan_bias), top)
        return builder.bitcast(builder.or_(builder.xor(x, y), nans), ir.IntType(8 * _STEP))

    return _prefix(builder, a, b, nbytes, doubts)


@primitive(types.int64(_address, _address, types.int64, types.float32, types.float32))
def close_prefix(builder: Any, a: Any, b: Any, nbytes: Any, rtol: Any, atol: Any) -> Any:
    """Bytes of float32 that are within the tolerance of a finite `b`."""
    if on_gpu(builder):
        return _i64(0)
    rtol, atol, infinity = (_spread(builder, value) for value in (rtol, atol, _f32(math.inf)))
    signature = ir.FunctionType(_FLOATS, [_FLOATS])
    fabs = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fabs.v{_LANES}f32")

    def doubts(*words: Any) -> Any:
        x, y = (builder.bitcast(loaded, _FLOATS) for loaded in words)
        error, scale = builder.call(fabs, [builder.fsub(x, y)]), builder.call(fabs, [y])
        close = builder.and_(
            builder.fcmp_ordered("<=", error, builder.fadd(atol, builder.fmul(rtol, scale))),
            builder.fcmp_ordered("<", scale, infinity),
        )
        return builder.not_(builder.bitcast(close, ir.IntType(_LANES)))

    return _prefix(builder, a, b, nbytes, doubts)
