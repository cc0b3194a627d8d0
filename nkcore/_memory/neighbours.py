"""The allocators of CuPy and PyTorch, which compete with ours. Neither is ever imported here."""

from dataclasses import dataclass

from nkcore._runtime import blockers, libraries
from nkcore._runtime.context import Context


@dataclass(frozen=True, kw_only=True)
class LibraryUsage:
    """Bytes that another library's own allocator has on one GPU."""

    name: str
    device: str
    live: int
    cached: int


def usage(gpu: Context) -> list[LibraryUsage]:
    found = []
    if cupy := libraries.loaded_cupy():
        with cupy.cuda.Device(gpu.index):
            pool = cupy.get_default_memory_pool()
            found.append(("CuPy", pool.used_bytes(), pool.total_bytes()))
    # A pluggable allocator keeps no statistics, and raises when it is asked for them.
    torch = libraries.torch_on_gpu()
    if torch and (cuda := torch.cuda).get_allocator_backend() != "pluggable":
        found.append(("PyTorch", cuda.memory_allocated(gpu.index), cuda.memory_reserved(gpu.index)))
    return [
        LibraryUsage(name=name, device=gpu.name, live=live, cached=reserved - live)
        for name, live, reserved in found
        if reserved
    ]


def empty_caches(gpu: Context) -> int:
    """Return the bytes that they gave back on this GPU."""
    cupy, torch = libraries.loaded_cupy(), libraries.torch_on_gpu()
    # They call cudaFree, which blocks behind a held stream and spoils a graph capture.
    if blockers.active() or any(one.is_capturing() for one in libraries.current_streams(gpu)):
        return 0
    before = sum(library.cached for library in usage(gpu))
    if cupy:
        with cupy.cuda.Device(gpu.index):
            cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
    if torch:
        torch.cuda.empty_cache()
    return max(0, before - sum(library.cached for library in usage(gpu)))
