"""What native code needs that Numba's Python cannot say: addresses, the heap, indirect calls."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_i32, _i64 = ir.IntType(32), ir.IntType(64)


def _native(signature: Any, emit: Any) -> Any:
    """An intrinsic that takes one tuple of integers, or one integer."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        is_tuple = isinstance(signature.args[0], types.BaseTuple)
        return emit(builder, *(cgutils.unpack_tuple(builder, values[0]) if is_tuple else values))

    return intrinsic(lambda _, arguments: (signature, codegen))


def _call_libc(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _emit_malloc(builder: Any, nbytes: Any) -> Any:
    return builder.ptrtoint(_call_libc(builder, "malloc", cgutils.voidptr_t, nbytes), _i64)


def _emit_free(builder: Any, address: Any) -> Any:
    _call_libc(builder, "free", ir.VoidType(), builder.inttoptr(address, cgutils.voidptr_t))
    return address


def _emit_claim(builder: Any, report: Any, site: Any) -> Any:
    word, mark = builder.inttoptr(report, _i64.as_pointer()), builder.add(site, _i64(1))
    return builder.extract_value(builder.cmpxchg(word, _i64(0), mark, "monotonic", "monotonic"), 1)


def _emit_region_call(builder: Any, region: Any, *values: Any) -> Any:
    pointer = cgutils.voidptr_t
    kinds = [pointer, _i32, _i32, _i32, pointer, pointer, pointer, _i32, _i32, _i64]
    arguments = [
        (builder.inttoptr if kind is pointer else builder.trunc)(value, kind)
        for value, kind in zip(values, kinds, strict=True)
    ]
    function = builder.inttoptr(region, ir.FunctionType(_i32, kinds).as_pointer())
    return builder.sext(builder.call(function, arguments), _i64)


def _emit_call(builder: Any, function: Any, *values: Any) -> Any:
    signature = ir.FunctionType(ir.VoidType(), [_i64] * len(values))
    builder.call(builder.inttoptr(function, signature.as_pointer()), values)
    return function


_int = types.int64
bytes_at = _native(types.CPointer(types.uint8)(_int), lambda b, a: b.inttoptr(a, cgutils.voidptr_t))
call = _native(_int(types.UniTuple(_int, 4)), _emit_call)
halves_at = _native(
    types.CPointer(types.uint32)(_int), lambda b, a: b.inttoptr(a, _i32.as_pointer())
)
words_at = _native(types.CPointer(_int)(_int), lambda b, a: b.inttoptr(a, _i64.as_pointer()))
malloc, free = _native(_int(_int), _emit_malloc), _native(_int(_int), _emit_free)
claim = _native(types.boolean(types.UniTuple(_int, 2)), _emit_claim)
call_region = _native(_int(types.UniTuple(_int, 11)), _emit_region_call)
