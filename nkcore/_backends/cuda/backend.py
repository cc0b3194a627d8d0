"""The GPU back end, over the CUDA driver API."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cu

from nkcore._backends import Binary, Function, Multiprocessor, Tuning
from nkcore._backends.cuda import driver
from nkcore._backends.cuda.context import RELAXED, symbols
from nkcore._backends.cuda.recent import GRAPH
from nkcore._backends.cuda.slabs import SlabContext
from nkcore._base import Deadline, DeviceError, native

_LEGACY_STREAM = 1
_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_AT_LEAST = 0
_CONTEXT_EVENTS = (12, 5)
_SHORTEST_WATCHDOG = 2.0  # seconds, on Windows
_TAKE_REFERENCE = _NO_DESTRUCTOR_SYNC = 1
_CAPTURES_EARLY = (12, 3)  # An older driver cannot put an early start in a graph.
_STALE_EVENT = (1, 907)
_UNLOADABLE = (200, 209, 218, 222)  # The driver does not understand the image.


class _Flag(ctypes.c_int):
    __hash__ = object.__hash__

    def __call__(self) -> bool:
        return bool(self.value)


class CudaBackend(SlabContext):
    kind = "cuda"
    queue_depth = 1000  # The driver's takes 1,021.
    is_host = False
    default_stream = _LEGACY_STREAM

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.model: str = self.call(cu.cuDeviceGetName, 256, self.device).split(b"\0")[0].decode()
        self.uuid = driver.gpu_uuid(index)
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")
        self.total_memory: int = self.call(cu.cuDeviceTotalMem, self.device)
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.arch = f"sm_{major}{minor}"
        limits = "THREADS", "BLOCKS", "REGISTERS", "SHARED_MEMORY"
        self.multiprocessor = Multiprocessor._make(
            [self.attribute(f"MAX_{name}_PER_MULTIPROCESSOR") for name in limits]
            + [self.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK")]
        )
        self.tuning = Tuning(
            threads=256,
            chunk=1024,
            copy_chunk=2048,
            spread_blocks=self.sm_count * 4,
            reduce_blocks=self.sm_count * 8,
            cross_threads=4,
            cross_reduce_threads=8,
            cross_runs=32,
            launched_copy_bytes=16 << 20,
            latch_nap_ns=256,
        )
        has_watchdog = self.attribute("KERNEL_EXEC_TIMEOUT")
        self.longest_kernel = _SHORTEST_WATCHDOG if has_watchdog else math.inf
        self.has_context_events = (driver.version() or (0, 0)) >= _CONTEXT_EVENTS
        self._has_counters = self.attribute("CAN_USE_64_BIT_STREAM_MEM_OPS")
        self._modules: dict[int, Any] = {}
        self._graph_flags: dict[int, _Flag] = {}  # by capture
        native.leak(self._graph_flags)
        # Even `call_quickly` would show in the time of a small transfer.
        self._copy = driver.address_of("cuMemcpyAsync")
        self._memset = driver.address_of("cuMemsetD8Async")
        self._synchronize = driver.address_of("cuStreamSynchronize")

    def launch_failed(self, status: int) -> NoReturn:
        self.fail("cuLaunchKernelEx", status)

    def finish(self) -> None:
        # compute-sanitizer's racecheck reports only at such a wait, and ours are polls.
        if "NV_SANITIZER_INJECTION_PORT_BASE" in os.environ and self.failure is None:
            self.attempt(cu.cuCtxSynchronize)

    def unload(self, handle: int) -> None:
        self.call(cu.cuModuleUnload, self._modules.pop(handle))

    def load(self, binary: Binary) -> Function:
        status, module = self.attempt(cu.cuModuleLoadData, binary.image)
        if status in _UNLOADABLE:
            built_for = cu.CUDA_VERSION // 1000, cu.CUDA_VERSION % 1000 // 10
            raise DeviceError(
                "the driver (CUDA {}.{}) cannot load code from this toolchain (CUDA {}.{}); "
                "run `{}`".format(*driver.version() or (0, 0), *built_for, driver.install_command())
            )
        if status:
            self.fail("cuModuleLoadData", int(status))
        function = self.call(cu.cuModuleGetFunction, module, binary.entry.encode())

        def named(name: str) -> Any:
            return getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

        registers, shared, local, threads = (
            self.call(cu.cuFuncGetAttribute, named(name), function)
            for name in [
                "NUM_REGS",
                "SHARED_SIZE_BYTES",
                "LOCAL_SIZE_BYTES",
                "MAX_THREADS_PER_BLOCK",
            ]
        )
        dynamic = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - shared
        self.call(cu.cuFuncSetAttribute, function, named("MAX_DYNAMIC_SHARED_SIZE_BYTES"), dynamic)
        if binary.carveout is not None:
            preferred = named("PREFERRED_SHARED_MEMORY_CARVEOUT")
            self.call(cu.cuFuncSetAttribute, function, preferred, binary.carveout)
        # A handle is an aligned address, so its lowest bits are free to tell launch.ll these.
        starts_early = binary.waits_on_entry and (driver.version() or (0, 0)) >= _CAPTURES_EARLY
        self._modules[handle := int(function) | starts_early | binary.is_cooperative << 1] = module

        @functools.lru_cache(maxsize=64)
        def most_blocks(threads: int, shared_bytes: int) -> int:
            query = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            return self.sm_count * int(self.call(query, function, threads, shared_bytes))

        most = most_blocks if binary.is_cooperative else None
        return Function(handle, registers, shared, local, threads, dynamic, most)

    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        if status := self._call(self._copy, dst, src, nbytes, stream):
            self.fail("cuMemcpyAsync", status)

    def clear(self, where: tuple[int, int, int]) -> None:
        if status := self._call(self._memset, where[0], 0, where[1], where[2]):
            self.fail("cuMemsetD8Async", status)

    def read(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        try:
            status = self._call(self._copy, dst, src, nbytes, stream)
            status = status or self._call(self._synchronize, stream)
        except BaseException:  # After Ctrl-C between the two, `dst` is soon put to other use.
            if self.failure is None:
                self.attempt(cu.cuStreamSynchronize, stream)
            raise
        if status:
            self.fail("a copy to the host", status)

    def create_graph(self, queue: Callable[[int], None]) -> Any:
        stream = self._capturing_stream
        self.call(cu.cuStreamBeginCapture, stream, RELAXED)
        try:
            queue(stream)
        finally:
            graph = self.call(cu.cuStreamEndCapture, stream)
        try:
            return int(self.call(cu.cuGraphInstantiate, graph, 0))
        finally:
            self.attempt(cu.cuGraphDestroy, graph)

    @functools.cached_property
    def _capturing_stream(self) -> int:
        return self.create_stream(0)

    def launch_graph(self, graph: Any, stream: int) -> None:
        self.recent.note(GRAPH)
        self.call_quickly("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        if self.failure is None:  # The driver frees it once its launches have finished.
            self.attempt(cu.cuGraphExecDestroy, graph)

    def create_stream(self, priority: int) -> int:
        return int(self.call(cu.cuStreamCreateWithPriority, _NON_BLOCKING, priority))

    def owns_stream(self, stream: int) -> bool:
        return int(self.call(cu.cuStreamGetCtx, stream)) == int(self.context)

    def is_idle(self, stream: int) -> bool:
        return self.call_quickly("cuStreamQuery", stream)

    def begin_capture(self, stream: int) -> bool:
        # Capturing a blocking stream would put the default stream out of bounds for all threads.
        if stream == _LEGACY_STREAM or not self.call(cu.cuStreamGetFlags, stream) & _NON_BLOCKING:
            return False
        self.call(cu.cuStreamBeginCapture, stream, RELAXED)
        return True

    def end_capture(self, stream: int) -> bool:
        status, graph = self.attempt(cu.cuStreamEndCapture, stream)
        if status:  # Something that no capture allows was tried.
            return True
        count = self.attempt(cu.cuGraphGetNodes, graph)[2]
        self.call(cu.cuGraphDestroy, graph)
        return bool(count)

    def graph_lifetime(self, stream: int) -> Callable[[], bool]:
        status, _, capture, graph, *_ = self.attempt(cu.cuStreamGetCaptureInfo, stream)
        if status:
            self.fail("cuStreamGetCaptureInfo", int(status))
        if (flag := self._graph_flags.get(int(capture))) is None:
            for gone in [key for key, is_gone in self._graph_flags.items() if is_gone()]:
                del self._graph_flags[gone]
            flag = self._graph_flags[int(capture)] = _Flag()
            library: Any = driver.library()
            owned, raise_flag = ctypes.c_void_p(), ctypes.c_void_p(symbols()["nk_raise_flag"])
            status = self.attempt(
                library.cuUserObjectCreate,
                *(ctypes.byref(owned), ctypes.byref(flag), raise_flag, 1, _NO_DESTRUCTOR_SYNC),
            )
            if status:
                self.fail("cuUserObjectCreate", status)
            self.call_quickly(
                "cuGraphRetainUserObject", int(graph), owned.value or 0, 1, _TAKE_REFERENCE
            )
        return flag

    def create_event(self, timing: bool) -> Any:
        return int(self.call(cu.cuEventCreate, 0 if timing else _DISABLE_TIMING))

    def record(self, event: Any, stream: int) -> None:
        self.call_quickly("cuEventRecord", event, stream)

    def was_captured(self, event: Any, stream: int) -> bool:
        if self.is_capturing(stream):
            return True
        # A whole capture may have come and gone. Its events then answer with an error.
        return self._call(driver.address_of("cuEventQuery"), event) in _STALE_EVENT

    def record_context(self, event: Any) -> None:
        self.call(cu.cuCtxRecordEvent, self.context, event)

    def synchronize(self) -> None:
        self.call(cu.cuCtxSynchronize)

    def is_reached(self, event: Any) -> bool:
        return self.call_quickly("cuEventQuery", event)

    def wait_on_host(self, event: Any, deadline: Deadline) -> None:
        deadline.poll(lambda: self.is_reached(event))

    def wait_on_stream(self, event: Any, stream: int) -> None:
        self.call_quickly("cuStreamWaitEvent", stream, event, 0)

    def elapsed(self, start: Any, end: Any) -> float:
        return float(self.call(cu.cuEventElapsedTime, start, end)) / 1000

    def write_counter(self, stream: int, address: int, value: int) -> None:
        self._require_counters()
        self.call_quickly("cuStreamWriteValue64_v2", stream, address, value, 0)

    def wait_counter(self, stream: int, address: int, value: int) -> None:
        self._require_counters()
        self.call_quickly("cuStreamWaitValue64_v2", stream, address, value, _AT_LEAST)

    def _require_counters(self) -> None:
        if not self._has_counters:
            raise DeviceError(
                f"cuda:{self.index} cannot order work between processes, since its streams have no "
                "64-bit waits; synchronize an array or event before you send it"
            )
