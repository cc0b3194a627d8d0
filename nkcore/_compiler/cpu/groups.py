"""Runs a core's share of a grid's blocks through the scheduler.

Neighbouring blocks go round a grid-stride loop together. One small block alone would use a few
cache lines of a new page at each turn, and spend most of its time on translating addresses.

A cooperative grid is a single group, on one core: nothing could promise it several at once.

Numba compiles this once, to an object that all kernels with regions import.
"""

from typing import Any, NamedTuple

from numba import types

from nkcore._base import MiB
from nkcore._compiler.cpu import protocol
from nkcore._compiler.cpu.memory import MAX_ALIGNMENT
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.protocol import DONE, GEOMETRY_AT, ROW, SITE, START
from nkcore._compiler.cpu.raw import claim, free, halves_at, malloc, words_at
from nkcore._compiler.cpu.scheduler import (
    ThreadBlock,
    advance,
    finish_loop,
    grid_waiter,
    leave_grid_barrier,
    report_missing,
    run_region,
    take_turn,
)

_GROUP_THREADS = 1024  # a page of 4-byte elements
_GROUP_BYTES = 2 * MiB
_GROUPS_PER_CORE = 4  # at least, so that cores finish at much the same time

_X, _Y, _Z, _STATE, _IS_LOOPING = range(5)  # the words of a block's header


class Group(NamedTuple):
    command: int
    table: int
    threads: int
    memory: int
    block_bytes: int
    frame_bytes: int
    shared_at: int


@jit
def _header(g: Group, member: int) -> Any:
    return words_at(g.memory + member * g.block_bytes)


@jit
def _block(g: Group, member: int) -> Any:
    header, frames = _header(g, member), g.memory + member * g.block_bytes + protocol.HEADER_BYTES
    return ThreadBlock(
        g.command,
        header[_X],
        header[_Y],
        header[_Z],
        frames + g.shared_at,
        frames,
        frames + g.frame_bytes,
        g.threads,
        words_at(g.table),
        halves_at(frames + protocol.STATES),
        halves_at(frames + protocol.MASKS),
        halves_at(frames + protocol.LANES),
        halves_at(frames + protocol.READY),
        words_at(frames + protocol.VALUES),
        words_at(frames + protocol.RESULTS),
    )


@jit
def _go_round(g: Group, members: int, looping: int) -> None:
    """A block leaves the others at the first turn that any of its threads does not repeat."""
    iteration = 0
    while looping:
        for member in range(members):
            header, b = _header(g, member), _block(g, member)
            state = header[_STATE]
            if header[_IS_LOOPING] and run_region(b, state, 0, b.threads, iteration) != state:
                header[_STATE], header[_IS_LOOPING] = finish_loop(b, state, iteration + 1), 0
                looping -= 1
        iteration += 1


@jit
def _start(g: Group, first: int, members: int) -> None:
    sizes = halves_at(g.command + GEOMETRY_AT)
    width, height = types.int64(sizes[0]), types.int64(sizes[1])
    for member in range(members):
        header, row = _header(g, member), (first + member) // width
        header[_X], header[_Y], header[_Z] = (first + member) % width, row % height, row // height
        header[_STATE] = START


@jit
def _run_cooperatively(g: Group, members: int, report: int) -> None:
    while True:
        running, site, missing = 0, -1, -1
        for member in range(members):
            header, b = _header(g, member), _block(g, member)
            header[_STATE] = take_turn(b, header[_STATE], report)
            waiter = -1 if header[_STATE] == DONE else grid_waiter(b)
            running += header[_STATE] != DONE and waiter < 0
            site = site if waiter < 0 else b.values[waiter]
            # On a GPU, a block's first thread arrives for all of it.
            if missing < 0 and (header[_STATE] == DONE or b.states[0] == DONE):
                missing = member
        if running:
            continue
        if site < 0:
            return
        if missing >= 0 and members > 1:
            report_missing(_block(g, missing), report, site)
            return
        for member in range(members):
            _header(g, member)[_STATE] = leave_grid_barrier(_block(g, member))


@jit
def _run_group(g: Group, members: int, report: int) -> None:
    looping = members
    while looping:
        looping = 0
        for member in range(members):
            header = _header(g, member)
            header[_STATE] = advance(_block(g, member), header[_STATE], report)
            header[_IS_LOOPING] = header[_STATE] != DONE
            looping += header[_IS_LOOPING]
        _go_round(g, members, looping)


@jit
def run_blocks(
    command: int,
    begin: int,
    end: int,
    table: int,
    frame_bytes: int,
    local_bytes: int,
    shared_bytes: int,
    report: int,
    stack: int,
    has_loop: int,
    is_cooperative: int,
) -> None:
    sizes = halves_at(command + GEOMETRY_AT)
    blocks = types.int64(sizes[0]) * types.int64(sizes[1]) * types.int64(sizes[2])
    threads = types.int64(sizes[3] * sizes[4] * sizes[5])
    dynamic_bytes, cores = types.int64(sizes[6]), types.int64(sizes[7])
    shared_at = frame_bytes + threads * local_bytes
    used = protocol.HEADER_BYTES + shared_at + shared_bytes + dynamic_bytes
    block_bytes = (used + MAX_ALIGNMENT - 1) & -MAX_ALIGNMENT | MAX_ALIGNMENT  # odd, for the cache
    size = min(
        _GROUP_THREADS // threads,
        _GROUP_BYTES // block_bytes,
        blocks // (_GROUPS_PER_CORE * cores),
    )
    size = blocks if is_cooperative else max(size * has_loop, 1)
    # A group belongs to the share that holds its first block.
    begin, end = -(-begin // size) * size, min(-(-end // size) * size, blocks)
    if begin >= end:
        return
    heap = malloc(MAX_ALIGNMENT + size * block_bytes) if size > 1 or not stack else 0
    if not (heap or stack):
        claim((report, words_at(table)[ROW * START + SITE]))
        return
    size = size if heap else 1
    memory = ((heap or stack) + MAX_ALIGNMENT - 1) & -MAX_ALIGNMENT
    group = Group(command, table, threads, memory, block_bytes, frame_bytes, shared_at)
    for first in range(begin, end, size):
        members = min(size, end - first)
        _start(group, first, members)
        if is_cooperative:
            _run_cooperatively(group, members, report)
        else:
            _run_group(group, members, report)
    free(heap)
