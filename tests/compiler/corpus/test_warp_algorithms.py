"""Kernels that use shuffles, votes and locks, each against NumPy."""

import math

import numpy as np
import pytest
from numba import cuda, float32, int32, uint32

import nkcore as nk

FULL = 0xFFFFFFFF


@pytest.fixture
def rng():
    return np.random.default_rng(6)


@cuda.jit(device=True)
def warp_sum(value):
    offset = cuda.warpsize // 2
    while offset:
        value += cuda.shfl_down_sync(FULL, value, offset)
        offset //= 2
    return value


def test_shuffle_reduction(rng):
    @nk.kernel
    def total(out, x):
        sums = cuda.shared.array(32, x.dtype)
        i, warp = cuda.grid(1), cuda.threadIdx.x // 32
        value = warp_sum(x[i] if i < x.size else 0)
        if cuda.laneid == 0:
            sums[warp] = value
        cuda.syncthreads()
        if warp == 0:
            value = warp_sum(sums[cuda.laneid] if cuda.laneid < cuda.blockDim.x // 32 else 0)
            if cuda.laneid == 0:
                cuda.atomic.add(out, 0, value)

    x, out = rng.integers(-(2**40), 2**40, 5000), nk.zeros(1, "i8")
    total.forall(x.size, 192)(out, x)
    assert out.item() == x.sum()


def test_softmax_with_a_warp_for_each_row(rng):
    @nk.kernel
    def softmax(x):
        row = cuda.grid(2)[1]
        if row >= x.shape[0]:
            return
        top, total = float32(-math.inf), float32(0)
        for j in range(cuda.laneid, x.shape[1], 32):
            top = max(top, x[row, j])
        for gap in (16, 8, 4, 2, 1):
            top = max(top, cuda.shfl_xor_sync(FULL, top, gap))
        for j in range(cuda.laneid, x.shape[1], 32):
            total += math.exp(x[row, j] - top)
        total = cuda.shfl_sync(FULL, warp_sum(total), 0)
        for j in range(cuda.laneid, x.shape[1], 32):
            x[row, j] = math.exp(x[row, j] - top) / total

    x = 200 * rng.random((10, 77), "f4")
    powers = np.exp(x - x.max(1, keepdims=True))
    softmax[(1, 3), (32, 4)](x)
    np.testing.assert_allclose(x, powers / powers.sum(1, keepdims=True), rtol=1e-5, atol=1e-30)


def test_warp_scan(rng):
    @nk.kernel
    def scan(x):
        value = x[cuda.grid(1)]
        for power in range(5):
            below = cuda.shfl_up_sync(-1, value, 1 << power)
            if cuda.laneid >= 1 << power:
                value += below
        x[cuda.grid(1)] = value

    x = rng.random(256)
    expected = x.reshape(8, 32).cumsum(1).ravel()
    scan[2, 128](x)
    np.testing.assert_allclose(x, expected)


def test_stream_compaction_with_a_ballot(rng):
    @nk.kernel
    def positives(out, count, x):
        i = cuda.grid(1)
        keep = i < x.size and x[i] > 0
        keepers, start = uint32(cuda.ballot_sync(FULL, keep)), 0
        if cuda.laneid == 0:
            start = cuda.atomic.add(count, 0, cuda.popc(keepers))
        start = cuda.shfl_sync(FULL, start, 0)
        if keep:
            out[start + int32(cuda.popc(keepers & cuda.lanemask_lt()))] = x[i]

    x, out, count = rng.normal(size=1001), np.zeros(1001), nk.zeros(1, "i4")
    positives.forall(x.size)(out, count, x)
    np.testing.assert_array_equal(np.sort(out[: count.item()]), np.sort(x[x > 0]))


def test_histogram_with_one_atomic_for_equal_lanes(rng):
    @nk.kernel
    def histogram(counts, keys):
        i = cuda.grid(1)
        if i < keys.size and keys[i] >= 0:
            peers = uint32(cuda.match_any_sync(cuda.activemask(), keys[i]))
            if cuda.laneid == cuda.ffs(peers) - 1:
                cuda.atomic.add(counts, keys[i], cuda.popc(peers))

    keys, counts = rng.integers(-2, 9, 999, "i4"), nk.zeros(9, "i4")
    histogram.forall(keys.size)(counts, keys)
    nk.testing.assert_equal(counts, np.bincount(keys[keys >= 0]))


def test_sparse_matrix_times_vector_with_a_warp_for_each_row(rng):
    @nk.kernel
    def multiply(out, matrix, x):
        starts, columns, values = matrix
        for row in range(cuda.grid(1) // 32, out.size, cuda.gridsize(1) // 32):
            total = 0.0
            for k in range(starts[row] + cuda.laneid, starts[row + 1], 32):
                total = cuda.fma(values[k], x[columns[k]], total)
            total = warp_sum(total)
            if cuda.laneid == 0:
                out[row] = total

    dense = rng.random((23, 200)) * (rng.random((23, 200)) < rng.random((23, 1)))
    rows, columns = dense.nonzero()
    x, out = rng.random(200), nk.empty(23)
    multiply[2, 96](out, (rows.searchsorted(range(24)), columns, dense[rows, columns]), x)
    nk.testing.assert_close(out, dense @ x)


def test_argmax_that_ends_inside_one_warp(rng):
    @nk.kernel
    def argmax(out, x):
        best = cuda.shared.array(64, int32)
        t, row = cuda.threadIdx.x, x[cuda.blockIdx.x]
        best[t] = t
        cuda.syncthreads()
        if t < 32:
            for gap in (32, 16, 8, 4, 2, 1):
                winner = cuda.selp(row[best[t + gap]] > row[best[t]], best[t + gap], best[t])
                cuda.syncwarp()
                best[t] = winner
                cuda.syncwarp(FULL)
            out[cuda.blockIdx.x] = best[0]

    x, out = rng.random((9, 64)), nk.empty(9, "i4")
    argmax[9, 64](out, x)
    nk.testing.assert_equal(out, x.argmax(1))


def test_a_spin_lock_guards_a_plain_update():
    @nk.kernel
    def count(total, lock):
        for _ in range(10_000_000):
            if cuda.atomic.compare_and_swap(lock, 0, 1) == 0:
                cuda.threadfence()
                total[0] += 1
                cuda.threadfence()
                cuda.atomic.exch(lock, 0, 0)
                break

    total = nk.zeros(1, "i8")
    count[8, 40](total, nk.zeros(1, "i4"))
    assert total.item() == 320


def test_threads_take_turns_in_reverse_order():
    @nk.kernel
    def relay(order, turn):
        mine = cuda.blockDim.x - 1 - cuda.threadIdx.x
        for _ in range(1_000_000):
            if cuda.atomic.add(turn, 0, 0) == mine:
                order[mine] = cuda.threadIdx.x
                cuda.atomic.add(turn, 0, 1)
                break

    order = nk.full(70, -1, "i4")
    relay[1, 70](order, nk.zeros(1, "i4"))
    nk.testing.assert_equal(order, np.arange(70)[::-1])
