"""Stream-ordered pools of shareable slabs."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from nkcore import _device, _holds, _runtime
from nkcore._backends import Slab
from nkcore._closing import Closing
from nkcore._deadline import Deadline
from nkcore._device import Device
from nkcore._errors import DeviceError, OutOfMemoryError, closed, warn_cleanup
from nkcore._lane import Lane, Timeline
from nkcore._memory import allocation
from nkcore._memory.allocation import Allocation
from nkcore._memory.arena import Arena, Block
from nkcore._stream import as_stream, same_device
from nkcore._units import MiB, as_int, format_bytes, parse_bytes, round_up

ALIGNMENT = 256
_SMALL = MiB  # Small blocks have slabs of their own, so that they do not pin large ones.
_SLAB_UNIT = 2 * MiB
_LARGEST_STEP = 256 * MiB

_open_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_closing_pools: set[Pool] = set()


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
        self.device, self.kind, self.ptr, self.nbytes = pool._device, pool._kind, block.ptr, nbytes
        self.pool, self.block = pool, block
        if block.lane is not None:
            self.birth = block.lane, block.position

    def drop_anchor(self) -> None:
        if self.history is None and self.anchors == 1 and not self.lent:
            self.anchors, self.is_freed = 0, True  # Never used: the block is as it was.
            self.pool._live -= self.block.size
            self.pool._cache(self.block)
        else:
            super().drop_anchor()

    def count_as_live(self, live: bool) -> None:
        change = self.block.size if live else -self.block.size
        self.pool._live += change
        self.pool._pending -= change

    def free(self, lane: Lane | None, position: int) -> None:
        self.pool._pending -= self.block.size
        self.block.lane, self.block.position = lane, position
        self.pool._cache(self.block)


class Pool(Closing):
    """A stream-ordered pool whose arrays can all be shared with other processes.

    A block that was last used on one stream is reused on that stream at once, and on others when
    that use has finished. `kind` is `"device"` or `"pinned"`. `limit` bounds `stats().reserved`.
    """

    _closed = True  # Until the constructor succeeds.

    def __init__(
        self,
        device: Device | str | None = None,
        *,
        kind: str = "device",
        limit: int | str | None = None,
    ) -> None:
        if kind not in ("device", "pinned"):
            raise ValueError(f"kind must be 'device' or 'pinned', not {kind!r}")
        self._kind = kind
        self._limit = None if limit is None else parse_bytes(limit, "limit")
        self._device = _device.device(device)
        self._backend = self._device._backend
        self._recent: dict[int, list[Block]] = {}  # By size; merged only when a request misses.
        self._arenas = Arena(), Arena()  # small, large
        self._raw: dict[int, Block] = {}
        self._live = self._pending = self._reserved = self._peak = 0
        self._closed = False
        with _runtime.lock:
            _open_pools.add(self)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def kind(self) -> str:
        return self._kind

    @property
    def limit(self) -> int | None:
        return self._limit

    def stats(self) -> PoolStats:
        self._check()
        _runtime.collect()
        with _runtime.lock:
            cached = self._reserved - self._live - self._pending
            return PoolStats(self._live, self._pending, cached, self._reserved, self._peak)

    def reset_peak(self) -> None:
        self._check()
        with _runtime.lock:
            self._peak = self._reserved

    def trim(self) -> int:
        """Return idle slabs to the system, without waiting for work; gives the bytes returned."""
        self._check()
        _runtime.collect()
        with _runtime.lock:
            return self._trim()

    def allocate(self, nbytes: int, stream: Any) -> int:
        """An address that `stream` may use from now on. Arrays and `Buffer` do this for you."""
        if as_int(nbytes, "nbytes") < 1:
            raise ValueError(f"nbytes must be above zero, not {nbytes}")
        block = self._take(int(nbytes), self._lane_of(stream))
        self._raw[block.ptr] = block
        return block.ptr

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        """Free what `allocate` gave, once `stream` gets here. This works after `close()` too."""
        lane = self._lane_of(stream)
        with _runtime.lock:
            block = self._raw.get(ptr)
            if block is None or block.size != round_up(nbytes, ALIGNMENT):
                raise ValueError(f"{nbytes} bytes at {ptr:#x} are not a live block of this pool")
            del self._raw[ptr]
            self._live -= block.size
            block.lane, block.position = lane, lane.advance()
            self._cache(block)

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
        if self._closed or self._backend.failure is not None:
            self._check()
        size = (nbytes + ALIGNMENT - 1) & -ALIGNMENT
        with _runtime.lock:
            if _runtime.dropped:
                _runtime.drain()
            recent = self._recent.get(size)
            if recent and (recent[-1].lane is lane or recent[-1].lane is None):
                self._live += size
                return recent.pop()
        for _ in self._make_room(size):
            with _runtime.lock:
                if block := self._find(size, lane) or self._grow(size):
                    self._live += size
                    return block
        raise self._out_of_memory(nbytes)

    def _cache(self, block: Block) -> None:
        try:
            self._recent[block.size].append(block)
        except KeyError:
            self._recent[block.size] = [block]

    def _merge_recent(self) -> None:
        while self._recent:
            size, blocks = self._recent.popitem()
            for block in blocks:
                self._arenas[size > _SMALL].give(block)

    def _settle(self) -> None:
        self._merge_recent()
        for arena in self._arenas:
            for lane, position in _latest(arena.busy()).items():
                lane.is_done(position)
            arena.settle()

    def _find(self, size: int, lane: Lane | None) -> Block | None:
        arena = self._arenas[size > _SMALL]
        self._merge_recent()
        if block := arena.take(size, lane):
            return block
        _runtime.sweep()
        self._settle()
        return arena.take(size, lane) or (arena.take_joined(size, lane) if lane else None)

    def _grow(self, size: int) -> Block | None:
        # Slabs grow with the pool, because each one that is shareable costs a descriptor.
        granularity = self._backend.granularity(self._kind)
        least = round_up(size, granularity)
        step = round_up(max(size, min(self._reserved // 16, _LARGEST_STEP)), _SLAB_UNIT)
        for nbytes in (round_up(step, granularity), least):
            if self._limit is not None:
                room = (self._limit - self._reserved) // granularity * granularity
                nbytes = min(nbytes, room)
            if nbytes >= least and (slab := self._backend.create_slab(self._kind, nbytes)):
                adopt_slab(self._device, slab)
                self._reserved += nbytes
                self._peak = max(self._peak, self._reserved)
                self._arenas[size > _SMALL].add_slab(slab)
                return self._arenas[size > _SMALL].take(size, None)
        return None

    def _make_room(self, size: int) -> Iterator[None]:
        """Yields before each attempt to allocate, and tries harder each time."""
        yield
        if self._limit is not None and size > self._limit:
            return
        for effort in (
            _runtime.collect,
            self._wait_for_dropped,
            gc.collect,
            self._wait_for_dropped,
        ):
            effort()
            _runtime.collect()
            with _runtime.lock:
                self._trim()
            yield
        with _runtime.lock:
            for pool in list(_open_pools):
                if pool._device is self._device:
                    pool._trim()
        yield

    def _wait_for_dropped(self) -> None:
        """Wait for work on dropped memory, unless a latch or a peer could make that endless."""
        _runtime.collect()
        with _runtime.lock:
            self._merge_recent()
            uses: list[tuple[Timeline, int]] = [
                (block.lane, block.position) for arena in self._arenas for block in arena.busy()
            ]
            for dropped in allocation.pending:
                if dropped.device is self._device and not dropped.lent:
                    uses += dropped.last_uses().items()
            uses = [use for use in uses if isinstance(use[0], Lane) and not _holds.is_held(*use)]
        for timeline, position in uses:
            timeline.wait(position, Deadline())

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        message = (
            f"cannot allocate {format_bytes(nbytes)} of {self._kind} memory on "
            f"{self._device.name}: this pool has {format_bytes(self._live)} live and "
            f"{format_bytes(self._pending)} pending in {format_bytes(self._reserved)} reserved, "
            f"and {format_bytes(max(0, self._backend.free_memory(self._kind)))} is free"
        )
        if self._limit is not None:
            unit = format_bytes(self._backend.granularity(self._kind))
            message += f". Its limit is {format_bytes(self._limit)}, taken in units of {unit}"
        advice = ", or release the latch that holds dropped ones" if _holds.active() else ""
        return OutOfMemoryError(f"{message}. Drop or close arrays that you no longer need{advice}.")

    def _trim(self) -> int:
        self._settle()
        if self._backend.release_blocks(self._kind) and _holds.active():
            return 0
        idle = [slab for arena in self._arenas for slab in arena.remove_idle_slabs()]
        for slab in idle:
            self._reserved -= slab.nbytes
            release_slab(self._device, slab)
        return sum(slab.nbytes for slab in idle)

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
            _drop(self._begin_closing)

    def _begin_closing(self) -> None:
        _closing_pools.add(self)
        _trim_closing_pools()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pool cannot be pickled or copied; send its arrays instead")

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{format_bytes(self._reserved)} reserved"
        return f"<nkcore.Pool of {self._kind} memory on {self._device.name}, {state}>"


def _latest(blocks: Iterator[Block]) -> dict[Lane, int]:
    latest: dict[Lane, int] = {}
    for block in blocks:
        latest[block.lane] = max(block.position, latest.get(block.lane, 0))
    return latest


def adopt_slab(device: Device, slab: Slab) -> None:
    allocation.slabs.add(slab)
    device._foreign_history.revoke_shortcuts()  # These addresses may have been another library's.


def release_slab(device: Device, slab: Slab) -> None:
    allocation.slabs.discard(slab)
    if slab.on_release is not None:
        slab.on_release()
    try:
        device._backend.release_slab(slab)
    except (DeviceError, OSError) as error:
        warn_cleanup(f"the slab at {slab.ptr:#x}", error)


def _trim_closing_pools() -> None:
    for pool in list(_closing_pools):
        if pool._backend.failure is None:
            pool._trim()
        if not pool._reserved:
            _closing_pools.discard(pool)


_runtime.collectors.append(_trim_closing_pools)
