"""`nk.Pool`."""

from __future__ import annotations

from typing import Any, NoReturn

from nkcore._base import Closing, Displayed, as_int, format_bytes, parse_bytes, round_up
from nkcore._device.core import Device, context_of
from nkcore._device.stream import as_stream, same_device, state_of
from nkcore._memory import releases
from nkcore._memory.heap import Heap
from nkcore._memory.pool import ALIGNMENT, PoolStats, as_size, take
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState

KINDS = ("device", "pinned", "managed")


class Pool(Closing, Displayed):
    """A stream-ordered pool of `"device"`, `"pinned"` or `"managed"` memory.

    A block that was last used on one stream is reused on that stream at once, and on others when
    that use has finished. `limit` bounds `stats().reserved`. Arrays of device and pinned memory
    can be shared with other processes.
    """

    def __init__(
        self,
        device: Device | str | None = None,
        *,
        kind: str = "device",
        limit: int | str | None = None,
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be 'device', 'pinned' or 'managed', not {kind!r}")
        limit = None if limit is None else parse_bytes(limit, "limit")
        context = context_of(device)
        with process.lock:
            self._heap = Heap(context, kind, limit)

    @property
    def device(self) -> Device:
        device: Device = self._heap.context.owner
        return device

    @property
    def kind(self) -> str:
        return self._heap.kind

    @property
    def limit(self) -> int | None:
        return self._heap.limit

    def stats(self) -> PoolStats:
        self._heap.check()
        releases.settle()
        with process.lock:
            heap = self._heap
            return PoolStats(heap.live, heap.pending, heap.cached, heap.reserved, heap.peak)

    def reset_peak(self) -> None:
        self._heap.check()
        with process.lock:
            self._heap.peak = self._heap.reserved

    def trim(self) -> int:
        """Return idle slabs to the system, without waiting for work; gives the bytes returned."""
        self._heap.check()
        releases.settle()
        with process.lock:
            returned = self._heap.trim()
        process.collect()
        return returned

    def allow_access(self, device: Device | str) -> None:
        """Let another device's streams use this pool's arrays, present and future.

        Raises:
            DeviceError: The two GPUs have no direct path between them.
        """
        self._set_access(device, True)

    def revoke_access(self, device: Device | str) -> None:
        """Refuse the device's later work on this pool's arrays. Queued work stays valid."""
        self._set_access(device, False)

    def _set_access(self, device: Device | str, allowed: bool) -> None:
        self._heap.check()
        peer = as_peer(device)
        with process.lock:
            self._heap.set_access(peer, allowed)

    def allocate(self, nbytes: int, stream: Any) -> int:
        """An address that `stream` may use from now on. Arrays and `Buffer` do this for you."""
        block = take(self._heap, as_size(nbytes), self._state_of(stream))
        self._heap.raw[block.ptr] = block
        return block.ptr

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        """Free what `allocate` gave, once `stream` gets here. This works after `close()` too."""
        ptr, nbytes, state = as_int(ptr, "ptr"), as_size(nbytes), self._state_of(stream)
        with process.lock:
            block = self._heap.raw.get(ptr)
            if block is None or block.size != round_up(nbytes, ALIGNMENT):
                raise ValueError(f"{nbytes} bytes at {ptr:#x} are not a live block of this pool")
            del self._heap.raw[ptr]
            self._heap.live -= block.size
            block.stream, block.position = state, state.advance()
            self._heap.recent[block.size].append(block)

    def _state_of(self, stream: Any) -> StreamState:
        chosen = as_stream(stream) or self.device.default_stream
        same_device("the pool", self.device, "the stream", chosen.device)
        return state_of(chosen)

    @property
    def closed(self) -> bool:
        return self._heap.is_closed

    def close(self) -> None:
        """Stop allocating. Live arrays stay valid, and each slab goes back once it is unused."""
        self.__del__()
        process.collect(wait=False)

    def __del__(self, _drop: Any = process.dropped.append) -> None:
        if hasattr(self, "_heap") and not self._heap.is_closed:
            self._heap.is_closed = True
            _drop(self._heap.begin_closing)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be pickled or copied; send its arrays instead")

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{format_bytes(self._heap.reserved)} reserved"
        return f"<nkcore.Pool of {self.kind} memory on {self.device.name}, {state}>"


def heap_of(pool: Pool) -> Heap:
    return pool._heap


def as_peer(device: Device | str) -> Context:
    if device is None:
        raise TypeError("name the device whose access is to change")
    return context_of(device)
