"""What a pool is made of: slabs from the system, cut into blocks, and given back when idle."""

from __future__ import annotations

import functools
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator

from nkcore._backends import Slab, host_memory
from nkcore._base import DeviceError, MiB, closed, round_up, warn_cleanup
from nkcore._memory import access, allocation, journal
from nkcore._memory.arena import Arena, Block
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState

_SMALL = MiB  # Small blocks have slabs of their own, so that they do not pin large ones.
_SLAB_UNIT = 2 * MiB
_LARGEST_STEP = 256 * MiB
_IDLE_SHARE = 16  # Idle slabs may keep this fraction of the memory.
_IDLE_SECONDS = 0.25  # A loop that drops a large array and makes another keeps its slab.

_open: weakref.WeakSet[Heap] = weakref.WeakSet()
_closing: set[Heap] = set()
_worth_trimming: set[Heap] = set()


class Heap:
    """Use it only under the lock."""

    def __init__(
        self, context: Context, kind: str, limit: int | None = None, is_internal: bool = False
    ) -> None:
        self.context, self.backend, self.kind, self.limit = context, context.backend, kind, limit
        self.is_internal, self.is_closed = is_internal, False
        # Freed blocks by size. They are merged only when a request misses.
        self.recent: defaultdict[int, list[Block]] = defaultdict(list)
        self.raw: dict[int, Block] = {}  # What `Pool.allocate` gave out.
        self.live = self.pending = self.reserved = self.peak = 0
        self._arenas = Arena(), Arena()  # small, large
        self._slabs: dict[Slab, float | None] = {}  # Since when each is known to be idle.
        self._peers: dict[Context, access.Decision] = {}
        _open.add(self)

    @property
    def cached(self) -> int:
        return self.reserved - self.live - self.pending

    def check(self) -> None:
        self.context.check()
        if self.is_closed:
            raise closed("Pool")

    @property
    def source(self) -> Context | None:
        return source_of(self.context, self.kind)

    def take(self, size: int, stream: StreamState | None) -> Block | None:
        self._merge_recent()
        arena = self._arenas[size > _SMALL]
        block = arena.take(size, stream) or self._find(arena, size, stream) or self._grow(size)
        if block is not None:
            self.live += size
            self._slabs[block.slab] = None
        return block

    def busy(self) -> Iterator[Block]:
        """The free blocks that a stream may still be using."""
        self._merge_recent()
        for arena in self._arenas:
            yield from arena.busy()

    def _merge_recent(self) -> None:
        for size, blocks in self.recent.items():
            while blocks:
                self._arenas[size > _SMALL].give(blocks.pop())
        self.recent.clear()

    def _settle(self) -> None:
        latest: dict[StreamState, int] = {}
        for block in self.busy():
            latest[block.stream] = max(block.position, latest.get(block.stream, 0))
        for stream, position in latest.items():
            stream.is_done(position)
        for arena in self._arenas:
            arena.settle()

    def _find(self, arena: Arena, size: int, stream: StreamState | None) -> Block | None:
        process.sweep()
        self._settle()
        return arena.take(size, stream) or (arena.take_joined(size, stream) if stream else None)

    def _grow(self, size: int) -> Block | None:
        # Slabs grow with the arena, because each one that is shareable costs a descriptor.
        arena, granularity = self._arenas[size > _SMALL], self.backend.granularity(self.kind)
        least = round_up(size, granularity)
        # They double once they are shared, because every receiver has to map each one.
        is_shared = any(slab.on_release for slab in self._slabs)
        growth = arena.nbytes if is_shared else arena.nbytes // 16
        step = round_up(max(size, min(growth, _LARGEST_STEP)), _SLAB_UNIT)
        self._trade_in(arena, step)
        process.spare_descriptors()
        for nbytes in (round_up(step, granularity), least):
            if self.limit is not None:
                nbytes = min(nbytes, (self.limit - self.reserved) // granularity * granularity)
            if nbytes >= least and (slab := self.backend.create_slab(self.kind, nbytes)):
                self._adopt(slab)
                arena.add_slab(slab)
                return arena.take(size, None)
        return None

    def _trade_in(self, arena: Arena, nbytes: int) -> None:
        """Release idle slabs, up to the size of a new one, which can serve all that they could."""
        if not self.backend.release_blocks(self.kind):
            for slab in reversed(arena.idle_slabs()):
                if slab.nbytes <= nbytes:
                    nbytes -= slab.nbytes
                    self.release(slab)

    def _adopt(self, slab: Slab) -> None:
        try:
            for peer, decision in self._peers.items():
                self._apply(slab, peer, decision)
        except DeviceError:
            release_slab(self.context, slab)
            raise
        allocation.slabs.add(slab)
        self._slabs[slab] = None
        self.reserved += slab.nbytes
        self.peak = max(self.peak, self.reserved)
        self._log("reserve", slab)

    def set_access(self, peer: Context, allowed: bool) -> None:
        if decision := access.decide(self.context, self.kind, peer, allowed):
            for slab in self._slabs if allowed else ():
                access.map_for(self.context, slab, peer)  # All of them first, as this can fail.
            for slab in self._slabs:
                self._apply(slab, peer, decision)
            self._peers[peer] = decision

    def _apply(self, slab: Slab, peer: Context, decision: access.Decision) -> None:
        if decision[1]:
            access.map_for(self.context, slab, peer)
        if peer in slab.access:
            slab.access[peer] = decision

    def idle_slabs(self) -> dict[Slab, float]:
        """Those that can be released now, each with the time when it was first seen idle."""
        if self.backend.failure is not None:
            return {}
        self._settle()
        if self.backend.release_blocks(self.kind) and blockers.active():
            return {}
        now = time.monotonic()
        idle = {s: self._slabs[s] or now for arena in self._arenas for s in arena.idle_slabs()}
        self._slabs.update(idle)
        return idle

    def release(self, slab: Slab) -> None:
        for arena in self._arenas:
            arena.discard_idle_slab(slab)
        del self._slabs[slab]
        self.reserved -= slab.nbytes
        release_slab(self.context, slab)
        self._log("release", slab)

    def trim(self) -> int:
        idle = self.idle_slabs()
        for slab in idle:
            self.release(slab)
        return sum(slab.nbytes for slab in idle)

    def begin_closing(self) -> None:
        _closing.add(self)
        self._merge_recent()
        self.recent.default_factory = self._note_freed
        self.trim_closing()

    def _note_freed(self) -> list[Block]:
        _worth_trimming.add(self)
        return []

    def trim_closing(self) -> None:
        """After this it is left alone until a block is freed, unless a slab may yet become idle."""
        self.trim()
        may_change = any(self.busy()) or any(arena.idle_slabs() for arena in self._arenas)
        (_worth_trimming.add if may_change else _worth_trimming.discard)(self)
        if not self.reserved:
            _closing.discard(self)

    def _log(self, action: str, slab: Slab) -> None:
        if journal.is_enabled(journal.LEVEL) and not self.is_internal:
            journal.note(action, self.kind, self.context.name, slab.ptr, slab.nbytes)


def source_of(context: Context, kind: str) -> Context | None:
    """The GPU whose memory this kind uses up, or `None` for the host's."""
    return None if kind == "pinned" or context.backend.is_host else context


def capacity(source: Context | None) -> int:
    return host_memory.total_memory() if source is None else source.backend.total_memory


def heaps() -> list[Heap]:
    return list({*_open, *_closing})


def release_slab(context: Context, slab: Slab) -> None:
    allocation.slabs.discard(slab)
    if slab.on_release is not None:
        slab.on_release()
    try:
        context.backend.release_slab(slab)
    except (DeviceError, OSError) as error:
        what = f"a slab of {slab.nbytes} bytes at {slab.ptr:#x}"
        process.deferred.append(functools.partial(warn_cleanup, what, error))


@hooks.TRIM.add
def _trim_closing() -> None:
    for heap in list(_worth_trimming):
        heap.trim_closing()


@hooks.SHORT_OF_DESCRIPTORS.add
def _trim_all() -> None:
    for heap in heaps():
        heap.trim()


@hooks.TICK.add
def _bound_idle_slabs() -> None:
    """Other libraries cannot ask for our cache when they run short, so it must stay small."""
    with process.lock:
        by_source: dict[Context | None, list[Heap]] = {}
        for heap in heaps():
            by_source.setdefault(heap.source, []).append(heap)
        for source, rivals in by_source.items():
            allowance = capacity(source) // _IDLE_SHARE
            if sum(heap.cached for heap in rivals) > allowance:
                _release_surplus(rivals, allowance)


def _release_surplus(rivals: list[Heap], allowance: int) -> None:
    idle = [(slab, since, heap) for heap in rivals for slab, since in heap.idle_slabs().items()]
    for slab, since, heap in sorted(idle, key=lambda entry: entry[0].nbytes):
        allowance -= slab.nbytes
        if allowance < 0 and time.monotonic() - since >= _IDLE_SECONDS:
            heap.release(slab)
