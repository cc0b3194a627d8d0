"""For each piece of memory, the accesses that a later one could still race with.

A cell is zero, or one record, or minus the number of an entry. Entries with the same kind and site
are peers, the newest first, and `next` leads to those of another. Without fences, two peers that
no barrier can separate from a third stand for it, so a cell stays small. With fences all are kept.

A cell for one byte of global memory has 48 bits, or a check would take nine times the array. Its
record leaves out the bits that none of the kernel's sites needs.
"""

from typing import Any

from numba import types

from nkcore._compiler import inspected
from nkcore._compiler.cpu.inspection.order import (
    block_of,
    is_in_block,
    is_ordered,
    thread_of,
    was_observed,
)
from nkcore._compiler.cpu.inspection.tables import (
    byte_cell_at,
    entry_at,
    finding_at,
    has_room,
    thread_at,
)
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.protocol import WARP
from nkcore._compiler.cpu.raw import words_at
from nkcore._compiler.inspected import (
    ATOMIC,
    EPOCH_AT,
    KIND_MASK,
    PLACE_MASK,
    READ,
    THREAD_AT,
    WRITE,
    WRITE_AND_OLD_READ,
    WRITE_AND_READ,
)

_EARLIER_BLOCKS = -1
_BYTE_CELL_BITS = 8 * inspected.BYTE_CELL.itemsize - 1  # and a sign


@jit
def find(s: Any, kind: int, space: int, offset: int, record: int, other: int) -> None:
    key = (kind << THREAD_AT | record & PLACE_MASK) << THREAD_AT | other & PLACE_MASK
    number = 0
    while number < s.finding_count and finding_at(s.findings, number).key != key:
        number += 1
    found = finding_at(s.findings, number)
    if number == s.finding_count:
        s.finding_count += 1
        found.key, found.space, found.offset = key, space, offset
        found.block, found.record = s.block, record
        found.other_block, found.other_record = block_of(s, other or record), other
    if not is_in_block(s, other or record):
        found.reach = inspected.IN_GRID
    elif thread_of(other or record) // WARP != s.thread // WARP:
        found.reach = max(found.reach, inspected.IN_BLOCK)
    found.count += found.last_access != s.accesses
    found.last_access = s.accesses


@jit
def _new_entry(s: Any, record: int, peer: int) -> Any:
    number = s.free_entry
    if number:
        s.free_entry = entry_at(s.entries, number).next
    else:
        number = s.entry_count = s.entry_count + 1
    entry = entry_at(s.entries, number)
    entry.record, entry.next, entry.peer = record, 0, peer
    return number


@jit
def _drop(s: Any, number: int) -> Any:
    """Returns its peer."""
    entry = entry_at(s.entries, number)
    entry.record, entry.next, s.free_entry = 0, s.free_entry, number
    return types.int64(entry.peer)


@jit
def _merged(s: Any, old: int, record: int) -> Any:
    """One write that stands for both, if they are plain accesses of one thread; else zero."""
    was, kind, epoch = old & KIND_MASK, record & KIND_MASK, old >> EPOCH_AT
    if thread_of(old) != s.thread or max(was, kind) >= ATOMIC or max(was, kind) == READ:
        return 0
    if kind == READ:
        return old | WRITE_AND_READ if epoch == s.epoch else 0
    if epoch == s.epoch:
        was = WRITE_AND_READ if was == READ else was
    elif epoch < s.barrier_time and is_in_block(s, old):
        was = WRITE if was == WRITE else WRITE_AND_OLD_READ
    else:
        return 0
    return record - kind + max(was, kind)


@jit
def _race(s: Any, number: int, access: int, record: int, space: int, offset: int) -> Any:
    """Whether it races with one of these peers."""
    kind, was = access & KIND_MASK, entry_at(s.entries, number).record & KIND_MASK
    if kind == was and (kind == READ or kind >= ATOMIC):
        return False
    address = s.memory if space == inspected.GLOBAL else s.shared
    address += offset & -1 << max(was - ATOMIC, 0)
    while number:
        other = entry_at(s.entries, number).record
        if not (is_ordered(s, other, True) or (was >= ATOMIC and was_observed(s, other, address))):
            break
        number = entry_at(s.entries, number).peer
    if not number:
        return False
    has_not_read = was == WRITE or (was == WRITE_AND_OLD_READ and is_in_block(s, other))
    is_harmless = kind == WRITE and has_not_read and access & inspected.CHANGED_NOTHING != 0
    find(s, inspected.SAME_VALUE if is_harmless else inspected.RACE, space, offset, record, other)
    return True


@jit
def _party(s: Any, record: int) -> Any:
    """The most threads that could be ordered with a later access while the others are not."""
    if not is_in_block(s, record):
        return -1 - block_of(s, record) if s.is_cooperative else _EARLIER_BLOCKS
    return thread_of(record) // WARP if s.has_syncwarp else thread_of(record)


@jit
def _add_peer(s: Any, peers: int, record: int) -> Any:
    """Returns the first of them, and whether they now stand for any more of their kind."""
    first = last = _new_entry(s, record, peers)
    party, parties = _party(s, record), 0
    own = party
    while peers:
        old = entry_at(s.entries, peers).record
        # A lock's last atomic may be long ago, and one that is kept is seldom looked at again.
        if is_ordered(s, old, not s.has_fences or old & KIND_MASK < ATOMIC):
            peers = entry_at(s.entries, last).peer = _drop(s, peers)
            continue
        if s.has_fences:
            break
        if parties == 0 or _party(s, old) != party:
            party, parties = _party(s, old), parties + 1
        last, peers = peers, types.int64(entry_at(s.entries, peers).peer)
    is_spare = parties > 1 or (party == _EARLIER_BLOCKS and not s.is_cooperative)
    return _drop(s, first) if is_spare else first, is_spare or party != own


@jit
def _repeats(s: Any, me: Any, record: int) -> Any:
    """A thread that polls renews its own entry, which fences would otherwise keep for ever."""
    entry, last = entry_at(s.entries, me.last_entry), me.last_record
    if entry.record != last or (last ^ record) & PLACE_MASK or last >> EPOCH_AT < s.barrier_time:
        return False
    entry.record = me.last_record = record
    return True


@jit
def _note_among(
    s: Any, at: int, cell: int, access: int, since: int, space: int, offset: int
) -> Any:
    me = thread_at(s.me, 0)
    given = record = s.epoch << EPOCH_AT | s.thread << THREAD_AT | access & PLACE_MASK
    number = -cell if cell < 0 else _new_entry(s, cell, 0)
    kept, has_raced = 0, False
    while number:
        entry = entry_at(s.entries, number)
        following = types.int64(entry.next)
        if entry.record >> EPOCH_AT < since:
            while number:
                number = _drop(s, number)
        else:
            has_raced |= _race(s, number, access, given, space, offset)
            merged = 0 if entry.peer else _merged(s, entry.record, record)
            if merged:
                record = merged
                _drop(s, number)
            else:
                entry.next, kept = kept, number
        number = following
    if s.has_fences and me.last_cell == at and record == given and _repeats(s, me, record):
        return -kept, False
    peers, before = kept, 0
    while peers and (entry_at(s.entries, peers).record ^ record) & PLACE_MASK:
        before, peers = peers, types.int64(entry_at(s.entries, peers).next)
    if peers and before:
        entry_at(s.entries, before).next = entry_at(s.entries, peers).next
    elif peers:
        kept = entry_at(s.entries, peers).next
    first, is_settled = _add_peer(s, peers, record)
    entry = entry_at(s.entries, first)
    entry.next, cell = kept, -first
    me.last_cell, me.last_entry, me.last_record = at, first, record
    if not kept and not entry.peer:
        cell = entry.record
        _drop(s, first)
    return cell, is_settled and not has_raced


@jit
def _noted(s: Any, at: int, old: int, access: int, since: int, space: int, offset: int) -> Any:
    """What the cell becomes, and whether it is settled."""
    record = s.epoch << EPOCH_AT | s.thread << THREAD_AT | access & PLACE_MASK
    if old >= 0:
        alone = record if old >> EPOCH_AT < since or old == record else _merged(s, old, record)
        if alone:
            thread_at(s.me, 0).last_cell = 0
            return alone, False
    return _note_among(s, at, old, access, since, space, offset) if has_room(s) else (old, False)


@jit
def note(s: Any, at: int, access: int, since: int, space: int, offset: int) -> Any:
    """Check an access against a cell, and add it. Those before `since` no longer matter.

    Returns whether more of its kind from this block would tell nothing new until the next barrier.
    """
    cell = words_at(at)
    cell[0], is_settled = _noted(s, at, cell[0], access, since, space, offset)
    return is_settled


@jit
def note_byte(s: Any, cells: int, number: int, access: int, space: int, offset: int) -> None:
    cell, bits = byte_cell_at(cells + 8, number), words_at(cells)[0]
    old = types.int64(cell.high) << 32 | types.int64(cell.low)
    if old > 0:
        old = old >> bits << THREAD_AT | old & (1 << bits) - 1
    new = _noted(s, cells + number, old, access, s.grid_time, space, offset)[0]
    if new > 0:
        packed = new >> THREAD_AT << bits | new & PLACE_MASK
        if packed >> _BYTE_CELL_BITS:  # Its epoch is too late to fit.
            packed = -_new_entry(s, new, 0) if has_room(s) else 0
        new = packed
    cell.low, cell.high = new, new >> 32
