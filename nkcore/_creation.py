"""The functions that make arrays.

`device`, `memory` and `stream` must agree; any of them may be left out. Fresh memory is safe on
every stream: `stream` is where the array is first written, and whose dropped blocks it can reuse.
"""

from typing import Any

import numpy as np

from nkcore import _device
from nkcore._array import Array, allocate_like, copy_of
from nkcore._device import Device
from nkcore._dtypes import encode, is_scalar
from nkcore._exchange.inbound import Host, operand, operand_or_values
from nkcore._history import NO_USE
from nkcore._layout import dense_layout
from nkcore._memory.resource import MemoryResource, allocate, place
from nkcore._modes import setting
from nkcore._ops import chunks, transfer, trays
from nkcore._ops.fill import fill_view
from nkcore._ops.operands import Target
from nkcore._stream import as_stream

DeviceLike = Device | str | None

_new = object.__new__


def empty(
    shape: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    memory: MemoryResource | None = None,
    stream: Any = None,
) -> Array:
    """An array that is not initialised."""
    # Each call here is a twentieth of the whole, so the usual case of `place` and the constructor
    # are spelled out.
    layout, default = dense_layout(shape, dtype), _device._default
    if device is None and memory is None and stream is None and default is not None:
        memory, lane = default._memory, default._default_lane
    else:
        memory, lane = place(device, memory, stream)
    array = _new(Array)
    array._anchor = anchor = allocate(memory, layout.nbytes, lane)
    array._ptr, array._layout = anchor.allocation.ptr, layout
    array._readonly, array._use = False, NO_USE
    return array


def zeros(
    shape: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    memory: MemoryResource | None = None,
    stream: Any = None,
) -> Array:
    """An array of zeros. The fill is queued."""
    array = empty(shape, dtype, device=device, memory=memory, stream=stream)
    fill_view(array.reshape(array.size).view(np.uint8), b"\0", Target(stream).choose({"": array}))
    return array


def full(
    shape: Any,
    value: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    memory: MemoryResource | None = None,
    stream: Any = None,
) -> Array:
    """An array of one value, with that value's dtype by default. The fill is queued."""
    if dtype is None and (is_scalar(value) or isinstance(value, np.ndarray)):
        dtype = np.asarray(value).dtype
    element = encode(value, dense_layout(shape, dtype).dtype)
    array = empty(shape, dtype, device=device, memory=memory, stream=stream)
    fill_view(array, element, Target(stream).choose({"": array}))
    return array


def empty_like(
    a: Any, *, device: DeviceLike = None, memory: MemoryResource | None = None, stream: Any = None
) -> Array:
    """A C-contiguous array with the shape and dtype of `a`, on its device by default."""
    return allocate_like(operand(a), device, memory, stream)[0]


def zeros_like(
    a: Any, *, device: DeviceLike = None, memory: MemoryResource | None = None, stream: Any = None
) -> Array:
    """Like `empty_like`, with a fill of zeros queued."""
    array, lane = allocate_like(operand(a), device, memory, stream)
    fill_view(array.reshape(array.size).view(np.uint8), b"\0", lane)
    return array


def to_device(
    obj: Any, *, device: DeviceLike = None, memory: MemoryResource | None = None, stream: Any = None
) -> Array:
    """A C-contiguous copy of any array or nested list. A host array may change afterwards."""
    if (
        type(obj) is not np.ndarray
        or not 0 < obj.nbytes <= chunks.CHUNK
        or not obj.flags.c_contiguous
    ):
        return copy_of(operand_or_values(obj, Target(stream).lane), device, memory, stream)
    stream = None if stream is None else as_stream(stream)
    array = empty(obj.shape, obj.dtype, device=device, memory=memory, stream=stream)
    allocation = array._open_anchor().allocation
    lane = allocation.device._default_lane if stream is None else stream._open_lane()
    # None of the checks in `upload` can apply to these.
    if stream is None and obj.nbytes <= trays.LIMIT and not (allocation.is_on_host or setting()):
        trays.send(array, obj, lane)
    else:
        transfer.upload(array, obj, lane)
    return array


def asarray(obj: Any) -> Array:
    """A view of another library's memory that keeps it alive. It never copies.

    Host memory gives an array on the CPU device.
    """
    found = operand(obj)
    if isinstance(found, Array):
        return found
    view = found.as_view() if isinstance(found, Host) else found
    return Array(view._open_anchor(), view._ptr, view._layout, view._readonly)
