"""Numba's external memory manager.

Numba names no stream. So it gets only blocks that are idle, and they stay pending until all that
was in the context when it dropped them has finished.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cu
from numba import cuda

from nkcore._compiler import gpu as compiler
from nkcore._deadline import Deadline
from nkcore._device import Device, device
from nkcore._errors import DeviceError
from nkcore._memory.resource import MemoryResource
from nkcore.interop._blocks import LibraryBlock, memory_on
from nkcore.interop._whole_context import WholeContext

_whole_context = functools.cache(WholeContext)


class _Manager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    memory: MemoryResource | None = None
    interface_version = 1

    def initialize(self) -> None:
        self.deallocations.memory_capacity = self._gpu._backend.total_memory

    @functools.cached_property
    def _gpu(self) -> Device:
        return device(f"cuda:{int(self.context.device.id)}")

    def memalloc(self, size: int) -> Any:
        gpu, context = self._gpu, _whole_context(self._gpu)
        with gpu.stream() as idle:
            memory, lane = memory_on(gpu, _Manager.memory), idle._open_lane()
            block = LibraryBlock("Numba", memory, max(size, 1), lane, context.note_use)
            if birth := block.anchor.allocation.birth:
                birth[0].wait(birth[1], Deadline())
        pointer = cuda.MemoryPointer(self.context, cu.CUdeviceptr(block.ptr), size)
        pointer.nkcore_block = block  # Every view of the pointer refers to it.
        return pointer

    def get_memory_info(self) -> Any:
        backend = self._gpu._backend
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
