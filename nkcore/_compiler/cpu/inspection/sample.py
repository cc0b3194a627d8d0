"""Logs a sample of each instruction's requests, with all the lanes of each that is chosen."""

from typing import Any

from numba import types

from nkcore._compiler import inspected
from nkcore._compiler.cpu.inspection.tables import event_at, tally_at
from nkcore._compiler.cpu.pipeline import jit
from nkcore._compiler.cpu.protocol import WARP
from nkcore._compiler.cpu.raw import bytes_at, call
from nkcore._compiler.inspected import CHUNK_BITS, LOG_LENGTH

_ODD = 0x1E3779B97F4A7C15


@jit
def _mixed(hashed: int, value: int) -> Any:
    product = (hashed + value) * _ODD
    return product ^ types.int64(types.uint64(product) >> types.uint64(29))


@jit
def _is_chosen(request: int, level: int) -> Any:
    return request & (1 << level) - 1 == 0


@jit
def _thin_out(s: Any) -> None:
    """Halve the samples of the instructions that have the most."""
    largest = 0
    for instruction in range(s.instructions):
        largest = max(largest, tally_at(s.tallies, instruction).kept)
    for instruction in range(s.instructions):
        tally = tally_at(s.tallies, instruction)
        tally.level += 4 * tally.kept > largest
        tally.kept = 0
    logged, s.logged = s.logged, 0
    for number in range(logged):
        old, new = event_at(s.log, number), event_at(s.log, s.logged)
        tally = tally_at(s.tallies, old.instruction)
        if _is_chosen(old.request, tally.level):
            new.request, new.address, new.instruction = old.request, old.address, old.instruction
            new.space, new.lane = old.space, old.lane
            tally.kept += 1
            s.logged += 1


@jit
def _bring_in(s: Any, offset: int, size: int) -> None:
    present = bytes_at(s.present)
    for chunk in range(offset >> CHUNK_BITS, (offset + size - 1 >> CHUNK_BITS) + 1):
        if not present[chunk]:
            present[chunk] = 1
            call((s.fetch, chunk, 0, 0))


@jit
def log(s: Any, address: int, access: int, instruction: int, iterations: int) -> None:
    """It comes before the access. A line that merely runs has no address."""
    space, size = inspected.NOWHERE, access >> inspected.SIZE_AT
    if 0 <= address - s.shared < s.shared_bytes:
        space, address = inspected.SHARED, address - s.shared
    elif s.memory <= address < s.constant + s.constant_bytes:
        space, address = inspected.GLOBAL, address - s.memory
        _bring_in(s, address, size)
    elif address:
        return
    tally = tally_at(s.tallies, instruction)
    tally.lanes, tally.access = tally.lanes + 1, access
    s.events += 1
    warp = s.block * WARP + s.thread // WARP
    request = _mixed(_mixed(_mixed(warp, 1), instruction), iterations)
    while s.logged == LOG_LENGTH:
        _thin_out(s)
    if _is_chosen(request, tally.level):
        event = event_at(s.log, s.logged)
        event.request, event.address, event.instruction = request, address, instruction
        event.space, event.lane = space, s.thread % WARP
        tally.kept += 1
        s.logged += 1
