"""The sending side: signals for pending work, and loans of the memory that peers hold.

An allocation is not reused while it has a loan. Call everything here under the lock.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from nkcore._backends import Slab, host_memory
from nkcore._base import DeviceError, OutOfMemoryError, PeerError
from nkcore._device import state_of
from nkcore._memory.allocation import Allocation, slabs
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.stream_state import StreamState
from nkcore._sharing import counters, loans
from nkcore._sharing.counters import Page

STALE = "this handle is stale: it was opened before or withdrawn, and its memory has been freed"
_COLLECT_EVERY = 32

MemoryId = tuple[str, int]  # the address of the process that made it, and its number there

# Everything that has an id: our own allocations once they are sent, and those we have received.
known_memory: weakref.WeakValueDictionary[MemoryId, Allocation] = weakref.WeakValueDictionary()
known_pages: weakref.WeakValueDictionary[str, Page] = weakref.WeakValueDictionary()


class Lender:
    def __init__(self, address: str) -> None:
        self.address = address
        slab = host_memory.create("pinned", counters.PAGE_BYTES)
        if slab is None:
            raise OutOfMemoryError("the host has no memory left for sharing")
        self._page = known_pages[address] = Page(slab)
        self.table = self._page.loans
        self._numbers = itertools.count(loans.FIRST_HOLDER)
        self._loans: dict[int, tuple[Allocation | None, Sequence[Page]]] = {}
        self._free_slots: list[int] = []
        self._collect_at = _COLLECT_EVERY
        self._slots: dict[StreamState, int] = {}
        self.streams: dict[int, StreamState] = {}
        self._signalled: dict[StreamState, int] = {}

    def signal(self, stream: StreamState, position: int, exact: bool) -> tuple[int, int] | None:
        """Have a counter tell when the stream gets to `position`; return its slot and that value.

        Unless `exact`, it may take in later work, though never a later latch or wait. `None` means
        that the stream is there already.
        """
        # The counter must not be written from inside a graph that another library is capturing.
        if stream is stream.context.default_stream:
            is_ours = not (process.is_own_thread() or stream.is_capturing())
        else:
            is_ours = not stream.is_exposed
        if is_ours and position == stream.position:
            # A stream that was busy at a send moments ago is not worth a driver call to ask again.
            if position <= stream.done or (stream not in self._signalled and stream.is_idle()):
                return None
        elif stream.is_done(position):
            return None
        is_before_a_wait = position <= stream.last_wait_at
        if not is_ours or is_before_a_wait or (exact and position != stream.position):
            relay = stream.context.owner.stream()
            state_of(relay).wait_for(stream, position)
            stream = state_of(relay)
        elif (latest := self._signalled.get(stream, 0)) >= position:
            return self._slots[stream], latest
        if stream not in self._slots:
            if len(self._slots) + 1 == counters.WORDS:
                raise PeerError(f"work pending on more than {len(self._slots)} streams was sent")
            self._slots[stream] = len(self._slots) + 1
            self.streams[self._slots[stream]] = stream
        slot, value = self._slots[stream], stream.advance()
        stream.backend.write_counter(stream.handle, self._page.address(slot, stream.context), value)
        self._signalled[stream] = value
        if blockers.listed:
            blockers.count(stream)
        return slot, value

    def identify(self, allocation: Allocation) -> MemoryId:
        if allocation.shared_as is None:
            slab_of(allocation).on_release = self._announce_release
            allocation.shared_as = self.address, next(self._numbers)
            known_memory[allocation.shared_as] = allocation
        return allocation.shared_as

    def _announce_release(self) -> None:
        self._page.words[counters.SLAB_EPOCH] += 1

    def new_holder(self) -> int:
        return next(self._numbers)

    def issue_ticket(self, allocation: Allocation | None, pages: Sequence[Page]) -> int:
        slot = self._lend(allocation, pages)
        ticket = self.table.states[slot] = loans.make_ticket(next(self._numbers), slot)
        return ticket

    def grant_lease(self, allocation: Allocation, holder: int) -> int:
        slot = self._lend(allocation, ())
        self.table.states[slot] = holder
        return slot

    def _lend(self, allocation: Allocation | None, pages: Sequence[Page]) -> int:
        if len(self._loans) >= self._collect_at:
            self.collect()
        slot = self._free_slots.pop() if self._free_slots else len(self._loans)
        if slot == loans.SLOTS:
            raise PeerError(
                f"{loans.SLOTS:,} arrays and events of this process are held by others or on their "
                "way there; send fewer, larger arrays"
            )
        self._loans[slot] = allocation, pages
        if allocation is not None:
            allocation.lent += 1
            self.table.set_place(slot, allocation.shared_place or place_of(allocation))
        return slot

    @property
    def _end(self) -> int:
        return len(self._loans) + len(self._free_slots)

    def collect(self, holder: int = loans.RETURNED) -> None:
        """End the loans that were returned, or those of a holder that has died."""
        if self._loans:
            for slot in self.table.find(holder, self._end):
                self.table.states[slot] = loans.FREE
                allocation, _ = self._loans.pop(slot)
                self._free_slots.append(slot)
                if allocation is not None:
                    allocation.end_loan()
        self._collect_at = min(2 * len(self._loans) + _COLLECT_EVERY, loans.SLOTS)

    def check_signals(self) -> None:
        """After a fault our streams will never write their counters, so break them."""
        for stream, value in list(self._signalled.items()):
            slot = self._slots[stream]
            try:
                if self._page.words[slot] >= value or stream.is_done(value):
                    del self._signalled[stream]
            except DeviceError:
                self._page.words[slot] |= counters.BROKEN
                del self._signalled[stream]

    def is_delivered(self) -> bool:
        self.check_signals()
        return not self._signalled and not self.table.has_tickets(self._end)


def slab_of(allocation: Allocation) -> Slab:
    slab = slabs.covering(allocation.ptr, allocation.ptr + allocation.nbytes)
    if slab is not None and slab.fd is None:
        process.spare_descriptors()
    if (
        allocation.is_foreign
        or slab is None
        or allocation.context.backend.export_slab(slab) is None
    ):
        raise TypeError(
            "only memory from a device or pinned nkcore Pool can be shared; send a .copy(), but "
            "note that a copy does not follow its source. Under WSL2, no pinned memory can be."
        )
    return slab


def place_of(allocation: Allocation) -> tuple[int, int, int, int]:
    assert allocation.shared_as is not None
    slab = slab_of(allocation)
    place = slab.key, allocation.ptr - slab.ptr, allocation.nbytes, allocation.shared_as[1]
    allocation.shared_place = place
    return place


current: Lender | None = None


@hooks.TAKE_BACK.add
def _collect() -> None:
    if current is not None:
        current.collect()
