"""Views handed to other libraries, in order and kept alive."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from nkcore._base import HostArray, Layout, as_int, is_float8
from nkcore._base.lifetimes import keep_with
from nkcore._device import Device
from nkcore._device import device as find_device
from nkcore._exchange import dlpack, interface, numba_launches
from nkcore._exchange.libraries import TorchArray, version_counter
from nkcore._memory.view import View, host_array
from nkcore._ordering import host
from nkcore._ordering.exports import Export
from nkcore._runtime import libraries, modes
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState

_NO_ORDERING = -1
_HOST = (dlpack.CPU, 0)


def cuda_interface(view: View, export: Export) -> dict[str, Any]:
    # PyTorch ignores `stream`, so each library's current stream is made to wait.
    context = view.allocation().context
    streams = libraries.current_streams(context) or [context.default_stream]
    is_pending = modes.ordering_now() is not modes.OFF and not host.is_done(view)
    for stream in streams:
        export.remember(view, stream)
    described = interface.describe(view.ptr, view.layout, view.readonly)
    # CuPy and Numba block the host on the stream that is named.
    return described | {"stream": streams[-1].handle if is_pending else None}


def wait_for_host(view: View) -> None:
    host.synchronize(view, write=not view.readonly)


def to_host_array(view: View) -> HostArray:
    export = Export(view)
    wait_for_host(view)
    return host_array(view.ptr, view.layout, view.readonly, export)


def dlpack_device(view: View) -> tuple[int, int]:
    allocation = view.allocation()
    if allocation.context.backend.is_host:
        return _HOST
    if allocation.kind == "pinned":
        return dlpack.CUDA_HOST, 0
    kind = dlpack.CUDA_MANAGED if allocation.kind == "managed" else dlpack.CUDA
    return kind, allocation.context.index


def _consumer_stream(context: Context, stream: Any) -> StreamState | None:
    handle = 1 if stream is None else as_int(stream, "stream")
    if handle == _NO_ORDERING:
        return None
    if not 0 < handle < 1 << 64:
        raise ValueError(f"a DLPack stream is None, -1, 1, 2 or a handle, not {stream}")
    # If it is a library's current stream, this finds the object that keeps it alive.
    current = [state for state in libraries.current_streams(context) if state.handle == handle]
    return current[0] if current else context.stream_for(handle)


def to_dlpack(
    view: View,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
    copy_of: Callable[[Device | None], View],
    consumer: FrameType,
) -> Any:
    """`copy_of(device)` copies the view; `None` stands for its own device."""
    dlpack.check_expressible(view.layout)
    own = dlpack_device(view)
    place = own if dl_device is None else tuple(dl_device)
    must_copy = place == _HOST and not view.allocation().is_on_host
    if place not in (own, _HOST) or (must_copy and copy is False):
        raise BufferError(f"cannot export memory on DLPack device {own} as device {dl_device}")
    is_for_host = place[0] in (dlpack.CPU, dlpack.CUDA_HOST)
    if place == _HOST and stream not in (None, _NO_ORDERING):
        raise ValueError(f"host memory is exported with stream=None, not {stream}")
    state = None if is_for_host else _consumer_stream(view.allocation().context, stream)
    copied = bool(copy or must_copy)
    if copied:
        view = copy_of(find_device("cpu") if must_copy else None)
    versioned = max_version is not None and max_version[0] >= 1
    if view.readonly and not versioned:
        raise BufferError(
            "legacy DLPack cannot mark an array read-only; ask for max_version=(1, 0), or a copy"
        )
    export = Export(view)
    # NumPy takes managed memory, and names no stream.
    if is_for_host or (place[0] == dlpack.CUDA_MANAGED and stream is None):
        wait_for_host(view)
    if state is not None:
        export.remember(view, state)
    if is_for_host and str(consumer.f_globals.get("__name__")).startswith("torch."):
        export.count_writes(lambda: None)  # Its version is out of reach, but calls wait for it.
    if numba_launches.is_numbas(consumer):
        numba_launches.prepare_compiler()
        numba_launches.keep_until_launched(consumer, export)
    return dlpack.make_capsule(
        view.ptr,
        view.layout,
        (place[0], place[1]),
        export,
        versioned=versioned,
        readonly=view.readonly,
        copied=copied,
    )


def _require_writable(view: View, library: str) -> None:
    if view.readonly:
        raise ValueError(f"{library} has no read-only arrays, and this one is; convert a .copy()")


def to_torch(view: View) -> Any:
    allocation, layout = view.allocation(), view.layout
    _require_writable(view, "PyTorch")
    if layout.low < 0:
        raise ValueError(
            f"PyTorch cannot have negative strides such as {layout.strides}; convert a .copy()"
        )
    dlpack.check_expressible(layout)
    import torch

    if is_float8(layout.dtype) and not hasattr(torch, layout.dtype.name):
        raise TypeError(f"PyTorch has no dtype {layout.dtype}; convert .view('uint8') instead")
    on_host = allocation.kind == "pinned" or allocation.context.backend.is_host
    index = allocation.context.index
    if not layout.size:
        dtype = getattr(torch, layout.dtype.name)
        return torch.empty(layout.shape, dtype=dtype, device="cpu" if on_host else f"cuda:{index}")
    export = Export(view)
    if on_host:
        wait_for_host(view)
    elif allocation.context.libraries[0] is None:
        torch.cuda.init()
    if not allocation.context.backend.is_host:  # A pinned tensor's copies are queued there too.
        export.remember(view, libraries.torch_stream(allocation.context))
    # An axis of one element may carry any stride, and PyTorch rejects a negative one even there.
    if 1 in layout.shape:
        layout = Layout(layout.dtype, layout.shape, tuple(map(abs, layout.strides)))
    source = view.open_ref().source
    if isinstance(source, TorchArray) and (tensor := source.sibling(view.ptr, layout)) is not None:
        keep_with(tensor, export)
        return tensor
    place = _HOST if on_host else (dlpack.CUDA, index)
    capsule = dlpack.make_capsule(view.ptr, layout, place, export, versioned=False)
    tensor = torch._C._from_dlpack(capsule)
    export.count_writes(version_counter(tensor))
    return tensor


def to_cupy(view: View) -> Any:
    allocation, layout = view.allocation(), view.layout
    if is_float8(layout.dtype):
        raise TypeError(f"CuPy has no dtype {layout.dtype}; convert .view('uint8') instead")
    if allocation.context.backend.is_host:
        raise TypeError(
            f"CuPy cannot use memory on {allocation.context.name}; numpy.asarray(a) gives a view"
        )
    _require_writable(view, "CuPy")
    import cupy

    index = allocation.context.index
    with cupy.cuda.Device(index):
        if not layout.size:
            return cupy.empty(layout.shape, layout.dtype)
        export = Export(view)
        export.remember(view, libraries.cupy_stream(allocation.context))
        low, high = view.span()
        memory = cupy.cuda.UnownedMemory(low, high - low, export, index)
        pointer = cupy.cuda.MemoryPointer(memory, -layout.low)
        return cupy.ndarray(layout.shape, layout.dtype, pointer, layout.strides)
