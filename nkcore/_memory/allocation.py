"""The life of one allocation: live while it is anchored, then pending, then freed."""

from __future__ import annotations

import weakref
from typing import Any

from nkcore import _native, _runtime
from nkcore._backends import Slab
from nkcore._device import Device
from nkcore._history import History
from nkcore._holds import Hold
from nkcore._lane import Lane, Timeline
from nkcore._memory import journal
from nkcore._memory.address_map import AddressMap
from nkcore._memory.sites import Site

slabs: AddressMap[Slab] = AddressMap()  # Sharing goes by address, so it works through adaptors.
exported: AddressMap[Allocation] = AddressMap()  # To recognise our memory when it comes back.
owned: dict[Allocation, None] = {}  # All that this process has yet to free or give back.
pending: dict[Allocation, None] = {}


class Allocation:
    """As it stands, memory that needs no freeing. Use it only under the lock."""

    anchors = 1
    lent = 0  # handles in flight, and holders in other processes
    history: History[Timeline] | None = None
    birth: tuple[Lane, int] | None = None  # the previous tenant's last use
    exports: dict[Lane, int] | None = None  # other libraries' streams, each with a count
    suspects: frozenset[Hold] = frozenset()  # peers' unfinished work that the contents depend on
    buffer: weakref.ref[Any] | None = None
    shared_as: tuple[str, int] | None = None
    shared_place: tuple[int, int, int, int] | None = None
    access: dict[Device, tuple[int, bool]] | None = None  # `Buffer.allow_access` and its reverse
    site: Site | None = None
    library: str | None = None  # that allocated it from us
    is_logged = False
    is_freed = False
    is_foreign = False
    is_borrowed = False  # Another process made it.
    was_received = False
    frees_in_stream_order = False

    def __init__(self, device: Device, kind: str, ptr: int, nbytes: int) -> None:
        self.device, self.kind, self.ptr, self.nbytes = device, kind, ptr, nbytes

    @property
    def is_on_host(self) -> bool:
        return self.kind != "device" or self.device._backend.is_host

    @property
    def is_internal(self) -> bool:
        return False

    def log(self, action: str) -> None:
        made = f", made at {self.site}"
        journal.note(action, self.kind, self.device.name, self.ptr, self.nbytes, made)

    def open_history(self) -> History[Timeline]:
        if self.history is None:
            self.history = History()
        return self.history

    def unfinished(self, low: int, high: int, write: bool) -> dict[Timeline, int]:
        needs = {} if self.history is None else self.history.conflicts(low, high, write)
        if self.birth is not None:
            lane, position = self.birth
            if position <= lane.done:
                self.birth = None
            else:
                needs[lane] = max(position, needs.get(lane, 0))
        return needs

    def last_uses(self) -> dict[Timeline, int]:
        return self.unfinished(self.ptr, self.ptr + self.nbytes, write=True)

    def forget_settled(self) -> None:
        self.suspects = frozenset(hold for hold in self.suspects if not hold.is_settled())

    def revive(self) -> None:
        """Count one more anchor. The memory may be pending, but must not have been freed."""
        if not self.anchors:
            pending.pop(self, None)
            self.count_as_live(True)
        self.anchors += 1

    def drop_anchor(self) -> None:
        self.anchors -= 1
        if not self.anchors:
            self.count_as_live(False)
            if not self.try_free():
                pending[self] = None

    def try_free(self) -> bool:
        if self.lent or self.device._backend.failure is not None:
            return False
        uses = self.last_uses()
        if uses and not self._can_free_behind(uses):
            uses = {timeline: at for timeline, at in uses.items() if not timeline.is_done(at)}
            if uses and not self._can_free_behind(uses):
                return False
        self.is_freed = True
        if self.history is not None:
            self.history.revoke_shortcuts()
        exported.discard(self)
        owned.pop(self, None)
        if self.is_logged:
            self.log("free")
        lane: Any
        lane, position = uses.popitem() if uses else (None, 0)
        self.free(lane, position)
        return True

    def _can_free_behind(self, uses: dict[Timeline, int]) -> bool:
        lane = next(iter(uses))
        is_one_lane = len(uses) == 1 and isinstance(lane, Lane) and lane.device is self.device
        return self.frees_in_stream_order and is_one_lane

    def count_as_live(self, live: bool) -> None:
        pass

    def free(self, lane: Lane | None, position: int) -> None:
        """Only `lane`, if any, may still be using the memory."""


class ForeignAllocation(Allocation):
    """Another library's memory. Each lane that uses it keeps `owner` alive."""

    is_foreign = True

    def __init__(self, device: Device, kind: str, ptr: int, nbytes: int, owner: object) -> None:
        super().__init__(device, kind, ptr, nbytes)
        self.history = device._foreign_history
        self.owner = owner

    def try_free(self) -> bool:
        _runtime.discarded.append(self.owner)
        self.owner = None
        return True


class Anchor:
    """Arrays, buffers and exports refer to this; when the last of them goes, so does it."""

    __slots__ = ("allocation",)
    source: Any = None  # The other library's array, in a subclass.

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

    @classmethod
    def another(cls, allocation: Allocation) -> Anchor:
        allocation.revive()
        return cls(allocation)

    def __del__(self, _drop: Any = _runtime.dropped.append) -> None:
        _drop(self.allocation.drop_anchor)


def of_users() -> list[Allocation]:
    return [allocation for allocation in list(owned) if not allocation.is_internal]


def _free_pending() -> None:
    for allocation in list(pending):
        if allocation.try_free():
            del pending[allocation]


_runtime.collectors.append(_free_pending)
_native.leak((owned, pending))
