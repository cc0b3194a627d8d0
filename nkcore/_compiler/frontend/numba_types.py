"""Argument types in Numba's terms."""

from collections.abc import Callable
from typing import Any

from numba import types

from nkcore._base import DType
from nkcore._compiler.signature import ArgType, ArrayType, TupleType


def to_numba(kind: ArgType, element_type: Callable[[DType], Any]) -> Any:
    if isinstance(kind, TupleType):
        items = [to_numba(item, element_type) for item in kind.items]
        return types.BaseTuple.from_types(items, kind.named)
    if isinstance(kind, ArrayType):
        return types.Array(element_type(kind.dtype), kind.ndim, kind.order)
    return element_type(kind.dtype)
