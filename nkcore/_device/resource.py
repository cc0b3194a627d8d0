"""The memory resource protocol, and allocation from any resource."""

from __future__ import annotations

import functools
from typing import Any, Protocol, runtime_checkable

from nkcore._base import OutOfMemoryError, format_bytes, warn_cleanup
from nkcore._device.core import Device, context_of, default_context
from nkcore._device.core import device as find_device
from nkcore._device.pool import KINDS, Pool
from nkcore._device.stream import Stream, as_stream, same_device, state_of
from nkcore._memory import pressure, releases
from nkcore._memory.allocation import Allocation, AllocationRef, owned
from nkcore._memory.pool import allocate_in
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState


@runtime_checkable
class MemoryResource(Protocol):
    """A source of memory. It is asked only for sizes above zero, from any thread.

    `stream` is a `Stream`. For the kind `"host"`, it and `device` are `None`.
    """

    @property
    def device(self) -> Device | None: ...

    @property
    def kind(self) -> str:
        """`"device"`, `"pinned"`, `"managed"` or `"host"`."""

    def allocate(self, nbytes: int, stream: Any, /) -> int:
        """An address that `stream` may use from now on. Raise `MemoryError` if there is none."""

    def deallocate(self, ptr: int, nbytes: int, stream: Any, /) -> None:
        """Free the memory once `stream` gets here. Other streams and processes are done with it."""


def check_resource(memory: Any, name: str = "memory") -> None:
    methods = (getattr(memory, method, None) for method in ("allocate", "deallocate"))
    if not (all(map(callable, methods)) and hasattr(memory, "device") and hasattr(memory, "kind")):
        raise TypeError(
            f"{name} must be a Pool, or have allocate, deallocate, device and kind; got {memory!r}"
        )
    is_host = memory.kind == "host" and memory.device is None
    if not is_host and not (memory.kind in KINDS and isinstance(memory.device, Device)):
        raise ValueError(
            f"a memory resource has a Device and a kind among {KINDS}, or None and the kind "
            f"'host'; this has {memory.device!r} and {memory.kind!r}"
        )


def device_of(memory: MemoryResource) -> Device:
    """Host memory belongs to the CPU device, which needs no driver."""
    if type(memory) is not Pool:
        check_resource(memory)
    return memory.device or find_device("cpu")


def _stream_for(kind: str, stream: StreamState) -> Stream | None:
    if kind == "host":
        return None
    device: Device = stream.context.owner
    return device.default_stream if stream is stream.context.default_stream else Stream(stream)


class ResourceAllocation(Allocation):
    """Memory that goes back to a user's resource, on `stream` unless another still uses it."""

    def __init__(
        self,
        memory: MemoryResource,
        ptr: int,
        nbytes: int,
        stream: StreamState,
        owner: object = None,
    ) -> None:
        super().__init__(stream.context, memory.kind, ptr, nbytes)
        self.frees_in_stream_order = self.kind != "host" and owner is None
        self._held: list[Any] = [memory, stream, owner]
        with process.lock:
            if self.kind != "host":
                self.ready_after = stream, stream.advance()
            owned[self] = None

    def announced(self) -> AllocationRef:
        ref = AllocationRef(self)
        self.announce()
        return ref

    def free(self, stream: StreamState | None, position: int) -> None:
        releases.schedule(functools.partial(self._deallocate, stream))

    def _deallocate(self, last_used_on: StreamState | None) -> None:
        (memory, stream, _owner), self._held = self._held, []
        try:
            memory.deallocate(self.ptr, self.nbytes, _stream_for(self.kind, last_used_on or stream))
        except Exception as error:
            warn_cleanup(f"{self.nbytes} bytes at {self.ptr:#x}", error)


def allocate(memory: MemoryResource, nbytes: int, stream: StreamState) -> AllocationRef:
    if not nbytes:
        if type(memory) is Pool:
            memory._heap.check()
        return AllocationRef(Allocation(stream.context, memory.kind, 0, 0))
    if type(memory) is Pool:
        return allocate_in(memory._heap, nbytes, stream)
    return ResourceAllocation(memory, _ask(memory, nbytes, stream), nbytes, stream).announced()


def _ask(memory: MemoryResource, nbytes: int, state: StreamState) -> int:
    """Allocate from a user's resource; when it has no room, reclaim and ask again."""
    process.collect(wait=False)
    stream = _stream_for(memory.kind, state)
    efforts = pressure.efforts(state.context, memory.kind, lambda: True)
    while True:
        try:
            with releases.inside_resource:
                ptr = memory.allocate(nbytes, stream)
            break
        except MemoryError as error:
            if next(efforts, None) is None:
                reason = str(error) or f"{memory!r} cannot allocate {format_bytes(nbytes)}"
                raise OutOfMemoryError(
                    pressure.explain(reason, state.context, memory.kind)
                ) from error
    if type(ptr) is not int or not 0 < ptr < 1 << 64:
        raise TypeError(f"{memory!r} must allocate an address as an int, not {ptr!r}")
    return ptr


def place(
    device: Any, memory: MemoryResource | None, stream: Any, otherwise: Context | None = None
) -> tuple[MemoryResource, StreamState]:
    """Reconcile the `device=`, `memory=` and `stream=` of a call that allocates."""
    stream = None if stream is None else as_stream(stream)
    chosen, source = None if device is None else find_device(device), "device="
    if memory is not None:
        if chosen is not None:
            same_device(source, chosen, "memory=", device_of(memory))
        chosen, source = device_of(memory), "memory="
    if stream is None:
        state = (context_of(chosen) if chosen else otherwise or default_context()).default_stream
    else:
        if chosen is not None:
            same_device(source, chosen, "stream=", stream.device)
        state = state_of(stream)
    return state.context.memory if memory is None else memory, state
