"""NumPy's, CuPy's and PyTorch's arrays. The last two are never imported here."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nkcore._base import HostArray, Layout, as_dtype
from nkcore._exchange import allocators
from nkcore._memory.allocation import Allocation, VersionCounter
from nkcore._memory.view import ForeignArray
from nkcore._runtime.context import Context
from nkcore._runtime.libraries import cupy_stream, torch_stream
from nkcore._runtime.stream_state import StreamState

_MOVED = (
    "the {} under this array has been given other memory since, as by {}; call nk.asarray on it "
    "again"
)
_CLOSED = "the mmap or SharedMemory under this array has been closed"
_NO_MEMORY = (
    "this {} has no memory of its own, as under tracing or vmap; pass a plain tensor, such as a "
    "DTensor's .to_local()"
)


def is_tensor(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy_array(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("cupy"), "ndarray", ()))


class CupyArray(ForeignArray):
    has_current_stream = True

    def __init__(self, array: Any, context: Context) -> None:
        super().__init__(array)
        self.key = id(array), array.data.ptr
        self._context = context

    def stream(self) -> StreamState:
        return cupy_stream(self._context)

    def is_safe_to_drop(self, allocation: Allocation) -> bool:
        array: Any = self.owner
        handle = sys.modules["cupy"].cuda.get_current_stream(self._context.index).ptr
        return allocators.is_on_current_stream(array.data.mem, handle, allocation)


class NumpyArray(ForeignArray):
    def __init__(self, array: HostArray) -> None:
        super().__init__(array)
        self._root, self._mappings = array, list[memoryview | mmap.mmap]()
        link: Any = array.base
        while link is not None:  # Subclasses and `as_strided` make it a chain.
            if isinstance(link, np.ndarray):
                self._root = link
            elif isinstance(link, (memoryview, mmap.mmap)):
                self._mappings.append(link)
            link = _base_of(link)
        # The array's first field is its address, which `.ctypes` takes a microsecond to give.
        self._address = ctypes.c_size_t.from_address(id(self._root) + object.__basicsize__)
        self._was = self._address.value, self._root.nbytes

    def check(self) -> None:
        if (self._address.value, self._root.nbytes) != self._was:
            raise ValueError(_MOVED.format("NumPy array", "resize"))
        try:
            for mapping in self._mappings:
                mapping.nbytes if isinstance(mapping, memoryview) else len(mapping)
        except ValueError:
            raise ValueError(_CLOSED) from None


def _base_of(link: object) -> object:
    if isinstance(link, memoryview):
        try:
            return link.obj
        except ValueError:
            raise ValueError(_CLOSED) from None
    is_numpys = isinstance(link, np.ndarray) or type(link).__module__.startswith("numpy.")
    return getattr(link, "base", None) if is_numpys else None


class TorchArray(ForeignArray):
    is_tensor = True

    def __init__(self, tensor: Any, layout: Layout, context: Context | None) -> None:
        self._storage, self._start, self._nbytes = _storage_under(tensor, layout)
        # `module.half()` and `tensor.data = ...` swap the storage under the same tensor object.
        super().__init__((tensor, self._storage))
        self.key = id(tensor), tensor.data_ptr()
        self._tensor = tensor
        self._context = context
        self.has_current_stream = context is not None

    def stream(self) -> StreamState | None:
        return None if self._context is None else torch_stream(self._context)

    def is_safe_to_drop(self, allocation: Allocation) -> bool:
        if (
            self._context is not None
            and self._tensor.untyped_storage() is self._storage
            and not _is_watching_operators()  # A tracer would keep `record_stream`, or refuse it.
        ):
            gpu = self._context.index
            handle = sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu)
            if allocators.record_tensor(self._tensor, self._storage, gpu, handle):
                return True
        return allocators.is_ours(allocation)

    def sibling(self, ptr: int, layout: Layout) -> Any:
        """Another tensor of this storage, so that it follows a resize and shares the version."""
        torch, itemsize = sys.modules["torch"], layout.dtype.itemsize
        offset, rest = divmod(ptr - self._start, itemsize)
        if rest or self._tensor.is_inference() != torch.is_inference_mode_enabled():
            return None
        other = torch.empty(0, dtype=getattr(torch, layout.dtype.name), device=self._storage.device)
        other.set_(self._storage, offset, layout.shape, [s // itemsize for s in layout.strides])
        twin = self._tensor.detach()
        twin.data = other
        return twin

    def check(self) -> None:
        storage = self._storage
        if self._nbytes and (storage.data_ptr() != self._start or storage.nbytes() < self._nbytes):
            raise ValueError(_MOVED.format("tensor", "resize_ or share_memory_"))

    def refuse_if_recorded(self) -> None:
        torch, tensor = sys.modules["torch"], self._tensor
        keys = torch._C._TorchDispatchModeKey
        # `jit.trace` records an `autograd.Function` whole, and in one forward mode is off.
        is_outside = torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        if (torch._C._is_tracing() and is_outside) or torch._C._get_dispatch_mode(keys.PROXY):
            raise ValueError(
                "make_fx and torch.jit.trace would leave this call out of their graph; use "
                "torch.compile, or make the call inside a torch.library.custom_op"
            )
        forward_ad = torch.autograd.forward_ad
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(
                "this tensor has a tangent, which nkcore cannot track; pass tensor.detach(), or "
                "call from an autograd.Function that has a jvp"
            )

    def note_write(self) -> None:
        # So that autograd notices if it had saved the old values.
        version_bumper()((self._tensor,))

    def version(self) -> int:
        return 0 if self._tensor.is_inference() else int(self._tensor._version)


def _is_watching_operators() -> bool:
    torch = sys.modules["torch"]
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return bool(has_tangents or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def _storage_under(tensor: Any, layout: Layout) -> tuple[Any, int, int]:
    """The storage, its address, and how much of it the tensor needs."""
    try:
        storage = tensor.untyped_storage()
        start = 0 if storage.device.type == "meta" else storage.data_ptr()
        offset = tensor.storage_offset() * layout.dtype.itemsize
    except RuntimeError:
        raise TypeError(_NO_MEMORY.format(type(tensor).__name__)) from None
    needed = offset + layout.high if layout.size else 0
    if needed > storage.nbytes():
        raise ValueError(
            f"this tensor needs {needed} bytes of its storage, which has been resized to "
            f"{storage.nbytes()}; with FSDP, gather the parameter first"
        )
    if needed and not start:
        raise TypeError(_NO_MEMORY.format(type(tensor).__name__))
    return storage, start, needed


def version_counter(tensor: Any) -> VersionCounter:
    """It holds neither the tensor nor its memory."""
    if tensor.is_inference():
        return lambda: None
    twin = tensor.detach()  # It shares the counter, also after it has lost the storage.
    twin.data = _nothing(tensor.device)
    return functools.partial(version_bumper(), (twin,))


@functools.cache
def _nothing(device: Any) -> Any:
    return sys.modules["torch"].empty(0, device=device)


@functools.cache
def version_bumper() -> Callable[[Sequence[Any]], object]:
    """The quickest way to tell autograd that some tensors were written."""
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (AttributeError, RuntimeError, TypeError):  # Before PyTorch 2.5 it took one tensor.
        return lambda tensors: list(map(torch.autograd.graph.increment_version, tensors))
    bump: Callable[[Sequence[Any]], object] = torch._C._increment_version
    return bump


def tensor_layout(tensor: Any) -> Layout:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "this tensor requires grad, which nkcore cannot track; pass tensor.detach(), or call "
            "from torch.no_grad() or an autograd.Function"
        )
    if (
        tensor.layout is not torch.strided
        or tensor.is_nested
        or not (tensor.is_cuda or tensor.is_cpu)
    ):
        raise TypeError(
            f"expected a dense CPU or CUDA tensor, not {tensor.layout} on {tensor.device}"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "this tensor's memory does not hold its values; pass .resolve_conj().resolve_neg()"
        )
    dtype, shape = as_dtype(tensor.dtype), tuple(map(int, tensor.shape))  # `jit.trace` has tensors.
    return Layout(dtype, shape, tuple(s * dtype.itemsize for s in tensor.stride()))
