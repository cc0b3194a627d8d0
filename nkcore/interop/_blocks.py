"""A block that another library allocated from nkcore."""

import functools
from collections.abc import Callable
from typing import Any

from nkcore._device import MemoryResource, allocate
from nkcore._memory.allocation import Allocation, exported
from nkcore._runtime import process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState


def memory_on(context: Context, chosen: MemoryResource | None) -> MemoryResource:
    return chosen if chosen is not None and chosen.device is context.owner else context.memory


class LibraryBlock:
    """The library's pointer holds this. `note_last_use` is called, under the lock, once it goes."""

    __slots__ = ("_note_last_use", "ptr", "ref")

    def __init__(
        self,
        library: str,
        memory: MemoryResource,
        nbytes: int,
        stream: StreamState,
        note_last_use: Callable[[Allocation], None],
    ) -> None:
        self.ref = allocate(memory, nbytes, stream)
        allocation = self.ref.allocation
        self.ptr, allocation.library = allocation.ptr, library
        with process.lock:
            allocation.open_history()
            exported.add(allocation)
            allocation.revive()  # In a cycle the reference may be finalized before this is.
            self._note_last_use = note_last_use

    def __del__(self, _drop: Any = process.dropped.append, _bind: Any = functools.partial) -> None:
        if note := getattr(self, "_note_last_use", None):
            _drop(_bind(self._release, note, self.ref.allocation))

    @staticmethod
    def _release(note_last_use: Callable[[Allocation], None], allocation: Allocation) -> None:
        note_last_use(allocation)
        allocation.drop_ref()
