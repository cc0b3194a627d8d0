"""`nk.memory_report()`: who holds what."""

import gc
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from nkcore._base import Displayed, format_bytes
from nkcore._memory import allocation, holders, neighbours, pressure, releases
from nkcore._memory.allocation import Allocation
from nkcore._memory.heap import Heap, capacity, heaps
from nkcore._memory.neighbours import LibraryUsage
from nkcore._runtime import blockers, process
from nkcore._runtime.context import Context

BLOCKS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Bytes of one kind in all of a device's pools. `free` and `total` are the GPU's or host's."""

    device: str
    kind: str
    live: int
    pending: int
    cached: int
    reserved: int
    internal: int  # Reserved beside those, for nkcore's transfers and comparisons.
    free: int
    total: int

    def __str__(self) -> str:
        parts = ("live", "pending", "cached", "internal")
        ours = ", ".join(f"{format_bytes(getattr(self, part))} {part}" for part in parts)
        room = f"{format_bytes(self.free)} of {format_bytes(self.total)} free"
        return f"{self.device}, {self.kind} memory: {ours}; {room}"


@dataclass(frozen=True, kw_only=True)
class BlockUsage:
    """One allocation. `state` is `"live"` or `"pending"`; `holders` is empty if none was found."""

    device: str
    kind: str
    ptr: int
    nbytes: int
    state: str
    lent: bool  # to another process
    received: bool  # from one
    holders: tuple[str, ...]
    made_at: str | None
    library: str | None = None  # CuPy or Numba, after `nk.interop.use_pool`

    def __str__(self) -> str:
        where = self.device if self.kind == "device" else f"{self.device} ({self.kind})"
        made = "" if self.made_at is None else f", made at {self.made_at}"
        made += "" if self.library is None else f", allocated by {self.library}"
        made += ", received from another process" * self.received
        held = " and ".join(self.holders) or "native code, or an object that has no name"
        return f"{format_bytes(self.nbytes)} {self.state} on {where}{made}, held by {held}"


@dataclass(frozen=True, kw_only=True, repr=False)
class MemoryReport(Displayed):
    """A snapshot, which prints as text and keeps no memory alive. The largest block is first."""

    pools: tuple[Usage, ...]
    libraries: tuple[LibraryUsage, ...]
    blocks: tuple[BlockUsage, ...]

    def __repr__(self) -> str:
        lines = [*map(str, self.pools)]
        lines += [
            f"{library.device}, {library.name}: {format_bytes(library.live)} live, "
            f"{format_bytes(library.cached)} cached"
            for library in self.libraries
        ]
        lines += [
            f"{device}, {library} in nkcore's memory: {format_bytes(nbytes)}"
            for (device, library), nbytes in sorted(by_library(self).items())
        ]
        lines += [f"  {block}" for block in self.blocks[:BLOCKS_SHOWN]]
        if rest := self.blocks[BLOCKS_SHOWN:]:
            nbytes = format_bytes(sum(block.nbytes for block in rest))
            lines.append(f"  and {nbytes} in {len(rest):,} smaller blocks; see .blocks")
        if is_held_by_history(self):
            lines.append("nk.reclaim(history=True) drops stored tracebacks and outputs.")
        return "\n".join(lines) or "nkcore holds no memory."


def by_library(report: MemoryReport) -> Counter[tuple[str, str]]:
    """The bytes that other libraries took from our pools, by device and library."""
    pooled: Counter[tuple[str, str]] = Counter()
    for block in report.blocks:
        if block.library is not None:
            pooled[block.device, block.library] += block.nbytes
    return pooled


def is_held_by_history(report: MemoryReport) -> bool:
    return any(name.startswith(holders.HISTORY) for b in report.blocks for name in b.holders)


def memory_report() -> MemoryReport:
    """Who holds what, as text when printed and as data in its fields.

    It collects garbage first, unless a latch is held. It opens no device and waits for no work.
    """
    process.check_not_forked()
    if not blockers.is_latch_held():  # Another library's finalizer may block in cudaFree.
        gc.collect()
    releases.settle()
    gpus = pressure.working_gpus()
    with process.lock:
        groups: dict[tuple[Context, str], list[Heap]] = {}
        for heap in sorted(heaps(), key=lambda heap: (heap.context.name, heap.kind)):
            if heap.reserved:
                groups.setdefault((heap.context, heap.kind), []).append(heap)
        pools = tuple(_usage(group, gpus) for group in groups.values())
        allocations, raw = allocation.of_users(), raw_blocks()
    blocks = sorted([*describe(allocations), *raw], key=attrgetter("nbytes"), reverse=True)
    libraries = tuple(library for gpu in gpus for library in neighbours.usage(gpu))
    return MemoryReport(pools=pools, libraries=libraries, blocks=tuple(blocks))


def _usage(group: list[Heap], working: list[Context]) -> Usage:
    users, source = [heap for heap in group if not heap.is_internal], group[0].source
    return Usage(
        device=group[0].context.name,
        kind=group[0].kind,
        live=sum(heap.live for heap in users),
        pending=sum(heap.pending for heap in users),
        cached=sum(heap.cached for heap in users),
        reserved=sum(heap.reserved for heap in users),
        internal=sum(heap.reserved for heap in group if heap.is_internal),
        free=pressure.free_memory(source) if source is None or source in working else 0,
        total=capacity(source),
    )


def describe(allocations: list[Allocation]) -> list[BlockUsage]:
    return [
        BlockUsage(
            device=held.context.name,
            kind=held.kind,
            ptr=held.ptr,
            nbytes=held.nbytes,
            state="live" if held.refs else "pending",
            lent=bool(held.lent),
            received=held.is_borrowed,
            holders=tuple(names),
            made_at=None if held.site is None else str(held.site),
            library=held.library,
        )
        for held, names in holders.find(allocations, in_libraries=True).items()
    ]


def raw_blocks() -> list[BlockUsage]:
    """What `Pool.allocate` gave out and no buffer stands for. The caller holds the lock."""
    blocks = [(heap, block) for heap in heaps() for block in list(heap.raw.values())]
    starts = sorted(held.ptr for held in allocation.of_users()) if blocks else []
    return [
        BlockUsage(
            device=heap.context.name,
            kind=heap.kind,
            ptr=block.ptr,
            nbytes=block.size,
            state="live",
            lent=False,
            received=False,
            holders=("a caller of Pool.allocate",),
            made_at=None,
        )
        for heap, block in blocks
        if bisect_left(starts, block.ptr) == bisect_left(starts, block.ptr + block.size)
    ]
