"""Element types, and Python values turned into elements."""

import struct
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = npt.NDArray[Any]

_ML_FLOATS = "bfloat16", "float8_"

# By a value's type and an element's: the cases in which `struct` does as NumPy does, faster.
# A dtype's character would not do, because other packages' dtypes reuse NumPy's.
_PACKERS: dict[tuple[type, type], Callable[[Any], bytes]] = {
    **{(int, np.dtype(code).type): struct.Struct(code).pack for code in "bBhHiIlLqQ"},
    **{
        (kind, np.dtype(code).type): struct.Struct("=" + code).pack
        for kind in (int, float)
        for code in "fd"
    },
}

_BY_NAME = {str, type}
_named: dict[Any, DType] = {}


def ml_float(name: str) -> DType:
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise TypeError(f"ml_dtypes {ml_dtypes.__version__} has no dtype {name}")
    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float8(dtype: DType) -> bool:
    return dtype.type.__name__.startswith("float8_")


def is_ml_float(dtype: DType) -> bool:
    """One that NumPy itself lacks. Its `kind` is no guide: float8_e5m2's is "f", the rest "V"."""
    return dtype.type.__name__.startswith(_ML_FLOATS)


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc" or is_ml_float(dtype)


def as_dtype(spec: Any) -> DType:
    """Read a NumPy or PyTorch dtype, or a name such as "bfloat16". `None` is float64."""
    if type(spec) in _BY_NAME and (known := _named.get(spec)) is not None:
        return known
    dtype = _read_dtype(spec)
    if type(spec) in _BY_NAME and dtype.names is None:
        _named[spec] = dtype
    return dtype


def _read_dtype(spec: Any) -> DType:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(spec, torch.dtype):
        _BY_NAME.add(torch.dtype)
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec.startswith(_ML_FLOATS):
        return ml_float(spec)
    dtype: DType = np.dtype(spec)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which a device cannot use")
    if dtype.itemsize == 0 or dtype.subdtype is not None:
        raise TypeError(f"dtype {dtype} is not one element of a fixed, non-zero size")
    if not dtype.isnative:
        raise TypeError(
            f"dtype {dtype} has the wrong byte order; use .astype({dtype.newbyteorder('=')!r})"
        )
    return dtype


def is_scalar(value: object) -> bool:
    return isinstance(value, (int, float, complex, str, bytes, np.generic))


def encode(value: Any, dtype: DType) -> bytes:
    """The bytes of `value` as one element. Floats round; an integer must fit."""
    if pack := _PACKERS.get((type(value), dtype.type)):
        try:
            return pack(value)
        except (struct.error, OverflowError):
            pass  # Out of range, which the general path rounds or explains.
    elif type(value) is dtype.type and dtype.kind in "biufc" and not is_ml_float(dtype):
        return bytes(value.data)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not (is_scalar(value) or (dtype.names is not None and isinstance(value, tuple))):
        raise TypeError(f"the value must be a scalar, not {type(value).__name__}")
    if dtype.kind in "biu" or is_inexact(dtype):
        is_complex = isinstance(value, (complex, np.complexfloating))
        if isinstance(value, (str, bytes)) or (is_complex and dtype.kind != "c"):
            raise TypeError(f"cannot store {value!r} as {dtype}")
    element = np.zeros((), dtype)
    try:
        with np.errstate(over="ignore"):
            if dtype.kind in "iu":
                value = int(value)  # NumPy would wrap its own scalars without a word.
            elif is_ml_float(dtype) and isinstance(value, int):
                value = float(value)
            element[()] = value
    except (OverflowError, ValueError) as error:
        raise ValueError(f"cannot store {value!r} as {dtype}: {error}") from None
    return element.tobytes()
