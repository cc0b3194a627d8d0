"""The receiving side: peers' slabs, mapped once each, and our leases on parts of them."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from nkcore._backends import Slab
from nkcore._base import DeviceError, MiB, PeerError
from nkcore._memory.allocation import Allocation, AllocationRef, owned, slabs
from nkcore._memory.heap import release_slab
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._sharing import loans, server, transport
from nkcore._sharing.lender import MemoryId, known_memory
from nkcore._sharing.loans import Place
from nkcore._sharing.peers import Gone, Patience, Peer


@dataclass(eq=False)
class _Mapping:
    context: Context
    origin: Peer
    slab: Slab
    users: int = 0
    epoch: int = 0  # The origin's, while a lease still showed that it had the slab.


class Borrowed(Allocation):
    is_borrowed = True

    def __init__(self, mapping: _Mapping, place: Place, lease: int | None) -> None:
        slab = mapping.slab
        super().__init__(mapping.context, slab.kind, slab.ptr + place.offset, place.nbytes)
        self.shared_as = mapping.origin.address, place.number
        self._mapping, self._lease = mapping, lease
        mapping.users += 1
        owned[self] = None
        known_memory[self.shared_as] = self

    def count_as_live(self, live: bool) -> None:
        global _dropped_bytes
        _dropped_bytes += -self.nbytes if live else self.nbytes

    def free(self, stream: StreamState | None, position: int) -> None:
        global _dropped_bytes
        _dropped_bytes -= self.nbytes
        mapping = self._mapping
        mapping.users -= 1
        mapping.epoch = mapping.origin.slab_epoch()
        if self._lease is not None:
            mapping.origin.give_back(self._lease)


_mappings: dict[tuple[str, int], _Mapping] = {}
_dropped_bytes = 0  # borrowed, dropped, and last seen with work still to do


def give_back_finished() -> None:
    """Until it is back its sender must find new memory, which every receiver then has to map."""
    if process.dropped:
        process.collect(wait=False)
    if _dropped_bytes >= MiB:
        process.collect()


def held(identity: MemoryId) -> AllocationRef | None:
    """Another reference on memory that this process has already. The caller holds the lock."""
    allocation = known_memory.get(identity)
    return None if allocation is None or allocation.is_freed else AllocationRef.another(allocation)


def claim(origin: Peer, ticket: int, identity: MemoryId, context: Context) -> AllocationRef | None:
    """Turn the owner's ticket into a lease, if its slab is mapped. The caller holds the lock."""
    if origin.page is None or origin.holder is None:
        return None
    table, slot = origin.page.loans, ticket % loans.SLOTS
    place = table.place(slot)  # This is the ticket's, if the swap below succeeds.
    mapping = _mappings.get((origin.address, place.slab_key))
    if mapping is None or mapping.context is not context or place.number != identity[1]:
        return None
    if not table.swap(slot, ticket, origin.holder):
        return None
    return AllocationRef(Borrowed(mapping, place, slot))


def fetch(
    origin: Peer,
    sender: Peer | None,
    identity: MemoryId,
    context: Context,
    patience: Patience | None,
) -> AllocationRef:
    """Ask the owner for a lease, so that it outlives any process that passed the handle on."""
    source = origin
    try:
        reply, fds = origin.ask({"memory": identity}, patience)
    except Gone:  # Then nobody is left to reuse the memory, and a descriptor will do.
        if sender is None or sender is origin:
            raise
        source = sender
        reply, fds = sender.ask({"memory": identity}, patience)
    with contextlib.ExitStack() as undo:
        undo.callback(transport.close_all, fds)
        lease = undo.enter_context(contextlib.ExitStack())
        lease.callback(source.give_back, reply["loan"])
        if reply["device"] != context.backend.uuid:
            raise PeerError("this handle is malformed: it names another device than its memory's")
        place = Place(*reply["place"])
        with process.lock:
            if ref := held(identity):  # Another thread was quicker.
                return ref
            key = origin.address, place.slab_key
            if key not in _mappings:
                slab = context.backend.import_slab(reply["kind"], fds[0], reply["bytes"])
                fds.pop()
                slab.key = place.slab_key
                slabs.add(slab)
                _mappings[key] = _Mapping(context, origin, slab)
            if source is not origin:
                return AllocationRef(Borrowed(_mappings[key], place, None))
            lease.pop_all()
            return AllocationRef(Borrowed(_mappings[key], place, reply["loan"]))


@hooks.TICK.add
def _unmap_unwanted(keep_idle: bool = True) -> None:
    with process.lock:
        for key, mapping in list(_mappings.items()):
            backend = mapping.context.backend
            # An idle slab stays mapped for the next message, until its owner releases any slab.
            is_wanted = not mapping.origin.is_gone and mapping.origin.slab_epoch() == mapping.epoch
            if mapping.users or (is_wanted and keep_idle) or backend.failure is not None:
                continue
            if not (backend.release_blocks(mapping.slab.kind) and blockers.active()):
                release_slab(mapping.context, _mappings.pop(key).slab)


hooks.SHORT_OF_DESCRIPTORS.add(lambda: _unmap_unwanted(keep_idle=False))


def _is_work_finished() -> bool:
    """Others can see what we write to shared memory, so an exit must not cut that short."""
    for allocation in list(known_memory.values()):
        if not allocation.is_freed and allocation.context.backend.failure is None:
            with contextlib.suppress(DeviceError):
                for timeline, position in allocation.last_accesses().items():
                    if isinstance(timeline, StreamState) and not timeline.is_done(position):
                        return False
    return True


hooks.EXIT_FINISH.add(lambda: server.wait_at_exit(_is_work_finished))
