"""The integer and floating-point instructions that `numba.cuda` has by name."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload_method

from nkcore._compiler.cpu.maths import real_type

_i32 = ir.IntType(32)


def _on_integer(name: str, emit: Any, signature_for: Any = lambda kind: kind(kind)) -> Any:
    def typer(context: Any, x: Any) -> tuple[Any, Any]:
        if not isinstance(x, types.Integer):
            raise TypingError(f"cuda.{name} takes an integer, not {x}")
        return signature_for(types.unliteral(x)), lambda _, builder, __, xs: emit(builder, xs[0])

    typer.__name__ = name
    return intrinsic(typer)


def _first_set(builder: Any, value: Any) -> Any:
    zeros = builder.cttz(value, cgutils.false_bit)
    zeros = (builder.trunc if value.type.width > 32 else builder.zext)(zeros, _i32)
    return builder.select(cgutils.is_null(builder, value), _i32(0), builder.add(zeros, _i32(1)))


def _unsigned(kind: Any) -> Any:
    word = kind if kind == types.uint64 else types.uint32  # As on a GPU, even for int64.
    return word(word)


def fma(context: Any, a: Any, b: Any, c: Any) -> tuple[Any, Any]:
    real = real_type(a, b, c)

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = values[0].type
        declared = ir.FunctionType(kind, [kind] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fma", [kind], declared), values)

    return real(real, real, real), codegen


def selp(context: Any, test: Any, a: Any, b: Any) -> tuple[Any, Any]:
    kind = context.unify_types(types.unliteral(a), types.unliteral(b))
    if not isinstance(kind, types.Number):
        raise TypingError(f"cuda.selp chooses between two numbers, not {a} and {b}")
    return kind(types.boolean, kind, kind), lambda _, builder, __, values: builder.select(*values)


popc = _on_integer("popc", lambda builder, value: builder.ctpop(value))
clz = _on_integer("clz", lambda builder, value: builder.ctlz(value, cgutils.false_bit))
brev = _on_integer("brev", lambda builder, value: builder.bitreverse(value), _unsigned)
ffs = _on_integer("ffs", _first_set, types.uint32)


@overload_method(types.Integer, "bit_count", target="cpu", strict=False)  # type: ignore[untyped-decorator]
def _bit_count(i: Any) -> Any:
    return lambda i: popc(i)


NAMES = {
    "popc": popc,
    "clz": clz,
    "brev": brev,
    "ffs": ffs,
    "fma": intrinsic(fma),
    "selp": intrinsic(selp),
}
