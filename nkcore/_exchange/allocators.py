"""When PyTorch's and CuPy's allocators can be left to look after a dropped array.

They reuse a block in the order of the stream that it was allocated on, and their current stream
comes after all our work on their arrays. Any other array is kept alive until that work is done.
"""

import ctypes
import functools
import gc
import sys
import weakref
from typing import Any

from nkcore._memory.allocation import Allocation

RECORDED = "_nkcore_recorded"  # On a storage: each stream and address that the allocator knows.
_WORD = ctypes.sizeof(ctypes.c_void_p)
_POOLS_KEPT = 64

_arenas: dict[int, tuple[object, dict[int, Any]]] = {}  # by the `id` of a pool's weak reference


def is_ours(allocation: Allocation) -> bool:
    """Whether it is an array's own, so that only its history says when it is reused."""
    return not (allocation.is_foreign or allocation.library)


def record_tensor(tensor: Any, storage: Any, gpu: int, handle: int) -> bool:
    """Tell the allocator that the current stream uses the tensor, if the memory is its own."""
    if not storage.resizable() or (stream := _recordable(gpu, handle)) is None:
        return False
    tensor.record_stream(stream)
    start = storage.data_ptr()
    if not (known := getattr(storage, RECORDED, None)) or known[0][1] != start:
        setattr(storage, RECORDED, ((handle, start),))
    elif (handle, start) not in known:
        setattr(storage, RECORDED, (*known, (handle, start)))
    return True


@functools.lru_cache(maxsize=256)
def _recordable(gpu: int, handle: int) -> Any:
    cuda = sys.modules["torch"].cuda
    stream = cuda.current_stream(gpu)
    # A pluggable allocator ignores the record, and an external stream may be destroyed before it.
    is_external = handle and stream.stream_id == handle
    return None if is_external or cuda.get_allocator_backend() == "pluggable" else stream


def is_on_current_stream(memory: Any, handle: int, allocation: Allocation) -> bool:
    """For the memory under a CuPy array. CuPy has no `record_stream`."""
    if (pool := getattr(memory, "pool", None)) is None:
        is_whole = type(memory).__name__ == "UnownedMemory" and memory.size == allocation.nbytes
        return is_ours(allocation) or (is_whole and allocation.library == "CuPy")
    arenas = (_arenas.get(id(pool)) or _find_arenas(memory))[1]
    if (arena := arenas.get(handle)) is None:
        return False
    if len(arenas) == 1:
        return True
    chunk: Any = ctypes.py_object.from_address(id(memory) + type(memory).__basicsize__ - 2 * _WORD)
    return chunk.value.arena is arena()


def pool_of(memory: Any) -> tuple[object, dict[int, Any]]:
    """The pool under a CuPy array, if any, and its arena for each stream that has allocated."""
    if (pool := getattr(memory, "pool", None)) is None:
        return None, {}
    return _arenas.get(id(pool)) or _find_arenas(memory)


def _find_arenas(memory: Any) -> tuple[object, dict[int, Any]]:
    """Nothing public says which stream a block belongs to, so only a known layout is read."""
    words = (ctypes.c_size_t * (type(memory).__basicsize__ // _WORD)).from_address(id(memory))
    is_known = sys.modules["cupy"].__version__.startswith("14.")
    is_known = is_known and type(memory).__name__ == "PooledMemory" and memory.identity == "Memory"
    is_known = is_known and words[-4:-2] == [id(memory.pool), id(memory.identity)]
    found: dict[int, Any] = {}
    for held in gc.get_referents(memory.pool()) if is_known else ():
        if type(held) is dict and {type(value) for value in held.values()} == {weakref.ref}:
            found = held
    if len(_arenas) >= _POOLS_KEPT:
        _arenas.clear()
    return _arenas.setdefault(id(memory.pool), (memory.pool, found))
