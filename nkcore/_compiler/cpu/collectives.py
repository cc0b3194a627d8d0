"""Barriers and warp operations. Each calls a placeholder, where `regions` cuts the kernel."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from nkcore._compiler import sites
from nkcore._compiler.cpu import indices
from nkcore._compiler.cpu.protocol import Stop

STOP = "nkcore.stop"  # i64 (kind, site, mask, value, lane)

_i32, _i64 = ir.IntType(32), ir.IntType(64)
_EVERY_LANE, _NOTHING, _NO_LANE = _i32(-1), _i64(0), _i32(0)


def stop(
    builder: Any,
    kind: Stop,
    name: str,
    mask: Any = _EVERY_LANE,
    value: Any = _NOTHING,
    lane: Any = _NO_LANE,
) -> Any:
    if not hasattr(builder, "lowering"):
        raise TypingError(f"on the CPU device, call cuda.{name} from a kernel or a device function")
    signature = ir.FunctionType(_i64, [_i32, _i32, _i32, _i64, _i32])
    function = cgutils.get_or_insert_function(builder.module, signature, STOP)
    # LLVM must neither copy these calls nor merge them; llvmlite does not know the last attribute.
    set.update(function.attributes, ("convergent", "noduplicate", "nounwind", "nomerge"))
    site = builder.lowering.site(sites.WAIT, f"cuda.{name}()")
    return builder.call(function, [_i32(int(kind)), _i32(site), mask, value, lane])


def _named(name: str, typer: Any) -> Any:
    typer.__name__ = name
    return intrinsic(typer)


def _exchanged(name: str, kind: Any) -> Any:
    kind = types.unliteral(kind)
    if not isinstance(kind, (types.Integer, types.Float)) or kind.bitwidth not in (32, 64):
        raise TypingError(f"cuda.{name} takes 32- and 64-bit integers and floats, not {kind}")
    return kind


def _as_word(builder: Any, kind: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, ir.IntType(kind.bitwidth)), _i64)


def _syncthreads(context: Any) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stop(builder, Stop.BARRIER, "syncthreads")
        return context.get_dummy_value()

    return types.none(), codegen


def _counting_barrier(name: str, kind: Stop) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.trunc(stop(builder, kind, name, value=builder.zext(values[0], _i64)), _i32)

    return _named(name, lambda _, predicate: (types.int32(types.int32), codegen))


def _syncwarp(context: Any, mask: Any = -1) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stop(builder, Stop.SYNC_WARP, "syncwarp", values[0])
        return context.get_dummy_value()

    return types.none(types.int32), codegen


def _shuffle(name: str, kind: Stop) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (mask, value, lane), number = values, signature.return_type
        word = stop(builder, kind, name, mask, _as_word(builder, number, value), lane)
        return builder.bitcast(builder.trunc(word, ir.IntType(number.bitwidth)), value.type)

    def typed(value: Any) -> tuple[Any, Any]:
        number = _exchanged(name, value)
        return number(types.int32, number, types.int32), codegen

    if kind is Stop.SHUFFLE:
        return _named(name, lambda _, mask, value, src_lane: typed(value))
    if kind is Stop.SHUFFLE_XOR:
        return _named(name, lambda _, mask, value, lane_mask: typed(value))
    return _named(name, lambda _, mask, value, delta: typed(value))


def _vote(name: str, kind: Stop, result: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = stop(builder, kind, name, values[0], builder.zext(values[1], _i64))
        return builder.trunc(word, context.get_value_type(result))

    return _named(name, lambda _, mask, predicate: (result(types.int32, types.boolean), codegen))


def _match(name: str, kind: Stop, result: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = _as_word(builder, signature.args[1], values[1])
        lanes = builder.trunc(stop(builder, kind, name, values[0], word), _i32)
        if kind is Stop.MATCH_ANY:
            return lanes
        return context.make_tuple(builder, result, [lanes, cgutils.is_not_null(builder, lanes)])

    def typer(context: Any, mask: Any, value: Any) -> tuple[Any, Any]:
        is_small = isinstance(value, (types.Integer, types.Boolean)) and (
            getattr(value, "bitwidth", 1) < 32
        )
        return result(types.int32, types.int32 if is_small else _exchanged(name, value)), codegen

    return _named(name, typer)


def _activemask(context: Any) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.trunc(stop(builder, Stop.ACTIVE_MASK, "activemask"), _i32)

    return types.uint32(), codegen


def _lanemask_lt(context: Any) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(builder.shl(_i32(1), indices.lane(builder)), _i32(1))

    return types.uint32(), codegen


def _nanosleep(context: Any, ns: Any) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stop(builder, Stop.PAUSE, "nanosleep")
        return context.get_dummy_value()

    return types.none(types.uint32), codegen


def _fence(name: str, ordering: str) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.fence(ordering)
        return context.get_dummy_value()

    return _named(name, lambda _: (types.none(), codegen))


NAMES = {
    "syncthreads": _named("syncthreads", _syncthreads),
    "syncthreads_count": _counting_barrier("syncthreads_count", Stop.BARRIER_COUNT),
    "syncthreads_and": _counting_barrier("syncthreads_and", Stop.BARRIER_AND),
    "syncthreads_or": _counting_barrier("syncthreads_or", Stop.BARRIER_OR),
    "syncwarp": _named("syncwarp", _syncwarp),
    "shfl_sync": _shuffle("shfl_sync", Stop.SHUFFLE),
    "shfl_up_sync": _shuffle("shfl_up_sync", Stop.SHUFFLE_UP),
    "shfl_down_sync": _shuffle("shfl_down_sync", Stop.SHUFFLE_DOWN),
    "shfl_xor_sync": _shuffle("shfl_xor_sync", Stop.SHUFFLE_XOR),
    "ballot_sync": _vote("ballot_sync", Stop.BALLOT, types.int32),
    "all_sync": _vote("all_sync", Stop.ALL, types.boolean),
    "any_sync": _vote("any_sync", Stop.ANY, types.boolean),
    "eq_sync": _vote("eq_sync", Stop.EQUAL, types.boolean),
    "match_any_sync": _match("match_any_sync", Stop.MATCH_ANY, types.int32),
    "match_all_sync": _match(
        "match_all_sync", Stop.MATCH_ALL, types.Tuple((types.int32, types.boolean))
    ),
    "activemask": _named("activemask", _activemask),
    "lanemask_lt": _named("lanemask_lt", _lanemask_lt),
    "nanosleep": _named("nanosleep", _nanosleep),
    "threadfence": _fence("threadfence", "seq_cst"),
    "threadfence_system": _fence("threadfence_system", "seq_cst"),
    "threadfence_block": _fence("threadfence_block", "acq_rel"),
}
