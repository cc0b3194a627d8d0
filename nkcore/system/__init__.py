"""Events that the NVIDIA driver reports through NVML. They need no CUDA context."""

from nkcore.system._record import EventRecord
from nkcore.system._sets import DeviceEvents, SystemEvents

__all__ = ["DeviceEvents", "EventRecord", "SystemEvents"]
