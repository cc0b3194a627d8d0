import operator
import pickle

import numpy as np
import pytest
from internals import backend_of
from numba import cuda, float32

import nkcore as nk
from nkcore import lang
from nkcore._inspection import explaining


def by_line(kernel, explanation):
    """By the distance from the kernel's decorator."""
    return {c.line - kernel.py_func.__code__.co_firstlineno: c for c in explanation.lines}


@nk.kernel
def gather(out, x, where):
    i = cuda.grid(1)
    at = where[i]
    value = x[at]
    out[i] = value


@nk.kernel
def through_shared(out, where):
    s, t = cuda.shared.array(2048, out.dtype), cuda.threadIdx.x
    at = where[t]
    s[at] = t
    value = s[at]
    out[t] = value


LANES = np.arange(32)


@pytest.mark.parametrize(
    ("dtype", "where", "sectors", "ideal"),
    [
        ("f4", LANES, 4, 4),
        ("f4", LANES[::-1], 4, 4),
        ("f4", LANES + 1, 5, 4),
        ("f4", 2 * LANES, 8, 4),
        ("f4", 8 * LANES, 32, 4),
        ("f4", 0 * LANES, 1, 1),
        ("f8", LANES, 8, 8),
        ("u1", LANES, 1, 1),
        ("u1", 4 * LANES, 4, 1),
    ],
)
def test_sectors(dtype, where, sectors, ideal):
    found = gather[1, 32].explain(np.zeros(32, dtype), np.zeros(256, dtype), where)
    read = by_line(gather, found)[4]
    assert (read.sectors, read.ideal_sectors, read.wavefronts) == (sectors, ideal, 0)
    assert not found.sampled


def test_sectors_follow_the_arguments_alignment():
    x = nk.zeros(256, "f4")
    found = gather[1, 32].explain(nk.zeros(32, "f4"), x[1:], LANES)
    assert by_line(gather, found)[4].sectors == 5


@pytest.mark.parametrize(
    ("dtype", "where", "stored", "loaded", "ideal"),
    [
        ("f4", LANES, 1, 1, 1),
        ("f4", 2 * LANES, 2, 2, 1),
        ("f4", 32 * LANES, 32, 32, 1),
        ("f4", 33 * LANES, 1, 1, 1),
        ("f4", LANES % 2 * 32, 2, 2, 1),
        ("u1", LANES, 1, 1, 1),
        ("f8", LANES, 2, 2, 2),
        ("f8", 2 * LANES, 4, 4, 2),
        ("f8", LANES // 2, 2, 1, 1),
    ],
)
def test_wavefronts(dtype, where, stored, loaded, ideal):
    lines = by_line(through_shared, through_shared[1, 32].explain(np.zeros(32, dtype), where))
    assert (lines[4].wavefronts, lines[5].wavefronts) == (stored, loaded)
    assert (lines[5].ideal_wavefronts, lines[5].sectors) == (ideal, 0)


@cuda.jit(device=True)
def fetch(x, i):
    return x[i]


def test_lanes_are_in_one_request_if_they_are_in_the_same_turn_and_call():
    @nk.kernel
    def ragged(out, x):
        t, total = cuda.threadIdx.x, float32(0)
        for row in range(4):
            if t % 4 == row:
                total += x[row, t]
        for row in range(t // 16 + 1):
            total += fetch(x[row], t) + fetch(x[3], t)
        out[t] = total

    found = ragged[1, 32].explain(np.zeros(32, "f4"), np.zeros((4, 32), "f4"))
    lines = by_line(ragged, found)
    assert (lines[5].sectors, lines[5].active) == (16, 0.25)
    assert (lines[7].active, lines[8].active) == (0.75, 1)
    assert found.lines[0].sectors == 2 * (4 + 2)
    assert "return x[i]" in str(found)


def test_a_wide_load_is_one_request_and_lang_counts_on_the_users_line():
    @nk.kernel
    def wide(out, x):
        values = lang.load(x, 4 * cuda.threadIdx.x, 4)
        out[cuda.threadIdx.x] = lang.block_reduce(values[0] + values[3], operator.add)

    found = wide[1, 64].explain(np.zeros(64, "f4"), np.zeros(256, "f4"))
    assert by_line(wide, found).keys() == {2, 3}
    assert (found.lines[0].sectors, found.lines[0].ideal_sectors) == (32, 32)
    assert found.lines[1].wavefronts
    assert found.advice == ()


def scale(out, x):
    i, j = cuda.grid(2)
    out[i, j] = 0.5 * x[i, j]


def test_advice_is_specific_and_ranked():
    x = np.zeros((64, 64), "f4")
    found = nk.kernel(scale)[(2, 8), (32, 8)].explain(x.copy(), x)
    line = scale.__code__.co_firstlineno + 2
    assert [cost.float64 for cost in found.lines] == [False, True]
    assert (
        f"line {line} reads 32 sectors a request where 4 would do: neighbouring threads differ in "
        "the first index of x. Let threadIdx.x run along the last, or go through a shared tile."
    ) in found.advice[:2]
    assert found.advice[2].startswith(f"line {line} computes in float64")
    assert pickle.loads(pickle.dumps(found)) == found
    mended = nk.kernel(scale, promotion="numpy")[(2, 8), (32, 8)].explain(x.copy().T, x.T)
    assert mended.advice == ()
    assert not any(cost.float64 for cost in mended.lines)


def test_advice_on_other_faults():
    @nk.kernel
    def column(out):
        tile, (x, y) = cuda.shared.array((32, 32), float32), cuda.grid(2)
        tile[x, y] = out[y, x]

    @nk.kernel
    def field(points):
        points[cuda.grid(1)].x = 1

    @nk.kernel
    def uneven(out):
        for k in range(100 if cuda.threadIdx.x % 32 == 0 else 1):
            out[cuda.grid(1)] += float32(k)

    points, row = np.zeros(64, [(name, "f4") for name in "xyzw"]), np.zeros(64, "f4")
    strided = nk.zeros(256, "f4")[::4]
    for launch, arguments, expected in [
        (column[1, (32, 32)], [np.zeros((32, 32), "f4")], "Pad it to the shape (32, 33)"),
        (field[1, 64], [points.view(np.dtype(points.dtype.descr, align=True))], "each field"),
        (uneven[1, 64], [row], "runs with 4% of a warp's lanes"),
        (gather[1, 64], [row, strided, np.arange(64)], "x is a view with gaps"),
        (gather[1, 64], [row, np.zeros(4096, "f4"), np.arange(64) ** 2], "scattered over x"),
        (gather[4, 16], [row, row + 1, np.arange(64)], "blocks of 16 threads"),
        (gather[1, 64, 0, 200_000], [row, row + 1, np.arange(64)], "for want of shared memory"),
    ]:
        assert expected in launch.explain(*arguments).advice[0]


def test_good_kernels_get_no_advice():
    @nk.kernel
    def tree(out, x):
        s, t, half = cuda.shared.array(256, float32), cuda.threadIdx.x, 128
        s[t] = x[cuda.grid(1)] + x[max(cuda.grid(1) - 1, 0)]
        while half:
            cuda.syncthreads()
            if t < half:
                s[t] += s[t + half]
            half //= 2
        if t == 0:
            out[cuda.blockIdx.x] = s[0]

    @nk.kernel
    def shuffles(out, x):
        s, t, total = cuda.shared.array(8, float32), cuda.threadIdx.x, x[cuda.grid(1)]
        for distance in (16, 8, 4, 2, 1):
            total += cuda.shfl_down_sync(0xFFFFFFFF, total, distance)
        if t % 32 == 0:
            s[t // 32] = total
        cuda.syncthreads()
        if t == 0:
            out[cuda.blockIdx.x] = s.sum()

    for kernel in tree, shuffles:
        assert kernel[4, 256].explain(np.zeros(4, "f4"), np.zeros(1024, "f4")).advice == ()


def test_a_reduction_that_spreads_its_few_threads_over_all_warps_gets_advice():
    @nk.kernel
    def interleaved(out):
        s, t, apart = cuda.shared.array(256, float32), cuda.threadIdx.x, 1
        s[t] = out[t]
        while apart < 256:
            cuda.syncthreads()
            if t % (2 * apart) == 0:
                s[t] += s[t + apart]
            apart *= 2
        out[t] = s[t]

    (advice,) = interleaved[1, 256].explain(np.zeros(256, "f4")).advice
    assert "runs with 17% of a warp's lanes" in advice


@nk.kernel
def copy(out, x):
    out[cuda.grid(1)] = x[cuda.grid(1)]


def test_no_advice_where_nothing_would_help():
    @nk.kernel
    def histogram(keys):
        bins = cuda.shared.array(256, np.int32)
        for row in keys:
            cuda.atomic.add(bins, row[cuda.threadIdx.x], 1)

    @nk.kernel
    def doubles(bodies):
        bodies[cuda.grid(1)].mass *= 2.5

    keys = np.random.default_rng(0).integers(0, 256, (16, 32), "u1")
    assert histogram[1, 32].explain(keys).advice == ()
    assert doubles[1, 64].explain(np.zeros(64, np.dtype([("mass", "f8")], align=True))).advice == ()
    assert copy[1, 64].explain(np.zeros(64, "c8"), np.zeros(64, "c8")).advice == ()
    assert copy[1, 64].explain(nk.zeros(65, "u1")[1:], nk.zeros(65, "u1")[1:]).advice == ()


def test_advice_names_the_real_cause():
    @nk.kernel
    def lookup(out, table):
        out[cuda.grid(1)] = table.weights[8 * cuda.grid(1)]

    @nk.kernel
    def heights(out, points):
        out[cuda.grid(1)] = points[cuda.grid(1), 2]

    @nk.kernel(promotion="numpy")
    def ramp(out):
        out[cuda.grid(1)] = cuda.grid(1) / out.size

    row, table = np.zeros(32, "f4"), np.zeros(1, [("weights", "f4", (256,))])[0]
    records = np.zeros((2, 32), np.dtype([("a", "f8", (4,))], align=True))
    for kernel, arguments, expected in [
        (lookup, [row, table], "32 bytes apart in table"),
        (heights, [row, np.zeros((32, 3), "f4")], "too short for a warp. Store it transposed"),
        (ramp, [row], "as in np.float32(i) / n"),
        (gather, [row, np.zeros(999, "f4"), LANES // 3 * 64 + LANES % 3], "scattered over x"),
        (copy, records, "a byte at a time"),
    ]:
        assert expected in (found := kernel[1, 32].explain(*arguments)).advice[0]
    assert found.lines[0].sectors == 2 * 32 * 32


def test_the_padding_that_is_advised_is_the_best_for_all_accesses():
    @nk.kernel
    def flip(out, width: nk.Const):
        tile, (x, y) = cuda.shared.array((16, width), float32), cuda.grid(2)
        tile[y, x] = out[y, x]
        cuda.syncthreads()
        out[y, x] = tile[x, y]

    plain, padded = (flip[1, (16, 16)].explain(np.zeros((16, 16), "f4"), n) for n in (16, 18))
    assert plain.advice[0].endswith("Pad it to the shape (16, 18).")
    assert (sum(cost.wavefronts for cost in padded.lines), padded.advice) == (24, ())


def test_a_large_grid_is_sampled_evenly(monkeypatch):
    @nk.kernel
    def triangle(out):
        for _ in range(cuda.blockIdx.x // 100):
            out[cuda.grid(1)] = 1

    monkeypatch.setattr(explaining, "_MOST_EVENTS", 1 << 21)
    found = triangle[4000, 128].explain(nk.empty(4000 * 128, "f4"))
    assert found.sampled
    assert by_line(triangle, found)[3].sectors == pytest.approx(16 * 100 * sum(range(40)), rel=0.02)


def test_a_block_that_never_ends_is_cut_short_and_not_timed(monkeypatch):
    @nk.kernel
    def endless(out):
        for k in range(1 << 62):
            out[0] = k

    monkeypatch.setattr(explaining, "_LAST_END", 0.1)
    found = endless[1, 1].explain(np.zeros(1))
    assert (found.sampled, found.timing) == (True, None)
    assert "too long" in str(found)


def test_a_kernel_that_fails_is_not_explained():
    with pytest.raises(nk.KernelError, match="index 32 is out of range for x"):
        gather[1, 32].explain(np.zeros(32, "f4"), np.zeros(32, "f4"), LANES + 1)


def hungry(out, x):
    kept, s = cuda.local.array(48, float32), cuda.shared.array(8192, float32)
    for k in range(48):
        kept[k] = x[k]
    s[cuda.threadIdx.x] = 1
    cuda.syncthreads()
    for k in range(48):
        out[k] = kept[47 - k] * s[k]


def test_registers_and_spills_come_from_the_cubin():
    x = np.zeros(48, "f4")
    free = nk.kernel(hungry)[1, 64].explain(x.copy(), x, arch="sm_90")
    assert (free.registers > 48, free.spilled_bytes, free.occupancy) == (True, 0, 6 * 64 / 2048)
    tight = nk.kernel(hungry, max_registers=32)[1, 64].explain(x.copy(), x, arch="sm_86")
    assert (tight.registers, tight.occupancy) == (32, 3 * 64 / 1536)
    assert any(f"spills {tight.spilled_bytes} bytes" in sentence for sentence in tight.advice)
    with pytest.raises(ValueError, match="has no 'sm_1'"):
        nk.kernel(hungry)[1, 64].explain(x.copy(), x, arch="sm_1")


@nk.kernel
def append(out, count):
    out[cuda.atomic.add(count, 0, 1)] = 1


def test_timing_runs_on_copies_that_are_restored(device):
    out, count = nk.zeros(64, "f4"), nk.zeros(1, "i4")
    found = append[1, 64].explain(out, count)
    assert (found.timing is None) == (device.kind == "cpu")
    timing = found.timing or nk.kernel(append, checked=True)[1, 64]._time((out, count), 264)
    assert (timing.nbytes, timing.device > 0) == (264, True)
    assert nk.compare(out, 0)
    assert nk.compare(count, 0)


@pytest.mark.gpu
def test_registers_and_occupancy_are_the_drivers(device):
    from cuda.bindings import driver

    kernel, backend = nk.kernel(hungry), backend_of(device)
    out, x = nk.zeros(48, "f4"), nk.zeros(48, "f4")
    info, (variant,) = kernel.compile(out, x), kernel._state.variants.values()
    query = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
    for threads, shared in (64, 0), (512, 0), (96, 15_000):  # Registers limit the second.
        found = kernel[1, threads, 0, shared].explain(out, x)
        blocks = backend.call(query, variant.function.handle & ~1, threads, shared)
        assert found.registers == info.registers
        assert found.occupancy == blocks * threads / backend.multiprocessor.threads
