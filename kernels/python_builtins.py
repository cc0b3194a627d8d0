"""Python's functions as a kernel gets them under `promotion="numpy"`, which they inherit."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic

from nkcore.kernels.walk import device_function

_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic


@device_function
def sum(iterable: Any, start: Any = 0) -> Any:
    """Numba's own starts from an int64, and so adds float32s in double precision."""
    total = start
    for value in of_one_type(iterable):
        total += value
    return total


@_intrinsic
def of_one_type(typing: Any, items: Any) -> Any:
    """A tuple of several types cannot be looped over, so its items get the one that they share."""
    if not isinstance(items, (types.Tuple, types.NamedTuple)):
        return signature(items, items), lambda context, builder, _, given: given[0]
    result = types.UniTuple(typing.unify_types(*map(types.unliteral, items)), len(items))

    def codegen(context: Any, builder: Any, _: Any, given: Any) -> Any:
        each = (builder.extract_value(given[0], at) for at in range(len(items)))
        pairs = zip(each, items, strict=True)
        cast = [context.cast(builder, item, kind, result.dtype) for item, kind in pairs]
        return context.make_tuple(builder, result, cast)

    return result(items), codegen
