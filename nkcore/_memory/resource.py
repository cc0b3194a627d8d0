"""The memory resource protocol, and allocation from any resource."""

from __future__ import annotations

import functools
from typing import Any, Protocol, runtime_checkable

from nkcore import _runtime
from nkcore._device import Device, default_device
from nkcore._device import device as find_device
from nkcore._errors import warn_cleanup
from nkcore._lane import Lane
from nkcore._memory.allocation import Allocation, Anchor
from nkcore._memory.pool import Pool, PoolAllocation
from nkcore._stream import Stream, as_stream, same_device

_KINDS = ("device", "pinned", "managed")


@runtime_checkable
class MemoryResource(Protocol):
    """A source of memory. It is asked only for sizes above zero."""

    @property
    def device(self) -> Device: ...

    @property
    def kind(self) -> str:
        """`"device"`, `"pinned"` or `"managed"`."""

    def allocate(self, nbytes: int, stream: Stream) -> int:
        """An address that `stream` may use from now on."""

    def deallocate(self, ptr: int, nbytes: int, stream: Stream) -> None:
        """Free the memory once `stream` gets here. Other streams and processes are done with it."""


def device_of(memory: MemoryResource) -> Device:
    if type(memory) is Pool:
        return memory._device
    if not isinstance(memory, MemoryResource):
        raise TypeError(
            f"memory must be a Pool, or have allocate, deallocate, device and kind; got {memory!r}"
        )
    if not isinstance(memory.device, Device) or memory.kind not in _KINDS:
        raise ValueError(f"a memory resource needs a Device, and a kind among {_KINDS}")
    return memory.device


class _ResourceAllocation(Allocation):
    frees_in_stream_order = True

    def __init__(self, memory: MemoryResource, ptr: int, nbytes: int, lane: Lane) -> None:
        super().__init__(lane.device, memory.kind, ptr, nbytes)
        self._memory = memory
        with _runtime.lock:
            self.birth = lane, lane.advance()

    def free(self, lane: Lane | None, position: int) -> None:
        stream = self.device._default_stream if lane is None else Stream(lane)
        _runtime.deferred.append(functools.partial(self._deallocate, stream))

    def _deallocate(self, stream: Stream) -> None:
        try:
            self._memory.deallocate(self.ptr, self.nbytes, stream)
        except Exception as error:
            warn_cleanup(f"{self.nbytes} bytes at {self.ptr:#x}", error)


def allocate(memory: MemoryResource, nbytes: int, lane: Lane) -> Anchor:
    if type(memory) is Pool:
        if nbytes:
            return Anchor(PoolAllocation(memory, memory._take(nbytes, lane), nbytes))
        memory._check()
    if not nbytes:
        return Anchor(Allocation(lane.device, memory.kind, 0, 0))
    _runtime.collect(wait=False)
    ptr = memory.allocate(nbytes, Stream(lane))
    if type(ptr) is not int or ptr <= 0:
        raise TypeError(f"{memory!r} must allocate an address as an int, not {ptr!r}")
    return Anchor(_ResourceAllocation(memory, ptr, nbytes, lane))


def place(
    device: Any, memory: MemoryResource | None, stream: Any, otherwise: Device | None = None
) -> tuple[MemoryResource, Lane]:
    """Reconcile the `device=`, `memory=` and `stream=` of a call that allocates."""
    if device is None and memory is None and stream is None:
        default = otherwise or default_device()
        return default._memory, default._default_lane
    stream = as_stream(stream)
    chosen, source = None if device is None else find_device(device), "device="
    if memory is not None:
        if chosen is not None:
            same_device(source, chosen, "memory=", device_of(memory))
        chosen, source = device_of(memory), "memory="
    if stream is not None:
        if chosen is not None:
            same_device(source, chosen, "stream=", stream._device)
        return stream._device._memory if memory is None else memory, stream._open_lane()
    chosen = chosen or otherwise or default_device()
    return chosen._memory if memory is None else memory, chosen._default_lane
