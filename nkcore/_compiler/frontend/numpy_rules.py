"""The type of each operation under `promotion="numpy"`. NumPy itself is asked where it can be."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.np.numpy_support import from_dtype

from nkcore._compiler.frontend import weak
from nkcore._compiler.frontend.float8 import Float8
from nkcore._compiler.frontend.promotion import is_16_bit_float
from nkcore._compiler.frontend.weak import is_weak, plain, weakened

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "pow": np.power,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS = {
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.eq: np.equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.ne: np.not_equal,
}
_UFUNCS: dict[Any, np.ufunc] = {
    **{getattr(operator, name): ufunc for name, ufunc in _BINARY.items()},
    **{getattr(operator, f"i{name.rstrip('_')}"): ufunc for name, ufunc in _BINARY.items()},
    **COMPARISONS,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    abs: np.absolute,
    pow: np.power,
    divmod: np.divmod,
}
# By name, because each target has its own objects for some.
_MATH = {*dir(math), "cbrt", "fma"} - {"gcd", "ldexp", "frexp"}
_NATIVE_IN_16_BITS = (np.add, np.subtract, np.multiply)


class Conversions(NamedTuple):
    """Operands are converted to `operands`, and then computed with as `computed`."""

    operands: Sequence[Any]
    computed: Sequence[Any]
    result: Any = None  # or else that of the computation


def plan(key: Any, kinds: Sequence[Any]) -> Conversions | None:
    """For a function of numbers. None if Numba's own rule is right."""
    kinds = [types.float32 if isinstance(kind, Float8) else kind for kind in kinds]
    if isinstance(key, np.ufunc):
        return _as_ufunc(key, kinds)
    if all(map(is_weak, kinds)):
        return None
    if key in _UFUNCS:
        return _as_ufunc(_UFUNCS[key], kinds)
    name = getattr(key, "__name__", "")
    if key in (min, max) or name == "selp":
        first = int(name == "selp")
        common = _either(kinds[first:]) if first else _extreme(kinds)
        operands = [*map(plain, kinds[:first]), *[common] * (len(kinds) - first)]
        return Conversions(operands, [*map(_widened, operands)], common)
    if name in _MATH and (reals := [kind for kind in kinds if _is_inexact(kind)]):
        common = _common(kinds if len(reals) < len(kinds) else reals)
        is_rounded = is_16_bit_float(common) and not name.startswith("is") and name != "modf"
        wide = [_widened(common)] * len(kinds)
        return Conversions([common] * len(kinds), wide, common if is_rounded else None)
    return None


def plan_search(among: Any, item: Any) -> Conversions | None:
    """For `item in among`, which rounds Python's numbers as `==` would."""
    if isinstance(among, types.Array) and is_weak(item) and _is_float(among.dtype):
        kinds = [among, _common([among.dtype, item])]
        return Conversions(kinds, kinds)
    if not isinstance(among, types.BaseTuple):
        return None
    if isinstance(item, types.BaseTuple) and len(among):
        rows = weak.like(among, [_rounded(row, item) for row in among])
        return _of_tuples([among, item], [rows, _rounded(item, among[0])])
    if not all(isinstance(kind, types.Number) for kind in (*among, item)):
        return None
    typed = {plain(kind) for kind in among if not is_weak(kind)}
    if _is_float(item) and any(map(is_weak, among)):
        rounded = [_common([item, kind]) if is_weak(kind) else kind for kind in among]
    elif is_weak(item) and len(typed) == 1 and all(map(_is_float, among)):
        rounded, item = list(among), _common([*typed, item])
    else:
        return None
    common = _widened(_common([*rounded, item]))
    return Conversions([types.Tuple(rounded), item], [types.UniTuple(common, len(among)), common])


def plan_tuple_comparison(first: Any, second: Any) -> Conversions | None:
    return _of_tuples([first, second], [_rounded(first, second), _rounded(second, first)])


def _rounded(kind: Any, other: Any) -> Any:
    """With each of Python's numbers as the float that it is compared with."""
    if isinstance(kind, types.BaseTuple) and isinstance(other, types.BaseTuple):
        return weak.like(kind, [*map(_rounded, kind, other), *kind.types[len(other) :]])
    return _common([kind, other]) if is_weak(kind) and _is_float(other) else kind


def _of_tuples(given: list[Any], rounded: list[Any]) -> Conversions | None:
    computed = [weak.mapped(plain(kind), _widened) for kind in rounded]
    return None if rounded == given else Conversions([*map(plain, rounded)], computed)


def _is_float(kind: Any) -> bool:
    return isinstance(kind, types.Number) and _is_inexact(kind) and not isinstance(kind, Float8)


def gives_weak(key: Any, kinds: Sequence[Any]) -> bool:
    """Whether Python would give one of its own numbers."""
    if key in (len, int, float, complex) or (key is round and len(kinds) == 1):
        return True
    name = str(getattr(key, "__name__", ""))
    if isinstance(key, np.ufunc) or str(getattr(key, "__module__", "")).startswith("numpy"):
        return False
    if name in _MATH and key is not pow and all(isinstance(k, types.Integer) for k in kinds):
        return True
    if name.startswith("shfl_"):
        kinds = kinds[1:2]
    return all(map(_is_all_weak, kinds))


def join(first: Any, second: Any) -> Any:
    """The type of a variable that is one of Python's numbers on one path, and typed on another."""
    typed = _widened(second if is_weak(first) else first)
    return _either([first if is_weak(first) else second, typed])


def _is_all_weak(kind: Any) -> bool:
    return all(map(_is_all_weak, kind)) if isinstance(kind, types.BaseTuple) else is_weak(kind)


def _is_inexact(kind: Any) -> bool:
    return not is_weak(kind) and not isinstance(kind, types.Integer)


def _widened(kind: Any) -> Any:
    return types.float32 if is_16_bit_float(kind) or isinstance(kind, Float8) else kind


def _for_numpy(kind: Any) -> Any:
    if isinstance(kind, types.Boolean):
        return np.dtype(bool)
    if is_weak(kind):
        return {"i": int, "u": int, "f": float, "c": complex}[types.unliteral(plain(kind)).name[0]]
    return np.dtype("f2" if is_16_bit_float(kind) else kind.name)


def _from_numpy(dtype: Any, kinds: Sequence[Any]) -> Any:
    """bfloat16 passes for float16, and the two together make a float32."""
    if dtype != np.float16:
        return from_dtype(dtype)
    short = set(filter(is_16_bit_float, kinds))
    return short.pop() if len(short) == 1 else types.float32


def _common(kinds: Sequence[Any]) -> Any:
    given = [each() if isinstance(each, type) else each for each in map(_for_numpy, kinds)]
    return _from_numpy(np.result_type(*given), kinds)


def _either(kinds: Sequence[Any]) -> Any:
    """For a choice among numbers, which must not cut one of Python's down to a small integer."""
    common = _common(kinds)
    if isinstance(common, types.Integer) and common.bitwidth < 64:
        for kind in kinds:
            if _overflows(kind, common) or (isinstance(kind, weak.Weak) and common.bitwidth < 32):
                return types.int64
    for kind in kinds:
        _require_fit(kind, common)
    return common


def _extreme(kinds: Sequence[Any]) -> Any:
    """`min` and `max` compare, so a number that wrapped would make them choose the wrong one."""
    common = _either(kinds)
    if isinstance(common, types.Integer) and common.bitwidth < 64:
        is_cut = any(isinstance(kind, weak.Weak) and plain(kind) != common for kind in kinds)
        return types.int64 if is_cut else common
    return common


def _require_fit(kind: Any, target: Any) -> None:
    if _overflows(kind, target):
        raise TypingError(
            f"{kind.literal_value} does not fit the {target} that it meets, as "
            'promotion="numpy" needs; convert one of them, as in np.int64(x)'
        )


def _overflows(kind: Any, target: Any) -> bool:
    if not (isinstance(kind, types.IntegerLiteral) and isinstance(target, types.Integer)):
        return False
    return not target.minval <= kind.literal_value <= target.maxval


def _as_ufunc(ufunc: np.ufunc, kinds: Sequence[Any]) -> Conversions | None:
    if len(kinds) != ufunc.nin:
        return None
    if ufunc in COMPARISONS.values() and all(isinstance(kind, types.Integer) for kind in kinds):
        wide = [types.int64 if kind.signed else types.uint64 for kind in kinds]
        has_uint64 = any(kind.maxval >> 63 for kind in kinds)
        return Conversions(wide, wide, types.boolean) if has_uint64 else None  # Either is exact.
    try:
        dtypes = ufunc.resolve_dtypes((*map(_for_numpy, kinds), *[None] * ufunc.nout))
    except TypeError:
        return None
    found = [_from_numpy(dtype, kinds) for dtype in dtypes]
    operands, results = found[: ufunc.nin], found[ufunc.nin :]
    for kind, target in zip(kinds, operands, strict=True):
        _require_fit(kind, target)
    computed = list(operands if ufunc in _NATIVE_IN_16_BITS else map(_widened, operands))
    return Conversions(operands, computed, types.Tuple(results) if results[1:] else results[0])


def of_value(kind: Any, value: Any) -> Any:
    """The type of a constant, given Numba's."""
    if isinstance(value, tuple) and isinstance(kind, types.BaseTuple):
        return weak.like(kind, list(map(of_value, kind, value)))
    return kind if isinstance(value, np.generic) else weakened(kind)


def of_item(iterator: Any, kind: Any) -> Any:
    """The type of what an iterator gives, with counters weak."""
    if isinstance(iterator, types.EnumerateType):
        return weak.like(kind, [weakened(kind[0]), of_item(iterator.source_type, kind[1])])
    if isinstance(iterator, types.ZipType):
        return weak.like(kind, list(map(of_item, iterator.source_types, kind)))
    counts = isinstance(iterator, (types.RangeIteratorType, types.NumpyNdIndexType))
    return weakened(kind) if counts else kind
