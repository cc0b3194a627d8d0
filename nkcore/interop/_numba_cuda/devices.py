"""Devices and contexts, as far as a program asks about them and selects them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from numba import cuda

from nkcore._backends import HOPPER
from nkcore._backends.cpu import MAX_SHARED
from nkcore._backends.cuda import driver
from nkcore._device import Device, context_of
from nkcore.interop._numba_cuda import selection, streams
from nkcore.interop._numba_cuda.errors import not_served, translating

# The CPU device has the limits and the figures of an H100, but for its shared memory.
_CPU_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "WARP_SIZE": 32,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_BLOCK_DIM_X": 1024,
    "MAX_BLOCK_DIM_Y": 1024,
    "MAX_BLOCK_DIM_Z": 64,
    "MAX_GRID_DIM_X": (1 << 31) - 1,
    "MAX_GRID_DIM_Y": 65535,
    "MAX_GRID_DIM_Z": 65535,
    "MAX_SHARED_MEMORY_PER_BLOCK": MAX_SHARED,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": MAX_SHARED,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": HOPPER.shared_bytes,
    "MAX_THREADS_PER_MULTIPROCESSOR": HOPPER.threads,
    "MAX_THREADS_PER_MULTI_PROCESSOR": HOPPER.threads,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": HOPPER.blocks,
    "MAX_REGISTERS_PER_BLOCK": HOPPER.registers,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": HOPPER.registers,
    "TOTAL_CONSTANT_MEMORY": 65536,
    "ASYNC_ENGINE_COUNT": 3,
    "CLOCK_RATE": 1_980_000,
    "MEMORY_CLOCK_RATE": 2_619_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "L2_CACHE_SIZE": 50 << 20,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
    **dict.fromkeys(("PCI_DOMAIN_ID", "PCI_BUS_ID", "PCI_DEVICE_ID", "MULTI_GPU_BOARD"), 0),
    **dict.fromkeys(("KERNEL_EXEC_TIMEOUT", "TCC_DRIVER", "COMPUTE_MODE"), 0),
    **dict.fromkeys(("INTEGRATED", "ECC_ENABLED"), 0),
    **dict.fromkeys(("CAN_MAP_HOST_MEMORY", "MANAGED_MEMORY", "CONCURRENT_MANAGED_ACCESS"), 1),
    **dict.fromkeys(("COOPERATIVE_LAUNCH", "CONCURRENT_KERNELS", "UNIFIED_ADDRESSING"), 1),
}


class _Entered(threading.local):
    def __init__(self) -> None:
        self.before: list[Device] = []


_entered = _Entered()


class NumbaDevice:
    """Also what `cuda.gpus` holds, so it selects itself in a `with` block."""

    supports_float16 = True

    def __init__(self, number: int) -> None:
        self.id = number

    @property
    def name(self) -> str:
        return selection.by_id(self.id).model

    @property
    def uuid(self) -> str:
        return selection.by_id(self.id).uuid

    @functools.cached_property
    def compute_capability(self) -> tuple[int, int]:
        return self.COMPUTE_CAPABILITY_MAJOR, self.COMPUTE_CAPABILITY_MINOR

    @property
    def supports_bfloat16(self) -> bool:
        return self.compute_capability >= (8, 0)

    @property
    def supports_fp8(self) -> bool:
        return self.compute_capability >= (8, 9)

    def __getattr__(self, name: str) -> Any:
        if not name.isupper():
            raise AttributeError(name)
        if (device := selection.default()).kind == "cuda":  # Asking makes no context.
            return getattr(cuda.cudadrv.driver.driver.get_device(self.id), name)
        known = _CPU_ATTRIBUTES | {"MULTIPROCESSOR_COUNT": device.sm_count}
        if name not in known:
            raise AttributeError(f"nkcore does not serve the attribute {name} on the CPU device")
        return known[name]

    def get_primary_context(self) -> "NumbaContext":
        return _context(selection.by_id(self.id))

    def reset(self) -> None:
        self.get_primary_context().reset()

    def __enter__(self) -> None:
        chosen = selection.by_id(self.id)
        _entered.before.append(selection.current())
        selection.select(chosen)

    def __exit__(self, *error: object) -> None:
        selection.select(_entered.before.pop())

    def __repr__(self) -> str:
        return f"<CUDA device {self.id} '{self.name}'>"


_numbered = functools.cache(NumbaDevice)


class _Gpus(Sequence[NumbaDevice]):
    def __len__(self) -> int:
        return selection.count()

    def __getitem__(self, key: Any) -> Any:
        return self.lst[key if isinstance(key, slice) else int(key)]

    @property
    def lst(self) -> list[NumbaDevice]:
        return [_numbered(number) for number in range(len(self))]

    @property
    def current(self) -> NumbaDevice:
        return get_current_device()

    def __repr__(self) -> str:
        return ", ".join(f"<Managed Device {each.id}>" for each in self)


gpus = _Gpus()


class NumbaContext:
    """nkcore frees without blocking, so there are no deallocations to put off."""

    def __init__(self, device: Device) -> None:
        self._device, self.device = device, _numbered(selection.id_of(device))
        self.deallocations = SimpleNamespace(clear=self._trim, disable=contextlib.nullcontext)
        self.memory_manager = SimpleNamespace(deallocations=self.deallocations)

    def _trim(self) -> None:
        if hasattr(self._device.memory, "trim"):
            self._device.memory.trim()

    def synchronize(self) -> None:
        streams.synchronize_device(self._device)

    def reset(self) -> None:
        """Arrays that the program still holds stay valid."""
        self.synchronize()
        self._trim()

    def defer_cleanup(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @translating
    def get_memory_info(self) -> Any:
        self._trim()
        backend = context_of(self._device).backend
        return cuda.MemoryInfo(free=backend.free_memory("device"), total=backend.total_memory)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise not_served(f"Context.{name}")


_context = functools.cache(NumbaContext)


def current_context(devnum: Any = None) -> NumbaContext:
    if devnum is not None:
        selection.select(selection.by_id(gpus[devnum].id))
    return _context(selection.current())


def select_device(device_id: Any) -> NumbaDevice:
    return current_context(device_id).device


def get_current_device() -> NumbaDevice:
    return current_context().device


def require_context(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        selection.select(selection.current())
        return function(*args, **named)

    return call


def close() -> None:
    for device in list(selection.used.values()):
        _context(device).reset()


def detect() -> bool:
    print(f"Found {len(gpus)} CUDA devices")
    for gpu in gpus:
        print(f"id {gpu.id} {gpu.name:>20} {'[SUPPORTED]':>40}")
        print(f"{'Compute Capability':>40}: {'.'.join(map(str, gpu.compute_capability))}")
        print(f"{'UUID':>40}: {gpu.uuid}")
    print(f"Summary:\n\t{len(gpus)}/{len(gpus)} devices are supported")
    return True


def _tell_profiler(function: str) -> None:
    if selection.select(selection.current()) is not None:
        getattr(driver.library(), function)()


profile_start = functools.partial(_tell_profiler, "cuProfilerStart")
profile_stop = functools.partial(_tell_profiler, "cuProfilerStop")


@contextlib.contextmanager
def profiling() -> Iterator[None]:
    profile_start()
    yield
    profile_stop()
