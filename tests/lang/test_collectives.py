"""Reductions and scans, against the same fold in Python."""

import functools
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda
from support import BFLOAT16
from targets import writes_on_both

import nkcore as nk
from nkcore import lang

BLOCKS, ROUNDS, MODULUS = 3, 3, 1_000_003


@cuda.jit(device=True)
def then(f, g):
    """One map x -> a x + b after another, which does not commute."""
    return f[0] * g[0] % MODULUS, (f[1] * g[0] + g[1]) % MODULUS


@nk.kernel(launch_bounds=1024)
def compose(out, maps):
    at, size = cuda.threadIdx, cuda.blockDim
    thread = at.x + size.x * (at.y + size.y * at.z)
    for turn in range(cuda.blockIdx.x * ROUNDS, (cuda.blockIdx.x + 1) * ROUNDS):
        value = maps[turn, thread, 0], maps[turn, thread, 1]
        out[0, turn, thread, 0], out[0, turn, thread, 1] = lang.warp_scan(value, then)
        out[1, turn, thread, 0], out[1, turn, thread, 1] = lang.warp_reduce(value, then)
    # Each in a loop of its own, so that no other's barriers protect its shared memory.
    for turn in range(cuda.blockIdx.x * ROUNDS, (cuda.blockIdx.x + 1) * ROUNDS):
        value = maps[turn, thread, 0], maps[turn, thread, 1]
        out[2, turn, thread, 0], out[2, turn, thread, 1] = lang.block_scan(value, then)
    for turn in range(cuda.blockIdx.x * ROUNDS, (cuda.blockIdx.x + 1) * ROUNDS):
        value = maps[turn, thread, 0], maps[turn, thread, 1]
        out[3, turn, thread, 0], out[3, turn, thread, 1] = lang.block_reduce(value, then)


def scans_and_totals(values, group):
    groups = [values[at : at + group] for at in range(0, len(values), group)]
    scans = [list(map(list, itertools.accumulate(each, then.py_func))) for each in groups]
    return [one for scan in scans for one in scan], [scan[-1] for scan in scans for _ in scan]


@pytest.mark.parametrize(
    "block", [(1,), (2,), (31,), (32,), (33,), (96,), (1000,), (1024,), (3, 11), (5, 7, 3)], ids=str
)
def test_any_block_keeps_thread_order_turn_after_turn(block):
    threads = math.prod(block)
    maps = np.random.default_rng(0).integers(1, MODULUS, (BLOCKS * ROUNDS, threads, 2))
    out = np.zeros((4, *maps.shape), maps.dtype)
    compose[BLOCKS, block](out, maps)
    for turn, values in enumerate(maps.tolist()):
        expected = [*scans_and_totals(values, 32), *scans_and_totals(values, threads)]
        assert out[:, turn].tolist() == expected


@nk.kernel(checked=True)
def twice(out, x):
    thread = cuda.threadIdx.x
    total = lang.block_reduce(x[thread], operator.add)
    out[0, thread] = lang.block_reduce(x[thread], op=max)
    out[1, thread] = lang.block_reduce(value=-x[thread], op=max)
    out[2, thread] = total


def test_calls_follow_each_other_and_a_sum_is_a_tree_of_neighbours():
    def tree(values):
        while len(values) > 1:
            pairs = (values[at : at + 2] for at in range(0, len(values), 2))
            values = [functools.reduce(operator.add, pair) for pair in pairs]
        return values[0]

    x, out = np.random.default_rng(1).normal(size=333).astype("f4"), np.zeros((3, 333), "f4")
    twice[1, x.size](out, x)
    assert ([x.max(), -x.min(), tree(list(x))] == out.T).all()
    assert writes_on_both(twice, out, x) == {0}


class Span(NamedTuple):
    low: float
    high: float


@cuda.jit(device=True)
def hull(a, b):
    return Span(min(a.low, b.low), max(a.high, b.high))


@nk.kernel
def of_each_kind(out, small, half, brain, z):
    lane = cuda.threadIdx.x
    mixed = small[lane] > 240, small[lane], half[lane], (brain[lane], z[lane]), 1
    count, total, halves, (brains, zs), lanes = lang.warp_reduce(mixed, operator.add)
    largest, where = lang.warp_reduce((brain[lane], lane), max)
    span = lang.warp_reduce(Span(small[lane], z[lane].real), hull)
    results = count, total, halves, brains, zs, lanes, largest, where, span.low, span.high
    lang.store(out[lane], 0, results)


def test_numbers_widen_and_tuples_add_by_item_and_compare_as_in_python():
    small = np.arange(229, 256, dtype="u1")
    half, z = small.astype("f2"), (small * (1 + 2j)).astype("c8")
    brain, total = np.roll(small, 5).astype(BFLOAT16), int(small.sum())
    out = np.zeros((small.size, 10), "c16")
    assert "shfl.sync" in of_each_kind.ptx(out, small, half, brain, z)  # The targets take turns.
    of_each_kind[1, small.size](out, small, half, brain, z)
    assert (out == [15, total, total, total, total * (1 + 2j), 27, 255, 4, 229, 255]).all()
    assert writes_on_both(of_each_kind, out, small, half, brain, z) == {0}


@pytest.mark.parametrize("name", ["block_reduce", "block_scan", "warp_reduce", "warp_scan"])
def test_a_call_that_some_threads_miss_names_its_own_line(name):
    collective = getattr(lang, name)

    @nk.kernel
    def diverge(out):
        i = cuda.threadIdx.x
        out[i] = collective(out[i], operator.add)
        if i < 4:
            out[i] = collective(out[i], operator.add)
        cuda.syncthreads()

    with pytest.raises(nk.KernelError, match=rf"waits at lang.{name}\(\) for thread") as raised:
        diverge[1, 8](out := nk.zeros(8, device="cpu"))
        out.synchronize()
    first = diverge.py_func.__code__.co_firstlineno
    assert (raised.value.filename, raised.value.line) == (__file__, first + 5)


def test_threads_in_two_different_block_reductions_are_an_error():
    @nk.kernel
    def diverge(out):
        i = cuda.threadIdx.x
        if i < 4:
            out[i] = lang.block_reduce(out[i], operator.add)
        else:
            out[i] = 2 * lang.block_reduce(out[i], operator.add)

    with pytest.raises(nk.KernelError, match=r"which waits at lang.block_reduce\(\) on "):
        diverge[1, 8](out := nk.zeros(8, device="cpu"))
        out.synchronize()
