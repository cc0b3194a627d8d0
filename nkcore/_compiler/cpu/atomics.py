"""`cuda.atomic` on the CPU device, for the same element types as on a GPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from nkcore._compiler.cpu.narrow import Narrow, bfloat16, float16

_UNSIGNED = (types.uint32, types.uint64)
_INTEGERS = (types.int32, types.int64, *_UNSIGNED)
_NUMBERS = (*_INTEGERS, types.float32, types.float64)

# emit(builder, element type, pointer, *operands) returns the old value.
Emit = Callable[..., Any]


def _element(
    name: str, allowed: tuple[Any, ...], emit: Emit, array: Any, index: Any, operands: int
) -> tuple[Any, Any]:
    if not isinstance(array, types.Array) or array.dtype not in allowed:
        choices = ", ".join(map(str, allowed))
        raise TypingError(f"cuda.atomic.{name} takes an array of {choices}, not {array}")
    index_types = [] if index is None else list(index) if hasattr(index, "types") else [index]
    if max(len(index_types), 1) != array.ndim:
        raise TypingError(f"cuda.atomic.{name} needs {array.ndim} indices for {array}")

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if index is None:
            indices = [context.get_constant(types.intp, 0)]
        else:
            raw = (
                cgutils.unpack_tuple(builder, values[1]) if hasattr(index, "types") else values[1:2]
            )
            pairs = zip(raw, index_types, strict=True)
            indices = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
        view = context.make_array(array)(context, builder, values[0])
        pointer = cgutils.get_item_pointer(context, builder, array, view, indices, wraparound=True)
        return emit(builder, array.dtype, pointer, *values[-operands:])

    leading = (array,) if index is None else (array, index)
    return array.dtype(*leading, *[array.dtype] * operands), codegen


def _update(name: str, allowed: tuple[Any, ...], emit: Emit) -> Any:
    def typer(context: Any, ary: Any, idx: Any, val: Any) -> tuple[Any, Any]:
        return _element(name, allowed, emit, ary, idx, 1)

    return _named(name, typer)


def _named(name: str, typer: Any) -> Any:
    typer.__name__, typer.__qualname__ = name, f"atomic.{name}"  # As on a GPU, for checked mode.
    return intrinsic(typer)


def _instruction(signed: str, unsigned: str | None = None, real: Emit | str | None = None) -> Emit:
    def emit(builder: Any, dtype: Any, pointer: Any, value: Any) -> Any:
        if isinstance(dtype, types.Float):
            if callable(real):
                return real(builder, dtype, pointer, value)
            return builder.atomic_rmw(real, pointer, value, "monotonic")
        operation = signed if dtype.signed else unsigned or signed
        return builder.atomic_rmw(operation, pointer, value, "monotonic")

    return emit


def _retrying(replacement: Callable[[Any, Any, Any], Any]) -> Emit:
    """Swap in `replacement(builder, old, value)` until no other thread got there first."""

    def emit(builder: Any, dtype: Any, pointer: Any, value: Any) -> Any:
        word = ir.IntType(dtype.bitwidth)
        address = builder.bitcast(pointer, word.as_pointer())
        again, done = builder.append_basic_block("again"), builder.append_basic_block("done")
        builder.branch(again)
        builder.position_at_end(again)
        seen = builder.load_atomic(address, "monotonic", dtype.bitwidth // 8)
        old = builder.bitcast(seen, value.type)
        new = builder.bitcast(replacement(builder, old, value), word)
        swap = builder.cmpxchg(address, seen, new, "monotonic", "monotonic")
        builder.cbranch(builder.extract_value(swap, 1), done, again)
        builder.position_at_end(done)
        # The same value as `old`. By this one, `loops` tells a user's polling from this retrying.
        return builder.bitcast(builder.extract_value(swap, 0), value.type)

    return emit


def _extreme(beats: str, replaces_nan: bool) -> Emit:
    def replacement(builder: Any, old: Any, value: Any) -> Any:
        wins = builder.fcmp_ordered(beats, value, old)
        if replaces_nan:
            wins = builder.or_(wins, builder.fcmp_unordered("uno", old, old))
        return builder.select(wins, value, old)

    return _retrying(replacement)


def _add_real(builder: Any, dtype: Any, pointer: Any, value: Any) -> Any:
    if not isinstance(dtype, Narrow):
        return builder.atomic_rmw("fadd", pointer, value, "monotonic")
    context = cpu_target.target_context
    model = context.data_model_manager[dtype]

    def total(builder: Any, old: Any, _: Any) -> Any:
        wide = builder.fadd(model.from_data(builder, old), value)
        return model.as_data(builder, context.cast(builder, wide, types.float32, dtype))

    old = _retrying(total)(builder, types.uint16, pointer, model.as_data(builder, value))
    return model.from_data(builder, old)


def _incremented(builder: Any, old: Any, limit: Any) -> Any:
    wraps = builder.icmp_unsigned(">=", old, limit)
    return builder.select(wraps, old.type(0), builder.add(old, old.type(1)))


def _decremented(builder: Any, old: Any, limit: Any) -> Any:
    lower = builder.sub(old, old.type(1))
    return builder.select(builder.icmp_unsigned(">=", lower, limit), limit, lower)


def _swap_if_equal(builder: Any, dtype: Any, pointer: Any, old: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, old, value, "seq_cst", "seq_cst"), 0)


def _cas(context: Any, ary: Any, idx: Any, old: Any, val: Any) -> tuple[Any, Any]:
    return _element("cas", _INTEGERS, _swap_if_equal, ary, idx, 2)


def _compare_and_swap(context: Any, ary: Any, old: Any, val: Any) -> tuple[Any, Any]:
    return _element("compare_and_swap", _INTEGERS, _swap_if_equal, ary, None, 2)


def _exchange(builder: Any, dtype: Any, pointer: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", pointer, value, "seq_cst")


_UPDATES: dict[str, tuple[tuple[Any, ...], Emit]] = {
    "add": ((*_NUMBERS, float16, bfloat16), _instruction("add", real=_add_real)),
    "sub": (_NUMBERS, _instruction("sub", real="fsub")),
    "max": (_NUMBERS, _instruction("max", "umax", _extreme(">", replaces_nan=False))),
    "min": (_NUMBERS, _instruction("min", "umin", _extreme("<", replaces_nan=False))),
    "nanmax": (_NUMBERS, _instruction("max", "umax", _extreme(">", replaces_nan=True))),
    "nanmin": (_NUMBERS, _instruction("min", "umin", _extreme("<", replaces_nan=True))),
    "and_": (_INTEGERS, _instruction("and")),
    "or_": (_INTEGERS, _instruction("or")),
    "xor": (_INTEGERS, _instruction("xor")),
    "exch": (_INTEGERS, _exchange),
    "inc": (_UNSIGNED, _retrying(_incremented)),
    "dec": (_UNSIGNED, _retrying(_decremented)),
}

atomic = ModuleType("cuda.atomic")
vars(atomic).update(
    {name: _update(name, *how) for name, how in _UPDATES.items()},
    cas=_named("cas", _cas),
    compare_and_swap=_named("compare_and_swap", _compare_and_swap),
)
