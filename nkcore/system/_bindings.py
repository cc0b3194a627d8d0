"""The few NVML calls that events need, with one spelling for both of NVIDIA's packages."""

import importlib
from typing import Any

from nkcore._base import DeviceError

_SYSTEM_BATCH = 16


class CudaBindings:
    module = "cuda.bindings.nvml"

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self.timeout = nvml.TimeoutError
        self.lost = nvml.GpuIsLostError
        self.not_found = (nvml.NotFoundError, nvml.InvalidArgumentError)
        self.not_supported = nvml.NotSupportedError
        self.init, self.shutdown = nvml.init_v2, nvml.shutdown
        self.count = nvml.device_get_count_v2
        self.by_index = nvml.device_get_handle_by_index_v2
        self.by_uuid = nvml.device_get_handle_by_uuid
        self.uuid = nvml.device_get_uuid
        self.supported = nvml.device_get_supported_event_types
        self.create, self.free = nvml.event_set_create, nvml.event_set_free
        self.register = nvml.device_register_events

    def pci_bus_id(self, device: Any) -> str:
        return str(self._nvml.device_get_pci_info_v3(device).bus_id)

    def read(self, handle: Any) -> tuple[int, int, int, int]:
        event = self._nvml.event_set_wait_v2(handle, 0)
        return event.event_type, event.event_data, event.gpu_instance_id, event.compute_instance_id

    def create_system(self) -> Any:
        return self._nvml.system_event_set_create()

    def register_system(self, mask: int, handle: Any) -> None:
        self._nvml.system_register_events(mask, handle)

    def read_system(self, handle: Any) -> list[tuple[int, int]]:
        # cuda-bindings 13.3 raises, and loses the events, if they do not fill the buffer. With room
        # for one, that happens only when there is none, which the driver reports as a success.
        try:
            events = self._nvml.system_event_set_wait(handle, 0, 1)
        except ValueError as error:
            if "resize" not in str(error):
                raise
            return []
        return [(events[i].event_type, events[i].gpu_id) for i in range(len(events))]

    def free_system(self, handle: Any) -> None:
        self._nvml.system_event_set_free(handle)


class NvidiaMlPy:
    module = "pynvml"

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self.timeout = nvml.NVMLError_Timeout
        self.lost = nvml.NVMLError_GpuIsLost
        self.not_found = (nvml.NVMLError_NotFound, nvml.NVMLError_InvalidArgument)
        self.not_supported = nvml.NVMLError_NotSupported
        self.init, self.shutdown = nvml.nvmlInit, nvml.nvmlShutdown
        self.count = nvml.nvmlDeviceGetCount
        self.by_index = nvml.nvmlDeviceGetHandleByIndex
        self.by_uuid = nvml.nvmlDeviceGetHandleByUUID
        self.uuid = nvml.nvmlDeviceGetUUID
        self.supported = nvml.nvmlDeviceGetSupportedEventTypes
        self.create, self.free = nvml.nvmlEventSetCreate, nvml.nvmlEventSetFree
        self.register = nvml.nvmlDeviceRegisterEvents

    def pci_bus_id(self, device: Any) -> str:
        bus_id = self._nvml.nvmlDeviceGetPciInfo(device).busId
        return bus_id.decode() if isinstance(bus_id, bytes) else str(bus_id)

    def read(self, handle: Any) -> tuple[int, int, int, int]:
        event = self._nvml.nvmlEventSetWait_v2(handle, 0)
        return event.eventType, event.eventData, event.gpuInstanceId, event.computeInstanceId

    def create_system(self) -> Any:
        nvml = self._nvml
        if not hasattr(nvml, "nvmlSystemEventSetCreate"):
            raise DeviceError(
                "this nvidia-ml-py has no system events; run `pip install -U nvidia-ml-py`"
            )
        return nvml.nvmlSystemEventSetCreate(nvml.nvmlSystemEventSetCreateRequest_v1)

    def register_system(self, mask: int, handle: Any) -> None:
        nvml = self._nvml
        nvml.nvmlSystemRegisterEvents(nvml.nvmlSystemRegisterEventRequest_v1, mask, handle)

    def read_system(self, handle: Any) -> list[tuple[int, int]]:
        nvml = self._nvml
        room = (nvml.c_nvmlSystemEventData_v1_t * _SYSTEM_BATCH)()
        version = nvml.nvmlSystemEventSetWaitRequest_v1
        events = nvml.nvmlSystemEventSetWait(version, handle, 0, room, _SYSTEM_BATCH)
        return [(event["eventType"], event["gpuId"]) for event in events]

    def free_system(self, handle: Any) -> None:
        self._nvml.nvmlSystemEventSetFree(self._nvml.nvmlSystemEventSetFreeRequest_v1, handle)


Binding = CudaBindings | NvidiaMlPy


def load() -> Binding:
    for binding in (CudaBindings, NvidiaMlPy):
        try:
            return binding(importlib.import_module(binding.module))
        except (ImportError, AttributeError):  # Absent, or too old to have these calls.
            continue
    raise DeviceError(
        "NVML events need an NVIDIA driver and its Python bindings; run `pip install "
        "nvidia-ml-py`, or test without a GPU through nk.testing.ScriptedSource"
    )
