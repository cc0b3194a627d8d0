"""The inspector's entry point. It follows which thread runs, and which memory an address is in."""

from typing import Any

from nkcore._compiler import inspected, sites
from nkcore._compiler.cpu.inspection import order, sample, shadow
from nkcore._compiler.cpu.inspection.tables import (
    declared_at,
    give_up,
    has_room,
    region_at,
    resident_at,
    state_at,
    thread_at,
    turn_at,
)
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.protocol import WARP, Stop
from nkcore._compiler.cpu.raw import bytes_at, call, halves_at, words_at
from nkcore._compiler.inspected import (
    ATOMIC,
    EPOCH_AT,
    GLOBAL,
    KIND_MASK,
    LOCAL,
    PLACE_MASK,
    READ,
    SHARED,
    SITE_AT,
    SITE_MASK,
    SIZE_AT,
    THREAD_AT,
    Notice,
)

STAMP_AT = 28  # above any access that can be settled
_THREAD_BYTES, _RESIDENT_BYTES = inspected.THREAD.itemsize, inspected.RESIDENT.itemsize
_NO_ARRAY, _UNWRITTEN, _WRITTEN, _PADDING = range(4)
_MOST_PAUSES = 1 << 20  # after a failure, whose thread may have held a lock


@jit
def _fill(address: int, count: int, value: int) -> None:
    memory = bytes_at(address)
    for at in range(count):
        memory[at] = value


@jit
def _set_barrier_time(s: Any, time: int) -> None:
    resident_at(s.resident, 0).barrier_time = s.barrier_time = time
    s.stamp = time << STAMP_AT


@jit
def _take_turn(s: Any, block: int, memory: int, is_new: bool) -> None:
    slot, all_local = block * s.is_cooperative, s.threads * s.local_bytes
    s.block, s.locals, s.shared = block, memory, memory + all_local
    if not s.is_check or not has_room(s):
        return
    s.epoch = s.turn_time = s.epoch + 1
    turn = turn_at(s.turns, s.turn_count)
    turn.time, turn.block, s.turn_count = s.epoch, block, s.turn_count + 1
    s.resident = s.residents + slot * _RESIDENT_BYTES
    s.initialized = s.all_initialized + slot * (all_local + s.shared_bytes)
    s.shared_cells = s.all_shared_cells + 8 * slot * ((s.shared_bytes >> s.shared_shift) + 1)
    if is_new:
        _fill(s.thread_states + slot * s.threads * _THREAD_BYTES, s.threads * _THREAD_BYTES, 0)
        _fill(s.resident, _RESIDENT_BYTES, 0)
        _fill(s.initialized, all_local, _NO_ARRAY)
        _fill(s.initialized + all_local, s.shared_bytes, _UNWRITTEN)
        if not s.has_fences and not s.is_cooperative:  # No node can be reached any more.
            s.node_count = s.last_join = s.walk_root = 0
    _set_barrier_time(s, s.epoch if is_new else resident_at(s.resident, 0).barrier_time)


@jit
def _pass_barrier(s: Any, site: int, is_of_grid: bool) -> None:
    """The first thread to go on does it for all."""
    me, resident = thread_at(s.me, 0), resident_at(s.resident, 0)
    me.barriers, me.last_barrier, me.last_write = me.barriers + 1, site, 0
    if me.barriers > resident.barriers and has_room(s):
        resident.barriers, s.epoch = me.barriers, s.epoch + 1
        _set_barrier_time(s, s.epoch)
        resident.grid_barriers += is_of_grid
        if resident.grid_barriers > s.grid_barriers:
            s.grid_barriers, s.grid_time = resident.grid_barriers, s.epoch
        if s.has_fences:
            order.meet(s, order.EVERY_WARP, -1)


@jit
def _pass_syncwarp(s: Any, mask: int) -> None:
    me, own = thread_at(s.me, 0), s.thread % WARP
    if not me.is_let_through and has_room(s):
        s.epoch += 1
        order.meet(s, s.thread // WARP, mask | 1 << own)
        for lane in range(min(WARP, s.threads - s.thread + own)):
            thread_at(s.me, lane - own).is_let_through |= mask >> lane & 1
    me.is_let_through = 0


@jit
def _resume(s: Any, packed: int, block: int, memory: int) -> None:
    stop, s.thread = packed & 255, packed >> 8 & 1023
    if block != s.block:
        _take_turn(s, block, memory, stop == Stop.START)
    s.me = s.thread_states + (block * s.is_cooperative * s.threads + s.thread) * _THREAD_BYTES
    if stop == Stop.START:
        thread_at(s.me, 0).has_failed = 0
    elif stop == Stop.PAUSE:
        s.pauses += 1
        if s.pauses > s.most_pauses:
            words_at(s.report)[sites.STOP] = 1
    elif s.is_check and Stop.BARRIER <= stop <= Stop.GRID_BARRIER:
        _pass_barrier(s, packed >> 18 & SITE_MASK, stop == Stop.GRID_BARRIER)
    elif s.is_check and stop == Stop.SYNC_WARP:
        _pass_syncwarp(s, packed >> 32)


@jit
def _was_written(s: Any, offset: int, access: int, space: int, place: int) -> Any:
    marks, kind, is_missing = bytes_at(s.initialized + offset), access & KIND_MASK, False
    if access >> SIZE_AT == 4 and halves_at(s.initialized + offset)[0] == _WRITTEN * 0x01010101:
        return True
    for at in range(access >> SIZE_AT):
        # A copy of a record takes its padding along.
        is_missing |= marks[at] == _UNWRITTEN or (marks[at] == _PADDING and at == 0)
        if kind != READ and marks[at] != _NO_ARRAY:
            marks[at] = _WRITTEN
    if is_missing and (kind == READ or (kind >= ATOMIC and not access & inspected.READS_NOTHING)):
        record = s.epoch << EPOCH_AT | s.thread << THREAD_AT | access & PLACE_MASK
        shadow.find(s, inspected.UNINITIALIZED, space, place, record, 0)
    return not is_missing


@jit
def _finer(offset: int, size: int) -> Any:
    shift = 0
    while not (offset | size) >> shift & 1:
        shift += 1
    return shift


@jit
def _access(s: Any, address: int, access: int) -> None:
    size, offset, is_settled = access >> SIZE_AT, address - s.shared, True
    if s.error or not size:
        return
    s.accesses += 1
    region = region_at(s.regions, 0)
    if 0 <= address - s.memory < s.written_bytes:
        number, offset = 0, address - s.memory
        while offset >= region.end:
            number += 1
            region = region_at(s.regions, number)
        space, start, shift, cells = GLOBAL, region.start, region.shift, region.cells
        since = s.grid_time
    elif s.locals <= address < s.shared + s.shared_bytes:
        space, place = (
            (LOCAL, (address - s.locals) % s.local_bytes) if offset < 0 else (SHARED, offset)
        )
        is_settled = _was_written(s, address - s.locals, access, space, place)
        if space == LOCAL:
            return
        start, shift, cells, since = 0, s.shared_shift, s.shared_cells, s.barrier_time
    else:
        return
    if access & KIND_MASK != READ:
        thread_at(s.me, 0).last_write = access & PLACE_MASK
    if (offset | size) & (1 << shift) - 1:
        if space == GLOBAL:
            region.shift = _finer(offset, size)
        else:
            s.shared_shift = _finer(offset, size)
        give_up(s, inspected.NEEDS_FINER_CELLS)
        return
    for cell in range(offset - start >> shift, offset - start + size >> shift):
        place = start + (cell << shift)
        if space == GLOBAL and not shift:
            shadow.note_byte(s, cells, cell, access, space, place)
        else:
            is_settled &= shadow.note(s, cells + 8 * cell, access, since, space, place)
    if is_settled and space == SHARED and access & KIND_MASK == READ and access >> STAMP_AT == 0:
        words_at(s.settled)[offset] = s.stamp + access
    elif s.has_fences and access & KIND_MASK >= ATOMIC and has_room(s):
        order.atomic(s, address, access, space == GLOBAL)


@jit
def _declare(s: Any, address: int, nbytes: int, site: int) -> None:
    space, offset = SHARED, address - s.shared
    if not s.locals <= address <= s.shared + s.shared_bytes:
        give_up(s, inspected.LOCAL_IN_RECURSION * s.is_check)
        return
    if offset < 0:
        space, offset = LOCAL, (address - s.locals) % s.local_bytes
        marks = s.initialized + address - s.locals
        if s.is_check and not s.error and bytes_at(marks)[0] == _NO_ARRAY:
            _fill(marks, nbytes, _UNWRITTEN)
    for number in range(s.declared_count):
        known = declared_at(s.declared, number)
        if known.site == site and known.offset == offset:
            return
    new = declared_at(s.declared, s.declared_count)
    new.site, new.space, new.offset, s.declared_count = site, space, offset, s.declared_count + 1


@jit
def _mark_padding(s: Any, address: int, size: int, itemsize: int, nbytes: int) -> None:
    marks = bytes_at(s.initialized + address - s.locals)
    end = s.shared + s.shared_bytes - address
    if s.error or end < size or marks[0] == _PADDING:
        return
    for start in range(0, nbytes or end - size + 1, itemsize):  # Dynamic memory comes last.
        for at in range(start, start + size):
            if marks[at] == _UNWRITTEN:
                marks[at] = _PADDING


@jit
def _count_failure(s: Any, site: int, line: int) -> Any:
    """Returns the address of that site's report."""
    address = s.failures + 8 * inspected.FAILURE_WORDS * site
    words = words_at(address)
    if not words[inspected.FAILURE_COUNT]:
        words[inspected.FAILURE_LINE], words[inspected.FAILURE_ORDER] = line, s.failed_sites
        s.failed_sites += 1
        s.most_pauses = min(s.most_pauses, s.pauses + _MOST_PAUSES)
    words[inspected.FAILURE_COUNT] += 1
    return address


@jit
def _fail(s: Any, site: int, line: int) -> None:
    me = thread_at(s.me, 0)
    s.failure = 0 if me.has_failed else _count_failure(s, site, line)  # Its callers fail too.
    me.has_failed, me.last_write = 1, 0


@jit
def _find_skipped_barrier(s: Any, threads: int) -> None:
    """A thread may return before a barrier, but not go round it and end where the others do."""
    most = 0
    for thread in range(s.threads):
        most = max(most, thread_at(threads, thread).barriers)
    for thread in range(s.threads):
        early = thread_at(threads, thread)
        for other in range(s.threads if early.last_write and early.barriers < most else 0):
            late = thread_at(threads, other)
            if late.last_write == early.last_write and late.barriers > early.barriers:
                now, s.accesses = s.epoch << EPOCH_AT, s.accesses + 1
                skipping = now | thread << THREAD_AT | early.last_write
                waiting = now | other << THREAD_AT | late.last_barrier << SITE_AT
                shadow.find(s, inspected.SKIPPED_BARRIER, inspected.NOWHERE, 0, skipping, waiting)
                break


@jit
def _run(s: Any, kernel: int, command: int) -> None:
    report, block = words_at(s.report), 0
    at_once = s.block_count if s.is_cooperative else 1
    while s.blocks_run < s.block_count and s.events < s.most_events and not report[sites.STOP]:
        call((kernel, command, block, block + 1))
        site = report[sites.FAILED]
        if site:  # The scheduler has given the block up.
            words = words_at(_count_failure(s, site - 1, site - 1))
            for at in range(0 if words[sites.FAILED] else sites.OUTPUT):
                words[at] = report[at]
            report[sites.FAILED] = 0
        elif s.is_check and not report[sites.STOP]:
            for slot in range(at_once):
                s.block = block + slot
                _find_skipped_barrier(s, s.thread_states + slot * s.threads * _THREAD_BYTES)
        s.blocks_run += at_once
        block = (block + s.step) % s.block_count


@jit
def inspect(report: int, why: int, a: int, b: int, c: int, d: int) -> None:
    s = state_at(report, -1)
    if why == Notice.ACCESS:
        _access(s, a, b)
    elif why == Notice.RESUME:
        _resume(s, a, b, c)
    elif why == Notice.LOG:
        sample.log(s, a, b, c, d)
    elif why == Notice.DECLARE:
        _declare(s, a, b, c)
    elif why == Notice.FAIL:
        _fail(s, a, b)
    elif why == Notice.RUN:
        _run(s, a, b)
    elif why == Notice.RETURN:
        thread_at(s.me, 0).last_write = 0
    elif why == Notice.PADDING:
        _mark_padding(s, a, b, c, d)
    elif has_room(s):
        order.fence(s, a)
