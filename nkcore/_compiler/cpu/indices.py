"""Thread and block indices on the CPU device.

Each is compiled to a call of a placeholder function. Once everything is inlined into one function,
the calls are replaced with that function's parameters, so helpers need no hidden argument.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import RequireLiteralValue, TypingError
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from nkcore._compiler.cpu.protocol import WARP

AXES = "xyz"
# The highest bit that each can have; masking lets LLVM drop negative-index wraparound.
_MASKS = {"threadIdx": 0x3FF, "blockDim": 0x7FF, "blockIdx": 0x7FFFFFFF, "gridDim": 0x7FFFFFFF}
REGISTERS = tuple(f"{name}.{axis}" for name in _MASKS for axis in AXES)
PLACEHOLDER = "nkcore.register."

_i32, _i64 = ir.IntType(32), ir.IntType(64)


def placeholder(builder: Any, name: str, kind: Any = _i32) -> Any:
    """A parameter of `nk_thread`."""
    symbol = PLACEHOLDER + name
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, []), symbol)
    function.attributes.add("readnone")
    function.attributes.add("nounwind")
    return builder.call(function, [])


def _read(builder: Any, name: str, axis: str) -> Any:
    return builder.and_(placeholder(builder, f"{name}.{axis}"), _i32(_MASKS[name]))


def lane(builder: Any) -> Any:
    thread = _read(builder, "threadIdx", "z")
    for axis in "yx":
        thread = builder.mul(thread, _read(builder, "blockDim", axis))
        thread = builder.add(thread, _read(builder, "threadIdx", axis))
    return builder.and_(thread, _i32(WARP - 1))


class _LaneId:
    """Typed as a constant, and lowered by `pipeline`."""

    _numba_type_ = types.int32


LANE_ID = _LaneId()


class _Dim3Type(types.Dummy):  # type: ignore[misc]
    pass


register_model(_Dim3Type)(models.OpaqueModel)


class Dim3:
    def __init__(self, name: str) -> None:
        self._numba_type_ = _Dim3Type(name)


@infer_getattr
class _Dim3Attributes(AttributeTemplate):  # type: ignore[misc]
    key = _Dim3Type

    def generic_resolve(self, kind: Any, attribute: str) -> Any:
        return types.int32 if attribute in tuple(AXES) else None


def _lower_axis(context: Any, builder: Any, kind: Any, value: Any, attribute: str) -> Any:
    return _read(builder, kind.name, attribute)


lower_getattr_generic(_Dim3Type)(_lower_axis)


def _per_axis(ndim: Any, along: Any) -> tuple[Any, Any]:
    if not isinstance(ndim, types.IntegerLiteral):
        raise RequireLiteralValue(ndim)
    count = ndim.literal_value
    if count not in (1, 2, 3):
        raise TypingError(f"a grid has 1, 2 or 3 dimensions, not {count}")

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [
            along(builder, lambda name, axis=axis: builder.zext(_read(builder, name, axis), _i64))
            for axis in AXES[:count]
        ]
        return values[0] if count == 1 else cgutils.pack_array(builder, values)

    return (types.int64 if count == 1 else types.UniTuple(types.int64, count))(ndim), codegen


def _grid(context: Any, ndim: Any) -> tuple[Any, Any]:
    return _per_axis(
        ndim, lambda b, read: b.add(b.mul(read("blockIdx"), read("blockDim")), read("threadIdx"))
    )


def _gridsize(context: Any, ndim: Any) -> tuple[Any, Any]:
    return _per_axis(ndim, lambda b, read: b.mul(read("gridDim"), read("blockDim")))


NAMES: dict[str, Any] = {
    "laneid": LANE_ID,
    "warpsize": WARP,
    **{name: Dim3(name) for name in _MASKS},
    "grid": intrinsic(prefer_literal=True)(_grid),
    "gridsize": intrinsic(prefer_literal=True)(_gridsize),
}
