"""CuPy's allocator. As in CuPy's own pool, a block is freed on the stream it was allocated on."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from nkcore import _order
from nkcore._device import device
from nkcore._exchange.libraries import cupy_lane
from nkcore._lane import Lane
from nkcore._memory.allocation import Allocation
from nkcore._memory.resource import MemoryResource
from nkcore.interop._blocks import LibraryBlock, memory_on


def prepare(memory: MemoryResource | None) -> Callable[[], None]:
    return functools.partial(cupy.cuda.set_allocator, functools.partial(_allocate, memory))


def _allocate(memory: MemoryResource | None, nbytes: int) -> Any:
    if not nbytes:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(0), 0)
    index = cupy.cuda.runtime.getDevice()
    gpu = device(f"cuda:{index}")
    lane = cupy_lane(gpu)
    block = LibraryBlock(
        "CuPy", memory_on(gpu, memory), nbytes, lane, functools.partial(_used, lane)
    )
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, nbytes, block, index), 0)


def _used(lane: Lane, allocation: Allocation) -> None:
    span = allocation.ptr, allocation.ptr + allocation.nbytes
    _order.note_unseen(allocation, span, lane, write=True)
