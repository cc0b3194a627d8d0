"""Allocation from a heap, in stream order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nkcore._base import MiB, OutOfMemoryError, as_int, format_bytes, round_up
from nkcore._memory import pressure
from nkcore._memory.allocation import UNUSED, Allocation, AllocationRef, exported, owned
from nkcore._memory.arena import Block
from nkcore._memory.heap import Heap
from nkcore._memory.journal import LEVEL, is_enabled, listeners
from nkcore._runtime import process
from nkcore._runtime.history import History
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline

ALIGNMENT = 256

_MORE_THAN_ANY_MACHINE = 1 << 52
_WORTH_A_SITE = 16 * MiB  # Finding the caller's line is cheap beside touching this much.
_new = object.__new__


@dataclass(frozen=True)
class PoolStats:
    """Bytes. `live`, `pending` and `cached` add up to `reserved`."""

    live: int
    pending: int  # dropped, but other streams or processes are not done with it
    cached: int
    reserved: int
    peak: int


class PoolAllocation(Allocation):
    __slots__ = ("block", "heap")
    frees_in_stream_order = True
    heap: Heap
    block: Block
    __init__: Any = object.__init__

    def drop_ref(self) -> None:
        """Most temporaries were used on one stream or none, and need no general way out."""
        is_simple = self.refs == 1 and not (self.lent or self.is_logged or self.in_flight)
        if is_simple and (self.history is UNUSED or self._tag_block(self.history)):
            self.refs, self.is_freed = 0, True
            del owned[self]
            if exported.starts:
                exported.discard(self)
            heap, block = self.heap, self.block
            heap.live -= block.size
            heap.recent[block.size].append(block)
        else:
            super().drop_ref()

    def _tag_block(self, history: History[Timeline]) -> bool:
        stream = history.owner
        if type(stream) is not StreamState or stream.context is not self.context:
            return False
        position = history.latest(stream)
        if not position or stream.backend.failure is not None:
            return False
        self.history, block = UNUSED, self.block
        block.stream, block.position = (stream, position) if position > stream.done else (None, 0)
        return True

    def count_as_live(self, live: bool) -> None:
        change = self.block.size if live else -self.block.size
        self.heap.live += change
        self.heap.pending -= change

    def free(self, stream: StreamState | None, position: int) -> None:
        self.heap.pending -= self.block.size
        self.block.stream, self.block.position = stream, position
        self.heap.recent[self.block.size].append(self.block)


def allocate_in(heap: Heap, nbytes: int, stream: StreamState | None) -> AllocationRef:
    """It fills in both objects itself, because constructors would show in `nk.empty`'s time."""
    block, allocation, ref = take(heap, nbytes, stream), PoolAllocation(), _new(AllocationRef)
    allocation.heap, allocation.context, allocation.kind = heap, heap.context, heap.kind
    allocation.block, allocation.ptr, allocation.nbytes = block, block.ptr, nbytes
    allocation.history, allocation.refs, allocation.lent = UNUSED, 1, 0
    allocation.tensors = allocation.in_flight = None
    allocation.is_logged = allocation.is_freed = False
    allocation.ready_after = None if block.stream is None else (block.stream, block.position)
    owned[allocation] = None
    ref.allocation, ref.source = allocation, None
    if heap.is_internal:
        allocation.is_internal = True
    elif nbytes >= _WORTH_A_SITE or listeners or is_enabled(LEVEL):
        allocation.announce()
    return ref


def take(heap: Heap, nbytes: int, stream: StreamState | None) -> Block:
    """A block that is safe on `stream`, or with `None`, safe for the host."""
    if heap.is_closed or heap.backend.failure is not None:
        heap.check()
    size = (nbytes + ALIGNMENT - 1) & -ALIGNMENT
    with process.lock:
        while process.dropped:  # `process.drain`, without the cost of a call
            process.dropped.popleft()()
        recent = heap.recent.get(size)
        if recent and (recent[-1].stream is stream or recent[-1].stream is None):
            heap.live += size
            return recent.pop()
        if block := heap.take(size, stream):
            return block
    return _take_after_reclaiming(heap, nbytes, size, stream)


def _take_after_reclaiming(heap: Heap, nbytes: int, size: int, stream: StreamState | None) -> Block:
    most = _MORE_THAN_ANY_MACHINE if heap.limit is None else heap.limit

    def is_within_limit() -> bool:
        return heap.reserved + round_up(size, heap.backend.granularity(heap.kind)) <= most

    for _ in pressure.efforts(heap.context, heap.kind, is_within_limit) if size <= most else ():
        with process.lock:
            heap.trim()
            if block := heap.take(size, stream):
                return block
    reason = (
        f"cannot allocate {format_bytes(nbytes)} of {heap.kind} memory on {heap.context.name}: "
        f"this pool has {format_bytes(heap.live)} live and {format_bytes(heap.pending)} "
        f"pending in {format_bytes(heap.reserved)} reserved"
    )
    if heap.limit is not None:
        unit = format_bytes(heap.backend.granularity(heap.kind))
        reason += f", and its limit is {format_bytes(heap.limit)}, taken in units of {unit}"
    raise OutOfMemoryError(pressure.explain(reason, heap.context, heap.kind))


def as_size(nbytes: Any) -> int:
    size = as_int(nbytes, "nbytes")
    if size < 1:
        raise ValueError(f"nbytes must be above zero, not {size}")
    return size
