"""Checks an array's layout against what was compiled, and packs its parameters, in one native call.

In Python that would cost a fifth of a launch for each array that is new or another library's. The
result is the parameters' bytes, the span of the array's bytes, and its size. An array that is
empty, misaligned or in another order is a `ValueError`: code for any layout would be right for a
dense array too, but slower.
"""

import functools
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nkcore._base import native
from nkcore._compiler.signature import ArrayType
from nkcore._kernel import tensor_fields

Packer = Callable[..., Any]

_KIND = struct.Struct("@4q8Q")


@native.loader
def _functions() -> dict[str, int]:
    return native.load_with_objects(Path(__file__).with_name("packing.ll"))


def _state(kind: ArrayType, of_tensors: tuple[int, ...] = (0,) * 8) -> bytes:
    layout = kind.ndim, kind.dtype.itemsize, kind.dtype.alignment - 1, ord(kind.order)
    return _KIND.pack(*layout, *of_tensors)


@functools.cache
def for_arrays(kind: ArrayType) -> Packer:
    """It takes an address, a shape and strides. Equal kinds get the same one."""
    return native.builtin(_functions()["nk_pack_array"], _state(kind), variadic=True)


def for_tensors(kind: ArrayType, sample: Any) -> Packer:
    """It takes a tensor, and gives the address of its storage too.

    The tensor must have the sample's device and dtype, and its values must lie in its storage.
    """
    if (fields := tensor_fields.locate(sample)) is None:
        return functools.partial(_pack_tensor, for_arrays(kind), sample.device, sample.dtype)
    return native.builtin(_functions()["nk_pack_tensor"], _state(kind, fields))


@functools.cache
def shape_of_tensors() -> Packer | None:
    """It gives a tensor's extents as bytes, which are quicker to make and hash than its `shape`."""
    describe = tensor_fields.describer()
    state = struct.pack("@2P", describe, id(sys.modules["torch"].Tensor))
    return native.builtin(_functions()["nk_tensor_shape"], state) if describe else None


def _pack_tensor(pack: Packer, device: Any, dtype: Any, tensor: Any) -> Any:
    if tensor.device != device or tensor.dtype != dtype or tensor.is_neg() or tensor.is_conj():
        raise ValueError
    strides = tuple(n * tensor.element_size() for n in tensor.stride())
    parameters, span, size = pack(tensor.data_ptr(), tuple(tensor.shape), strides)
    storage = tensor.untyped_storage()
    if not (start := storage.data_ptr()) or span[1] > start + storage.nbytes():
        raise ValueError
    return parameters, span, size, start
