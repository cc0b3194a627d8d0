"""The life of one allocation: live while anything refers to it, then pending, then freed."""

from __future__ import annotations

import heapq
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from nkcore._backends import Slab
from nkcore._base import native
from nkcore._memory import journal
from nkcore._memory.address_map import AddressMap
from nkcore._memory.callers import CallSite, caller
from nkcore._runtime import hooks, process
from nkcore._runtime.blockers import Blocker
from nkcore._runtime.context import Context
from nkcore._runtime.history import History
from nkcore._runtime.segments import Span as Span
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline

VersionCounter = Callable[[], object]  # Tells autograd that a tensor was written.

UNUSED: History[Timeline] = History()  # It stays empty: `open_history` puts another in its place.

slabs: AddressMap[Slab] = AddressMap()  # Sharing goes by address, so it works through adaptors.
exported: AddressMap[Allocation] = AddressMap()  # To recognise our memory when it comes back.
owned: dict[Allocation, None] = {}  # All that this process has yet to free or give back.
pending: dict[Allocation, None] = {}
# The pending ones as a heap for each timeline that they wait for, so that a sweep asks once.
_waiting: defaultdict[Timeline, list[tuple[int, int, Allocation]]] = defaultdict(list)


class Allocation:
    """As it stands, memory that needs no freeing. Use it only under the lock."""

    # What every allocation reads is in slots: Python finds a class's default five times slower.
    __slots__ = (
        *("__dict__", "__weakref__", "context", "history", "in_flight", "is_freed", "is_logged"),
        *("kind", "lent", "nbytes", "ptr", "ready_after", "refs", "tensors"),
    )
    history: History[Timeline]
    tensors: dict[VersionCounter, Span] | None  # that PyTorch has been given
    lent: int  # handles in flight, and holders in other processes
    ready_after: tuple[StreamState, int] | None  # the block's last user
    in_flight: tuple[Timeline, int] | None  # unseen work that may still use it
    exports: dict[StreamState, int] | None = None  # other libraries' streams, each with a count
    in_graphs = 0  # other libraries' graphs, which they replay on their current streams
    peer_work: frozenset[Blocker] = frozenset()  # Unfinished, and the contents depend on it.
    buffer: weakref.ref[Any] | None = None
    shared_as: tuple[str, int] | None = None
    shared_place: tuple[int, int, int, int] | None = None
    access: dict[Context, tuple[int, bool]] | None = None  # `Buffer.allow_access` and its reverse
    site: CallSite | None = None
    library: str | None = None  # that allocated it from us
    is_internal = False
    is_foreign = False
    is_borrowed = False  # Another process made it.
    was_received = False
    frees_in_stream_order = False

    def __init__(self, context: Context, kind: str, ptr: int, nbytes: int) -> None:
        self.context, self.kind, self.ptr, self.nbytes = context, kind, ptr, nbytes
        self.history, self.refs, self.lent = UNUSED, 1, 0
        self.tensors = self.ready_after = self.in_flight = None
        self.is_logged = self.is_freed = False

    @property
    def is_on_host(self) -> bool:
        return self.kind != "device" or self.context.backend.is_host

    def log(self, action: str) -> None:
        made = f", made at {self.site}"
        journal.note(action, self.kind, self.context.name, self.ptr, self.nbytes, made)

    def announce(self) -> None:
        self.site = caller()
        for listener in tuple(journal.listeners):
            listener(self)
        if journal.is_enabled(journal.LEVEL):
            self.is_logged = True
            self.log("allocate")
            journal.flush()

    def open_history(self) -> History[Timeline]:
        if self.history is UNUSED:
            self.history = History()
        return self.history

    def unfinished(self, low: int, high: int, write: bool) -> dict[Timeline, int]:
        needs = self.history.conflicts(low, high, write)
        if self.ready_after is not None:
            stream, position = self.ready_after
            if position <= stream.done:
                self.ready_after = None
            else:
                needs[stream] = max(position, needs.get(stream, 0))
        return needs

    def last_accesses(self) -> dict[Timeline, int]:
        uses = self.unfinished(self.ptr, self.ptr + self.nbytes, write=True)
        if (owner := self.history.owner) is not None and owner in uses:
            uses = {owner: uses[owner]}
        if self.in_flight is not None and self.in_flight[1] > self.in_flight[0].done:
            timeline, position = self.in_flight
            uses[timeline] = max(position, uses.get(timeline, 0))
        return uses

    def counters_over(self, low: int, high: int) -> list[VersionCounter]:
        tensors = (self.tensors or {}).items()
        return [counter for counter, (start, end) in tensors if start < high and low < end]

    def count_write(self, span: Span) -> None:
        for counter in self.counters_over(*span):
            counter()

    def disown(self) -> None:
        """From now on its history alone does not say what an access must wait for."""
        self.open_history().owner = None

    def count_export(self, stream: StreamState, change: int) -> None:
        self.exports = exports = self.exports or {}
        exports[stream] = exports.get(stream, 0) + change
        stream.exports += change
        if change < 0:
            stream.context.release_stream(stream)
            if not exports[stream]:
                del exports[stream]
        else:
            stream.users += 1
            if not self.is_foreign and self.open_history().owner is not stream:
                self.disown()

    def add_peer_work(self, more: Iterable[Blocker]) -> None:
        self.peer_work = self.peer_work.union(more)
        self.disown()

    def forget_settled(self) -> None:
        self.peer_work = frozenset(one for one in self.peer_work if not one.is_settled())

    def revive(self) -> None:
        """Count one more reference. The memory may be pending, but must not have been freed."""
        if not self.refs:
            pending.pop(self, None)
            self.count_as_live(True)
        self.refs += 1

    def drop_ref(self) -> None:
        self.refs -= 1
        if not self.refs:
            self.count_as_live(False)
            self._free_or_wait()

    def end_loan(self) -> None:
        self.lent -= 1
        if not self.lent and self in pending:
            self._free_or_wait()

    def _free_or_wait(self) -> None:
        if self.try_free():
            return
        uses = {} if self.lent else self.last_accesses()
        # Asking a stream also finishes those that it waited for, so nothing may be left to wake it.
        if not uses and self.try_free():
            return
        pending[self] = None
        for timeline, position in uses.items():
            heapq.heappush(_waiting[timeline], (position, id(self), self))
        self.disown()  # Another thread may be about to queue work on a view that has just closed.

    def try_free(self) -> bool:
        if self.lent or self.context.backend.failure is not None:
            return False
        uses = self.last_accesses()
        if uses and not self._can_free_behind(uses):
            uses = {timeline: at for timeline, at in uses.items() if not timeline.is_done(at)}
            if uses and not self._can_free_behind(uses):
                return False
        self.is_freed, self.history = True, UNUSED
        exported.discard(self)
        owned.pop(self, None)
        pending.pop(self, None)
        if self.is_logged:
            self.log("free")
        stream: Any
        stream, position = uses.popitem() if uses else (None, 0)
        self.free(stream, position)
        return True

    def _can_free_behind(self, uses: dict[Timeline, int]) -> bool:
        stream = next(iter(uses))
        is_ours = isinstance(stream, StreamState) and stream.context is self.context
        return self.frees_in_stream_order and len(uses) == 1 and is_ours

    def count_as_live(self, live: bool) -> None:
        pass

    def free(self, stream: StreamState | None, position: int) -> None:
        """Only `stream`, if any, may still be using the memory."""


class ForeignAllocation(Allocation):
    """Another library's memory. `owner` is here so that it is let go outside the lock."""

    is_foreign = True

    def __init__(self, context: Context, kind: str, ptr: int, nbytes: int, owner: object) -> None:
        super().__init__(context, kind, ptr, nbytes)
        self.history = context.foreign_history
        self.owner = owner

    def try_free(self) -> bool:
        if self.owner is not None:
            process.discarded.append(self.owner)
            self.owner = None
        return True


class AllocationRef:
    """Arrays, buffers and exports refer to this; when the last of them goes, so does it."""

    __slots__ = ("allocation", "source")

    def __init__(self, allocation: Allocation, source: Any = None) -> None:
        self.allocation, self.source = allocation, source  # the other library's array, if any

    @classmethod
    def another(cls, allocation: Allocation) -> AllocationRef:
        allocation.revive()
        return cls(allocation)

    def __del__(self, _drop: Any = process.dropped.append) -> None:
        _drop(self.allocation.drop_ref)


def of_users() -> list[Allocation]:
    return [allocation for allocation in list(owned) if not allocation.is_internal]


@hooks.FREE.add
def _free_pending() -> None:
    for timeline, heap in list(_waiting.items()):
        while heap:
            position, _, allocation = heap[0]
            is_waiting = allocation in pending and allocation.context.backend.failure is None
            if is_waiting and not timeline.is_done(position):
                break
            heapq.heappop(heap)
            if is_waiting:
                allocation.try_free()
        if not heap:
            del _waiting[timeline]


native.leak((owned, pending, _waiting))
