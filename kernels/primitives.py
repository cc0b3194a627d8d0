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


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Any]:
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
            lambda _, a, b, c, d: (signature, codegen),
            lambda _, a, b, c, d, e: (signature, codegen),
        ]
        typer = typers[len(signature.args)]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def on_gpu(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def _pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer(_GLOBAL_SPACE if on_gpu(builder) else 0))


def _ptx(builder: Any, result: Any, text: str, constraints: str, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.asm(signature, text, constraints, values, side_effect=True)


def _libc(builder: Any, name: str, *values: Any) -> None:
    signature = ir.FunctionType(_i32, [value.type for value in values])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


@primitive(types.UniTuple(_word, 2)(_address))
def load_vector(builder: Any, address: Any) -> Any:
    vector = builder.load(_pointer(builder, address, _pair), align=16)
    return cgutils.pack_array(builder, [builder.extract_element(vector, _i32(i)) for i in (0, 1)])


@primitive(types.none(_address, _word, _word))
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

    return primitive(_word(_address))(load), primitive(types.none(_address, _word))(store)


load_8, store_8 = _accessors(8)
load_16, store_16 = _accessors(16)
load_32, store_32 = _accessors(32)
load_64, store_64 = _accessors(64)


def _gatherer(bits: int) -> Any:
    """Loads a vector's elements with no branch between them, so that all are in flight at once."""

    def gather(builder: Any, address: Any, stride: Any) -> Any:
        words = [_i64(0), _i64(0)]
        for bit in range(0, 128, bits):
            element = builder.zext(builder.load(_pointer(builder, address, ir.IntType(bits))), _i64)
            words[bit // 64] = builder.or_(words[bit // 64], builder.shl(element, _i64(bit % 64)))
            address = builder.add(address, stride)
        return cgutils.pack_array(builder, words)

    return primitive(types.UniTuple(_word, 2)(_address, types.int64))(gather)


gather_8, gather_16, gather_32, gather_64 = map(_gatherer, (8, 16, 32, 64))


@primitive(types.int64(types.int64, types.int64))
def quotient(builder: Any, dividend: Any, divisor: Any) -> Any:
    """For numbers that are not negative, without the fix-ups of Python's `//`."""
    return builder.udiv(dividend, divisor)


@primitive(_word(_word, _word, types.int64))
def shifted_in(builder: Any, low: Any, high: Any, shift: Any) -> Any:
    """The 64 bits from bit `shift`, which is below 64, of a pair of words."""
    upper = builder.shl(builder.shl(high, _i64(1)), builder.sub(_i64(63), shift))
    return builder.or_(builder.lshr(low, shift), upper)


@primitive(_word(_address))
def load_acquire(builder: Any, address: Any) -> Any:
    """A load that sees the host's stores, and is never hoisted out of a loop."""
    if on_gpu(builder):
        return _ptx(builder, _i64, "ld.acquire.sys.u64 $0, [$1];", "=l,l,~{memory}", address)
    return builder.load_atomic(_pointer(builder, address, _i64), "acquire", 8)


@primitive(types.none(_address, _word))
def store_release(builder: Any, address: Any, word: Any) -> None:
    if on_gpu(builder):
        text = "st.release.sys.u64 [$0], $1;"
        _ptx(builder, ir.VoidType(), text, "l,l,~{memory}", address, word)
    else:
        builder.store_atomic(word, _pointer(builder, address, _i64), "release", 8)


@primitive(types.none(_address, _word))
def atomic_add(builder: Any, address: Any, word: Any) -> None:
    builder.atomic_rmw("add", _pointer(builder, address, _i64), word, "monotonic")


@primitive(types.none(_address, _word))
def atomic_max(builder: Any, address: Any, word: Any) -> None:
    builder.atomic_rmw("umax", _pointer(builder, address, _i64), word, "monotonic")


@primitive(types.int64(_address))
def take_ticket(builder: Any, address: Any) -> Any:
    """Count up and give the old value. A taker sees what earlier ones wrote before theirs."""
    if on_gpu(builder):
        return _ptx(
            builder, _i64, "atom.acq_rel.gpu.add.u64 $0, [$1], 1;", "=l,l,~{memory}", address
        )
    return builder.atomic_rmw("add", _pointer(builder, address, _i64), _i64(1), "acq_rel")


# On the CPU device a block of a built-in kernel is one thread, which is also all of its warp.


@primitive(types.none())
def wait_for_block(builder: Any) -> None:
    if on_gpu(builder):
        _ptx(builder, ir.VoidType(), "barrier.sync 0;", "~{memory}")


@primitive(types.uint32(types.boolean))
def any_in_warp(builder: Any, condition: Any) -> Any:
    flag = builder.zext(condition, _i32)
    if not on_gpu(builder):
        return flag
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return _ptx(builder, _i32, text, "=r,r", flag)


@primitive(_word(_word, types.int32))
def from_lane_above(builder: Any, word: Any, distance: Any) -> Any:
    if not on_gpu(builder):
        return _i64(0)
    halves = "".join(f"shfl.sync.down.b32 {half}, {half}, $2, 31, -1; " for half in ("lo", "hi"))
    text = f"{{ .reg .b32 lo, hi; mov.b64 {{lo, hi}}, $1; {halves}mov.b64 $0, {{lo, hi}}; }}"
    return _ptx(builder, _i64, text, "=l,l,r", word, distance)


@primitive(types.int64())
def clock_ns(builder: Any) -> Any:
    """Wall-clock time, which goes on while another process has the GPU."""
    if on_gpu(builder):
        return _ptx(builder, _i64, "mov.u64 $0, %globaltimer;", "=l")
    timespec = cgutils.alloca_once(builder, ir.ArrayType(_i64, 2))
    _libc(builder, "clock_gettime", _i32(_CLOCK_MONOTONIC), timespec)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
    return builder.add(builder.mul(seconds, _i64(1_000_000_000)), nanoseconds)


@primitive(types.none(types.uint32))
def nap(builder: Any, nanoseconds: Any) -> None:
    if on_gpu(builder):
        _ptx(builder, ir.VoidType(), "nanosleep.u32 $0;", "r", nanoseconds)
    else:
        span = cgutils.pack_array(builder, [_i64(0), builder.zext(nanoseconds, _i64)])
        timespec = cgutils.alloca_once_value(builder, span)
        _libc(builder, "nanosleep", timespec, timespec)


@primitive(types.float64(_word))
def as_double(builder: Any, word: Any) -> Any:
    return builder.bitcast(word, _f64)


@primitive(types.float32(_word))
def as_float(builder: Any, word: Any) -> Any:
    return builder.bitcast(builder.trunc(word, _i32), ir.FloatType())


@primitive(_word(types.float64))
def as_word(builder: Any, number: Any) -> Any:
    return builder.bitcast(number, _i64)


def _unfused_product(number_type: Any, suffix: str, register: str) -> Any:
    """A product that is rounded, as NumPy's is: the GPU would fuse it with a following sum."""

    def product(builder: Any, a: Any, b: Any) -> Any:
        if not on_gpu(builder):
            return builder.fmul(a, b)
        text, constraints = f"mul.rn.{suffix} $0, $1, $2;", f"={register},{register},{register}"
        return builder.asm(ir.FunctionType(a.type, [a.type] * 2), text, constraints, [a, b], False)

    return primitive(number_type(number_type, number_type))(product)


float_product = _unfused_product(types.float32, "f32", "f")
double_product = _unfused_product(types.float64, "f64", "d")
