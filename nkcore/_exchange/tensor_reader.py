"""A tensor's device and dtype as one value, then its address, extents and strides in bytes.

Asking for them in Python costs a quarter of a launch. PyTorch 2.10 and later tell them all in
one native call, through DLPack's exchange API.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nkcore._base import native

# major and minor version, older API, three other functions, `dltensor_from_py_object_no_sync`
_API = struct.Struct("@2I5P")
_CAPSULE_NAME = b"dlpack_exchange_api"


def _in_python(tensor: Any) -> tuple[Any, ...]:
    itemsize = tensor.element_size()
    strides = [step * itemsize for step in tensor.stride()]
    return (tensor.device, tensor.dtype), tensor.data_ptr(), *tensor.shape, *strides


@functools.cache
def reader() -> Callable[[Any], Any]:
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _CAPSULE_NAME)
    except ValueError:
        return _in_python
    major, minor, *_, describe = _API.unpack(ctypes.string_at(address, _API.size))
    if major != 1 or minor < 2 or not describe:  # Before 1.2, strides could be left out.
        return _in_python
    function = native.load_source(Path(__file__).with_name("tensor_reader.ll"))["nk_read_tensor"]
    return native.builtin(function, struct.pack("@P", describe))
