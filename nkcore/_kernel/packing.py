"""Checks an array's layout against what was compiled, and packs its parameters, in one native call.

In Python that would cost a fifth of a launch for each array that is new or another library's. The
result is the parameters' bytes, the span of the array's bytes, and its size. An array that is
empty, misaligned or in another order is a `ValueError`: code for any layout would be right for a
dense array too, but slower.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nkcore._base import native
from nkcore._compiler.signature import ArrayType

Packer = Callable[..., Any]

_KIND = struct.Struct("@4q2Q")
# major and minor version, older API, three other functions, `dltensor_from_py_object_no_sync`
_EXCHANGE_API = struct.Struct("@2I5P")
_DL_TENSOR = struct.Struct("@Q4I3Q")


@functools.cache
def _functions() -> dict[str, int]:
    return native.load_source(Path(__file__).with_name("packing.ll"))


def _state(kind: ArrayType, device_and_dtype: int = 0, describe: int = 0) -> bytes:
    layout = kind.ndim, kind.dtype.itemsize, kind.dtype.alignment - 1, ord(kind.order)
    return _KIND.pack(*layout, device_and_dtype, describe)


@functools.cache
def for_arrays(kind: ArrayType) -> Packer:
    """It takes an address, a shape and strides. Equal kinds get the same one."""
    return native.builtin(_functions()["nk_pack_array"], _state(kind), variadic=True)


def for_tensors(kind: ArrayType, sample: Any) -> Packer:
    """It takes a tensor, which must also have the sample's device and dtype."""
    if not (describe := _describer()):
        return functools.partial(_pack_tensor, for_arrays(kind), sample.device, sample.dtype)
    found = ctypes.create_string_buffer(_DL_TENSOR.size)
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(describe)(sample, found)
    _, device_type, device, _, dtype, *_ = _DL_TENSOR.unpack(found)
    state = _state(kind, (device_type << 16 ^ device) << 32 | dtype, describe)
    return native.builtin(_functions()["nk_pack_tensor"], state)


def _pack_tensor(pack: Packer, device: Any, dtype: Any, tensor: Any) -> Any:
    if tensor.device != device or tensor.dtype != dtype:
        raise ValueError
    itemsize = tensor.element_size()
    return pack(tensor.data_ptr(), tensor.shape, tuple(n * itemsize for n in tensor.stride()))


@functools.cache
def _describer() -> int:
    """PyTorch 2.10 and later describe a tensor in one native call, through DLPack."""
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    try:
        address = pointer_in(capsule, b"dlpack_exchange_api")
    except ValueError:
        return 0
    major, minor, *_, describe = _EXCHANGE_API.unpack(ctypes.string_at(address, _EXCHANGE_API.size))
    return int(describe) if major == 1 and minor >= 2 else 0  # Before 1.2, strides were optional.
