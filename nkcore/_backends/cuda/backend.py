"""The GPU back end, over the CUDA driver API."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cu

from nkcore._backends import Binary, Function, Tuning
from nkcore._backends.cuda import driver
from nkcore._backends.cuda.recent import GRAPH
from nkcore._backends.cuda.slabs import SlabContext
from nkcore._base import Deadline, DeviceError

_LEGACY_STREAM = 1
_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_AT_LEAST = 0
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_CAPTURES_EARLY = (12, 3)  # An older driver cannot put an early start in a graph.
_UNLOADABLE = (200, 209, 218, 222)  # The driver does not understand the image.


class CudaBackend(SlabContext):
    kind = "cuda"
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
        # Even `call_quickly` would show in the time of a small transfer.
        self._copy = driver.address_of("cuMemcpyAsync")
        self._synchronize = driver.address_of("cuStreamSynchronize")

    def launch_failed(self, status: int) -> NoReturn:
        self.fail("cuLaunchKernelEx", status)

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
        # A handle is an aligned address, so its lowest bit is free to tell launch.ll this.
        starts_early = binary.waits_on_entry and (driver.version() or (0, 0)) >= _CAPTURES_EARLY
        return Function(int(function) | starts_early, registers, shared, local, threads, dynamic)

    def copy(self, stream: int, dst: int, src: int, nbytes: int) -> None:
        if status := self._call(self._copy, dst, src, nbytes, stream):
            self.fail("cuMemcpyAsync", status)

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
        self.call(cu.cuStreamBeginCapture, stream, _RELAXED)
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

    def is_capturing(self, stream: int) -> bool:
        # The legacy stream answers with an error while a blocking stream is being captured.
        status, capture = self.attempt(cu.cuStreamIsCapturing, stream)
        return bool(status or capture)

    def prepare_service_thread(self) -> None:
        self.call(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)

    def create_event(self, timing: bool) -> Any:
        return int(self.call(cu.cuEventCreate, 0 if timing else _DISABLE_TIMING))

    def record(self, event: Any, stream: int) -> None:
        self.call_quickly("cuEventRecord", event, stream)

    def is_reached(self, event: Any) -> bool:
        return self.call_quickly("cuEventQuery", event)

    def wait_on_host(self, event: Any, deadline: Deadline) -> None:
        deadline.poll(lambda: self.is_reached(event))

    def wait_on_stream(self, event: Any, stream: int) -> None:
        self.call_quickly("cuStreamWaitEvent", stream, event, 0)

    def elapsed(self, start: Any, end: Any) -> float:
        return float(self.call(cu.cuEventElapsedTime, start, end)) / 1000

    def write_counter(self, stream: int, address: int, value: int) -> None:
        self.call_quickly("cuStreamWriteValue64_v2", stream, address, value, 0)

    def wait_counter(self, stream: int, address: int, value: int) -> None:
        self.call_quickly("cuStreamWaitValue64_v2", stream, address, value, _AT_LEAST)
