"""The CPU device: a native thread for each stream, memfd slabs, and kernels as object code."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import platform
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nkcore._backends import HOPPER, Binary, Function, Slab, Tuning, host_memory
from nkcore._backends.cpu.engine import COPY_BLOCK, Queue, engine
from nkcore._base import Deadline, DeviceError, KiB, OutOfMemoryError, native, round_up
from nkcore._base.native.workers import core_count

_COUNTER_LOOK_NS = 20_000_000
_MAX_THREADS = 1024
_HOPPER_SM_COUNT = 132
MAX_SHARED = 48 * KiB
SCHEDULER = "nkcore_run_blocks"  # imported by kernels whose threads wait for one another


class _QueuePoint:
    __slots__ = ("count", "queue", "timespec")

    def __init__(self, timing: bool) -> None:
        self.queue = self.count = 0
        self.timespec = (ctypes.c_int64 * 2)() if timing else None


class CpuBackend:
    kind = "cpu"
    arch = "host"
    multiprocessor = HOPPER
    is_host = True
    queue_depth = 0
    clear = None
    longest_kernel = math.inf
    has_context_events = False

    def __init__(self, index: int) -> None:
        self._engine = engine()
        self._events: list[_QueuePoint] = []  # Timing events stay: a queue may yet write to one.
        native.leak(self._events)
        self.index = index
        self.model = _processor_name()
        self.uuid = f"CPU-{index}"
        self.sm_count = core_count()
        self.total_memory = host_memory.total_memory()
        self.tuning = Tuning(
            threads=1,
            chunk=16384,
            copy_chunk=16384,
            spread_blocks=1,
            reduce_blocks=4096,
            cross_threads=1,
            cross_reduce_threads=1,
            cross_runs=16,
            launched_copy_bytes=0,
            latch_nap_ns=500_000,
        )
        self.kernel_names: dict[int, str] = {}
        self.failure: str | None = None
        self.submit = self._engine.submit
        self.default_stream = self.create_stream(0)

    def launch_failed(self, status: int) -> NoReturn:
        raise OutOfMemoryError("the host has no memory left to queue work on the CPU device")

    def _queue(
        self, name: str, stream: int, a: int, b: int = 0, c: int = 0, blocks: int = 1
    ) -> None:
        if status := self.submit(self._engine.command(name, stream, a, b, c, blocks)):
            self.launch_failed(status)

    def finish(self) -> None:
        pass

    def unload(self, handle: int) -> None:
        pass

    def load(self, binary: Binary) -> Function:
        return load(binary)

    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        self._queue("nk_copy", stream, dst, src, nbytes, blocks=-(-nbytes // COPY_BLOCK))

    def read(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        ctypes.memmove(dst, src, nbytes)

    def create_graph(self, queue: Callable[[int], None]) -> None:
        return None

    def _gpu_only(self, *arguments: object) -> NoReturn:
        raise AssertionError("the CPU device has no graphs, and no other library has work on it")

    launch_graph = destroy_graph = end_capture = graph_lifetime = _gpu_only
    record_context = synchronize = _gpu_only

    def create_stream(self, priority: int) -> int:
        return self._engine.create_queue()

    def owns_stream(self, stream: int) -> bool:
        return False  # No other library has streams on the CPU device.

    def is_idle(self, stream: int) -> bool:
        return self._has_completed(stream, Queue.from_address(stream).submitted)

    def _has_completed(self, stream: int, count: int) -> bool:
        # The plain read saves a system call; the native one makes the stream's writes visible.
        return Queue.from_address(stream).completed >= count and bool(
            self._engine.look_at(stream, count, 0)
        )

    def is_capturing(self, stream: int) -> bool:
        return False

    def begin_capture(self, stream: int) -> bool:
        return False

    def was_captured(self, event: _QueuePoint, stream: int) -> bool:
        return self.is_capturing(stream)

    def create_event(self, timing: bool) -> _QueuePoint:
        event = _QueuePoint(timing)
        if timing:
            self._events.append(event)
        return event

    def record(self, event: _QueuePoint, stream: int) -> None:
        if event.timespec is not None:
            self._queue("nk_stamp", stream, ctypes.addressof(event.timespec))
        event.queue, event.count = stream, Queue.from_address(stream).submitted

    def is_reached(self, event: _QueuePoint) -> bool:
        return self._has_completed(event.queue, event.count)

    def wait_on_host(self, event: _QueuePoint, deadline: Deadline) -> None:
        sleep_on = self._engine.sleep_on
        deadline.block(lambda seconds: sleep_on(event.queue, event.count, int(seconds * 1e9)))

    def wait_on_stream(self, event: _QueuePoint, stream: int) -> None:
        if not self.is_reached(event):
            self._queue("nk_wait", stream, event.queue, event.count, -1)

    def elapsed(self, start: _QueuePoint, end: _QueuePoint) -> float:
        assert start.timespec is not None
        assert end.timespec is not None
        (end_s, end_ns), (start_s, start_ns) = end.timespec[:], start.timespec[:]
        return float(end_s - start_s + (end_ns - start_ns) * 1e-9)

    def expose_host_memory(self, ptr: int, nbytes: int) -> int:
        return ptr

    def hide_host_memory(self, ptr: int) -> None:
        pass

    def write_counter(self, stream: int, address: int, value: int) -> None:
        self._queue("nk_signal", stream, address, value)

    def wait_counter(self, stream: int, address: int, value: int) -> None:
        self._queue("nk_wait", stream, address, value, _COUNTER_LOOK_NS)

    def granularity(self, kind: str) -> int:
        return host_memory.PAGE

    def free_memory(self, kind: str) -> int:
        return host_memory.free_memory()

    def create_slab(self, kind: str, nbytes: int) -> Slab | None:
        return host_memory.create(kind, nbytes)

    def export_slab(self, slab: Slab) -> int | None:
        return None if slab.kind == "managed" else slab.fd  # As on a GPU.

    def import_slab(self, kind: str, fd: int, nbytes: int) -> Slab:
        return host_memory.attach(kind, fd, nbytes)

    def has_peer(self, index: int) -> bool:
        return True

    def map_for_peer(self, slab: Slab, index: int) -> None:
        pass

    def release_slab(self, slab: Slab) -> None:
        host_memory.release(slab)

    def release_blocks(self, kind: str) -> bool:
        return False


def load(binary: Binary) -> Function:
    shared = binary.shared_bytes
    most = _most_cooperative_blocks if binary.is_cooperative else None
    return Function(_link(binary), 0, shared, 0, _MAX_THREADS, MAX_SHARED - shared, most)


def _most_cooperative_blocks(threads: int, shared_bytes: int) -> int:
    """As many as an H100 has the threads for, so that code carries over."""
    return _HOPPER_SM_COUNT * min(HOPPER.blocks, HOPPER.threads // round_up(threads, 32))


def _link(binary: Binary) -> int:
    known = {library.entry: link_once(library) for library in binary.libraries}
    imports = {name: known.get(name) or _find_symbol(name) for name in binary.imports}
    try:
        return native.link(binary.image, [binary.entry], imports)[binary.entry]
    except RuntimeError as error:
        raise DeviceError(f"cannot load a kernel on the CPU device: {error}") from None


link_once = functools.cache(_link)


def _find_symbol(name: str) -> int:
    """The address of a C library function, or of one of Numba's run-time helpers."""
    if name.startswith("numba") or not hasattr(native.libc, name):
        if not native.llvm().address_of_symbol(name):
            with importlib.import_module("numba.core.compiler_lock").global_compiler_lock:
                importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
        if address := native.llvm().address_of_symbol(name):
            return int(address)
        raise DeviceError(f"this kernel calls {name}, which the CPU device does not have")
    return ctypes.cast(getattr(native.libc, name), ctypes.c_void_p).value or 0


def _processor_name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line.split(":", 1)[1].strip() for line in lines if "model name" in line)
    except (OSError, StopIteration):
        return platform.machine()
