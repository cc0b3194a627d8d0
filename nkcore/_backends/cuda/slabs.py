"""GPU and pinned slabs that other processes can map, and managed ones."""

import contextlib
import os
from typing import Any

from cuda.bindings import driver as cu

from nkcore._backends import Slab, host_memory
from nkcore._backends.cuda.context import OUT_OF_MEMORY, PrimaryContext
from nkcore._base import DeviceError

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_PORTABLE_AND_MAPPED = 3
_ATTACH_GLOBAL = 1
_NOT_SUPPORTED = 801
_REFUSALS = 1, 800, _NOT_SUPPORTED, 999  # invalid, not permitted, unknown
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713


class SlabContext(PrimaryContext):
    total_memory: int

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._exportable = self.attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") and self.attribute(
            "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"
        )
        self._properties = cu.CUmemAllocationProp()
        self._properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _DESCRIPTOR
        self._properties.location.type = _ON_DEVICE
        self._properties.location.id = index
        self._managed_bytes = 0
        # Not on WSL2, where only the driver's own pinned memory has one address on both sides.
        self._can_register = self.attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")
        self._has_created = False
        self._granularity = host_memory.PAGE
        if self._exportable:
            least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self._granularity = self.call(cu.cuMemGetAllocationGranularity, self._properties, least)

    def granularity(self, kind: str) -> int:
        return host_memory.PAGE if kind == "pinned" else self._granularity

    def free_memory(self, kind: str) -> int:
        return host_memory.free_memory() if kind == "pinned" else int(self.call(cu.cuMemGetInfo))

    def create_slab(self, kind: str, nbytes: int) -> Slab | None:
        if kind == "pinned":
            return self._create_pinned(nbytes)
        if kind == "managed":
            return self._create_managed(nbytes)
        # Only the driver knows what is free: with shared memory it does not count the page cache.
        if nbytes > self.total_memory:
            return None
        if self._exportable:
            status, handle = self._create(nbytes)
            if status == OUT_OF_MEMORY:
                return None
            if self._has_created or status not in _REFUSALS:
                self._has_created = True
                return self._map(self._result(cu.cuMemCreate, (status, handle)), nbytes)
            self._exportable = False  # The attribute was wrong.
        ptr = self.call_unless(OUT_OF_MEMORY, cu.cuMemAlloc, nbytes)
        return None if ptr is None else Slab(kind, int(ptr), nbytes)

    def _create(self, nbytes: int) -> Any:
        if "no-sharing" in self.pretences:
            return _NOT_SUPPORTED, None
        return self.attempt(cu.cuMemCreate, nbytes, self._properties, 0)

    def _create_managed(self, nbytes: int) -> Slab | None:
        if not self.attribute("CONCURRENT_MANAGED_ACCESS"):
            raise DeviceError(
                f"on cuda:{self.index} the host cannot touch managed memory while any kernel "
                "runs; use a pinned or device pool"
            )
        # The driver grants any size, and finds out that nothing backs it when it is touched.
        if self._managed_bytes + nbytes > self.free_memory("device") + host_memory.free_memory():
            return None
        ptr = self.call_unless(OUT_OF_MEMORY, cu.cuMemAllocManaged, nbytes, _ATTACH_GLOBAL)
        if ptr is None:
            return None
        self._managed_bytes += nbytes
        return Slab("managed", int(ptr), nbytes)

    def _create_pinned(self, nbytes: int) -> Slab | None:
        if not self._can_register:
            if nbytes > host_memory.free_memory():
                return None
            ptr = self.call_unless(OUT_OF_MEMORY, cu.cuMemHostAlloc, nbytes, _PORTABLE_AND_MAPPED)
            return None if ptr is None else Slab("pinned", int(ptr), nbytes)
        slab = host_memory.create("pinned", nbytes)
        if slab is None:
            return None
        with contextlib.ExitStack() as undo:
            undo.callback(host_memory.release, slab)
            if (address := self._register(slab.ptr, nbytes, OUT_OF_MEMORY)) == slab.ptr:
                undo.pop_all()
                return slab
            if address is None:
                return None
            self.hide_host_memory(slab.ptr)
        self._can_register = False  # The attribute was wrong.
        return self._create_pinned(nbytes)

    def _register(self, ptr: int, nbytes: int, tolerated: int) -> int | None:
        """The device's address for it."""
        answer = self.attempt(cu.cuMemHostRegister, ptr, nbytes, _PORTABLE_AND_MAPPED)
        if answer[0] == tolerated == OUT_OF_MEMORY:
            return None
        if answer[0] != tolerated:
            self._result(cu.cuMemHostRegister, answer)
        return int(self.call(cu.cuMemHostGetDevicePointer, ptr, 0))

    def has_peer(self, index: int) -> bool:
        peer = self.call(cu.cuDeviceGet, index)
        return bool(self._exportable and self.call(cu.cuDeviceCanAccessPeer, peer, self.device))

    def map_for_peer(self, slab: Slab, index: int) -> None:
        self._open_to(index, slab.ptr, slab.nbytes)

    def _open_to(self, index: int, ptr: object, nbytes: int) -> None:
        access = cu.CUmemAccessDesc()
        access.location.type = _ON_DEVICE
        access.location.id = index
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.call(cu.cuMemSetAccess, ptr, nbytes, [access], 1)

    def _map(self, handle: object, nbytes: int) -> Slab:
        with contextlib.ExitStack() as undo:
            undo.callback(self.attempt, cu.cuMemRelease, handle)
            ptr = self.call(cu.cuMemAddressReserve, nbytes, 0, 0, 0)
            undo.callback(self.attempt, cu.cuMemAddressFree, ptr, nbytes)
            self.call(cu.cuMemMap, ptr, nbytes, 0, handle, 0)
            undo.callback(self.attempt, cu.cuMemUnmap, ptr, nbytes)
            self._open_to(self.index, ptr, nbytes)
            undo.pop_all()
        return Slab("device", int(ptr), nbytes, handle=handle)

    def export_slab(self, slab: Slab) -> int | None:
        if slab.fd is None and slab.handle is not None:
            answer = self.attempt(cu.cuMemExportToShareableHandle, slab.handle, _DESCRIPTOR, 0)
            if answer[0]:
                os.close(
                    os.open(os.devnull, os.O_RDONLY)
                )  # It raises if descriptors are the cause.
            slab.fd = int(self._result(cu.cuMemExportToShareableHandle, answer))
            os.set_inheritable(slab.fd, False)
        return slab.fd

    def import_slab(self, kind: str, fd: int, nbytes: int) -> Slab:
        if kind == "device":
            slab = self._map(self.call(cu.cuMemImportFromShareableHandle, fd, _DESCRIPTOR), nbytes)
        elif not self._can_register:
            raise DeviceError(f"cuda:{self.index} cannot use another process's pinned memory")
        else:
            slab = host_memory.attach(kind, fd, nbytes)
            slab.fd = None  # Still the caller's, should registering fail.
            with contextlib.ExitStack() as undo:
                undo.callback(host_memory.release, slab)
                self.expose_host_memory(slab.ptr, nbytes)
                undo.pop_all()
        slab.fd = fd
        return slab

    def release_slab(self, slab: Slab) -> None:
        if slab.kind == "pinned" and slab.fd is None:
            self.call(cu.cuMemFreeHost, slab.ptr)
        elif slab.kind == "pinned":
            self.hide_host_memory(slab.ptr)
            host_memory.release(slab)
        elif slab.handle is None:
            self.call(cu.cuMemFree, slab.ptr)
            self._managed_bytes -= slab.nbytes * (slab.kind == "managed")
        else:
            self.call(cu.cuMemUnmap, slab.ptr, slab.nbytes)
            self.call(cu.cuMemAddressFree, slab.ptr, slab.nbytes)
            self.call(cu.cuMemRelease, slab.handle)
            if slab.fd is not None:
                os.close(slab.fd)

    def release_blocks(self, kind: str) -> bool:
        return kind != "device" or not self._exportable

    def expose_host_memory(self, ptr: int, nbytes: int) -> int:
        return self._register(ptr, nbytes, _ALREADY_REGISTERED) or 0

    def hide_host_memory(self, ptr: int) -> None:
        self.call_unless(_NOT_REGISTERED, cu.cuMemHostUnregister, ptr)
