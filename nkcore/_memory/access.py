"""Which devices may use which memory.

Pools decide for their slabs and buffers for themselves; the later decision stands. A revoked slab
stays mapped for the peer, so that work which is already queued cannot fault.
"""

import itertools
import weakref

from nkcore._backends import Slab
from nkcore._base import DeviceError
from nkcore._memory.allocation import Allocation, slabs
from nkcore._runtime.context import Context

Decision = tuple[int, bool]  # when it was made, and whether access is allowed

_NEVER_ALLOWED = 0, False
_clock = itertools.count(1)
_used_by_peers: weakref.WeakSet[Allocation] = weakref.WeakSet()


def decide(owner: Context, kind: str, peer: Context, allowed: bool) -> Decision | None:
    """Check a request; `None` if there is nothing to change. The caller holds the lock."""
    if peer.kind != owner.kind:
        if not allowed:
            return None
        raise ValueError(
            f"{peer.name} cannot use memory on {owner.name}; move data between them with nk.copy"
        )
    if peer is owner or kind != "device":
        if allowed:
            return None
        raise ValueError(f"{peer.name} can always use {kind} memory on {owner.name}")
    if not allowed:
        for allocation in _used_by_peers:
            allocation.disown()  # Its owner's launches check nothing else.
    elif not owner.backend.has_peer(peer.index):
        raise DeviceError(
            f"{peer.name} has no direct path to memory on {owner.name}; nk.copy works without one"
        )
    return next(_clock), allowed


def map_for(owner: Context, slab: Slab, peer: Context) -> None:
    if peer not in slab.access:
        owner.backend.map_for_peer(slab, peer.index)
        slab.access[peer] = _NEVER_ALLOWED


def set_for_allocation(allocation: Allocation, peer: Context, allowed: bool) -> None:
    decision = decide(allocation.context, allocation.kind, peer, allowed)
    if decision is None or not allocation.nbytes:
        return
    slab = _slab_of(allocation)
    if slab is None:
        raise TypeError("only memory from an nkcore Pool can be opened to a peer; use a .copy()")
    if allowed:
        map_for(allocation.context, slab, peer)
    allocation.access = {**(allocation.access or {}), peer: decision}


def can_use(context: Context, allocation: Allocation) -> bool:
    """The caller holds the lock."""
    if context is allocation.context:
        return True
    if context.kind != allocation.context.kind:
        return False
    if allocation.kind != "device" or not allocation.nbytes:
        return True
    slab = _slab_of(allocation)
    if slab is None:
        return False
    _used_by_peers.add(allocation)
    own = (allocation.access or {}).get(context, _NEVER_ALLOWED)
    return max(own, slab.access.get(context, _NEVER_ALLOWED))[1]


def _slab_of(allocation: Allocation) -> Slab | None:
    if allocation.is_foreign:
        return None
    return slabs.covering(allocation.ptr, allocation.ptr + allocation.nbytes)
