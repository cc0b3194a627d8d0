"""The CPU device drops guards and groups blocks for speed, and neither may change a result."""

import os

import numpy as np
import pytest
from numba import cuda, int64
from support import run_script
from targets import define

import nkcore as nk
from nkcore import _compiler
from nkcore._compiler import cpu
from nkcore._compiler.cpu import guards, uniform
from nkcore._compiler.signature import ArrayType

CORES = len(os.sched_getaffinity(0))


@pytest.fixture
def stream():
    return nk.device("cpu").stream()


def interior(out):
    x, y = cuda.grid(2)
    if y < 1 or y >= out.shape[0] - 1:
        return
    if x >= 1 and x < out.shape[1] - 1:
        out[y, x] += 1


@pytest.mark.parametrize("shape", [(2, 2), (9, 32), (9, 33), (9, 34), (20, 200)])
def test_guards_on_both_sides_of_two_axes(stream, shape):
    out = nk.zeros((24, 224), "i4", stream=stream)
    nk.kernel(interior)[(7, 6), (32, 4), stream](out[: shape[0], : shape[1]])
    expected = np.zeros(out.shape, "i4")
    expected[1 : shape[0] - 1, 1 : shape[1] - 1] = 1
    nk.testing.assert_equal(out, expected)


def test_a_guard_that_fails_only_in_the_middle_of_a_row(stream):
    @nk.kernel
    def all_but_one(out, left_out):
        i = cuda.grid(1)
        out[i] += 1
        if i != left_out:
            out[i] += 10

    out = nk.zeros(192, "i4", stream=stream)
    all_but_one[3, 64, stream](out, 100)
    nk.testing.assert_equal(out, np.where(np.arange(192) == 100, 1, 11).astype("i4"))


def test_a_guard_that_reads_memory_sees_what_earlier_threads_wrote(stream):
    @nk.kernel
    def take(left, taken):
        if left[0] > 0:
            left[0] -= 1
            taken[cuda.grid(1)] = 1

    left, taken = nk.full(1, 5, "i4", stream=stream), nk.zeros(64, "i4", stream=stream)
    take[1, 64, stream](left, taken)
    assert (left[0].item(), taken.to_numpy().sum()) == (0, 5)


def test_a_block_may_wait_for_an_earlier_one_through_shared_memory():
    script = f"""
        import nkcore as nk
        from numba import cuda, int32

        @nk.kernel
        def relay(finished, x):
            news, block = cuda.shared.array(1, int32), cuda.blockIdx.x
            while block > 0:
                if cuda.threadIdx.x == 0:
                    news[0] = cuda.atomic.add(finished, block - 1, 0)
                cuda.syncthreads()
                if news[0]:
                    break
                cuda.syncthreads()
            for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
                x[i] += 1
            cuda.syncthreads()
            cuda.atomic.exch(finished, block, 1)

        x = nk.zeros(100_000, "i4")
        relay[{32 * CORES}, 32](nk.zeros({32 * CORES}, "i4"), x)
        x.synchronize(timeout=30)
        print(bool(nk.compare(x, 1)))
    """
    assert run_script(script, NKCORE_DEVICE="cpu") == "True\n"


def test_the_usual_guards_are_all_found(monkeypatch):
    copies, source = [], guards.source
    monkeypatch.setattr(guards, "source", lambda *a: copies.append(source(*a)) or copies[-1])
    signature = (ArrayType(np.dtype("i4"), 2, "C"),)
    cpu.to_binaries(interior, signature, _compiler.Options(), "host", cpu.new_translator())
    unguarded = copies[0].partition("@nk_unguarded")[2]
    assert "store" in unguarded
    assert "br i1 %" not in unguarded


MIX = "s ^= s << 13; s ^= s >> 7; s ^= s << 17"
ROUNDS = f"for _ in range(12): {MIX}"


@pytest.mark.parametrize(
    ("body", "stalls"),
    [
        (f"s = x[0]\n{ROUNDS}\nout[i] = s + i", True),
        (f"s = x[0]\n{'; '.join([MIX] * 12)}\nout[i] = s + i", True),
        (f"cuda.syncthreads(); s = x[cuda.blockIdx.x]\n{ROUNDS}\nout[i] = s + i", True),
        (f"for j in range(out.size):\n s = x[i]\n {ROUNDS}\n out[j] = s + j", True),
        ("s = x[0]\nfor _ in range(32): s = 2 * min(s, 1000003 - s)\nout[i] = s + i", True),
        (f"s = 5\nif x[0] > 0: s = 7; x[1] = 1\n{ROUNDS}\nout[i] = s + i", True),
        (f"s = x[0] + i\n{ROUNDS}\nout[i] = s", False),
        (f"s = x.size\n{ROUNDS}\nout[i] = s + i", False),
    ],
)
def test_only_a_long_hash_that_all_lanes_share_is_not_vectorised(monkeypatch, body, stalls):
    found, asks = [], uniform.stalls_vectoriser
    # Always true, so that a miss fails here and does not compile for hours.
    monkeypatch.setattr(uniform, "stalls_vectoriser", lambda flow: not found.append(asks(flow)))
    source = "def k(out, x):\n i = cuda.grid(1)\n " + body.replace("\n", "\n ")
    signature = (ArrayType(np.dtype("i8"), 1, "C"),) * 2
    cpu.to_binaries(
        define(source)["k"], signature, _compiler.Options(), "host", cpu.new_translator()
    )
    assert found == [stalls]


def test_a_long_hash_of_a_seed_in_memory_compiles():
    script = f"""
        import numpy as np, nkcore as nk
        from numba import cuda
        def mix(s):
            {ROUNDS}
            return s
        helper = cuda.jit(mix, device=True)
        @nk.kernel
        def seeded(out, seed): out[cuda.grid(1)] = helper(seed[0]) + cuda.grid(1)
        seeded[2, 32](out := np.zeros(64, "i8"), seed := np.array([5]))
        print((out == mix(seed) + np.arange(64)).all())
    """
    assert run_script(script, NKCORE_DEVICE="cpu") == "True\n"


@nk.kernel
def two_strided_passes(totals, visits, x):
    """Each block keeps shared, local and plain values of its own across both loops."""
    shared, own = cuda.shared.array(0, int64), cuda.local.array(3, int64)
    t, row = cuda.threadIdx.x, cuda.blockIdx.y + cuda.gridDim.y * cuda.blockIdx.z
    shared[t], own[:] = cuda.blockIdx.x, 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), x.shape[1], cuda.gridsize(1)):
        own[x[row, i] % 3] += x[row, i]
        visits[row, i] += 1
    steps = 0
    for i in range(cuda.grid(1), x.shape[1], cuda.gridsize(1)):
        if x[row, i] == 0:
            break
        steps += 1
    shared[t] += own[0] + own[1] + own[2] + steps
    cuda.syncthreads()
    totals[row, cuda.grid(1)] += shared[cuda.blockDim.x - 1 - t]


@pytest.mark.parametrize("threads", [1, 7, 32, 300])
@pytest.mark.parametrize("grid", [(3, 1, 1), (13 * CORES + 1, 1, 1), (23 * CORES, 3, 2)])
@pytest.mark.parametrize("turns", [0.4, 1, 6.3])
def test_blocks_that_go_round_loops_together_each_run_once(stream, grid, threads, turns):
    rows, width = grid[1] * grid[2], grid[0] * threads
    x = np.random.default_rng(0).integers(0, 200, (rows, int(turns * width)))
    totals, visits = (nk.zeros(shape, "i8", stream=stream) for shape in ((rows, width), x.shape))
    two_strided_passes[grid, threads, stream, 8 * threads](totals, visits, x.copy())

    by_turn = np.pad(x, ((0, 0), (0, -x.shape[1] % width))).reshape(rows, -1, width)
    sums = by_turn.sum(1) + np.cumprod(by_turn != 0, axis=1).sum(1)
    expected = sums.reshape(rows, -1, threads)[..., ::-1] + np.arange(grid[0])[:, None]
    nk.testing.assert_equal(totals, expected.reshape(rows, width))
    assert nk.compare(visits, 1)


def test_a_block_that_fails_leaves_the_rest_of_its_group_to_finish(stream):
    @nk.kernel
    def diverge(out):
        if cuda.blockIdx.x == 1:
            if cuda.threadIdx.x < 4:
                cuda.syncthreads()
                out[0] = -1
            else:
                cuda.syncthreads()
        for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
            out[i] = 1

    blocks = 64 * CORES
    out = nk.zeros((3, blocks, 8), "i4", stream=stream)
    diverge[blocks, 8, stream](out.reshape(-1))
    with pytest.raises(nk.KernelError, match=r"block \(1, 0, 0\).*syncthreads"):
        stream.synchronize()
    expected = np.ones(out.shape, "i4")
    expected[:, 1] = 0
    nk.testing.assert_equal(out, expected)


def first_marked(out, marks, n):
    i = -1
    for i in range(cuda.grid(1), n, cuda.gridsize(1)):
        if marks[i]:
            break
    out[cuda.grid(1)] = i


def test_the_counter_of_a_grid_stride_loop_outlives_it():
    marks, out = np.zeros(40, bool), np.zeros(4, np.int64)
    marks[[4, 13, 22]] = True
    nk.kernel(first_marked)[2, 2](out, marks, marks.size)
    assert out.tolist() == [4, 13, 22, 39]
