"""Stream-ordered pools of shareable slabs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from nkcore import _device, _runtime
from nkcore._closing import Closing
from nkcore._device import Device
from nkcore._errors import OutOfMemoryError, closed
from nkcore._history import History
from nkcore._lane import Lane, Timeline
from nkcore._memory import pressure, releases
from nkcore._memory.allocation import Allocation, exported, owned
from nkcore._memory.arena import Block
from nkcore._memory.heap import Heap
from nkcore._stream import as_stream, same_device
from nkcore._units import as_int, format_bytes, parse_bytes, round_up

ALIGNMENT = 256
KINDS = ("device", "pinned", "managed")

_MORE_THAN_ANY_MACHINE = 1 << 52


@dataclass(frozen=True)
class PoolStats:
    """Bytes. `live`, `pending` and `cached` add up to `reserved`."""

    live: int
    pending: int  # dropped, but other streams or processes are not done with it
    cached: int
    reserved: int
    peak: int


class PoolAllocation(Allocation):
    frees_in_stream_order = True

    def __init__(self, pool: Pool, block: Block, nbytes: int) -> None:
        self.heap = heap = pool._heap
        self.device, self.kind = heap.device, heap.kind
        self.block, self.ptr, self.nbytes = block, block.ptr, nbytes
        if block.lane is not None:
            self.birth = block.lane, block.position
        owned[self] = None

    @property
    def is_internal(self) -> bool:
        return self.heap.is_internal

    def drop_anchor(self) -> None:
        """Most temporaries were used on one stream or none, and need no general way out."""
        is_simple = self.anchors == 1 and not (self.lent or self.is_logged)
        if is_simple and (self.history is None or self._tag_block(self.history)):
            self.anchors, self.is_freed = 0, True
            del owned[self]
            heap, block = self.heap, self.block
            heap.live -= block.size
            heap.recent[block.size].append(block)
        else:
            super().drop_anchor()

    def _tag_block(self, history: History[Timeline]) -> bool:
        if (only := history.sole_use()) is None or self.heap.backend.failure is not None:
            return False
        lane, use = only
        position = use.wrote if use.wrote > use.read else use.read
        if type(lane) is not Lane or lane.device is not self.device or position <= lane.done:
            return False
        if self.birth is not None and (self.birth[0] is not lane or self.birth[1] > position):
            return False
        use.may_read = use.may_write = None
        exported.discard(self)
        self.block.lane, self.block.position = lane, position
        return True

    def count_as_live(self, live: bool) -> None:
        change = self.block.size if live else -self.block.size
        self.heap.live += change
        self.heap.pending -= change

    def free(self, lane: Lane | None, position: int) -> None:
        self.heap.pending -= self.block.size
        self.block.lane, self.block.position = lane, position
        self.heap.recent[self.block.size].append(self.block)


class Pool(Closing):
    """A stream-ordered pool of `"device"`, `"pinned"` or `"managed"` memory.

    A block that was last used on one stream is reused on that stream at once, and on others when
    that use has finished. `limit` bounds `stats().reserved`. Arrays of device and pinned memory
    can be shared with other processes.
    """

    _closed = True  # Until the constructor succeeds.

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
        self._device = _device.device(device)
        with _runtime.lock:
            self._heap = Heap(self._device, kind, limit)
        self._closed = False

    @property
    def device(self) -> Device:
        return self._device

    @property
    def kind(self) -> str:
        return self._heap.kind

    @property
    def limit(self) -> int | None:
        return self._heap.limit

    def stats(self) -> PoolStats:
        self._check()
        releases.settle()
        with _runtime.lock:
            heap = self._heap
            return PoolStats(heap.live, heap.pending, heap.cached, heap.reserved, heap.peak)

    def reset_peak(self) -> None:
        self._check()
        with _runtime.lock:
            self._heap.peak = self._heap.reserved

    def trim(self) -> int:
        """Return idle slabs to the system, without waiting for work; gives the bytes returned."""
        self._check()
        releases.settle()
        with _runtime.lock:
            returned = self._heap.trim()
        _runtime.collect()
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
        self._check()
        peer = as_peer(device)
        with _runtime.lock:
            self._heap.set_access(peer, allowed)

    def allocate(self, nbytes: int, stream: Any) -> int:
        """An address that `stream` may use from now on. Arrays and `Buffer` do this for you."""
        block = self._take(as_size(nbytes), self._lane_of(stream))
        self._heap.raw[block.ptr] = block
        return block.ptr

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        """Free what `allocate` gave, once `stream` gets here. This works after `close()` too."""
        ptr, nbytes, lane = as_int(ptr, "ptr"), as_size(nbytes), self._lane_of(stream)
        with _runtime.lock:
            block = self._heap.raw.get(ptr)
            if block is None or block.size != round_up(nbytes, ALIGNMENT):
                raise ValueError(f"{nbytes} bytes at {ptr:#x} are not a live block of this pool")
            del self._heap.raw[ptr]
            self._heap.live -= block.size
            block.lane, block.position = lane, lane.advance()
            self._heap.recent[block.size].append(block)

    def _lane_of(self, stream: Any) -> Lane:
        chosen = as_stream(stream) or self._device._default_stream
        same_device("the pool", self._device, "the stream", chosen.device)
        return chosen._open_lane()

    def _check(self) -> None:
        self._device._check()
        if self._closed:
            raise closed("Pool")

    def _take(self, nbytes: int, lane: Lane | None) -> Block:
        """A block that is safe on `lane`, or with `None`, safe for the host."""
        heap = self._heap
        if self._closed or heap.backend.failure is not None:
            self._check()
        size = (nbytes + ALIGNMENT - 1) & -ALIGNMENT
        with _runtime.lock:
            while _runtime.dropped:  # `_runtime.drain`, without the cost of a call
                _runtime.dropped.popleft()()
            recent = heap.recent.get(size)
            if recent and (recent[-1].lane is lane or recent[-1].lane is None):
                heap.live += size
                return recent.pop()
            if block := heap.take(size, lane):
                return block
        return self._take_after_reclaiming(nbytes, size, lane)

    def _take_after_reclaiming(self, nbytes: int, size: int, lane: Lane | None) -> Block:
        heap = self._heap
        most = _MORE_THAN_ANY_MACHINE if heap.limit is None else heap.limit

        def is_within_limit() -> bool:
            return heap.reserved + round_up(size, heap.backend.granularity(heap.kind)) <= most

        for _ in pressure.efforts(heap.device, heap.kind, is_within_limit) if size <= most else ():
            with _runtime.lock:
                heap.trim()
                if block := heap.take(size, lane):
                    return block
        reason = (
            f"cannot allocate {format_bytes(nbytes)} of {heap.kind} memory on {heap.device.name}: "
            f"this pool has {format_bytes(heap.live)} live and {format_bytes(heap.pending)} "
            f"pending in {format_bytes(heap.reserved)} reserved"
        )
        if heap.limit is not None:
            unit = format_bytes(heap.backend.granularity(heap.kind))
            reason += f", and its limit is {format_bytes(heap.limit)}, taken in units of {unit}"
        raise OutOfMemoryError(pressure.explain(reason, heap.device, heap.kind))

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Stop allocating. Live arrays stay valid, and each slab goes back once it is unused."""
        self.__del__()
        _runtime.collect(wait=False)

    def __del__(self, _drop: Any = _runtime.dropped.append) -> None:
        if not self._closed:
            self._closed = True
            _drop(self._heap.begin_closing)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be pickled or copied; send its arrays instead")

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{format_bytes(self._heap.reserved)} reserved"
        return f"<nkcore.Pool of {self.kind} memory on {self._device.name}, {state}>"

    def _repr_html_(self) -> str | None:
        from nkcore._notebook import objects

        return objects.pool(self)


def as_size(nbytes: Any) -> int:
    size = as_int(nbytes, "nbytes")
    if size < 1:
        raise ValueError(f"nbytes must be above zero, not {size}")
    return size


def as_peer(device: Device | str) -> Device:
    if device is None:
        raise TypeError("name the device whose access is to change")
    return _device.device(device)
