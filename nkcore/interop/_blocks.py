"""A block that another library allocated from nkcore."""

import functools
from collections.abc import Callable
from typing import Any

from nkcore import _runtime
from nkcore._device import Device
from nkcore._lane import Lane
from nkcore._memory.allocation import Allocation, exported
from nkcore._memory.resource import MemoryResource, allocate


def memory_on(device: Device, chosen: MemoryResource | None) -> MemoryResource:
    return chosen if chosen is not None and chosen.device is device else device._memory


class LibraryBlock:
    """The library's pointer holds this. `note_last_use` is called, under the lock, once it goes."""

    __slots__ = ("_note_last_use", "anchor", "ptr")

    def __init__(
        self,
        library: str,
        memory: MemoryResource,
        nbytes: int,
        lane: Lane,
        note_last_use: Callable[[Allocation], None],
    ) -> None:
        self.anchor = allocate(memory, nbytes, lane)
        allocation = self.anchor.allocation
        self.ptr, allocation.library = allocation.ptr, library
        with _runtime.lock:
            allocation.open_history()
            exported.add(allocation)
            allocation.revive()  # In a cycle the anchor may be finalized before this is.
            self._note_last_use = note_last_use

    def __del__(self, _drop: Any = _runtime.dropped.append, _bind: Any = functools.partial) -> None:
        if note := getattr(self, "_note_last_use", None):
            _drop(_bind(self._release, note, self.anchor.allocation))

    @staticmethod
    def _release(note_last_use: Callable[[Allocation], None], allocation: Allocation) -> None:
        note_last_use(allocation)
        allocation.drop_anchor()
