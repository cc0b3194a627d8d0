"""The seam: all that differs between a GPU and the CPU device, in terms of plain handles."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

from nkcore._base import Deadline, round_up

# A launch is one byte string: function, stream, GEOMETRY, then the kernel's parameters.
GEOMETRY = struct.Struct("@7I4x")  # grid x y z, block x y z, dynamic shared bytes
COMMAND_HEAD = f"@QQ{GEOMETRY.size}s"
PER_THREAD_STREAM = 2  # CUDA's handle for it

HEAD = struct.Struct(COMMAND_HEAD)

WARP = 32
# Registers go to warps in units of 256, from one of four files. Shared memory has units too.
_REGISTER_UNIT, _FILES, _SHARED_UNIT = 256, 4, 128


@dataclass(eq=False, slots=True)
class Slab:
    """One mapping from the system. `fd` is its memfd, or the descriptor it was exported as."""

    kind: str
    ptr: int
    nbytes: int
    fd: int | None = None
    handle: Any = None
    key: int = field(default_factory=itertools.count().__next__)  # unique to its creator
    on_release: Callable[[], None] | None = None
    access: dict[Any, tuple[int, bool]] = field(default_factory=dict)  # peers it is mapped for


@dataclass(frozen=True, slots=True)
class Binary:
    """A compiled kernel: a cubin, or an object file that needs the symbols in `imports`."""

    image: bytes
    entry: str
    written: tuple[int, ...] = ()
    imports: tuple[str, ...] = ()
    cacheable: bool = True
    sites: tuple[Any, ...] = ()  # If there are any, it takes a report; see _compiler/sites.py.
    shared_bytes: int = 0  # static; a cubin knows its own
    libraries: tuple[Binary, ...] = ()  # Each defines one of `imports`.
    waits_on_entry: bool = False  # for the kernel before it; see _compiler/numba_cuda/entry.py
    apart: tuple[int, ...] = ()  # the arrays that must share no written byte with another
    carveout: int | None = None  # the percentage of a GPU's L1 that it wants as shared memory
    is_cooperative: bool = False  # Its blocks wait for one another, so all must run at once.
    traits: tuple[int, ...] = ()  # of an instrumented kernel; see _compiler/inspected.py


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Function:
    """A loaded kernel and its limits."""

    handle: int
    registers: int
    shared_bytes: int
    local_bytes: int
    max_threads: int
    max_dynamic_shared: int
    # For a cooperative kernel, given a block's threads and its bytes of dynamic shared memory.
    most_blocks: Callable[[int, int], int] | None = None

    def fits(self, geometry: bytes) -> bool:
        if self.most_blocks is None:
            return True
        x, y, z, i, j, k, shared = GEOMETRY.unpack(geometry)
        return bool(x * y * z <= self.most_blocks(i * j * k, shared))


class Multiprocessor(NamedTuple):
    """The most that one holds at once."""

    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_bytes: int  # of those, which the driver takes for each block

    def blocks_allowed(self, threads: int, registers: int, shared_bytes: int) -> dict[str, int]:
        """How many blocks each resource has room for."""
        warps = -(-threads // WARP)
        shared = round_up(shared_bytes + self.reserved_bytes, _SHARED_UNIT)
        of_warp = round_up(max(registers, 1) * WARP, _REGISTER_UNIT)
        return {
            "threads": min(self.blocks, self.threads // WARP // warps),
            "registers": self.registers // _FILES // of_warp * _FILES // warps,
            "shared memory": self.shared_bytes // max(shared, 1),
        }

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> float:
        blocks = min(self.blocks_allowed(threads, registers, shared_bytes).values())
        return blocks * round_up(threads, WARP) / self.threads


HOPPER = Multiprocessor(2048, 32, 65536, 228 * 1024, 1024)


@dataclass(frozen=True, slots=True)
class Tuning:
    """How the built-in kernels spread their work over this device."""

    threads: int  # in a block
    chunk: int  # runs, which are vectors or single elements, for one block
    copy_chunk: int  # the same in a copy whose rows do not lie side by side
    spread_blocks: int  # Small arrays get smaller chunks, to make this many blocks.
    reduce_blocks: int  # the most blocks in a comparison, each of which ends in atomics
    cross_runs: int  # Where rows lie side by side in `b`, the runs of a row in one block,
    cross_threads: int  # the threads along it in a copy,
    cross_reduce_threads: int  # and those in a comparison.
    launched_copy_bytes: int  # Up to here a kernel copies, which is quicker than `copy`.
    latch_nap_ns: int


class Backend(Protocol):
    """One device. Calls that queue work are made under nkcore's lock; waits are not."""

    kind: str
    index: int
    model: str
    uuid: str
    sm_count: int
    total_memory: int
    arch: str  # "sm_90", or "host"
    tuning: Tuning
    multiprocessor: Multiprocessor
    default_stream: int
    queue_depth: int  # Operations that a stream takes before the next would block; 0 for any.
    longest_kernel: float  # Seconds, after which a display's watchdog may end the context.
    has_context_events: bool
    is_host: bool  # Its memory is host memory, and other libraries cannot use its streams.
    kernel_names: dict[int, str]  # by handle, for the report of a fault
    failure: str | None  # Once set, the device is unusable in this process.
    submit: Callable[[bytes], int]  # Queues a launch; pass a non-zero result to `launch_failed`.

    def launch_failed(self, status: int) -> NoReturn: ...
    def finish(self) -> None:
        """The process is about to exit."""

    def load(self, binary: Binary) -> Function: ...
    def unload(self, handle: int) -> None: ...
    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None: ...
    def read(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        """Copy to pinned memory by way of an idle stream, and wait for that."""

    def create_graph(self, queue: Callable[[int], None]) -> Any:
        """What `queue(stream)` queues, as one operation; `None` if that would be no quicker."""

    def launch_graph(self, graph: Any, stream: int) -> None: ...
    def destroy_graph(self, graph: Any) -> None: ...

    def create_stream(self, priority: int) -> int: ...
    def owns_stream(self, stream: int) -> bool: ...
    def is_idle(self, stream: int) -> bool: ...
    def is_capturing(self, stream: int) -> bool: ...
    def begin_capture(self, stream: int) -> bool:
        """Have work on the stream counted and not run. False if that would affect other streams."""

    def end_capture(self, stream: int) -> bool:
        """Whether there was any work."""

    def graph_lifetime(self, stream: int) -> Callable[[], bool]:
        """Tells when the graph now being captured is gone. It is one object for one capture."""

    def create_event(self, timing: bool) -> Any: ...
    def record(self, event: Any, stream: int) -> None: ...
    def was_captured(self, event: Any, stream: int) -> bool:
        """Whether the event that was just recorded went into a graph."""

    def record_context(self, event: Any) -> None: ...
    def synchronize(self) -> None: ...
    def is_reached(self, event: Any) -> bool: ...
    def wait_on_host(self, event: Any, deadline: Deadline) -> None: ...
    def wait_on_stream(self, event: Any, stream: int) -> None: ...
    def elapsed(self, start: Any, end: Any) -> float: ...

    def expose_host_memory(self, ptr: int, nbytes: int) -> int:
        """The address at which the device sees it."""

    def hide_host_memory(self, ptr: int) -> None: ...
    def write_counter(self, stream: int, address: int, value: int) -> None: ...
    def wait_counter(self, stream: int, address: int, value: int) -> None: ...

    def granularity(self, kind: str) -> int: ...
    @property
    def clear(self) -> Callable[[tuple[int, int, int]], None] | None:
        """Queues zeros for an address, a number of bytes and a stream, if that needs no kernel."""

    def free_memory(self, kind: str) -> int: ...
    def create_slab(self, kind: str, nbytes: int) -> Slab | None:
        """A new slab, or `None` if the system has no room for it."""

    def export_slab(self, slab: Slab) -> int | None:
        """A descriptor that the slab goes on owning, or `None` if it cannot be shared."""

    def import_slab(self, kind: str, fd: int, nbytes: int) -> Slab:
        """Map a peer's slab. On success the slab owns `fd`."""

    def has_peer(self, index: int) -> bool:
        """Whether that device, of the same kind, can be given access to this one's slabs."""

    def map_for_peer(self, slab: Slab, index: int) -> None: ...
    def release_slab(self, slab: Slab) -> None: ...
    def release_blocks(self, kind: str) -> bool:
        """Whether releasing a slab of this kind blocks while any stream is held."""
