"""Random programs against a model that compares every pair of accesses.

One kernel interprets them. Accesses are added only where the model finds no race, so each lies
next to ones that it barely misses. Half of the programs then get one that does race.
"""

import random
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

import nkcore as nk

BLOCKS, BLOCK, STEPS, WORDS = 3, 35, 22, 2
ACTIVE = 0, 1, 2, 33, 34
THREADS = [BLOCK * block + thread for block in range(BLOCKS) for thread in ACTIVE]
READ, WRITE, READ_BYTE, WRITE_BYTE, ATOMIC, READ_AGAIN, WRITE_AGAIN = ACCESSES = range(1, 8)
BARRIER, SYNC_WARP, FENCE, BLOCK_FENCE, TURN, GRID_BARRIER = range(8, 14)


@nk.kernel
def interpret(program, far, turns, has_warps: nk.Const, has_fences: nk.Const, has_grid: nk.Const):
    near, seen = cuda.shared.array(WORDS, np.int32), 0
    if cuda.threadIdx.x < WORDS:
        near[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    for step in range(STEPS):
        what, a, b = program[step, cuda.grid(1)]
        words = far if b == 1 else near[:]
        if what == READ:
            seen += words[a // 4]
        elif what == READ_AGAIN:
            seen -= words[a // 4]
        elif what == WRITE:
            words[a // 4] = seen + 1
        elif what == WRITE_AGAIN:
            words[a // 4] = seen + 2
        elif what == READ_BYTE:
            seen += words.view(np.uint8)[a]
        elif what == WRITE_BYTE:
            words.view(np.uint8)[a] = seen + 3
        elif what == ATOMIC:
            cuda.atomic.add(words, a // 4, 1)
        elif what == BARRIER:
            cuda.syncthreads()
        if has_warps:  # noqa: SIM102
            if what == SYNC_WARP:
                cuda.syncwarp(a)
        if has_grid:  # noqa: SIM102
            if what == GRID_BARRIER:
                cuda.cg.this_grid().sync()
        if has_fences:
            if what == FENCE:
                cuda.threadfence()
            elif what == BLOCK_FENCE:
                cuda.threadfence_block()
            while what == TURN and cuda.atomic.cas(turns, a, b, b + 1) != b:
                pass


class Access(NamedTuple):
    step: int
    thread: int
    what: int
    byte: int
    is_global: bool

    def conflicts_with(self, other):
        kinds = {self.what, other.what}
        if kinds <= {READ, READ_BYTE, READ_AGAIN} or kinds == {ATOMIC}:
            return False
        is_same_block = self.thread // BLOCK == other.thread // BLOCK
        if self.is_global != other.is_global or not (self.is_global or is_same_block):
            return False
        unit = 1 if kinds <= {READ_BYTE, WRITE_BYTE} else 4
        return self.byte // unit == other.byte // unit


def synchronisation(rng, has_warps, has_fences, has_grid):
    """The program, and for each step the groups of threads that meet in it."""
    program, meetings = np.zeros((STEPS, BLOCKS * BLOCK, 3), "i4"), [[] for _ in range(STEPS)]
    takers = [[], []]
    for step, ops in enumerate(program):
        if has_grid and rng.random() < 0.05:
            ops[:, 0], meetings[step] = GRID_BARRIER, [THREADS]
            continue
        for first in range(0, len(ops), BLOCK):
            if rng.random() < 0.12:
                ops[first : first + BLOCK, 0] = BARRIER
                meetings[step].append([first + thread for thread in ACTIVE])
            elif has_warps and rng.random() < 0.45:
                lanes = rng.choice([(0, 1), (1, 2), (0, 2), (0, 1, 2), (33, 34)])
                meetings[step].append([first + lane for lane in lanes])
                ops[meetings[step][-1]] = SYNC_WARP, sum(1 << lane % 32 for lane in lanes), 0
        free = [thread for thread in THREADS if not ops[thread, 0]] * has_fences
        for thread in free:
            ops[thread, 0] = rng.choice([0, 0, 0, 0, 0, FENCE, FENCE, BLOCK_FENCE])
        for counter, taken in enumerate(takers):
            # Without a grid barrier, blocks run one after another.
            least = 0 if has_grid or not taken else taken[-1] // BLOCK
            most = BLOCKS if has_grid else max(least, step * BLOCKS // STEPS)
            if choices := [t for t in free if least <= t // BLOCK <= most and ops[t, 0] != TURN]:
                ops[thread := rng.choice(choices)] = TURN, counter, len(taken)
                taken.append(thread)
    return program, meetings


def histories(program, meetings):
    """For each (step, thread), all those that happen before it."""
    before, through_barriers = {}, {}
    for step in range(STEPS):
        for thread in THREADS:
            group = next((group for group in meetings[step] if thread in group), [thread])
            last = {(step - 1, other) for other in group} if step else set()
            for known in before, through_barriers:
                known[step, thread] = last.union(*(known[event] for event in last))
            if program[step, thread, 0] in (FENCE, BLOCK_FENCE):
                for fence in paired_fences(program, through_barriers, (step, thread)):
                    before[step, thread] |= {fence} | before[fence]
    return before


def paired_fences(program, through_barriers, acquire):
    """Those before a turn on some counter, which came before a turn that precedes this one."""
    for read in (event for event in through_barriers[acquire] if program[event][0] == TURN):
        _, counter, number = program[read]
        is_earlier = (program[..., :2] == (TURN, counter)).all(axis=2) & (program[..., 2] < number)
        for write in zip(*np.nonzero(is_earlier), strict=True):
            for release in through_barriers[write]:
                fences = {program[release][0], program[acquire][0]}
                is_near = release[1] // BLOCK == acquire[1] // BLOCK
                if fences == {FENCE} or (is_near and fences <= {FENCE, BLOCK_FENCE}):
                    yield release


def add_accesses(rng, program, before, may_race):
    """Returns the pairs of threads that race."""
    made, racing = [], set()
    slots = [(step, thread) for step, thread in before if not program[step, thread, 0]]
    kinds = rng.sample(ACCESSES, rng.randint(2, len(ACCESSES))) + [READ] * rng.randint(0, 6)
    for step, thread in rng.sample(slots, len(slots)):
        new = Access(step, thread, rng.choice(kinds), rng.randrange(4 * WORDS), rng.random() < 0.5)
        unordered = [
            old
            for old in made
            if new.conflicts_with(old)
            and old[:2] not in before[new[:2]]
            and new[:2] not in before[old[:2]]
        ]
        if may_race and not racing and len(unordered) == 1 and rng.random() < 0.15:
            racing = {frozenset((thread, unordered[0].thread))}
        elif unordered:
            continue
        made.append(new)
        program[step, thread] = new[2:]
    return racing


def disagreements(seeds, features):
    raced = 0
    for seed in seeds:
        rng = random.Random(seed)
        program, meetings = synchronisation(rng, *features)
        racing = add_accesses(rng, program, histories(program, meetings), seed % 2)
        arguments = program, np.zeros(WORDS, "i4"), np.zeros(2, "i4"), *features
        result = interpret[BLOCKS, BLOCK].check(*arguments, timeout=60)
        found = {
            frozenset(BLOCK * block[0] + thread[0] for block, thread in finding.threads)
            for finding in result.findings
        }
        raced += bool(racing)
        if found != racing:
            yield seed, racing, result
    assert raced > len(seeds) // 4


@pytest.mark.parametrize(
    "features",
    [
        (False, False, False),
        (True, False, False),
        (True, False, True),
        (True, True, False),
        (True, True, True),
    ],
    ids=["barriers", "warps", "grids", "fences", "all"],
)
def test_races_are_those_of_the_model(features):
    assert not list(disagreements(range(100), features))


@nk.kernel
def relay(data, locks, taken, sources):
    i, total = cuda.grid(1), 0
    data[i] = 1
    for lock in taken[i]:
        while cuda.atomic.cas(locks, lock, 0, 1):
            pass
        cuda.threadfence()
        cuda.atomic.exch(locks, lock, 0)
    for source in sources[i]:
        total += data[source]
    data[cuda.gridsize(1) + i] = total


@pytest.mark.parametrize("locks", [2, 40, 400])
def test_order_is_exact_along_long_chains_of_hand_overs(locks):
    rng, threads = np.random.default_rng(locks), 1024
    taken, published = rng.integers(0, locks, (threads, 2)), [set() for _ in range(locks)]
    sources, unordered = np.zeros((threads, 24), "i8"), 0
    for thread in range(threads):
        known = {thread}
        for lock in taken[thread]:
            published[lock] = known = known | published[lock]
        sources[thread] = rng.choice(sorted(known), sources.shape[1])
        if thread % 8 == 7:
            sources[thread, ::3] = rng.integers(0, thread, 8)
        unordered += sum(source not in known for source in sources[thread])
    arguments = np.zeros(2 * threads, "i4"), np.zeros(locks, "i4"), taken, sources
    (finding,) = relay[threads // 32, 32].check(*arguments).findings
    assert (finding.kind, finding.count) == ("race", unordered)
