"""Argument types in Numba's terms."""

from collections.abc import Callable
from typing import Any

from numba import types

from nkcore._base import DType, is_float8, is_ml_float
from nkcore._compiler.frontend import float8, weak
from nkcore._compiler.signature import ArgType, ArrayType, ConstType, NoneType, TupleType


def to_numba(kind: ArgType, element_type: Callable[[DType], Any]) -> Any:
    if isinstance(kind, TupleType):
        items = [to_numba(item, element_type) for item in kind.items]
        return types.BaseTuple.from_types(items, kind.named)
    if isinstance(kind, (NoneType, ConstType)):
        return types.none if isinstance(kind, NoneType) else types.Tuple(())
    dtype = kind.dtype
    if dtype.names and _has_ml_float(dtype):
        raise TypeError(
            f"a kernel cannot take records with a bfloat16 or 8-bit float field, as in {dtype}; "
            "pass that field as an array of its own"
        )
    element = float8.TYPES[dtype.name] if is_float8(dtype) else element_type(dtype)
    if isinstance(kind, ArrayType):
        return types.Array(element, kind.ndim, kind.order)
    return weak.weakened(element) if kind.is_weak else element


def _has_ml_float(dtype: DType) -> bool:
    return is_ml_float(dtype) or any(_has_ml_float(dtype[name].base) for name in dtype.names or ())
