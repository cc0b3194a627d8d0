"""Order between processes: a page of counters that one process's streams write and others await.

A driver IPC event whose exporter is killed never completes. A counter can be written by anybody,
so a survivor marks it broken, which frees every stream that waits for it.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any

from nkcore._backends import Slab, host_memory
from nkcore._base import Deadline, PeerError
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.blockers import Blocker
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline
from nkcore._sharing import loans

WORDS = 8192
_COUNTER_BYTES = 8 * WORDS
PAGE_BYTES = _COUNTER_BYTES + loans.TABLE_BYTES
SLAB_EPOCH = 0  # This word changes whenever the page's owner releases a shared slab.
BROKEN = 1 << 62  # Above every position, and the bits below it keep the last true one.


class Page:
    """The memory that one process shows its peers: its counters, then its loans."""

    def __init__(self, slab: Slab) -> None:
        self.slab = slab
        self.words = (ctypes.c_uint64 * WORDS).from_address(slab.ptr)
        self._devices: dict[Context, int] = {}  # with where each sees the page
        self.loans = loans.Table(slab.ptr + _COUNTER_BYTES)

    def address(self, slot: int, context: Context) -> int:
        if context not in self._devices:
            self._devices[context] = context.backend.expose_host_memory(
                self.slab.ptr, _COUNTER_BYTES
            )
        return self._devices[context] + 8 * slot

    def __del__(self, _drop: Any = process.dropped.append, _bind: Any = functools.partial) -> None:
        _drop(_bind(_unused_pages.append, (self.slab, self._devices)))


_unused_pages: list[tuple[Slab, dict[Context, int]]] = []


@hooks.TRIM.add
def _release_pages() -> None:
    while _unused_pages and not blockers.active():  # Unregistering would block behind a blocker.
        slab, devices = _unused_pages.pop()
        for context in devices:
            if context.backend.failure is None:
                context.backend.hide_host_memory(slab.ptr)
        host_memory.release(slab)


class Counter(Timeline):
    """Another process's stream, as far as its counter tells."""

    def __init__(self, origin: str, slot: int, page: Page | None) -> None:
        self.origin, self.slot, self.page = origin, slot, page
        self.is_broken = page is None
        self._blockers: weakref.WeakValueDictionary[tuple[Context, int], PeerBlocker]
        self._blockers = weakref.WeakValueDictionary()

    def is_done(self, position: int) -> bool:
        if position > self.done and (page := self.page) is not None:
            value = page.words[self.slot]
            self.done = max(self.done, value & ~BROKEN)
            self.is_broken |= value >= BROKEN
        return position <= self.done or self.is_broken

    def is_reached(self, position: int) -> bool:
        """Whether it is done, and not merely broken."""
        return position <= self.done or (self.is_done(position) and position <= self.done)

    def synchronize(self, position: int, deadline: Deadline) -> None:
        if not self.is_done(position):
            deadline.poll(lambda: self.is_done(position))

    def enqueue_wait(self, stream: StreamState, position: int) -> None:
        if self.is_done(position):
            return
        assert self.page is not None
        stream.record_before_wait()
        address = self.page.address(self.slot, stream.context)
        stream.backend.wait_counter(stream.handle, address, position)
        stream.depend_on({self: position})
        stream.advance()
        stream.keep(self.page, _COUNTER_BYTES)
        blockers.add(self.blocker(stream.context, position))

    def blocker(self, context: Context, position: int) -> PeerBlocker:
        return self._blockers.setdefault((context, position), PeerBlocker(context, self, position))

    def break_off(self) -> None:
        """Its process has gone, so nothing else writes the counter. This needs no lock."""
        if (page := self.page) is not None:
            page.words[self.slot] |= BROKEN

    def abandon(self) -> None:
        self.break_off()
        self.is_done(BROKEN)
        self.page = None


class PeerBlocker(Blocker):
    """Work in another process that something here depends on."""

    timeline: Counter
    _was_reported = False

    def is_active(self) -> bool:
        return not self.timeline.is_done(self.position)

    def is_settled(self) -> bool:
        return self.timeline.is_reached(self.position)

    def is_spent(self) -> bool:
        return self._was_reported or self.is_settled()

    def check(self) -> None:
        if self.position > self.timeline.done and not self.is_active() and not self.is_settled():
            self._was_reported = True
            raise PeerError(
                "this depends on work in another process, which exited or faulted before the work "
                "had finished; the contents cannot be trusted"
            )
