"""`range` loops visit Python's values with the optimiser and without, and are plainer with it."""

import enum
import itertools
import re
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda
from targets import ARCHES, binary_for, constant_stored, define

import nkcore as nk

MOST, THREADS = 6, 2  # Each loop is cut short after MOST steps.
LDG, DADD = 0x981, 0x229  # The low bits of sm_90's 16-byte instructions.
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
    """For unsigned bounds, wherever their distance is at most 2⁶³."""
    sizes = SimpleNamespace(x=THREADS), SimpleNamespace(x=1)
    stand_in = SimpleNamespace(gridsize=lambda _: THREADS, blockDim=sizes[0], gridDim=sizes[1])
    ranges, judged = [compile(f"range({each})", each, "eval") for each in spellings], 0
    for (case, (a, b, c)), t in itertools.product(enumerate(cases.tolist()), range(THREADS)):
        names = {"a": a, "b": b, "c": c, "t": t, "x": np.zeros(7), "cuda": stand_in}
        for code, row in zip(ranges, found[case, t].tolist(), strict=True):
            python = eval(code, names)
            if cases.dtype.kind == "i" or abs(python.stop - python.start) <= 1 << 63:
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
    ends = [0, 3, (1 << 63) - 2, 1 << 63, (1 << 63) + 1, (1 << 64) - 4, (1 << 64) - 1]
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


HIGH, LOW = (1 << 63) - 1, -(1 << 63)
NEAR_THE_ENDS = {
    "a, b + 1": [(HIGH - 3, HIGH), (0, HIGH), (HIGH, LOW), (-9, HIGH - 1)],
    "a, b + 1, 2": [(HIGH - 3, HIGH), (HIGH, LOW), (LOW, 9)],
    "a, b - 1, -1": [(LOW + 3, LOW), (LOW, HIGH), (9, LOW + 1)],
    "a + 1, b": [(HIGH, 5), (HIGH, 0), (LOW, 5)],
    "a, a + b - 1": [(HIGH - 2, 3), (HIGH - 2, 4)],
    "1, b + 1, cuda.gridsize(1)": [(0, HIGH), (0, LOW)],
    "a, 1 << b": [(1, 63), (LOW, 62)],
    "b + 1": [(0, HIGH), (0, LOW)],
    "0, b + 1, -1": [(0, HIGH), (0, LOW)],
    "a - 1, -1, -1": [(LOW, 0), (3, 0), (HIGH, 0)],
    "a, int(b + 1)": [(HIGH - 3, HIGH), (HIGH, LOW)],
    "*(a, b + 1)": [(HIGH - 3, HIGH), (HIGH, LOW)],
    "a, (a, b + 1)[1]": [(HIGH - 3, HIGH), (HIGH, LOW)],
    "a, b + 1 if a > 0 else b": [(HIGH - 3, HIGH), (HIGH, LOW), (-1, HIGH)],
    "a, b + (a > 0)": [(HIGH - 3, HIGH)],
    "a, -b": [(HIGH - 3, LOW), (HIGH, HIGH)],
    "a, b * 2": [(HIGH - 3, 1 << 62), (HIGH, LOW // 2)],
    "a, b << 1": [(HIGH - 3, 1 << 62), (HIGH, LOW // 2)],
    "a, (b + 3) & ~3": [(HIGH - 3, HIGH), (HIGH, LOW)],
    "a, (b + 1) | 0": [(HIGH - 3, HIGH), (HIGH, LOW)],
    "a, (b + 1) ^ 0": [(HIGH - 3, HIGH), (HIGH, LOW)],
    "a, (b + 3) & 7": [(LOW, HIGH), (0, HIGH)],
    "a, -(b + 1)": [(0, HIGH), (0, -3)],
    "a, (b + 3) & ~3, -1": [(0, HIGH), (0, -5)],
    "a, -(b + 1), -2": [(0, HIGH)],
    "a, b - 1 + 1": [(0, LOW), (5, LOW + 5)],
    "a, b * 6": [(0, -(1 << 62)), (0, 1 << 62)],
    "2**63": [(0, 0)],
    "a, 2**63": [(5, 0), (0, 0)],
    "a, np.uint64(b) + np.uint64(1)": [(5, HIGH), (LOW, 5)],
}
COLLECT = """
def k(out, a, b):
    seen, kept = 0, range({})
    for {}:
        cuda.syncthreads()
        out[seen] = i
        seen += 1
        if seen == 6:
            break
"""


@pytest.mark.parametrize("bounds", NEAR_THE_ENDS)
@pytest.mark.parametrize("loop", ["i in kept", "_, i in enumerate(kept)"])
def test_a_bound_that_overflows_is_not_taken_for_a_far_one(monkeypatch, bounds, loop):
    names = {"np": SimpleNamespace(uint64=int), "cuda": SimpleNamespace(gridsize=lambda _: 1)}
    for kernel in both_ways(monkeypatch, define(COLLECT.format(bounds, loop))["k"]):
        for a, b in NEAR_THE_ENDS[bounds]:
            expected, out = (
                eval(f"range({bounds})", {**names, "a": a, "b": b})[:6],
                np.zeros(6, int),
            )
            kernel[1, 1](out, a, b)
            assert out.tolist() == [*expected, *[0] * (6 - len(expected))], (a, b)
        assert binary_for("sm_90", kernel, out, 1, 1).written == (0,)


def crossing(out, a, last):
    for at, i in enumerate(range(a, last + 3)):
        out[at] = i - a
    for i in range(a, last + 3):
        out[4 + (i - a)] = i


def test_a_loop_may_run_past_the_largest_int64(monkeypatch):
    for kernel in both_ways(monkeypatch, crossing):
        out = np.zeros(8, np.int64)
        kernel[1, 1](out, HIGH - 1, HIGH)
        assert out.tolist() == [0, 1, 2, 3, HIGH - 1, HIGH, LOW, LOW + 1]


def counting_negatives(out, first, end):
    for i in range(max(first, 0), end):
        out[0] += i < 0


@pytest.mark.parametrize("is_helper", [False, True])
def test_a_counter_that_starts_above_zero_still_wraps(monkeypatch, is_helper):
    through = define("def k(out, a, b): helper(out, a, b)", helper=numba.njit(counting_negatives))
    for kernel in both_ways(monkeypatch, through["k"] if is_helper else counting_negatives):
        out = np.zeros(1, np.int64)
        kernel[1, 1](out, HIGH - 1, np.uint64(HIGH + 4))
        assert out[0] == 3


def test_a_long_chain_of_sums_may_be_a_bound():
    sums = "    n = n + x[0]\n" * 500
    source = f"def k(x):\n    n = 0\n{sums}    for _ in range(n):\n        x[1] += 1"
    x = np.array([2, 0])
    nk.kernel(define(source)["k"])[1, 1](x)
    assert x[1] == 1000


class Level(enum.IntEnum):
    MIDDLE = 2


def searching(out, item, n):
    out[0], out[1] = Level.MIDDLE in range(n), Level.MIDDLE in range(n, 9)
    out[2], out[3] = item in range(n), -item in range(n)


@pytest.mark.parametrize("kind", [np.int32, np.int64, np.uint64])
def test_what_can_be_in_a_range(kind):
    kernel, out = nk.kernel(searching), np.zeros(4, bool)
    for item in (4, 4.0, np.array(4), np.array(4, np.float16)):
        kernel[1, 1](out, item, kind(7))
        assert out.tolist() == [True, False, True, False]
        assert binary_for("sm_90", kernel, out, item, kind(7)).written == (0,)
    for arch in ARCHES:
        with pytest.raises(TypeError, match="needs a number, not array"):
            binary_for(arch, kernel, out, np.array([4, 5]), kind(7))


def perhaps(out, item, is_given):
    held = item if is_given else None
    out[0] = held in range(3)


def test_an_optional_is_in_a_range_if_its_number_is():
    kernel, out = nk.kernel(perhaps), np.zeros(1, bool)
    for item, is_given in itertools.product((0, 2, 3, 2.0), (False, True)):
        kernel[1, 1](out, item, is_given)
        assert out[0] == (is_given and item != 3), (item, is_given)
    assert binary_for("sm_90", kernel, out, 2, True).written == (0,)


def counting(out, a, b):
    count = 0
    for _ in range(a, b, 1 << 16):
        count += 1
    out[0] = count


def test_a_loop_that_becomes_a_formula_covers_the_whole_distance():
    everything = define(f"def k(out): helper(out, {LOW}, {HIGH})", helper=numba.njit(counting))
    assert constant_stored(nk.kernel(everything["k"]), np.zeros(1, int)) == 1 << 48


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
    row[10], row[11], row[12] = len(kept), True in kept, 1 + 0j in kept
    row[13], row[14] = np.uint64(cases[-1, 0] - 2) in kept, np.uint64(-1) in kept
    row[15] = 1e19 in kept or np.nan in kept or 1j in kept


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_far_bounds_outside_a_plain_loop(monkeypatch, dtype):
    cases = awkward_cases(dtype)
    expected = np.zeros((len(cases), 16), np.int64)
    for case, (a, b, c) in enumerate(cases.tolist()):
        kept, row = range(a, b, c), expected[case]
        row[: len(kept[:3])] = row[3 : 3 + len(kept[:3])] = kept[:3]
        row[6:10] = 6 in kept, 7 in kept, False, np.iinfo(dtype).max - 2 in kept
        count = max(0, -((a - b) // c))  # Python's own `len` refuses what an int64 cannot hold.
        row[10:14] = np.uint64(count).view(np.int64), 1 in kept, 1 in kept, row[9]
    for kernel in both_ways(monkeypatch, other_uses):
        found = np.zeros_like(expected)
        kernel[len(cases), 1](found, cases)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("setting", "10")
@pytest.mark.parametrize(
    ("bounds", "count"),
    [
        (f"-1, {HIGH}, 1 << 62", 2),
        ("np.int32(2**31 - 1), np.int32(-(2**31))", 0),
        (f"{HIGH - 2}, 2**63", 3),
        (f"{HIGH - 2}, np.int64({HIGH}) + 1", 3),
        (f"{HIGH}, np.int64({LOW}) + 1", 0),
    ],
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


def over_the_grid(out, x, n):
    for i in range(cuda.grid(1), n, cuda.gridsize(1)):
        out[i] = x[i]


def over_an_array(out, x, n):
    for i in range(cuda.threadIdx.x, x.size, cuda.blockDim.x):
        out[i] = x[i]


def backwards(out, x, n):
    for i in range(n - 1, -1, -1):
        out[i] = x[i]


def inclusive(out, x, n):
    for i in range(1, n + 1):
        out[i] = x[i]


@cuda.jit(device=True)
def copy_from(first, out, x, n):
    for i in range(first, n, cuda.gridsize(1)):
        out[i] = x[i]


def inside_a_helper(out, x, n):
    copy_from(cuda.grid(1), out, x, n)


def loops_in(ptx):
    """The text from each label to the last branch back to it, but for rare paths past the end."""
    found = re.findall(r"^(?=((\$\w+):.*\2;))", ptx, re.M | re.S)
    return [loop for loop, _ in found if "ret;" not in loop]


@pytest.mark.parametrize("function", [over_an_array, over_the_grid])
def test_a_gpu_unrolls_a_long_loop_of_any_step(function):
    ptx = nk.kernel(function).ptx(np.zeros(4), np.zeros(4), 1)
    assert max(loop.count("ld.global") for loop in loops_in(ptx)) >= 4


@pytest.mark.parametrize(
    "bounds",
    [
        "t, x.size, n",
        "t, n * n, n",
        "n + t, x.size, cuda.gridsize(1)",
        "x.size - 1 - t, -1, -n",
        "x.size - 1 - t, -1, -cuda.gridsize(1)",
        "t * n, min(t * n + n, x.size)",
    ],
)
@pytest.mark.parametrize("loop", ["for i in range({}): s += x[i]", "s = total(x, {})"])
def test_a_gpu_has_four_loads_in_flight_where_the_counters_sign_is_unknown(bounds, loop):
    source = f"""
        @cuda.jit(device=True)
        def total(x, start, stop, step=1):
            s = 0.0
            for i in range(start, stop, step): s += x[i]
            return s

        def k(out, x, n):
            t, s = cuda.grid(1), 0.0
            {loop.format(bounds)}
            out[t] = s
    """
    image = binary_for("sm_90", define(source)["k"], np.zeros(4), np.zeros(4), 1).image
    opcodes = np.frombuffer(image, "<u2", len(image) // 2)[::8] & 0xFFF
    assert "LLLL" in "".join({LDG: "L", DADD: "+"}.get(opcode, "") for opcode in opcodes)


@pytest.mark.parametrize(
    "function", [over_the_grid, over_an_array, backwards, inclusive, inside_a_helper]
)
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
