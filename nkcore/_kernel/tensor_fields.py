"""What native code needs to read a tensor. Each call in Python would cost a thirtieth of a launch.

DLPack gives the layout. It says nothing of the storage, or of a negation that is still to be done,
so those fields are found by looking for the values that PyTorch reports.
"""

import ctypes
import functools
import struct
import sys
from typing import Any, NamedTuple

# major and minor version, older API, three other functions, `dltensor_from_py_object_no_sync`
_EXCHANGE_API = struct.Struct("@2I5P")
_DL_TENSOR = struct.Struct("@Q4I3Q")
_FURTHEST = 256  # bytes into an object
_ODD_SIZE = 12347


class TensorFields(NamedTuple):
    device_and_dtype: int  # the sample's, as DLPack has them
    describe: int  # the address of the function that gives a `DLTensor`
    impl: int  # the offset in the Python object
    keys: int  # and in the `TensorImpl`
    storage: int
    start: int  # and in the `StorageImpl`
    nbytes: int
    lazy_keys: int  # the dispatch keys of a tensor whose memory does not hold its values


def locate(sample: Any) -> TensorFields | None:
    """`None` if this PyTorch has no native DLPack call, or lays its objects out in another way."""
    if not (describe := describer()):
        return None
    found = ctypes.create_string_buffer(_DL_TENSOR.size)
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(describe)(sample, found)
    _, device_type, device, _, dtype, *_ = _DL_TENSOR.unpack(found)
    torch, storage = sys.modules["torch"], sample.untyped_storage()
    odd = torch.UntypedStorage(_ODD_SIZE, device="cpu")  # The sample's size might be anywhere.
    try:
        lazy = torch._C.DispatchKeySet(torch._C.DispatchKey.Negative)
        fields = TensorFields(
            (device_type << 16 ^ device) << 32 | dtype,
            describe,
            _offset_of(sample._cdata, id(sample)),
            _offset_of(torch._C._dispatch_keys(sample).raw_repr(), sample._cdata),
            _offset_of(storage._cdata, sample._cdata),
            _offset_of(odd.data_ptr(), odd._cdata),
            _offset_of(_ODD_SIZE, odd._cdata),
            lazy.add(torch._C.DispatchKey.Conjugate).raw_repr(),
        )
    except (AttributeError, LookupError):
        return None
    seen = _word(storage._cdata + fields.start), _word(storage._cdata + fields.nbytes)
    return fields if seen == (storage.data_ptr(), storage.nbytes()) else None


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _offset_of(value: int, address: int) -> int:
    for offset in range(0, _FURTHEST, 8):
        if _word(address + offset) == value:
            return offset
    raise LookupError


@functools.cache
def describer() -> int:
    """PyTorch 2.10 and later describe a tensor in one native call."""
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    try:
        address = pointer_in(capsule, b"dlpack_exchange_api")
    except ValueError:
        return 0
    major, minor, *_, describe = _EXCHANGE_API.unpack(ctypes.string_at(address, _EXCHANGE_API.size))
    return int(describe) if major == 1 and minor >= 2 else 0  # Before 1.2, strides were optional.
