"""The `math` functions that Numba's CPU target lacks, or types differently from a GPU."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def real_type(*kinds: Any) -> Any:
    is_single = all(isinstance(kind, types.Float) and kind.bitwidth == 32 for kind in kinds)
    return types.float32 if is_single else types.float64


def _call(builder: Any, name: str, values: list[Any]) -> Any:
    result = values[0].type
    suffix = "f" if isinstance(result, ir.FloatType) else ""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, name + suffix), values
    )


def _from_libm(name: str, arity: int) -> Any:
    def typed(*kinds: Any) -> tuple[Any, Any]:
        real = real_type(*kinds)
        return real(*[real] * arity), lambda _, builder, __, values: _call(builder, name, values)

    typer: Callable[..., Any] = (
        (lambda _, x: typed(x)) if arity == 1 else lambda _, x, y: typed(x, y)
    )
    typer.__name__ = name
    return intrinsic(typer)


def _modf(context: Any, x: Any) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = cgutils.alloca_once(builder, values[0].type)
        fraction = _call(builder, "modf", [values[0], whole])
        return cgutils.pack_array(builder, [fraction, builder.load(whole)])

    return types.UniTuple(real_type(x), 2)(real_type(x)), codegen


# On a GPU, floor, ceil and trunc return floats.
REPLACEMENTS = {
    **{getattr(math, name): _from_libm(name, 1) for name in ("floor", "ceil", "trunc", "exp2")},
    **{getattr(math, name): _from_libm(name, 2) for name in ("fmod", "remainder")},
    math.modf: intrinsic(_modf),
}

cbrt = _from_libm("cbrt", 1)
