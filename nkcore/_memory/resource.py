"""The memory resource protocol, and allocation from any resource."""

from __future__ import annotations

import functools
from typing import Any, Protocol, runtime_checkable

from nkcore import _runtime
from nkcore._device import Device, default_device
from nkcore._device import device as find_device
from nkcore._errors import OutOfMemoryError, warn_cleanup
from nkcore._lane import Lane
from nkcore._memory import pressure, releases
from nkcore._memory.allocation import Allocation, Anchor, owned
from nkcore._memory.journal import LEVEL, flush, is_enabled
from nkcore._memory.pool import KINDS, Pool, PoolAllocation
from nkcore._memory.sites import caller
from nkcore._observers import note_allocation, observers
from nkcore._stream import Stream, as_stream, same_device
from nkcore._units import MiB, format_bytes

_WORTH_A_SITE = 16 * MiB  # Finding the caller's line is cheap beside touching this much.
_new = object.__new__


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
    if type(memory) is Pool:
        return memory._device
    check_resource(memory)
    return memory.device or find_device("cpu")


def _stream_for(kind: str, lane: Lane) -> Stream | None:
    if kind == "host":
        return None
    return lane.device._default_stream if lane is lane.device._default_lane else Stream(lane)


class ResourceAllocation(Allocation):
    """Memory that goes back to a user's resource, on `lane` unless another still uses it."""

    def __init__(
        self, memory: MemoryResource, ptr: int, nbytes: int, lane: Lane, owner: object = None
    ) -> None:
        super().__init__(lane.device, memory.kind, ptr, nbytes)
        self.frees_in_stream_order = self.kind != "host" and owner is None
        self.site = caller()
        self._held: list[Any] = [memory, lane, owner]
        with _runtime.lock:
            if self.kind != "host":
                self.birth = lane, lane.advance()
            owned[self] = None

    def free(self, lane: Lane | None, position: int) -> None:
        releases.schedule(functools.partial(self._deallocate, lane))

    def _deallocate(self, last_used_on: Lane | None) -> None:
        (memory, lane, _owner), self._held = self._held, []
        try:
            memory.deallocate(self.ptr, self.nbytes, _stream_for(self.kind, last_used_on or lane))
        except Exception as error:
            warn_cleanup(f"{self.nbytes} bytes at {self.ptr:#x}", error)


def allocate(memory: MemoryResource, nbytes: int, lane: Lane) -> Anchor:
    if not nbytes:
        if type(memory) is Pool:
            memory._check()
        return Anchor(Allocation(lane.device, memory.kind, 0, 0))
    allocation: Allocation
    if type(memory) is Pool:
        allocation = PoolAllocation(memory, memory._take(nbytes, lane), nbytes)
    else:
        allocation = ResourceAllocation(memory, _ask(memory, nbytes, lane), nbytes, lane)
    anchor = _new(Anchor)  # A call of `__init__` would show in the time of `nk.empty`.
    anchor.allocation = allocation
    if nbytes >= _WORTH_A_SITE or observers or is_enabled(LEVEL):
        announce(allocation)
    return anchor


def announce(allocation: Allocation) -> None:
    allocation.site = caller()
    note_allocation(allocation)
    if is_enabled(LEVEL) and not allocation.is_internal:
        allocation.is_logged = True
        allocation.log("allocate")
        flush()


def _ask(memory: MemoryResource, nbytes: int, lane: Lane) -> int:
    """Allocate from a user's resource; when it has no room, reclaim and ask again."""
    _runtime.collect(wait=False)
    stream = _stream_for(memory.kind, lane)
    efforts = pressure.efforts(lane.device, memory.kind, lambda: True)
    while True:
        try:
            with releases.inside_resource:
                ptr = memory.allocate(nbytes, stream)
            break
        except MemoryError as error:
            if next(efforts, None) is None:
                reason = str(error) or f"{memory!r} cannot allocate {format_bytes(nbytes)}"
                raise OutOfMemoryError(
                    pressure.explain(reason, lane.device, memory.kind)
                ) from error
    if type(ptr) is not int or not 0 < ptr < 1 << 64:
        raise TypeError(f"{memory!r} must allocate an address as an int, not {ptr!r}")
    return ptr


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
