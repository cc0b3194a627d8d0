"""The instructions that Numba-CUDA does not offer, each with its form for the CPU device."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_i32, _i64, _f64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_pair = ir.VectorType(_i64, 2)
_address, _word = types.int64, types.uint64
_GLOBAL_SPACE = 1
_CLOCK_MONOTONIC = 1


def _primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels on either device."""

    def define(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        typers: list[Callable[..., Any]] = [
            lambda _: (signature, codegen),
            lambda _, a: (signature, codegen),
            lambda _, a, b: (signature, codegen),
            lambda _, a, b, c: (signature, codegen),
        ]
        typer = typers[len(signature.args)]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _on_gpu(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def _pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer(_GLOBAL_SPACE if _on_gpu(builder) else 0))


def _ptx(builder: Any, result: Any, text: str, constraints: str, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.asm(signature, text, constraints, values, side_effect=True)


def _libc(builder: Any, name: str, *values: Any) -> None:
    signature = ir.FunctionType(_i32, [value.type for value in values])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@_primitive(types.UniTuple(_word, 2)(_address))
def load_vector(builder: Any, address: Any) -> Any:
    vector = builder.load(_pointer(builder, address, _pair), align=16)
    return cgutils.pack_array(builder, [builder.extract_element(vector, _i32(i)) for i in (0, 1)])


@_primitive(types.none(_address, _word, _word))
def store_vector(builder: Any, address: Any, low: Any, high: Any) -> None:
    vector = builder.insert_element(ir.Constant(_pair, None), low, _i32(0))
    vector = builder.insert_element(vector, high, _i32(1))
    builder.store(vector, _pointer(builder, address, _pair), align=16)


def _accessors(bits: int) -> tuple[Any, Any]:
    width = ir.IntType(bits)

    def load(builder: Any, address: Any) -> Any:
        return builder.zext(builder.load(_pointer(builder, address, width)), _i64)

    def store(builder: Any, address: Any, word: Any) -> None:
        builder.store(builder.trunc(word, width), _pointer(builder, address, width))

    return _primitive(_word(_address))(load), _primitive(types.none(_address, _word))(store)


load_8, store_8 = _accessors(8)
load_16, store_16 = _accessors(16)
load_32, store_32 = _accessors(32)
load_64, store_64 = _accessors(64)


@_primitive(_word(_address))
def load_acquire(builder: Any, address: Any) -> Any:
    """A load that sees the host's stores, and is never hoisted out of a loop."""
    if _on_gpu(builder):
        return _ptx(builder, _i64, "ld.acquire.sys.u64 $0, [$1];", "=l,l,~{memory}", address)
    return builder.load_atomic(_pointer(builder, address, _i64), "acquire", 8)


@_primitive(types.none(_address, _word))
def store_release(builder: Any, address: Any, word: Any) -> None:
    if _on_gpu(builder):
        text = "st.release.sys.u64 [$0], $1;"
        _ptx(builder, ir.VoidType(), text, "l,l,~{memory}", address, word)
    else:
        builder.store_atomic(word, _pointer(builder, address, _i64), "release", 8)


@_primitive(types.none(_address, _word))
def atomic_add(builder: Any, address: Any, word: Any) -> None:
    builder.atomic_rmw("add", _pointer(builder, address, _i64), word, "monotonic")


@_primitive(types.none(_address, _word))
def atomic_max(builder: Any, address: Any, word: Any) -> None:
    builder.atomic_rmw("umax", _pointer(builder, address, _i64), word, "monotonic")


@_primitive(types.int64())
def clock_ns(builder: Any) -> Any:
    """Wall-clock time, which goes on while another process has the GPU."""
    if _on_gpu(builder):
        return _ptx(builder, _i64, "mov.u64 $0, %globaltimer;", "=l")
    timespec = cgutils.alloca_once(builder, ir.ArrayType(_i64, 2))
    _libc(builder, "clock_gettime", _i32(_CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
    return builder.add(builder.mul(seconds, _i64(1_000_000_000)), nanoseconds)


@_primitive(types.none(types.uint32))
def nap(builder: Any, nanoseconds: Any) -> None:
    if _on_gpu(builder):
        _ptx(builder, ir.VoidType(), "nanosleep.u32 $0;", "r", nanoseconds)
    else:
        span = cgutils.pack_array(builder, [_i64(0), builder.zext(nanoseconds, _i64)])
        timespec = cgutils.alloca_once_value(builder, span)
        _libc(builder, "nanosleep", timespec, timespec)


@_primitive(types.float64(_word))
def as_double(builder: Any, word: Any) -> Any:
    return builder.bitcast(word, _f64)


@_primitive(types.float32(_word))
def as_float(builder: Any, word: Any) -> Any:
    return builder.bitcast(builder.trunc(word, _i32), ir.FloatType())


@_primitive(_word(types.float64))
def as_word(builder: Any, number: Any) -> Any:
    return builder.bitcast(number, _i64)


def _unfused_product(number_type: Any, suffix: str, register: str) -> Any:
    """A product that is rounded, as NumPy's is: the GPU would fuse it with a following sum."""

    def product(builder: Any, a: Any, b: Any) -> Any:
        if not _on_gpu(builder):
            return builder.fmul(a, b)
        text, constraints = f"mul.rn.{suffix} $0, $1, $2;", f"={register},{register},{register}"
        return builder.asm(ir.FunctionType(a.type, [a.type] * 2), text, constraints, [a, b], False)

    return _primitive(number_type(number_type, number_type))(product)


float_product = _unfused_product(types.float32, "f32", "f")
double_product = _unfused_product(types.float64, "f64", "d")
