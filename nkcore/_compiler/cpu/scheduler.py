"""Runs the regions of one block's threads, and does what they stopped for."""

from typing import Any, NamedTuple

from numba import types

from nkcore._compiler import sites
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.protocol import (
    DONE,
    GEOMETRY_AT,
    KIND,
    MIXED,
    REGION,
    ROW,
    SITE,
    WARP,
    Stop,
)
from nkcore._compiler.cpu.raw import call_region, claim, halves_at, words_at


class ThreadBlock(NamedTuple):
    command: int
    x: int
    y: int
    z: int
    shared: int
    frames: int
    locals: int
    threads: int
    table: Any
    states: Any
    masks: Any
    lanes: Any
    ready: Any
    values: Any
    results: Any


@jit
def run_region(b: ThreadBlock, state: int, first: int, last: int, iteration: int) -> Any:
    region = b.table[ROW * state + REGION]
    return call_region(
        (region, b.command, b.x, b.y, b.z, b.shared, b.frames, b.locals, first, last, iteration)
    )


@jit
def _state(b: ThreadBlock, thread: int) -> Any:
    return types.int64(b.states[thread])


@jit
def _kind(b: ThreadBlock, thread: int) -> Any:
    return b.table[ROW * _state(b, thread) + KIND]


@jit
def _site(b: ThreadBlock, thread: int) -> Any:
    return b.table[ROW * _state(b, thread) + SITE]


@jit
def _common_state(b: ThreadBlock) -> Any:
    differences = 0
    for thread in range(b.threads):
        differences |= b.states[thread] ^ b.states[0]
    return MIXED if differences else _state(b, 0)


@jit
def _run_ready(b: ThreadBlock, iteration: int) -> None:
    """Run the threads that are marked, neighbours in the same state together."""
    first = 0
    while first < b.threads:
        last = first + 1
        if b.ready[first]:
            while last < b.threads and b.ready[last] and b.states[last] == b.states[first]:
                last += 1
            run_region(b, _state(b, first), first, last, iteration)
        first = last


@jit
def finish_loop(b: ThreadBlock, state: int, iteration: int) -> Any:
    """Take the threads that are in a grid-stride loop to its end; return the block's state."""
    common = _common_state(b)
    while common == state:
        common = run_region(b, state, 0, b.threads, iteration)
        iteration += 1
    while common == MIXED:
        remaining = 0
        for thread in range(b.threads):
            b.ready[thread] = b.states[thread] == state
            remaining += b.ready[thread]
        if not remaining:
            break
        _run_ready(b, iteration)
        iteration += 1
    return _common_state(b)


@jit
def _partners(b: ThreadBlock, thread: int, live: int) -> Any:
    """The lanes that a thread waits for. Those that have returned count as having arrived."""
    return (types.int64(b.masks[thread]) | 1 << thread % WARP) & live


@jit
def _live_lanes(b: ThreadBlock, base: int) -> Any:
    live = 0
    for lane in range(min(WARP, b.threads - base)):
        live |= (b.states[base + lane] != DONE) << lane
    return live


@jit
def _absent_partner(b: ThreadBlock, thread: int, live: int) -> Any:
    base, group = thread - thread % WARP, _partners(b, thread, live)
    for lane in range(WARP):
        other = base + lane
        if group >> lane & 1 and (
            _kind(b, other) != _kind(b, thread) or _partners(b, other, live) != group
        ):
            return other
    return -1


@jit
def _shuffled(b: ThreadBlock, kind: int, base: int, lane: int, group: int) -> Any:
    source = types.int64(b.lanes[base + lane]) % WARP
    if kind == Stop.SHUFFLE_UP:
        source = lane - source
    elif kind == Stop.SHUFFLE_DOWN:
        source = lane + source
    elif kind == Stop.SHUFFLE_XOR:
        source = lane ^ source
    if not 0 <= source < WARP:
        source = lane
    return b.values[base + source] if group >> source & 1 else 0


@jit
def _lanes_holding(b: ThreadBlock, base: int, group: int, value: int) -> Any:
    found = 0
    for lane in range(WARP):
        found |= (b.values[base + lane] == value) << lane
    return found & group


@jit
def _exchange(b: ThreadBlock, kind: int, base: int, group: int) -> None:
    result = ballot = group & ~_lanes_holding(b, base, group, 0)
    if kind == Stop.ALL:
        result = ballot == group
    elif kind == Stop.ANY:
        result = ballot != 0
    elif kind == Stop.EQUAL:
        result = (ballot == 0) | (ballot == group)
    elif kind == Stop.ACTIVE_MASK:
        result = group
    for lane in range(WARP):
        if group >> lane & 1:
            if Stop.SHUFFLE <= kind <= Stop.SHUFFLE_XOR:
                result = _shuffled(b, kind, base, lane, group)
            elif kind >= Stop.MATCH_ANY:
                result = _lanes_holding(b, base, group, b.values[base + lane])
                if kind == Stop.MATCH_ALL and result != group:
                    result = 0
            b.results[base + lane] = result
            b.ready[base + lane] = 1


@jit
def _release_warp(b: ThreadBlock, base: int) -> Any:
    live, released, earliest = _live_lanes(b, base), False, 0
    end = min(base + WARP, b.threads)
    for thread in range(base, end):
        if b.ready[thread]:
            continue
        kind = _kind(b, thread)
        if kind >= Stop.SYNC_WARP and _absent_partner(b, thread, live) < 0:
            _exchange(b, kind, base, _partners(b, thread, live))
            released = True
        elif kind == Stop.ACTIVE_MASK and not 0 < earliest < _state(b, thread):
            earliest = _state(b, thread)
    if released or not earliest:
        return released
    # Only now, and the earliest in the code first, so that lanes which can still catch up do.
    group = 0
    for thread in range(base, end):
        group |= (_state(b, thread) == earliest) << (thread - base)
    _exchange(b, types.int64(Stop.ACTIVE_MASK.value), base, group)
    return True


@jit
def _fail(b: ThreadBlock, report: int, thread: int, other: int) -> None:
    if not claim((report, _site(b, thread))):
        return
    words, sizes = words_at(report), halves_at(b.command + GEOMETRY_AT)
    words[sites.BLOCK], words[sites.BLOCK + 1], words[sites.BLOCK + 2] = b.x, b.y, b.z
    words[sites.VALUES] = _site(b, other)
    for axis in range(3):
        extent = types.int64(sizes[3 + axis])
        words[sites.THREAD + axis], words[sites.VALUES + 1 + axis] = thread % extent, other % extent
        thread, other = thread // extent, other // extent


@jit
def _release_barrier(b: ThreadBlock, report: int) -> Any:
    """No thread can go on by itself or with its warp, so all must be at one barrier."""
    leader, other, live, count = -1, -1, 0, 0
    for thread in range(b.threads):
        if b.states[thread] == DONE:
            continue
        if _kind(b, thread) >= Stop.SYNC_WARP:
            leader = thread
            other = _absent_partner(b, thread, _live_lanes(b, thread - thread % WARP))
            break
        if leader < 0:
            leader = thread
        elif other < 0 and _site(b, thread) != _site(b, leader):
            other = thread
        live += 1
        count += b.values[thread] != 0
    if other >= 0:
        _fail(b, report, leader, other)
        return False
    if _kind(b, leader) == Stop.BARRIER_AND:
        count = count == live
    elif _kind(b, leader) == Stop.BARRIER_OR:
        count = count != 0
    for thread in range(b.threads):
        b.results[thread] = count
        b.ready[thread] = b.states[thread] != DONE
    return True


@jit
def _step(b: ThreadBlock, report: int) -> Any:
    """Move some threads on; return false if none ever can."""
    kinds = 0
    for thread in range(b.threads):
        kind = _kind(b, thread)
        if kind == Stop.LOOP:
            finish_loop(b, _state(b, thread), 0)
            return True
        kinds |= 1 << kind
        b.ready[thread] = (kind == Stop.REJOIN) | (kind == Stop.PAUSE)
    released = kinds & (1 << Stop.REJOIN.value | 1 << Stop.PAUSE.value) != 0
    if kinds >> Stop.ACTIVE_MASK.value and not kinds >> Stop.REJOIN.value & 1:
        for base in range(0, b.threads, WARP):
            released |= _release_warp(b, base)
    if not (released or _release_barrier(b, report)):
        return False
    _run_ready(b, 0)
    return True


@jit
def advance(b: ThreadBlock, common: int, report: int) -> Any:
    """Run until every thread is at the top of one grid-stride loop, or DONE; return that state."""
    while common != DONE:
        kind = Stop.DONE.value if common == MIXED else b.table[ROW * common + KIND]
        if kind == Stop.LOOP:
            break
        if Stop.START <= kind <= Stop.BARRIER:
            common = run_region(b, common, 0, b.threads, 0)
        else:
            common = _common_state(b) if _step(b, report) else DONE
    return common


@jit
def grid_waiter(b: ThreadBlock) -> Any:
    """The first live thread if all are at one barrier of the whole grid, and otherwise -1."""
    leader = -1
    for thread in range(b.threads):
        if b.states[thread] != DONE:
            leader = thread if leader < 0 else leader
            if _kind(b, thread) != Stop.GRID_BARRIER or _site(b, thread) != _site(b, leader):
                return -1
    return leader


@jit
def take_turn(b: ThreadBlock, common: int, report: int) -> Any:
    """Run until the block is DONE, waits for the grid, or has polled; return its state."""
    has_polled = False
    while common != DONE and not has_polled:
        kind = Stop.DONE.value if common == MIXED else b.table[ROW * common + KIND]
        if Stop.START <= kind <= Stop.BARRIER and kind != Stop.LOOP:
            common, has_polled = run_region(b, common, 0, b.threads, 0), kind == Stop.PAUSE
        elif grid_waiter(b) >= 0:
            break
        else:
            for thread in range(b.threads):
                has_polled |= _kind(b, thread) == Stop.PAUSE
            common = _common_state(b) if _step(b, report) else DONE
    return common


@jit
def leave_grid_barrier(b: ThreadBlock) -> Any:
    for thread in range(b.threads):
        b.ready[thread] = b.states[thread] != DONE
    _run_ready(b, 0)
    return _common_state(b)


@jit
def report_missing(b: ThreadBlock, report: int, site: int) -> None:
    """Names the block's first thread."""
    if claim((report, site)):
        words = words_at(report)
        words[sites.BLOCK], words[sites.BLOCK + 1], words[sites.BLOCK + 2] = b.x, b.y, b.z
        words[sites.THREAD] = words[sites.THREAD + 1] = words[sites.THREAD + 2] = 0
