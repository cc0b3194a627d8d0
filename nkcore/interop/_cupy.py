"""CuPy's allocator. As in CuPy's own pool, a block is freed on the stream it was allocated on."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from nkcore._device import MemoryResource, context_of
from nkcore._memory.allocation import Allocation
from nkcore._ordering import foreign_graphs, submit
from nkcore._runtime.libraries import cupy_stream
from nkcore._runtime.stream_state import StreamState
from nkcore.interop._blocks import LibraryBlock, memory_on


def prepare(memory: MemoryResource | None) -> Callable[[], None]:
    return functools.partial(cupy.cuda.set_allocator, functools.partial(_allocate, memory))


def _allocate(memory: MemoryResource | None, nbytes: int) -> Any:
    if not nbytes:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(0), 0)
    index = cupy.cuda.runtime.getDevice()
    gpu = context_of(f"cuda:{index}")
    stream = cupy_stream(gpu)
    block = LibraryBlock(
        "CuPy", memory_on(gpu, memory), nbytes, stream, functools.partial(_used, stream)
    )
    if stream is not gpu.default_stream and stream.is_capturing():
        foreign_graphs.lend(stream, [block.ref.allocation], None)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, nbytes, block, index), 0)


def _used(stream: StreamState, allocation: Allocation) -> None:
    span = allocation.ptr, allocation.ptr + allocation.nbytes
    submit.note_unseen(allocation, span, stream, write=True)
