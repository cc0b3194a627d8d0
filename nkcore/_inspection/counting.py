"""From the log of a run to what each instruction costs a GPU, by the rules of Volta and later.

A request is one instruction of one warp. In global memory it costs a sector for each aligned 32
bytes that it touches. In shared memory it costs a wavefront for each word of its busiest bank.
"""

from dataclasses import dataclass

import numpy as np

from nkcore._backends import WARP
from nkcore._base import HostArray
from nkcore._compiler import inspected
from nkcore._compiler.inspected import GLOBAL, KIND_MASK, READ, SHARED, SITE_AT, SITE_MASK, SIZE_AT
from nkcore._compiler.sites import ReportSite
from nkcore._inspection.run import Run

SECTOR, WORD, BANKS, WIDEST = 32, 4, 32, 16
_KEPT = 32  # requests


@dataclass
class Count:
    """One instruction in one kind of memory, for the whole launch.

    A statement that runs is one too, with no memory and no cost.
    """

    site: ReportSite
    space: int
    kind: int
    size: int
    requests: float
    lanes: float
    cost: float  # sectors or wavefronts
    ideal: float
    offset: int  # of one access
    step: int | None  # the bytes between neighbouring lanes, if that is mostly the same
    some: HostArray  # a few requests' addresses


def counts_of(run: Run) -> list[Count]:
    log = run.table("log", inspected.EVENT, run.state["logged"])
    tallies = run.table("tallies", inspected.TALLY)
    scale = run.subject.blocks / max(int(run.state["blocks_run"]), 1)
    sampled = np.bincount(log["instruction"], minlength=len(tallies))
    keys = 4 * log["instruction"] + log["space"]
    order = np.argsort(keys, kind="stable")
    counts = []
    for chosen in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(log) else ():
        events = log[chosen]
        if instruction := int(events["instruction"][0]):
            tally = tallies[instruction]
            weight = scale * int(tally["lanes"]) / int(sampled[instruction])
            counts.append(_count(run, events, int(tally["access"]), weight))
    return counts


def _count(run: Run, events: HostArray, access: int, weight: float) -> Count:
    space, kind, size = int(events["space"][0]), access & KIND_MASK, access >> SIZE_AT
    addresses = _by_request(events)
    cost = ideal = 0
    width = max(min(size, WIDEST), 1)
    if space == GLOBAL:
        cost, ideal = _sectors(addresses, width)
    elif space == SHARED:
        cost, ideal = _wavefronts(addresses, width, kind == READ)
    pieces = -(-size // width)
    return Count(
        run.sites[access >> SITE_AT & SITE_MASK],
        space,
        kind,
        size,
        weight * len(addresses),
        weight * len(events),
        weight * pieces * cost,
        weight * pieces * ideal,
        int(events["address"][0]),
        _usual_step(addresses),
        addresses[:_KEPT].copy(),
    )


def wavefronts_if_padded(count: Count, start: int, row: int, padding: int) -> float:
    """For an array at `start`, with `padding` more bytes after each `row` of them."""
    moved = np.where(count.some < 0, -1, count.some + (count.some - start) // row * padding)
    width, is_read = min(count.size, WIDEST), count.kind == READ
    now, then = (_wavefronts(addresses, width, is_read)[0] for addresses in (count.some, moved))
    return count.cost * then / now


def _by_request(events: HostArray) -> HostArray:
    """A row of addresses for each request, with -1 for a lane that takes no part."""
    rows = np.unique(events["request"], return_inverse=True)[1]
    places = rows * WARP + events["lane"]
    if np.bincount(places).max() > 1:  # A recursive function's calls have one name.
        order = np.argsort(places, kind="stable")
        turns = np.empty_like(order)
        turns[order] = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        rows = np.unique(turns * len(rows) + rows, return_inverse=True)[1]
    addresses = np.full((rows.max() + 1, WARP), -1, np.int64)
    addresses[rows, events["lane"]] = events["address"]
    return addresses


def _distinct(values: HostArray) -> HostArray:
    """Each row sorted, with -1 in place of repeats."""
    values = np.sort(values, axis=1)
    values[:, 1:][values[:, 1:] == values[:, :-1]] = -1
    return values


def _sectors(addresses: HostArray, size: int) -> tuple[int, int]:
    ends = np.where(addresses < 0, -1, addresses + size - 1)
    touched = _distinct(np.hstack([addresses, ends]) // SECTOR) >= 0
    useful = size * (_distinct(addresses) >= 0).sum(axis=1)
    return int(touched.sum()), int((-(-useful // SECTOR)).sum())


def _wavefronts(addresses: HostArray, size: int, is_read: bool) -> tuple[int, int]:
    """Wide accesses go in half or quarter warps. Loads in pairs of lanes go in twice that."""
    words = -(-size // WORD)
    lanes = WARP >> (words - 1).bit_length()
    is_paired = np.zeros(len(addresses), bool)
    for distance in (1, 2) if is_read and words > 1 else ():
        partners = addresses[:, np.arange(WARP) ^ distance]
        is_paired |= ((addresses == partners) | (addresses < 0) | (partners < 0)).all(axis=1)
    cost = ideal = 0
    for chosen, group in (addresses[~is_paired], lanes), (addresses[is_paired], 2 * lanes):
        groups = chosen.reshape(-1, group, 1)
        touched = np.where(groups < 0, -1, groups // WORD + np.arange(words))
        distinct = _distinct(touched.reshape(-1, group * words))
        rows, columns = np.nonzero(distinct >= 0)
        in_banks = BANKS * rows + distinct[rows, columns] % BANKS
        busiest = np.bincount(in_banks, minlength=BANKS * len(distinct)).reshape(-1, BANKS).max(1)
        cost, ideal = cost + int(busiest.sum()), ideal + int(np.count_nonzero(busiest))
    return cost, ideal


def _usual_step(addresses: HostArray) -> int | None:
    steps = np.diff(addresses)[(addresses[:, 1:] >= 0) & (addresses[:, :-1] >= 0)]
    values, times = np.unique(steps[steps != 0], return_counts=True)
    return int(values[times.argmax()]) if len(times) and 2 * times.max() > times.sum() else None
