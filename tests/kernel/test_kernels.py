import copy
import math
import os
import pickle
import weakref
from collections import namedtuple

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import grid
from support import assign, increase

import nkcore as nk

WEIGHTS = np.array([1.0, 2.0, 3.0])
Range = namedtuple("Range", "low high")


@cuda.jit(device=True)
def position():
    return cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x


@numba.njit
def square(x):
    return x * x


@cuda.jit(device=True)
def put(target, index, value=1):
    target[index] = value


def test_the_example_in_the_readme(device, first, second):
    @nk.kernel
    def scale(out, x, a):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = a * x[i]

    x = nk.full(1 << 20, 3, "float32", stream=first)
    out = nk.empty_like(x)
    scale.forall(x.size, stream=second)(out, x, 2.0)
    assert nk.compare(out, 6)


def test_every_thread_of_a_3d_grid_runs_once_with_its_indices():
    @nk.kernel
    def indices(out, sizes):
        x, y, z = grid(3)
        out[x, y, z, 0] += 1
        out[x, y, z, 1] = cuda.threadIdx.x + 10 * cuda.threadIdx.y + 100 * cuda.threadIdx.z
        out[x, y, z, 2] = cuda.blockIdx.x + 10 * cuda.blockIdx.y + 100 * numba.cuda.blockIdx.z
        sizes[0], sizes[1], sizes[2] = cuda.gridsize(3)
        sizes[3] = cuda.blockDim.x + 10 * cuda.blockDim.y + 100 * cuda.blockDim.z
        sizes[4] = cuda.gridDim.x + 10 * cuda.gridDim.y + 100 * cuda.gridDim.z
        sizes[5] = cuda.warpsize

    out, sizes = nk.zeros((10, 9, 8, 3), "i4"), nk.zeros(6, "i4")
    indices[(2, 3, 4), (5, 3, 2)](out, sizes)
    x, y, z = np.indices((10, 9, 8))
    expected = 1 + 0 * x, x % 5 + y % 3 * 10 + z % 2 * 100, x // 5 + y // 3 * 10 + z // 2 * 100
    nk.testing.assert_equal(out, np.stack(expected, axis=-1))
    nk.testing.assert_equal(sizes, [10, 9, 8, 235, 432, 32])


def test_helpers_globals_closures_and_defaults():
    offset = 10

    @nk.kernel
    def mix(out, x, scale=2):
        for i in range(position(), x.size, cuda.gridsize(1)):
            put(out, i, scale * square(x[i]) * WEIGHTS[i % 3] + offset)

    x, out = np.arange(1000.0), nk.empty(1000)
    for extra in ((), (3,), ()):
        mix[3, 32](out, x, *extra)
        nk.testing.assert_equal(out, (*extra, 2)[0] * x**2 * np.resize(WEIGHTS, 1000) + 10)


def test_indices_are_64_bits_wide(pool):
    @nk.kernel
    def last(out, n):
        if cuda.grid(1) == n - 1:
            out[0] = cuda.grid(1)

    out = nk.zeros(1, "i8")
    last.forall(2**31 + 5, 1024)(out, 2**31 + 5)
    assert out.item() == 2**31 + 4


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_math(dtype):
    @nk.kernel
    def functions(out, x):
        i = cuda.grid(1)
        v = x[i]
        fraction, whole = math.modf(v)
        out[i, 0] = math.sin(v) + math.exp(v / 9) + math.sqrt(abs(v)) + math.atan2(v, 2) + math.pi
        out[i, 1] = math.floor(v * 1e30) / 1e30 + math.ceil(v) + math.trunc(v)
        out[i, 2] = math.fmod(v, 1.5) + fraction - whole + v**3
        out[i, 3] = 1 / (v - v)
        out[i, 4] = math.isnan(math.log(v))

    x, out = np.linspace(-5, 5, 64, dtype=dtype), nk.empty((64, 5), dtype)
    functions[2, 32](out, x)
    expected = (
        np.sin(x) + np.exp(x / 9) + np.sqrt(abs(x)) + np.arctan2(x, 2) + np.pi,
        x + np.ceil(x) + np.trunc(x),
        np.fmod(x, 1.5) + np.modf(x)[0] - np.trunc(x) + x**3,
        x + np.inf,
        x < 0,
    )
    nk.testing.assert_close(out, np.stack(expected, axis=1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["i4", "u8", "f4", "f8"])
def test_arithmetic_atomics_lose_no_update(dtype):
    @nk.kernel
    def tally(out, x):
        i = cuda.grid(1)
        cuda.atomic.add(out, (0, i % 2), 1)
        cuda.atomic.sub(out, (1, i % 2), 1)
        cuda.atomic.max(out, (2, i % 2), x[i])
        cuda.atomic.min(out, (3, i % 2), x[i])

    n = 1 << (20 if nk.device().kind == "cpu" else 13)  # A GPU retries max and min in a loop.
    out = nk.to_device(np.array([[0, 0], [n, n], [0, 0], [n, n]], dtype))
    tally[n // 256, 256](out, np.arange(n, dtype=dtype))
    nk.testing.assert_equal(out, [[n // 2] * 2, [n // 2] * 2, [n - 2, n - 1], [0, 1]])


def test_the_other_atomics():
    @nk.kernel
    def others(words, reals, tickets):
        i = cuda.grid(1)
        tickets[cuda.atomic.inc(words, 0, 1000)] += 1
        cuda.atomic.dec(words, 1, 9)
        cuda.atomic.or_(words, 2, 1 << i % 8)
        cuda.atomic.and_(words, 3, 0xFF ^ 1 << i % 4)
        cuda.atomic.xor(words, 4, i + 1)
        cuda.atomic.add(words, 6, cuda.atomic.exch(words, 5, 1))
        cuda.atomic.add(words, 8, cuda.atomic.cas(words, 7, 0, 5) == 0)
        cuda.atomic.compare_and_swap(words[9:], 0, 3)
        cuda.atomic.nanmax(reals, 0, i if i % 2 else math.nan)
        cuda.atomic.nanmin(reals, 1, i)
        cuda.atomic.max(reals, 2, i)

    words, reals = np.uint32([0, 0, 0, 0xFF, 0, 0, 0, 0, 0, 0]), np.full(3, np.nan)
    tickets = nk.zeros(64, "i4")
    others[2, 32](words, reals, tickets)
    assert words.tolist() == [64, 6, 0xFF, 0xF0, 64, 1, 63, 5, 1, 3]
    np.testing.assert_array_equal(reals, [63, 0, np.nan])
    assert nk.compare(tickets, 1)


def test_scalars_and_tuples_keep_their_types():
    @nk.kernel
    def gather(out, flag, small, real, big, wave, pair, bounds, last):
        out[0], out[1], out[2], out[3], out[4] = flag, small, real, big >> 60, wave
        out[5], out[6], out[7] = pair[0][pair[1]], bounds.high - bounds.low, last

    out, table = nk.empty(8, "c16"), nk.to_device([4, 5])
    for _ in range(2):
        scalars = True, np.int8(-3), np.float32(0.5), 2**63, np.complex64(1 + 2j)
        gather[1, 1](out, *scalars, (table, 1), Range(np.uint16(1), 3.5), np.uint8(7))
        nk.testing.assert_equal(out, [1, -3, 0.5, 8, 1 + 2j, 5, 2.5, 7])


def test_repeated_launches_notice_every_change_of_argument():
    x = nk.zeros((2, 8), "f8")
    row, column, narrow = x[0], x[:, 0], nk.zeros(8, "f4")
    for _ in range(3):
        for target, amount in ((row, 1), (row, 0.5), (column, 1), (narrow, np.float32(2))):
            increase[1, 8](target, amount)
    assert x.to_numpy()[:, :2].tolist() == [[7.5, 4.5], [3, 0]]
    assert nk.compare(narrow, 6)
    frozen = row.as_readonly()
    assign[1, 8](narrow, frozen)
    with pytest.raises(ValueError, match="argument x is read-only"):
        increase[1, 8](frozen, 1)
    with pytest.raises(ValueError, match="64 bits"):
        increase[1, 8](row, 1 << 64)
    with pytest.raises(ValueError, match="aligned"):
        increase[1, 8](x.view("u1")[0, 1:33].view("f8"), 1)
    row.close()
    with pytest.raises(nk.ClosedError):
        increase[1, 8](row, 1)


def test_records_and_zero_dimensional_arrays():
    @nk.kernel
    def total(out, points):
        for point in points:
            out[()] += point.x * point.weight
            point.weight = 0

    points = np.array([(1.5, 2), (2.0, 3)], np.dtype([("x", "f8"), ("weight", "i2")], align=True))
    out = nk.zeros(())
    total[1, 1](out, points)
    assert (out.item(), points["weight"].tolist()) == (9, [0, 0])


def test_host_arrays_that_overlap_still_do_on_the_device():
    @nk.kernel
    def both(a, b):
        a[1] = 5
        b[1] += b[0]

    host = np.arange(6.0)
    both[1, 1](host[:3], host[1::2])
    assert host.tolist() == [0, 5, 2, 8, 4, 5]


def writes_through_a_view(a, b, c):
    row = a[0]
    row[0] = b[0, 0] + len(c)


def writes_through_a_helper(a, b, c):
    put(b[1], 0, square(a[0, 0]))


def writes_atomically(a, b, c):
    cuda.atomic.add(c, (0, 0), a[0, 0] + math.sqrt(b[0, 0]))


def writes_either(a, b, c):
    target = a if c[0, 0] else b
    target[0, 0] = 1


def writes_in_a_loop(a, b, c):
    for pair in zip(a, c):  # noqa: B905
        pair[1][0] = b.shape[0]


def only_accumulates(a, b, c):
    total = a[0, 0]
    for row in b:
        total += row[0]
    c[0, :] = total


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (writes_through_a_view, "a"),
        (writes_through_a_helper, "b"),
        (writes_atomically, "c"),
        (writes_either, "ab"),
        (writes_in_a_loop, "ac"),  # Unsure, so both count.
        (only_accumulates, "c"),
    ],
)
def test_which_arguments_are_written(function, written):
    a = nk.zeros((2, 2))
    assert nk.kernel(function).compile(a, a, a).writes == tuple(written)


def test_reads_overrules_a_doubt():
    a, c = nk.zeros((2, 2)), nk.zeros((2, 2))
    nk.kernel(writes_in_a_loop, reads=["a"])[1, 1](a.as_readonly(), a, c)
    assert c.to_numpy().tolist() == [[2, 0], [2, 0]]
    with pytest.raises(ValueError, match="parameters are"):
        nk.kernel(writes_in_a_loop, reads=["d"])


def test_a_cuda_jit_kernel_is_taken_with_its_options():
    @cuda.jit(fastmath=True, lineinfo=True)
    def ones(x):
        x[cuda.grid(1)] = 1

    a, limited = nk.zeros(64), nk.kernel(ones, launch_bounds=64, max_registers=32)
    limited.forall(64)(a)
    assert nk.compare(a, 1)
    with pytest.raises(ValueError, match="at most 64 threads"):
        limited[1, 128](a)


def test_a_bound_launch_keeps_its_arguments(first):
    a = nk.zeros(8)
    step = increase.forall(8, stream=first).bind(a[:], 1.5)
    assert nk.compare(a, 0)
    for _ in range(4):
        step()
    assert nk.compare(a, 6)


def test_a_bound_launch_is_like_a_function(first):
    a = nk.zeros(8)
    step = increase[1, 8, first].bind(a, 1.5)
    step.label = step.__name__, step.__qualname__
    assert copy.deepcopy([step]) == [weakref.ref(step)()]
    with pytest.raises(TypeError):
        step(a)
    step(**{})  # noqa: PIE804
    assert nk.compare(a, 1.5)


def test_a_kernel_without_arguments_runs(device):
    nk.kernel(lambda: None)[1, 1, 0]()
    device.default_stream.synchronize()
    assert device.default_stream.is_done


def test_a_kernel_pickles_by_name():
    assert pickle.loads(pickle.dumps(increase)) is increase


@pytest.mark.parametrize(
    ("error", "launch"),
    [
        (ValueError, lambda a: increase[0, 1](a, 1)),
        (ValueError, lambda a: increase[1, 1025](a, 1)),
        (ValueError, lambda a: increase[1, (32, 33)](a, 1)),
        (ValueError, lambda a: increase[1, (1, 1, 65)](a, 1)),
        (ValueError, lambda a: increase[(1, 65536), 1](a, 1)),
        (ValueError, lambda a: increase[(1, 1, 1, 1), 1](a, 1)),
        (ValueError, lambda a: increase[1](a, 1)),
        (ValueError, lambda a: increase[1, 1, 0, 1 << 20](a, 1)),
        (ValueError, lambda a: increase.forall(-1)(a, 1)),
        (TypeError, lambda a: (increase[1, 1], increase[1.0, 1](a, 1))),
        (TypeError, lambda a: increase[1, 1, "stream"](a, 1)),
        (TypeError, lambda a: increase[1, 1](a)),
        (TypeError, lambda a: increase[1, 1](a, [1])),
        (TypeError, lambda a: increase[1, 1](a, None)),
        (TypeError, lambda a: increase(a, 1)),
        (ValueError, lambda a: increase[1, 1](a, (0,) * 600)),
        (TypeError, lambda a: nk.kernel(fastmaths=True)),
        (TypeError, lambda a: nk.kernel(lambda *arrays: None)),
        (TypeError, lambda a: nk.kernel(lambda x: x[0])[1, 1](a)),
    ],
)
def test_a_bad_launch_queues_nothing(error, launch):
    a = nk.zeros(4)
    with pytest.raises(error):
        launch(a)
    assert nk.compare(a, 0)


def test_a_compile_error_names_the_kernel_and_the_line():
    @nk.kernel
    def broken(x):
        x[0] = x.no_such_attribute

    with pytest.raises(TypeError, match=r"(?s)broken\(float64\[::1\]\).*x\.no_such_attribute"):
        broken[1, 1](nk.zeros(1))


def test_the_cpu_device_runs_blocks_side_by_side():
    @nk.kernel
    def meet(arrived, saw_all):
        cuda.atomic.add(arrived, 0, 1)
        for _ in range(2_000_000_000):
            if cuda.atomic.cas(arrived, 0, -1, -1) == cuda.gridDim.x:
                saw_all[cuda.blockIdx.x] = True
                break

    cores = len(os.sched_getaffinity(0))
    saw_all = nk.zeros(cores, bool, device="cpu")
    meet[cores, 1](nk.zeros(1, "i4", device="cpu"), saw_all)
    assert nk.compare(saw_all, True)


@pytest.mark.gpu
def test_shared_memory_and_16_bit_floats_on_a_gpu():
    @nk.kernel
    def reverse(x):
        tile = cuda.shared.array(0, numba.float32)
        i = cuda.threadIdx.x
        tile[200 * i] = x[i]
        cuda.syncthreads()
        x[i] = tile[200 * (x.size - 1 - i)]

    for dtype in ("float16", "bfloat16"):
        x = nk.to_device(np.arange(64).astype(nk.empty(1, dtype).dtype))
        reverse[1, 64, 0, 52_000](x)
        nk.testing.assert_equal(x, np.arange(64)[::-1])
    assert reverse.compile(x).registers > 0
