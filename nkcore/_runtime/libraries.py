"""The current streams of CuPy and PyTorch. Neither library is ever imported here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nkcore._base import native
from nkcore._base.imports import when_imported

if TYPE_CHECKING:
    from nkcore._runtime.context import Context
    from nkcore._runtime.stream_state import StreamState

_torch_is_starting = False


def loaded_cupy() -> Any:
    cupy = sys.modules.get("cupy")  # It may be half imported.
    return cupy if hasattr(cupy, "get_default_memory_pool") else None


def torch_on_gpu() -> Any:
    torch: Any = sys.modules.get("torch")
    is_on_gpu = hasattr(torch, "compile") and (_torch_is_starting or torch.cuda.is_initialized())
    return torch if is_on_gpu else None


def on_arrival(callback: Callable[[], None]) -> None:
    """Call it when either library can first capture, which may be at once."""

    def torch_starts() -> None:
        global _torch_is_starting
        _torch_is_starting = True
        callback()

    def torch_is_loaded() -> None:
        if lazy_call := getattr(getattr(sys.modules["torch"], "cuda", None), "_lazy_call", None):
            lazy_call(torch_starts)

    when_imported("cupy", callback)
    when_imported("torch", torch_is_loaded)


def watch(context: Context) -> None:
    """From now on, every call asks the libraries that are loaded whether they are capturing."""
    torch, cupy = torch_on_gpu(), loaded_cupy()
    if context.libraries == (torch, cupy) or context.backend.is_host:
        return
    # torch.cuda.current_stream() costs more than a whole launch.
    found = torch and torch._C._cuda_getCurrentRawStream, cupy and cupy.cuda.get_current_stream
    context.current_stream_of += [f for f in found if f and f not in context.current_stream_of]
    context.default_stream.captured_handle = context.ask_libraries
    context.libraries = torch, cupy


def capture_probe(context: Context, own: int = 0) -> Callable[[], int]:
    """It gives the handle that is being captured: `own`, or a library's current stream, or 0."""
    state = own, context.backend.is_capturing, context.index, context.current_stream_of, "ptr"
    return native.builtin(_symbols()["nk_captured_handle"], state, variadic=True)


@functools.cache
def _symbols() -> dict[str, int]:
    return native.load_with_objects(Path(__file__).with_name("libraries.ll"))


def torch_stream(context: Context) -> StreamState:
    if context.libraries[0] is None:
        watch(context)
    if (torch := context.libraries[0]) is None:
        return context.default_stream
    return context.stream_for(torch._C._cuda_getCurrentRawStream(context.index))


def cupy_stream(context: Context) -> StreamState:
    if context.libraries[1] is None:
        watch(context)
    stream = sys.modules["cupy"].cuda.get_current_stream(context.index)
    return context.stream_for(stream.ptr, stream)


def current_streams(context: Context) -> list[StreamState]:
    """The calling thread's, for each library that is loaded."""
    if context.backend.is_host:
        return []
    streams = [torch_stream(context)] if hasattr(sys.modules.get("torch"), "compile") else []
    return [*streams, cupy_stream(context)] if loaded_cupy() else streams


def dies_with(owner: object) -> bool:
    """Whether dropping this object destroys its stream. PyTorch's are never destroyed."""
    return type(owner).__name__ == "Stream" and type(owner).__module__ == "cupy.cuda.stream"
