"""Devices: how they are named and found."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any

from nkcore import _compiler
from nkcore._backends import Backend
from nkcore._backends.cuda import driver
from nkcore._base import Deadline, DeviceError, as_int, interrupts
from nkcore._memory.heap import Heap
from nkcore._runtime import modes, process
from nkcore._runtime.context import Context, opened, watch_libraries
from nkcore._runtime.timeline import Timeline
from nkcore._runtime.waits import Wait

if TYPE_CHECKING:
    from nkcore._device.resource import MemoryResource
    from nkcore._device.stream import Stream

_NAME = re.compile(r"(cuda|cpu)(?::([0-9]{1,4}))?")
_PRIORITY_LIMIT = 64

default: Context | None = None


class Device:
    """A GPU, or the CPU standing in for one. Get one from `nk.device()`."""

    def __init__(self, context: Context) -> None:
        from nkcore._device.pool import Pool
        from nkcore._device.stream import Stream

        if not isinstance(context, Context):
            raise TypeError("get a Device from nk.device(name)")
        self._context, self._backend, context.owner = context, context.backend, self
        self._default_stream = Stream(context.default_stream, "default")
        context.memory, context.pinned_memory = Pool(self), Pool(self, kind="pinned")
        context.scratch = Heap(context, "device", is_internal=True)
        context.staging = Heap(context, "pinned", is_internal=True)

    @property
    def name(self) -> str:
        return self._context.name

    @property
    def kind(self) -> str:
        """`"cuda"` or `"cpu"`."""
        return self._backend.kind

    @property
    def index(self) -> int:
        return self._backend.index

    @property
    def model(self) -> str:
        return self._backend.model

    @property
    def uuid(self) -> str:
        return self._backend.uuid

    @property
    def sm_count(self) -> int:
        """Multiprocessors on a GPU; usable cores on the CPU device."""
        return self._backend.sm_count

    @property
    def default_stream(self) -> Stream:
        """CUDA's legacy default stream, which CuPy, PyTorch and Numba also start on."""
        return self._default_stream

    @property
    def memory(self) -> Any:
        """Where arrays come from unless `memory=` is given: a `Pool`, until you assign another."""
        return self._context.memory

    @memory.setter
    def memory(self, resource: MemoryResource) -> None:
        self._context.memory = self._checked_resource(resource, ("device", "managed"))

    @property
    def pinned_memory(self) -> Any:
        """The default resource for host memory that the device can reach."""
        return self._context.pinned_memory

    @pinned_memory.setter
    def pinned_memory(self, resource: MemoryResource) -> None:
        self._context.pinned_memory = self._checked_resource(resource, ("pinned",))

    def _checked_resource(self, resource: MemoryResource, kinds: tuple[str, ...]) -> MemoryResource:
        from nkcore._device.resource import device_of

        if device_of(resource) is not self or resource.kind not in kinds:
            raise ValueError(
                f"expected {kinds[0]} memory on {self.name}, not {resource.kind} memory on "
                f"{device_of(resource).name}"
            )
        return resource

    def stream(self, priority: int = 0, name: str | None = None) -> Stream:
        """A new stream that does not synchronize with the default one.

        A lower priority runs first. The CPU device ignores it.
        """
        from nkcore._device.stream import Stream

        if name is not None and not isinstance(name, str):
            raise TypeError(f"a stream's name must be text, not {name!r}")
        priority = max(-_PRIORITY_LIMIT, min(as_int(priority, "priority"), _PRIORITY_LIMIT))
        self._context.check()
        with process.lock:
            return Stream(self._context.take_stream(priority), name)

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all work queued so far on nkcore's streams of this device has finished.

        A timeout or Ctrl-C abandons the wait, not the work.
        """
        deadline = Deadline(timeout)
        self._context.check()
        with process.lock:
            # A stream that is known only by its handle may be gone once our work on it is.
            ends: dict[Timeline, int] = {
                one: one.advance() if one.users or one.priority is not None else one.position
                for one in (self._context.default_stream, *self._context.streams.values())
            }
        try:
            Wait(ends, ()).block(deadline)
        finally:
            process.collect()

    def __reduce__(self) -> tuple[Any, ...]:
        return by_uuid, (self.uuid,)

    def __repr__(self) -> str:
        return f"<nkcore.Device {self.name}, {self.model}>"


def device(name: str | Device | None = None) -> Device:
    """The device called `"cuda"`, `"cuda:1"`, `"cpu"` or `"cpu:1"`.

    The default is `NKCORE_DEVICE`, else `cuda:0` if the driver reports a GPU, else `cpu:0`.

    Raises:
        DeviceError: There is no such device, or there is a GPU but no working toolchain.
    """
    found: Device = context_of(name).owner
    return found


def context_of(name: str | Device | None) -> Context:
    """Of the device that `nk.device(name)` gives."""
    global default
    process.check_not_forked()
    if isinstance(name, Device):
        return name._context
    if name is None:
        chosen = os.environ.get("NKCORE_DEVICE") or ("cuda" if driver.gpu_count() else "cpu")
        default = context_of(chosen)
        return default
    if not isinstance(name, str):
        raise TypeError(f"a device is a Device or a name such as 'cuda:0', not {name!r}")
    interrupts.install()
    if name in opened:
        return opened[name]
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"{name!r} does not name a device; use 'cuda', 'cuda:1', 'cpu' or 'cpu:1'")
    kind, index = match[1], int(match[2] or 0)
    with process.lock:
        if f"{kind}:{index}" not in opened:
            modes.read_environment()
            backend = interrupts.long_step(_open_gpu if kind == "cuda" else _open_cpu, index)
            opened[f"{kind}:{index}"] = Device(Context(backend, _compiler))._context
            process.start_service(backend)
            watch_libraries()
        return opened[f"{kind}:{index}"]


def default_context() -> Context:
    return default or context_of(None)


def devices() -> list[Device]:
    """Every GPU, then `cpu:0`."""
    process.check_not_forked()
    return [*(device(f"cuda:{index}") for index in range(driver.gpu_count())), device("cpu")]


def by_uuid(uuid: str) -> Device:
    """Processes may number GPUs differently, so a device travels as its UUID."""
    process.check_not_forked()
    for known in list(opened.values()):
        if known.backend.uuid == uuid:
            return device(known.name)
    if uuid.startswith("CPU-"):
        return device(f"cpu:{uuid.removeprefix('CPU-')}")
    for index in range(driver.gpu_count()):
        if driver.gpu_uuid(index) == uuid:
            return device(f"cuda:{index}")
    raise DeviceError(f"this process cannot see {uuid}; check CUDA_VISIBLE_DEVICES")


def _open_cpu(index: int) -> Backend:
    from nkcore._backends.cpu import CpuBackend

    return CpuBackend(index)


def _open_gpu(index: int) -> Backend:
    count = driver.gpu_count()
    if index >= count:
        found = f"the driver reports {count} GPUs" if driver.library() else "no NVIDIA driver"
        raise DeviceError(f"there is no cuda:{index} ({found}); 'cpu' works on any machine")
    driver.require_toolchain()
    from nkcore._backends.cuda.backend import CudaBackend

    return CudaBackend(index)
