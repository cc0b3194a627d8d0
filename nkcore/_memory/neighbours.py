"""The allocators of CuPy and PyTorch, which compete with ours. Neither is ever imported here."""

import sys
from dataclasses import dataclass
from typing import Any

from nkcore._runtime import blockers
from nkcore._runtime.context import Context


@dataclass(frozen=True, kw_only=True)
class LibraryUsage:
    """Bytes that another library's own allocator has on one GPU."""

    name: str
    device: str
    live: int
    cached: int


def _cupy() -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if hasattr(cupy, "get_default_memory_pool") else None


def _torch_cuda() -> Any:
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if hasattr(cuda, "empty_cache") and cuda.is_initialized() else None


def usage(gpu: Context) -> list[LibraryUsage]:
    found = []
    if cupy := _cupy():
        with cupy.cuda.Device(gpu.index):
            pool = cupy.get_default_memory_pool()
            found.append(("CuPy", pool.used_bytes(), pool.total_bytes()))
    # A pluggable allocator keeps no statistics, and raises when it is asked for them.
    if (cuda := _torch_cuda()) and cuda.get_allocator_backend() != "pluggable":
        found.append(("PyTorch", cuda.memory_allocated(gpu.index), cuda.memory_reserved(gpu.index)))
    return [
        LibraryUsage(name=name, device=gpu.name, live=live, cached=reserved - live)
        for name, live, reserved in found
        if reserved
    ]


def empty_caches(gpu: Context) -> int:
    """Return the bytes that they gave back on this GPU."""
    cupy, cuda = _cupy(), _torch_cuda()
    # They call cudaFree, which blocks behind a held stream and spoils a graph capture.
    if blockers.active() or (cuda and cuda.is_current_stream_capturing()):
        return 0
    if cupy and gpu.backend.is_capturing(cupy.cuda.get_current_stream(gpu.index).ptr):
        return 0
    before = sum(library.cached for library in usage(gpu))
    if cupy:
        with cupy.cuda.Device(gpu.index):
            cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
    if cuda:
        cuda.empty_cache()
    return max(0, before - sum(library.cached for library in usage(gpu)))
