"""The real source of events. Each set holds one count on NVML's initialisation."""

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Any

from nkcore._backends.cuda import driver
from nkcore._base import DeviceError
from nkcore.system import _bindings
from nkcore.system._bindings import Binding
from nkcore.system._record import DEVICE_KINDS, SYSTEM_KINDS, EventRecord
from nkcore.system._source import NativeSet, gpu_lost, unknown_gpu

_NO_INSTANCE = 0xFFFFFFFF
_DEVICE_NAMES = {bit: kind for kind, bit in DEVICE_KINDS.items()}
_SYSTEM_NAMES = {bit: kind for kind, bit in SYSTEM_KINDS.items()}


def _translate(nvml: Binding, error: Exception, doing: str, uuid: str | None) -> DeviceError:
    if uuid is not None and isinstance(error, nvml.lost):
        return gpu_lost(uuid)
    return DeviceError(f"NVML could not {doing}{f' of {uuid}' if uuid else ''}: {error}")


class _DeviceSet:
    def __init__(
        self, nvml: Binding, handle: Any, uuid: str, bus_id: str | None, undo: contextlib.ExitStack
    ) -> None:
        self._nvml, self._handle, self._uuid, self._bus_id = nvml, handle, uuid, bus_id
        self._undo = undo

    def read(self) -> list[EventRecord]:
        try:
            bit, data, *instances = self._nvml.read(self._handle)
        except self._nvml.timeout:
            return []
        except Exception as error:
            raise _translate(self._nvml, error, "read the events", self._uuid) from None
        gpu, compute = (None if number == _NO_INSTANCE else int(number) for number in instances)
        kind = _DEVICE_NAMES.get(bit, hex(bit))
        return [EventRecord(kind, int(data), time.time(), self._bus_id, self._uuid, gpu, compute)]

    def free(self) -> None:
        self._undo.close()


class _SystemSet:
    def __init__(self, nvml: Binding, handle: Any, undo: contextlib.ExitStack) -> None:
        self._nvml, self._handle, self._undo = nvml, handle, undo

    def read(self) -> list[EventRecord]:
        try:
            events = self._nvml.read_system(self._handle)
        except self._nvml.timeout:
            return []
        except Exception as error:
            raise _translate(self._nvml, error, "read system events", None) from None
        return [
            EventRecord(_SYSTEM_NAMES.get(bit, hex(bit)), 0, time.time(), _bus_id_of(gpu_id))
            for bit, gpu_id in events
        ]

    def free(self) -> None:
        self._undo.close()


def _bus_id_of(gpu_id: int) -> str:
    return f"{gpu_id >> 16:08X}:{gpu_id >> 8 & 0xFF:02X}:{gpu_id & 0xFF:02X}.0"


class NvmlSource:
    def __init__(self, nvml: Binding) -> None:
        self._nvml = nvml

    @contextlib.contextmanager
    def _started(self, doing: str, uuid: str | None = None) -> Iterator[contextlib.ExitStack]:
        """NVML is initialised until the stack unwinds: on leaving, unless the block takes it."""
        try:
            self._nvml.init()
        except Exception as error:
            raise DeviceError(
                f"NVML did not start: {str(error).rstrip('.')}. It comes with the NVIDIA driver, "
                "so check `nvidia-smi`, or test without a GPU through nk.testing.ScriptedSource."
            ) from None
        try:
            with contextlib.ExitStack() as undo:
                undo.callback(self._nvml.shutdown)
                yield undo
        except DeviceError:
            raise
        except Exception as error:
            raise DeviceError(*_translate(self._nvml, error, doing, uuid).args) from None

    def uuids(self) -> list[str]:
        nvml = self._nvml
        with self._started("list the GPUs"):
            return [nvml.uuid(nvml.by_index(index)) for index in range(nvml.count())]

    def uuid_of_cuda_device(self, index: int) -> str:
        if index < driver.gpu_count():
            return driver.gpu_uuid(index)
        raise DeviceError(
            f"there is no cuda:{index}; a GPU that CUDA does not see can be named by its UUID, "
            f"and NVML has: {', '.join(self.uuids()) or 'none'}"
        )

    def _find(self, uuid: str) -> Any:
        try:
            return self._nvml.by_uuid(uuid)
        except self._nvml.not_found:
            raise unknown_gpu(uuid, self.uuids()) from None

    def supported_kinds(self, uuid: str) -> list[str]:
        with self._started("list the kinds of events", uuid):
            mask = self._nvml.supported(self._find(uuid))
        return [kind for kind, bit in DEVICE_KINDS.items() if mask & bit]

    def open_device(self, uuid: str, kinds: Collection[str]) -> NativeSet:
        nvml = self._nvml
        with self._started("register for the events", uuid) as undo:
            device, bus_id = self._find(uuid), None
            with contextlib.suppress(nvml.not_supported):
                bus_id = nvml.pci_bus_id(device)
            handle = nvml.create()
            undo.callback(nvml.free, handle)
            nvml.register(device, sum(DEVICE_KINDS[kind] for kind in kinds), handle)
            return _DeviceSet(nvml, handle, uuid, bus_id, undo.pop_all())

    def open_system(self) -> NativeSet:
        nvml = self._nvml
        with self._started("register for system events, which older drivers lack") as undo:
            handle = nvml.create_system()
            undo.callback(nvml.free_system, handle)
            nvml.register_system(sum(SYSTEM_KINDS.values()), handle)
            return _SystemSet(nvml, handle, undo.pop_all())


_sources: list[NvmlSource] = []


def source() -> NvmlSource:
    """Always the same one, even to racing threads: its system registration is the process's."""
    if not _sources:
        _sources.append(NvmlSource(_bindings.load()))
    return _sources[0]
