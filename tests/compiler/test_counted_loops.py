"""`range` loops visit Python's values with the optimiser and without, and are plainer with it."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from targets import binary_for, constant_stored, define

import nkcore as nk

MOST, THREADS = 6, 2  # Each loop is cut short after MOST steps.
# Each spelling shows the compiler something else of the bounds, and so gets other code.
SPELLINGS = [
    "a",
    "a, b",
    "a, b, c",
    "a, b, -1",
    "a, b, 3",
    "a, b, -3",
    "1, b",
    "1, b, 2",
    "1, b, c",
    "a, 5",
    "a, 5, 2",
    "a, -1, -1",
    "a, 1, -2",
    "3, b, -1",
    "t, b, cuda.gridsize(1)",
    "a, b, cuda.gridsize(1)",
    "t, x.size, cuda.gridDim.x * cuda.blockDim.x",
    "x.size - 1, -1, -2",
    "-t, len(x), t + 1",
    "0, x.shape[0], (1 << 63) - 1",
    "(1 << 63) - 3, b",
    "(1 << 63) - 5, (1 << 63) - 1, 3",
    "-(1 << 63) + 4, -(1 << 63), -3",
]
VISIT = """
    seen = 0
    for i in range({}):
        out[case, t, {}, seen] = i
        seen += 1
        if seen == MOST:
            break
    out[case, t, {}, MOST] = seen
"""


def both_ways(monkeypatch, function, **options):
    """With the optimiser, and without."""
    kernels = []
    for setting in "10":
        monkeypatch.setenv("NKCORE_OPTIMIZE", setting)
        kernels.append(nk.kernel(function, **options))
    return kernels


def visits(monkeypatch, spellings, cases, **options):
    """Each way: for each case, thread and spelling, the values visited and then their number."""
    source = "def k(out, cases, x, case):\n    t, (a, b, c) = cuda.grid(1), cases[case]\n"
    source += "".join(VISIT.format(each, at, at) for at, each in enumerate(spellings))
    results, on_device = [], nk.to_device(cases)
    for kernel in both_ways(monkeypatch, define(source, MOST=MOST)["k"], **options):
        out = nk.zeros((len(cases), THREADS, len(spellings), MOST + 1), cases.dtype)
        for case in range(len(cases)):
            kernel[1, THREADS](out, on_device, on_device[:7, 0], case)
        results.append(out.to_numpy())
    return results


def awkward_cases(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = [low, low + 7, -2, 0, 3, high // 2 + 2, high - 4, high]
    steps = [1, 2, -1, -3, high, low, high // 2]
    return np.array(list(itertools.product(ends, ends, steps)), dtype)


def assert_as_python(found, spellings, cases):
    """For unsigned bounds, wherever their distance is less than 2⁶³."""
    sizes = SimpleNamespace(x=THREADS), SimpleNamespace(x=1)
    stand_in = SimpleNamespace(gridsize=lambda _: THREADS, blockDim=sizes[0], gridDim=sizes[1])
    ranges, judged = [compile(f"range({each})", each, "eval") for each in spellings], 0
    for (case, (a, b, c)), t in itertools.product(enumerate(cases.tolist()), range(THREADS)):
        names = {"a": a, "b": b, "c": c, "t": t, "x": np.zeros(7), "cuda": stand_in}
        for code, row in zip(ranges, found[case, t].tolist(), strict=True):
            python = eval(code, names)
            if cases.dtype.kind == "i" or abs(python.stop - python.start) < 1 << 63:
                assert row[: row[MOST]] == list(python[:MOST]), (code.co_filename, python)
                judged += 1
    assert judged > found[..., 0].size // 2


@pytest.mark.parametrize(
    ("dtype", "spellings", "promotion"),
    [
        (np.int64, SPELLINGS, "numba"),
        (np.int32, SPELLINGS[:6], "numba"),
        (np.int32, SPELLINGS[:6], "numpy"),
    ],
)
def test_any_bounds_and_steps(monkeypatch, dtype, spellings, promotion):
    cases = awkward_cases(dtype)
    on, off = visits(monkeypatch, spellings, cases, promotion=promotion)
    np.testing.assert_array_equal(on, off)
    assert_as_python(on, spellings, cases)


def test_unsigned_bounds(monkeypatch):
    ends = [0, 3, (1 << 63) - 2, (1 << 63) + 1, (1 << 64) - 4, (1 << 64) - 1]
    cases = np.array(list(itertools.product(ends, ends, [1, 2, 1 << 62])), np.uint64)
    spellings = ["a", "a, b", "a, b, c", "a, b, 2", "a, b, -1", "a, b, -2"]
    on, off = visits(monkeypatch, spellings, cases)
    np.testing.assert_array_equal(on, off)
    assert_as_python(on[:, :, :4], spellings[:4], cases)


def around(out, radius):
    for offset in range(-radius, radius):
        out[3 + offset] += 1


def test_a_negated_unsigned_bound_is_below_zero(monkeypatch):
    for kernel in both_ways(monkeypatch, around):
        out = np.zeros(6)
        kernel[1, 1](out, np.uint64(2))
        assert out.tolist() == [0, 1, 1, 1, 1, 0]


def other_uses(out, cases):
    case = cuda.grid(1)
    (a, b, c), row = cases[case], out[case]
    kept = range(a, b, c)
    for at, i in enumerate(kept):
        row[at] = i
        if at == 2:
            break
    for at, i in zip(range(3, 6), kept):  # noqa: B905
        row[at] = i
    row[6], row[7], row[8], row[9] = 6 in kept, 7.0 in kept, 7.5 in kept, cases[-1, 0] - 2 in kept
    row[10] = len(kept) if abs(np.float64(c)) > 2 else 0


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_far_bounds_outside_a_plain_loop(monkeypatch, dtype):
    cases = awkward_cases(dtype)
    expected = np.zeros((len(cases), 11), np.int64)
    for case, (a, b, c) in enumerate(cases.tolist()):
        kept, row = range(a, b, c), expected[case]
        row[: len(kept[:3])] = row[3 : 3 + len(kept[:3])] = kept[:3]
        row[6:10] = 6 in kept, 7 in kept, False, np.iinfo(dtype).max - 2 in kept
        row[10] = len(kept) if abs(c) > 2 else 0
    for kernel in both_ways(monkeypatch, other_uses):
        found = np.zeros_like(expected)
        kernel[len(cases), 1](found, cases)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("setting", "10")
@pytest.mark.parametrize(
    ("bounds", "count"),
    [("-1, (1 << 63) - 1, 1 << 62", 2), ("np.int32(2**31 - 1), np.int32(-(2**31))", 0)],
)
@pytest.mark.parametrize("loop", ["range({})", "enumerate(range({}))"])
def test_a_gpu_counts_far_bounds_as_python_does(monkeypatch, setting, bounds, count, loop):
    monkeypatch.setenv("NKCORE_OPTIMIZE", setting)
    body = f"n = 40\n    for _ in {loop.format(bounds)}:\n        n += 1\n    out[0] = n"
    kernel = nk.kernel(define(f"def k(out):\n    {body}")["k"])
    assert constant_stored(kernel, np.zeros(1, np.int64)) == 40 + count


def leaving_and_reassigning(out, n, step):
    i = j = -7
    for i in range(n):  # noqa: B007
        pass
    for j in range(n, -2, step):  # noqa: B007
        pass
    out[0], out[1] = i, j
    for i in range(1, n):
        out[2] = out[2] * 3 + i
        i *= 5  # Neither this nor the next changes which values follow.
        n -= 1
        if i == 10:
            continue
        if i == 20:
            break
        for j in range(i, 0, step):
            if j % 4 == 0:
                break
        else:
            out[3] += 100
        out[3] += j
    else:
        out[4] = 1
    out[5], out[6] = i, n


def ranges_as_values(out, n, step):
    kept = range(n, -2, step)
    for i in kept:
        for j in kept:
            out[0] += i * 3 + j
    for i in range(n) if n % 2 else kept:
        out[1] = out[1] * 2 + i
    for at, i in enumerate(range(2, n)):
        out[2] += at * i
    resumed = iter(range(n))
    for i in resumed:
        if i == 1:
            break
    for i in resumed:
        out[3] += i
    bounds = (n, -2, step)
    for i in range(*bounds):
        out[4] += i


@pytest.mark.parametrize("function", [leaving_and_reassigning, ranges_as_values])
def test_pythons_meaning_stays(function):
    kernel = nk.kernel(function)
    for n, step in itertools.product(range(-3, 8), (-1, -3, 2)):
        found, expected = np.zeros((2, 7), np.int64)
        kernel[1, 1](found, n, step)
        function(expected, n, step)
        assert found.tolist() == expected.tolist(), (n, step)
    assert binary_for("sm_90", kernel, found, 1, 1).written == (0,)


def stepping(out, step):
    for _ in range(0, 3, step):
        out[0] += 1
    out[1] = 1


def test_a_step_of_zero_stops_the_thread(monkeypatch):
    for kernel in both_ways(monkeypatch, stepping):
        out = np.zeros(2)
        kernel[1, 1](out, 0)
        assert out.tolist() == [0, 0]
    with pytest.raises(nk.KernelError, match="raised an exception"):
        nk.kernel(stepping, checked=True)[1, 1](out, 0)


@cuda.jit(device=True)
def strided_sum(x, first, step):
    total = 0.0
    for i in range(first, x.size, step):
        total += x[i]
    return total


def through_a_helper(out, x, n):
    out[0] = strided_sum(x, n, n)


def over_the_grid(out, x, n):
    for i in range(cuda.grid(1), n, cuda.gridsize(1)):
        out[i] = x[i]


def over_an_array(out, x, n):
    for i in range(cuda.threadIdx.x, x.size, cuda.blockDim.x):
        out[i] = x[i]


def loops_in(ptx):
    """The text from each label to the last branch back to it."""
    return [loop for loop, _ in re.findall(r"^(?=((\$\w+):.*\2;))", ptx, re.M | re.S)]


# NVVM unrolls `over_the_grid` and divides for that, as it does for CUDA C++.
@pytest.mark.parametrize("function", [through_a_helper, over_an_array])
def test_a_gpu_does_not_divide_to_count_the_steps(monkeypatch, function):
    x = np.zeros(4)
    on, off = (kernel.ptx(x, x.copy(), 1) for kernel in both_ways(monkeypatch, function))
    assert not re.search(r"\b(div|rem)\.", on)
    assert re.search(r"\b(div|rem)\.", off)


@pytest.mark.parametrize("function", [over_the_grid, over_an_array])
def test_a_gpu_knows_that_the_counter_is_not_negative(monkeypatch, function):
    x, wraps = np.zeros(4), re.compile(r"selp\.|shr\.s")
    on, off = (kernel.ptx(x, x.copy(), 1) for kernel in both_ways(monkeypatch, function))
    assert loops_in(on)
    assert not any(map(wraps.search, loops_in(on)))
    assert any(map(wraps.search, loops_in(off)))


def test_the_switch_is_checked(monkeypatch):
    monkeypatch.setenv("NKCORE_OPTIMIZE", "off")
    with pytest.raises(ValueError, match="NKCORE_OPTIMIZE must be 0 or 1, not 'off'"):
        nk.kernel(lambda out: None)
