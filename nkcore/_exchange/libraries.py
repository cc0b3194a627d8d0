"""CuPy's and PyTorch's arrays and current streams. Neither library is ever imported here."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from nkcore._base import Layout, as_dtype
from nkcore._memory.view import ForeignArray
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState


def is_tensor(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy_array(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("cupy"), "ndarray", ()))


def torch_stream(context: Context) -> StreamState:
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return context.default_stream
    # torch.cuda.current_stream() costs more than a whole launch.
    return context.stream_for(torch._C._cuda_getCurrentRawStream(context.index))


def cupy_stream(context: Context) -> StreamState:
    stream = sys.modules["cupy"].cuda.get_current_stream(context.index)
    return context.stream_for(stream.ptr, stream)


def current_streams(context: Context) -> list[StreamState]:
    """The current stream of each library that is loaded."""
    readers = (("torch", "Tensor", torch_stream), ("cupy", "ndarray", cupy_stream))
    return [read(context) for name, kind, read in readers if hasattr(sys.modules.get(name), kind)]


class CupyArray(ForeignArray):
    has_current_stream = True

    def __init__(self, array: Any, context: Context) -> None:
        super().__init__(array)
        self.key = id(array), array.data.ptr
        self._context = context

    def stream(self) -> StreamState:
        return cupy_stream(self._context)


class TorchArray(ForeignArray):
    def __init__(self, tensor: Any, context: Context | None) -> None:
        # `module.half()` and `tensor.data = ...` swap the storage under the same tensor object.
        super().__init__((tensor, tensor.untyped_storage()))
        self.key = id(tensor), tensor.data_ptr()
        self._tensor = tensor
        self._context = context
        self.has_current_stream = context is not None

    def stream(self) -> StreamState | None:
        return None if self._context is None else torch_stream(self._context)

    def note_write(self) -> None:
        # So that autograd notices if it had saved the old values.
        version_bumper()((self._tensor,))


@functools.cache
def version_bumper() -> Callable[[Sequence[Any]], object]:
    """The quickest way to tell autograd that some tensors were written."""
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (AttributeError, TypeError):  # Before PyTorch 2.5 it took one tensor.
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
    dtype = as_dtype(tensor.dtype)
    layout = Layout(dtype, tuple(tensor.shape), tuple(s * dtype.itemsize for s in tensor.stride()))
    if layout.size and not tensor.data_ptr():
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own")
    return layout
