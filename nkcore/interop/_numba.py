"""Numba's external memory manager.

Numba names no stream. So it gets only blocks that are idle, and they stay pending until all that
was in the context when it dropped them has finished.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cu
from numba import cuda

from nkcore._base import Deadline, DeviceError
from nkcore._compiler.numba_cuda import target as compiler
from nkcore._device import MemoryResource, context_of, state_of
from nkcore._memory.allocation import Allocation
from nkcore._runtime.context import Context
from nkcore.interop._blocks import LibraryBlock, memory_on


def _used(allocation: Allocation) -> None:
    everything, end = allocation.context.everything, allocation.ptr + allocation.nbytes
    allocation.open_history().note(allocation.ptr, end, everything, everything.advance(), True)


class _Manager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    memory: MemoryResource | None = None
    interface_version = 1

    def initialize(self) -> None:
        self.deallocations.memory_capacity = self._gpu.backend.total_memory

    @functools.cached_property
    def _gpu(self) -> Context:
        return context_of(f"cuda:{int(self.context.device.id)}")

    def memalloc(self, size: int) -> Any:
        gpu = self._gpu
        with gpu.owner.stream() as idle:
            memory, stream = memory_on(gpu, _Manager.memory), state_of(idle)
            block = LibraryBlock("Numba", memory, max(size, 1), stream, _used)
            if ready_after := block.ref.allocation.ready_after:
                ready_after[0].synchronize(ready_after[1], Deadline())
        pointer = cuda.MemoryPointer(self.context, cu.CUdeviceptr(block.ptr), size)
        pointer.nkcore_block = block  # Every view of the pointer refers to it.
        return pointer

    def get_memory_info(self) -> Any:
        backend = self._gpu.backend
        return cuda.MemoryInfo(free=backend.free_memory("device"), total=backend.total_memory)

    def get_ipc_handle(self, memory: Any) -> NoReturn:
        raise TypeError("this array is in an nkcore pool; share nk.asarray(array) instead")


def prepare(memory: MemoryResource | None) -> Callable[[], None]:
    for known in cuda.cudadrv.driver.driver.devices.values():
        context = known.primary_context
        if context is not None and not isinstance(context.memory_manager, _Manager):
            raise DeviceError(
                "it is too late to replace Numba's allocator, because Numba has made its CUDA "
                "context; restart, and call nk.interop.use_pool('numba') before numba.cuda uses "
                "the GPU"
            )
    compiler.prepare()

    def install() -> None:
        _Manager.memory = memory
        cuda.set_memory_manager(_Manager)

    return install
