"""Argument types in Numba's terms."""

from collections.abc import Callable
from typing import Any

from numba import types

from nkcore._base import DType, is_bfloat16
from nkcore._compiler.signature import ArgType, ArrayType, TupleType


def to_numba(kind: ArgType, element_type: Callable[[DType], Any]) -> Any:
    if isinstance(kind, TupleType):
        items = [to_numba(item, element_type) for item in kind.items]
        return types.BaseTuple.from_types(items, kind.named)
    if isinstance(kind, ArrayType):
        if kind.dtype.names and _has_bfloat16(kind.dtype):
            raise TypeError(
                f"a kernel cannot take records with a bfloat16 field, as in {kind.dtype}; pass "
                "that field as an array of its own"
            )
        return types.Array(element_type(kind.dtype), kind.ndim, kind.order)
    return element_type(kind.dtype)


def _has_bfloat16(dtype: DType) -> bool:
    return is_bfloat16(dtype) or any(_has_bfloat16(dtype[name].base) for name in dtype.names or ())
