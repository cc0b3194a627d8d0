"""A stand-in for NVML whose events a test writes."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import Self

from nkcore._base import DeviceError, as_int
from nkcore._device import Device
from nkcore.system import _poller, _source
from nkcore.system._record import DEVICE_KINDS, SYSTEM_KINDS, EventRecord, Kinds, choose_kinds
from nkcore.system._sets import uuid_of

_MADE_UP_UUID = "GPU-00000000-0000-0000-0000-000000000000"


class ScriptedSource:
    """Inside `with`, new `DeviceEvents` and `SystemEvents` listen to this and not to NVML.

    `devices` are the GPUs that it pretends to have, as UUIDs or `Device`s (the CPU device will
    do); they also answer to `"cuda:0"`, `"cuda:1"` and so on. The default is one made-up GPU.
    `kinds` are the device events that they support.

    Each method returns once its effect has reached every open set, so tests need no sleeps. As
    with NVML, a set that is opened later does not see earlier events.
    """

    def __init__(self, *devices: Device | str, kinds: Kinds = None) -> None:
        uuids = [device.uuid if isinstance(device, Device) else device for device in devices]
        for device, uuid in zip(devices, uuids, strict=True):
            if not (isinstance(device, Device) or str(uuid).startswith("GPU-")):
                raise ValueError(f"expected a Device or a UUID 'GPU-...', not {device!r}")
        supported = choose_kinds(kinds, DEVICE_KINDS, "NVML")
        self._driver = ScriptedDriver(uuids or [_MADE_UP_UUID], supported)

    def __enter__(self) -> Self:
        _source.stand_ins.append(self._driver)
        return self

    def __exit__(self, *exception: object) -> None:
        _source.stand_ins.remove(self._driver)

    def emit(
        self,
        kind: str,
        data: int = 0,
        *,
        device: Device | str | None = None,
        gpu_instance_id: int | None = None,
        compute_instance_id: int | None = None,
    ) -> None:
        """Raise a device event, or `"bind"` or `"unbind"`. `device` defaults to the first."""
        uuid, driver = self._uuid(device), self._driver
        choose_kinds([kind], [*driver.kinds, *SYSTEM_KINDS], "this source")
        bus_id = f"00000000:{driver.gpus.index(uuid) + 1:02X}:00.0"
        whose = None if kind in SYSTEM_KINDS else uuid
        instances = gpu_instance_id, compute_instance_id
        event = EventRecord(kind, as_int(data, "data"), time.time(), bus_id, whose, *instances)
        driver.post(event, [whose])

    def fail(self, message: str = "a scripted NVML failure") -> None:
        """Make one native call of every open set fail: its next wait raises `DeviceError`."""
        self._driver.post(DeviceError(message), [None, *self._driver.gpus])

    def lose(self, device: Device | str | None = None) -> None:
        """Make a GPU fall off the bus, for good."""
        uuid = self._uuid(device)
        self._driver.post(_source.gpu_lost(uuid), [uuid])

    def _uuid(self, device: Device | str | None) -> str:
        gpus = self._driver.gpus
        uuid = gpus[0] if device is None else uuid_of(device, self._driver)
        if uuid not in gpus:
            raise ValueError(f"this source has no {uuid}; it has {', '.join(gpus)}")
        return uuid


class ScriptedDriver:
    """The side that event sets see."""

    def __init__(self, gpus: list[str], kinds: Sequence[str]) -> None:
        self.gpus, self.kinds = gpus, kinds
        self.lost: set[str | None] = set()
        self.sets: list[ScriptedSet] = []
        self._posting = threading.Lock()

    def post(self, entry: EventRecord | DeviceError, whose: Collection[str | None]) -> None:
        # One post at a time, so that a round finds one entry in a set and cannot stop short of it.
        with self._posting:
            for native in list(self.sets):
                is_wanted = isinstance(entry, DeviceError) or entry.kind in native.kinds
                if native.uuid in whose and is_wanted and native.uuid not in self.lost:
                    native.ready.append(entry)
            if isinstance(entry, _source.GpuLost):
                self.lost.update(whose)
            _poller.catch_up()

    def uuids(self) -> list[str]:
        return list(self.gpus)

    def uuid_of_cuda_device(self, index: int) -> str:
        if index >= len(self.gpus):
            raise DeviceError(f"there is no cuda:{index}; the script has {len(self.gpus)} GPUs")
        return self.gpus[index]

    def supported_kinds(self, uuid: str) -> list[str]:
        if uuid not in self.gpus:
            raise _source.unknown_gpu(uuid, self.gpus)
        if uuid in self.lost:
            raise DeviceError(*_source.gpu_lost(uuid).args)
        return list(self.kinds)

    def open_device(self, uuid: str, kinds: Collection[str]) -> ScriptedSet:
        return ScriptedSet(self, uuid, kinds)

    def open_system(self) -> ScriptedSet:
        return ScriptedSet(self, None, SYSTEM_KINDS)


class ScriptedSet:
    def __init__(self, driver: ScriptedDriver, uuid: str | None, kinds: Collection[str]) -> None:
        self._driver, self.uuid, self.kinds = driver, uuid, kinds
        self.ready: deque[EventRecord | DeviceError] = deque()
        driver.sets.append(self)

    def read(self) -> list[EventRecord]:
        if not self.ready:
            return []
        if isinstance(entry := self.ready.popleft(), DeviceError):
            raise entry
        return [entry]

    def free(self) -> None:
        self._driver.sets.remove(self)
