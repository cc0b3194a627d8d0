"""Shared, local and constant arrays, and the loads and stores that take a cache hint."""

import math
from types import ModuleType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.npydecl import parse_dtype
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from nkcore._base import KiB
from nkcore._compiler.cpu import collectives, indices
from nkcore._compiler.cpu.pipeline import jit

SHARED = "nkcore.shared"  # ptr (which array, bytes, alignment); no bytes means dynamic memory
DECLARED_AT: list[Any] = []  # the place of each shared array in its source
MAX_ALIGNMENT = 256
_MAX_LOCAL_BYTES = 512 * KiB

_i64 = ir.IntType(64)
_pause = collectives.NAMES["nanosleep"]


def _extents(space: str, shape: Any) -> list[int]:
    parts = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
    if not all(isinstance(part, types.IntegerLiteral) for part in parts):
        raise TypingError(f"the shape of cuda.{space}.array must be made of constant integers")
    extents = [part.literal_value for part in parts]
    if any(extent < 0 for extent in extents) or (0 in extents and (space, extents) != _DYNAMIC):
        raise TypingError(f"cuda.{space}.array cannot have the shape {tuple(extents)}")
    return extents


_DYNAMIC = ("shared", [0])


def _alignment(requested: Any) -> int:
    if requested is None or isinstance(requested, (types.NoneType, types.Omitted)):
        return 8
    value = getattr(requested, "literal_value", 0)
    if value not in [1 << bits for bits in range(3, MAX_ALIGNMENT.bit_length())]:
        raise TypingError(f"alignment must be a constant power of two from 8 to {MAX_ALIGNMENT}")
    return int(value)


def _shared_bytes(builder: Any, nbytes: int, alignment: int) -> Any:
    signature = ir.FunctionType(cgutils.voidptr_t, [_i64] * 3)
    function = cgutils.get_or_insert_function(builder.module, signature, SHARED)
    DECLARED_AT.append(builder.lowering.loc if hasattr(builder, "lowering") else None)
    return builder.call(function, [_i64(len(DECLARED_AT) - 1), _i64(nbytes), _i64(alignment)])


def _local_bytes(builder: Any, nbytes: int, alignment: int) -> Any:
    if nbytes > _MAX_LOCAL_BYTES:
        raise TypingError(
            f"this local array takes {nbytes} bytes, and a thread has {_MAX_LOCAL_BYTES}",
            builder.lowering.loc,
        )
    with builder.goto_entry_block():  # Not `alloca_once`, which would fill it with zeros.
        data = builder.alloca(ir.ArrayType(ir.IntType(8), nbytes))
    data.align = alignment
    return data


def _allocator(space: str, allocate: Any) -> Any:
    def array(context: Any, shape: Any, dtype: Any, alignment: Any = None) -> tuple[Any, Any]:
        extents, aligned_to = _extents(space, shape), _alignment(alignment)
        element = dtype.instance_type if isinstance(dtype, types.TypeRef) else parse_dtype(dtype)
        if element is None:
            raise TypingError(f"cuda.{space}.array needs a dtype, not {dtype}")
        kind = types.Array(element, len(extents), "C")

        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            itemsize = context.get_abi_sizeof(context.get_data_type(element))
            data = allocate(builder, math.prod(extents) * itemsize, aligned_to)
            if hasattr(builder, "lowering"):
                builder.lowering.note_array(data, extents, itemsize)
            sizes = [_i64(extent) for extent in extents]
            if extents == [0]:
                available = builder.zext(indices.placeholder(builder, "dynamic"), _i64)
                sizes = [builder.udiv(available, _i64(itemsize))]
            strides = [_i64(math.prod(extents[n + 1 :]) * itemsize) for n in range(len(extents))]
            view = context.make_array(kind)(context, builder)
            data = builder.bitcast(data, view.data.type)
            populate_array(view, data, sizes, strides, _i64(itemsize), meminfo=None)
            return view._getvalue()

        return kind(shape, dtype, alignment or types.none), codegen

    return intrinsic(prefer_literal=True)(array)


def _array_like(context: Any, ndarray: Any) -> tuple[Any, Any]:
    if not isinstance(ndarray, types.Array):
        raise TypingError(f"cuda.const.array_like takes an array, not {ndarray}")
    return ndarray(ndarray), lambda context, builder, signature, values: values[0]


def _namespace(name: str, **members: Any) -> ModuleType:
    module = ModuleType(f"cuda.{name}")
    vars(module).update(members)
    return module


def _load(array: Any, i: Any) -> Any:
    return array[i]


def _load_afresh(array: Any, i: Any) -> Any:
    _pause(0)  # The thread may be polling.
    return array[i]


def _store(array: Any, i: Any, value: Any) -> None:
    array[i] = value


NAMESPACES = {
    "shared": _namespace("shared", array=_allocator("shared", _shared_bytes)),
    "local": _namespace("local", array=_allocator("local", _local_bytes)),
    "const": _namespace("const", array_like=intrinsic(_array_like)),
}
# The translator copies these as it does the helpers of a user, so they are checked too.
HINTED = {
    **dict.fromkeys(("ldca", "ldcg", "ldcs", "ldlu"), jit(_load)),
    "ldcv": jit(_load_afresh),
    **dict.fromkeys(("stcg", "stcs", "stwb", "stwt"), jit(_store)),
}
