"""`DeviceEvents` and `SystemEvents`."""

from __future__ import annotations

import math
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NoReturn

from nkcore._base import ClosedError, Closing, DeviceError, as_int, closed
from nkcore._device import Device
from nkcore.system import _poller, _source
from nkcore.system._mailbox import Mailbox
from nkcore.system._record import SYSTEM_KINDS, EventRecord, Kinds, choose_kinds
from nkcore.system._source import NativeSet, Source

_NAME = re.compile(r"(cuda|cpu)(?::([0-9]{1,4}))?")


class EventSet(Closing):
    """Events from the moment it is made, each for one waiter, first come first served."""

    def __init__(
        self,
        kinds: tuple[str, ...],
        mailbox: Mailbox,
        open_set: Callable[[], NativeSet],
        share_as: Source | None = None,
    ) -> None:
        self._kinds, self._mailbox = kinds, mailbox
        _poller.subscribe(mailbox, open_set, share_as)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds that it listens for."""
        return self._kinds

    def wait(self, timeout: float | None = None) -> EventRecord:
        """Block until the next event. A timeout or Ctrl-C leaves that event for the next wait.

        Raises:
            TimeoutError: None came within `timeout` seconds.
            DeviceError: NVML failed, which is raised once, or the GPU is lost, which is for good.
            ClosedError: The set is closed, or was closed meanwhile.
        """
        return self._mailbox.wait(timeout)

    async def wait_async(self, timeout: float | None = None) -> EventRecord:
        """Like `wait`, but suspends the task. Cancelling leaves the event for the next wait."""
        return await self._mailbox.wait_async(timeout)

    def take(self, limit: int | None = None) -> list[EventRecord]:
        """The events that have already arrived, in order, without waiting.

        It stops short of an error, which the next call raises. It does not jump the queue, so it
        gives nothing while others are waiting on this set.
        """
        if limit is not None and as_int(limit, "limit") < 0:
            raise ValueError(f"limit must be zero or more, not {limit}")
        return self._mailbox.take(math.inf if limit is None else limit)

    def __iter__(self) -> Iterator[EventRecord]:
        """Events as they come. Closing the set ends the loop."""
        self._check_open()
        return self

    def __next__(self) -> EventRecord:
        try:
            return self.wait()
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[EventRecord]:
        """Events as they come. Closing the set ends the loop."""
        self._check_open()
        return self

    async def __anext__(self) -> EventRecord:
        try:
            return await self.wait_async()
        except ClosedError:
            raise StopAsyncIteration from None

    def _check_open(self) -> None:
        if self.closed:
            raise closed(type(self).__name__)

    @property
    def closed(self) -> bool:
        return self._mailbox.is_closed

    def close(self) -> None:
        """Wake every waiter with `ClosedError`, and give up unread events. It does not block."""
        self._mailbox.close()

    def __del__(self) -> None:
        if hasattr(self, "_mailbox"):
            self._mailbox.is_closed = True

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied; open another")


class DeviceEvents(EventSet):
    """NVML's events for one GPU: Xid, ECC, clock, power state and the rest.

    `device` is a `Device`, a name such as `"cuda:1"`, or a UUID. The default is the GPU that
    `NKCORE_DEVICE` names, else `cuda:0`. `kinds` is a name or several; the default is all that the
    GPU supports.

    Raises:
        ValueError: A kind is unknown or unsupported.
        DeviceError: There is no NVML, or no such GPU.
    """

    def __init__(self, device: Device | str | None = None, kinds: Kinds = None) -> None:
        source = _source.current()
        self._uuid = uuid = uuid_of(device, source)
        if not (supported := source.supported_kinds(uuid)):
            raise DeviceError(f"NVML supports no events for {uuid}")
        chosen = choose_kinds(kinds, supported, uuid)
        super().__init__(chosen, Mailbox("DeviceEvents"), lambda: source.open_device(uuid, chosen))

    @property
    def device_uuid(self) -> str:
        return self._uuid

    def __repr__(self) -> str:
        return f"<nkcore.system.DeviceEvents of {self._uuid}{', closed' * self.closed}>"


class SystemEvents(EventSet):
    """The driver binding to a GPU (`"bind"`) or letting it go (`"unbind"`).

    Any number can be open, and each sees every event of its kinds.

    Raises:
        ValueError: A kind is unknown.
        DeviceError: There is no NVML, or it is too old to have system events.
    """

    def __init__(self, kinds: Kinds = None) -> None:
        chosen = choose_kinds(kinds, SYSTEM_KINDS, "the system")
        source = _source.current()
        mailbox = Mailbox("SystemEvents", ignored=SYSTEM_KINDS.keys() - chosen)
        super().__init__(chosen, mailbox, source.open_system, share_as=source)

    def __repr__(self) -> str:
        return f"<nkcore.system.SystemEvents{', closed' * self.closed}>"


def uuid_of(device: Device | str | None, source: Source) -> str:
    """NVML numbers GPUs differently from CUDA. `nk.device` is avoided, as it makes a context."""
    if isinstance(device, Device):
        return device.uuid
    if device is None:
        default = os.environ.get("NKCORE_DEVICE", "")
        device = default if default.startswith("cuda") else "cuda"
    if not isinstance(device, str):
        raise TypeError(f"a device is a Device, a name such as 'cuda:0' or a UUID, not {device!r}")
    if device.startswith("GPU-"):
        return device
    if (match := _NAME.fullmatch(device)) is None:
        raise ValueError(f"{device!r} does not name a GPU; use 'cuda:1', or a UUID 'GPU-...'")
    index = int(match[2] or 0)
    return source.uuid_of_cuda_device(index) if match[1] == "cuda" else f"CPU-{index}"
