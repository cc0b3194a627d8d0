"""The seam between event sets and NVML, which a scripted source can stand in for."""

from collections.abc import Collection, Sequence
from typing import Protocol

from nkcore._base import DeviceError
from nkcore.system._record import EventRecord


class GpuLost(DeviceError):
    """The set will never deliver again. Users get a plain `DeviceError`."""


class NativeSet(Protocol):
    """Only the polling thread calls these."""

    def read(self) -> Sequence[EventRecord]:
        """Some of the events that are ready, without waiting; none only if there are none."""

    def free(self) -> None: ...


class Source(Protocol):
    """Every failure is a `DeviceError`."""

    def uuids(self) -> list[str]: ...
    def uuid_of_cuda_device(self, index: int) -> str: ...
    def supported_kinds(self, uuid: str) -> list[str]: ...
    def open_device(self, uuid: str, kinds: Collection[str]) -> NativeSet: ...
    def open_system(self) -> NativeSet: ...


stand_ins: list[Source] = []


def current() -> Source:
    if innermost := stand_ins[-1:]:
        return innermost[0]
    from nkcore.system import _nvml

    return _nvml.source()


def unknown_gpu(uuid: str, known: Sequence[str]) -> DeviceError:
    what = "the CPU device has no NVML events" if uuid.startswith("CPU-") else f"no GPU is {uuid}"
    return DeviceError(f"{what}; the GPUs are: {', '.join(known) or 'none'}")


def gpu_lost(uuid: str) -> GpuLost:
    return GpuLost(
        f"{uuid} is lost: it has fallen off the bus or cannot be reached. Look for an Xid in the "
        "kernel's log, then reset the GPU or restart the machine."
    )
