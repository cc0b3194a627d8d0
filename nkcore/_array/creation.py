"""The functions that make arrays.

`device`, `memory` and `stream` must agree; any of them may be left out. Fresh memory is safe on
every stream: `stream` is where the array is first written, and whose dropped blocks it can reuse.
"""

from typing import Any

import numpy as np

from nkcore._array.array import Array, allocate_like, copy_of
from nkcore._base import as_dtype, dense_layout, encode, is_scalar
from nkcore._device import Device, MemoryResource, Pool, allocate, as_stream, core, place, state_of
from nkcore._exchange.inbound import Host, operand, operand_or_values
from nkcore._memory.pool import allocate_in
from nkcore._memory.view import NOT_PACKED, View
from nkcore._ops import chunks, small_upload, transfer
from nkcore._ops.copy import copy_operands, to_host
from nkcore._ops.fill import clear, fill_view
from nkcore._ops.operands import StreamChoice
from nkcore._ordering import host
from nkcore._runtime.modes import setting
from nkcore._runtime.stream_state import StreamState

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
    # Each call here is a twentieth of the whole, so the usual cases of `place`, `allocate` and the
    # constructors are spelled out.
    layout, default = dense_layout(shape, dtype), core.default
    if device is None and memory is None and stream is None and default is not None:
        memory, state = default.memory, default.default_stream
    else:
        memory, state = place(device, memory, stream)
    array = _new(Array)
    array._view = view = _new(View)
    if type(memory) is Pool and layout.nbytes:
        view.ref = ref = allocate_in(memory._heap, layout.nbytes, state)
    else:
        view.ref = ref = allocate(memory, layout.nbytes, state)
    view.ptr, view.layout, view.readonly = ref.allocation.ptr, layout, False
    view.packed = NOT_PACKED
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
    clear(array._view, _stream_of(array, stream))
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
    fill_view(array._view, element, _stream_of(array, stream))
    return array


def _stream_of(array: Array, stream: Any) -> StreamState:
    if stream is None or (given := as_stream(stream)) is None:
        ref: Any = array._view.ref
        return ref.allocation.context.default_stream  # type: ignore[no-any-return]
    return state_of(given)


def empty_like(
    a: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    memory: MemoryResource | None = None,
    stream: Any = None,
) -> Array:
    """A C-contiguous array with the shape of `a`, and by default its dtype and device."""
    return Array(allocate_like(operand(a), device, memory, stream, dtype)[0])


def zeros_like(
    a: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    memory: MemoryResource | None = None,
    stream: Any = None,
) -> Array:
    """Like `empty_like`, with a fill of zeros queued."""
    view, state = allocate_like(operand(a), device, memory, stream, dtype)
    clear(view, state)
    return Array(view)


def to_device(
    obj: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    memory: MemoryResource | None = None,
    stream: Any = None,
) -> Array:
    """A C-contiguous copy of any array or nested list. A host array may change afterwards.

    With a `dtype`, NumPy casts the values on the host, so the call waits for a device's array.
    """
    if dtype is not None:
        source = operand_or_values(obj, StreamChoice(stream).state, dtype := as_dtype(dtype))
        if source.layout.dtype == dtype:
            return copy_of(source, device, memory, stream)
        view, _ = allocate_like(source, device, memory, stream, dtype)
        if isinstance(source, Host):
            host.wait_for_aliases(source.array, write=False)
        values = source.array if isinstance(source, Host) else to_host(source)
        copy_operands(view, operand(values.astype(dtype)), StreamChoice(stream))
        return Array(view)
    is_plain = type(obj) is np.ndarray and obj.flags.c_contiguous
    if not (is_plain and 0 < obj.nbytes <= chunks.CHUNK):
        return copy_of(operand_or_values(obj, StreamChoice(stream).state), device, memory, stream)
    stream = None if stream is None else as_stream(stream)
    array = empty(obj.shape, obj.dtype, device=device, memory=memory, stream=stream)
    allocation = (view := array._view).open_ref().allocation
    state = allocation.context.default_stream if stream is None else state_of(stream)
    # No other check in `upload` can apply to these.
    is_small = stream is None and obj.nbytes <= small_upload.LIMIT
    is_usual = is_small and not (allocation.is_on_host or setting())
    if is_usual:
        host.wait_for_aliases(obj, False)
        small_upload.send(view, obj, state)
    else:
        transfer.upload(view, obj, state)
    return array


def asarray(obj: Any) -> Array:
    """A view of another library's memory that keeps it alive. It never copies.

    Host memory gives an array on the CPU device.
    """
    found = operand(obj)
    if isinstance(obj, Array):
        return obj
    view = found.as_view() if isinstance(found, Host) else found
    return Array(View(view.open_ref(), view.ptr, view.layout, view.readonly))
