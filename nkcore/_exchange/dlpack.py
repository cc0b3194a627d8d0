"""DLPack capsules, version 1 and legacy: making them and reading them."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nkcore._base import MAX_NDIM, DType, Layout, native
from nkcore._base.dtypes import ml_float
from nkcore._runtime import hooks, process

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_READ_ONLY, _COPIED = 1, 2
_FLOAT8 = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
_ML_FLOATS = {(4, 16): "bfloat16"} | {(7 + i, 8): f"float8_{x}" for i, x in enumerate(_FLOAT8)}
_ML_CODES = {name: code for (code, _), name in _ML_FLOATS.items()}
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DTYPES = {
    (_CODES[dtype.kind], 8 * dtype.itemsize): dtype for dtype in map(np.dtype, "?bhilBHILefdFD")
}
_EXPRESSIBLE = frozenset(_DTYPES.values())


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# A capsule keeps the address of its name.
_NAMES = {_Versioned: b"dltensor_versioned", _Legacy: b"dltensor"}
_USED_NAMES = {form: b"used_" + name for form, name in _NAMES.items()}
_NODE = struct.Struct("@P")
_exports: dict[int, tuple[Any, object]] = {}  # by the node that a deleter hands back
native.leak((_NAMES, _USED_NAMES, _exports))


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_capsule = _api("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
_is_valid = _api("PyCapsule_IsValid", c_int, py_object, c_char_p)
_get_pointer = _api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_set_name = _api("PyCapsule_SetName", c_int, py_object, c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


@functools.cache
def _symbols() -> dict[str, int]:
    symbols = native.load_source(
        Path(__file__).with_name("dlpack.ll"),
        LEGACY_CONTEXT=_Legacy.context.offset,
        VERSIONED_CONTEXT=_Versioned.context.offset,
    )
    hooks.TAKE_BACK.add(_take_back)
    return symbols


@functools.cache
def _released() -> Callable[[], int | None]:
    return ctypes.PYFUNCTYPE(c_void_p)(_symbols()["nk_take_released"])


def _take_back() -> None:
    node = _released()() if _exports else None
    while node:
        node = _NODE.unpack_from(_exports.pop(node)[0])[0]


def check_expressible(layout: Layout) -> None:
    dtype = layout.dtype
    if dtype not in _EXPRESSIBLE and dtype.type.__name__ not in _ML_CODES:
        raise BufferError(f"DLPack has no dtype {dtype}; export .view('uint8') instead")
    if not layout.is_c_contiguous and layout.stride_bits % dtype.itemsize:
        raise BufferError(
            f"DLPack counts strides in elements, which {layout.strides} are not; export a .copy()"
        )


def type_code(dtype: DType) -> int:
    return _ML_CODES.get(dtype.type.__name__) or _CODES[dtype.kind]


def make_capsule(
    ptr: int,
    layout: Layout,
    place: tuple[int, int],
    owner: object,
    *,
    versioned: bool,
    readonly: bool = False,
    copied: bool = False,
) -> Any:
    """A capsule that keeps `owner` alive until its consumer is done, or it is dropped unused."""
    symbols, dtype, ndim = _symbols(), layout.dtype, len(layout.shape)
    with process.lock:
        _take_back()
    record, memory = _record(ndim, versioned)
    node = ctypes.addressof(memory := memory())
    shape, itemsize = node + record.size - 16 * ndim, dtype.itemsize
    tensor = (
        *(ptr if layout.size else 0, *place, ndim),
        *(type_code(dtype), 8 * itemsize, 1),
        *(shape, shape + 8 * ndim, 0),
    )
    managed: tuple[int, ...]
    if versioned:
        flags = _READ_ONLY * readonly | _COPIED * copied
        managed = 1, 0, node, symbols["nk_delete_versioned"], flags, *tensor
    else:
        managed = *tensor, node, symbols["nk_delete_legacy"]
    steps = [stride // itemsize for stride in layout.strides]
    record.pack_into(memory, 0, 0, *managed, *layout.shape, *steps)
    _exports[node] = memory, owner
    name = _NAMES[_Versioned if versioned else _Legacy]
    return _new_capsule(node + _NODE.size, name, symbols["nk_destroy_capsule"])


@functools.cache
def _record(ndim: int, versioned: bool) -> tuple[struct.Struct, Any]:
    """A node, the managed tensor, its shape and strides. ctypes' structures are slow to fill."""
    tensor = "P3i2BH2PQ"
    managed = f"2I2PQ{tensor}" if versioned else f"{tensor}2P"
    record = struct.Struct(f"@P{managed}{2 * ndim}q")
    return record, c_uint64 * (record.size // 8)


class _Consumed:
    """Calls a producer's deleter, once."""

    def __init__(self, managed: Any) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = _Deleter(managed.deleter) if managed.deleter else None

    def __del__(self, _is_finalizing: Any = sys.is_finalizing) -> None:
        if self._deleter is not None and not _is_finalizing() and not process.forked:
            self._deleter(self._address)


@dataclass(frozen=True)
class Contents:
    ptr: int
    layout: Layout
    device_type: int
    readonly: bool
    device_id: int
    owner: object


def is_capsule(obj: object) -> bool:
    return type(obj).__name__ == "PyCapsule"


def consume(capsule: Any) -> Contents:
    """Take over a capsule's tensor. A capsule that is refused stays its producer's to free."""
    if not is_capsule(capsule):
        raise TypeError(f"__dlpack__ must return a capsule, not {type(capsule).__name__}")
    with process.lock:  # Two threads must not both take it.
        form = next((form for form, name in _NAMES.items() if _is_valid(capsule, name)), None)
        if form is None:
            raise ValueError(f"{capsule!r} is not an unused DLPack capsule; each is read only once")
        managed = form.from_address(_get_pointer(capsule, _NAMES[form]))
        if form is _Versioned and managed.major != 1:
            raise ValueError(f"DLPack {managed.major}.{managed.minor} is not supported; 1.x is")
        tensor = managed.tensor
        layout = _layout_of(tensor)
        _set_name(capsule, _USED_NAMES[form])
    readonly = form is _Versioned and bool(managed.flags & _READ_ONLY)
    ptr = (tensor.data or 0) + tensor.byte_offset
    return Contents(ptr, layout, tensor.device_type, readonly, tensor.device_id, _Consumed(managed))


def _layout_of(tensor: _Tensor) -> Layout:
    if tensor.device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise ValueError(f"DLPack device type {tensor.device_type} is neither the host nor CUDA")
    ndim = tensor.ndim
    if not 0 <= ndim <= MAX_NDIM or (ndim and not tensor.shape):
        raise ValueError(f"malformed DLPack tensor: {ndim} dimensions, or no shape")
    key = tensor.code, tensor.bits
    dtype: DType | None = ml_float(_ML_FLOATS[key]) if key in _ML_FLOATS else _DTYPES.get(key)
    if dtype is None or tensor.lanes != 1:
        raise TypeError(
            f"no dtype matches DLPack type {tensor.code} of {tensor.bits} bits x {tensor.lanes}"
        )
    strides = [step * dtype.itemsize for step in tensor.strides[:ndim]] if tensor.strides else None
    layout = Layout.checked(dtype, tensor.shape[:ndim] if ndim else (), strides)
    if layout.size and not tensor.data:
        raise ValueError(f"malformed DLPack tensor: shape {layout.shape} with a null pointer")
    return layout
