"""A bound that has overflowed is told from a far one on its way through helpers and containers."""

import itertools

import numpy as np
import pytest
from support import run_script
from targets import binary_for, constant_stored, define

import nkcore as nk

HIGH, LOW = (1 << 63) - 1, -(1 << 63)
OVERFLOWING = [(HIGH - 3, HIGH), (HIGH - 3, HIGH - 1), (2, 4)]
FAR = [(HIGH, LOW), (HIGH - 3, LOW), (-9, HIGH - 8)]
HELPERS = """
__name__ = "__main__"  # Numba finds a recursive function by a module that exists.
import collections
from numba.extending import overload

Span = collections.namedtuple("Span", "start stop")

@device
def count(a, b, unused=0):
    steps = 0
    for _ in range(a, b):
        steps += 1
        if steps == 9:
            break
    return steps

@device
def count_over(values):
    steps = 0
    for _ in values:
        steps += 1
        if steps == 9:
            break
    return steps

@device
def count_all(*bounds):
    return count(*bounds)

@device
def following(x):
    return x + 1

@device
def rounded(x):
    return (x + 3) & ~3

@device
def second(x, y):
    return y

@device
def apply(function, x):
    return function(x)

@device
def span(a, b):
    return a, following(b)

@device
def span_and_more(a, b):
    return (a, b), b * b * 8

@device
def count_first(parts):
    return count(*parts[0])

@device
def inclusive(a, b):
    return range(a, b + 1)

@device
def if_given(b, is_given):
    return b + 1 if is_given else None

@device
def last_of(pair):
    found = 0
    for _, found in enumerate(pair):
        pass
    return found

@device
def numbered_from(b):
    found = 0
    for found, _ in enumerate((1, 2), b):
        pass
    return found

@device
def deeper(a, b, depth):
    if depth == 0:
        return count(a, b)
    return deeper(a, b, depth - 1)

@device
def added(b, times):
    if times == 0:
        return b
    return added(b, times - 1) + 1

def overloaded(x):
    return x + 1

def overloaded_count(a, b):
    return count(a, b)
"""
OVERLOADS = """
overload(overloaded)(lambda x: lambda x: x + 1)
overload(overloaded_count)(lambda a, b: lambda a, b: count(a, b))
"""
FOLLOWED = [
    "count(a, b + 1)",
    "count(b=b + 1, a=a)",
    "count(a, b, b * 8)",
    "count(*(a, b + 1))",
    "count_all(a, b + 1)",
    "count(a, following(b))",
    "count(a, rounded(b))",
    "count(a, second(b * 8, b))",
    "count(a, second(a, b + 1))",
    "count(*span(a, b))",
    "count(*span_and_more(a, b)[0])",
    "count(*(b * 8, a, b)[1:])",
    "count_all(a, b, b * 8)",
    "count_first(span_and_more(a, b))",
    "count_first(((a, b + 1), 0.5))",
    "count(a, Span(a, b + 1).stop)",
    "count(a, Span(stop=b, start=b * 8).stop)",
    "count(a, Span(b * 8, b)[-1])",
    "count(a, range(a, b + 1).stop)",
    "count(a, if_given(b, a != 0) + 0)",
    "count(a, (b + 3) // 4 * 4)",
    "count(a, min(b + 1, b + 1))",
    "count(a, max(b, b))",
    "count(a, operator.add(b, 1))",
    "count(a, abs(~b))",
    "count(a, apply(lambda x: x + 1, b))",
    "count_over(range(a, b + 1))",
    "count_over(inclusive(a, b))",
]
THROUGH_A_LOOP = "count(a, last_of((a, b + 1)))"  # NVVM does not fold it.
NOT_FOLLOWED = [
    "count(a, 2 ** (b & 63))",
    "count(a, sum((b, 1)))",
    "count(a, numbered_from(b))",
    "deeper(a, b + 1, a & 2)",
    "count(a, added(b, a & 1 | 1))",
    "count(a, overloaded(b))",
    "overloaded_count(a, b + 1)",
    "max(range(a, b + 1)) - a",
]


def kernel_and_python(expression, arguments="out, a, b", before="", **options):
    source = f"{HELPERS}\ndef k({arguments}):\n    {before}\n    out[0] = {expression}"
    jitted = define(f"device = cuda.jit(device=True)\n{source}\n{OVERLOADS}")
    return nk.kernel(jitted["k"], **options), define(source, device=lambda plain: plain)["k"]


def assert_as_python(kernel, python, cases):
    for a, b in cases:
        found, expected = np.zeros((2, 1), np.int64)
        kernel[1, 1](found, a, b)
        python(expected, a, b)
        assert found == expected, (a, b)


@pytest.mark.parametrize("setting", "10")
@pytest.mark.parametrize("expression", [*FOLLOWED, THROUGH_A_LOOP])
def test_a_bound_is_followed(monkeypatch, setting, expression):
    monkeypatch.setenv("NKCORE_OPTIMIZE", setting)
    assert_as_python(*kernel_and_python(expression), OVERFLOWING + FAR)


@pytest.mark.parametrize(
    ("expression", "case"),
    [
        *itertools.product(FOLLOWED, [OVERFLOWING[0], FAR[0]]),
        *itertools.product(NOT_FOLLOWED[:1], OVERFLOWING[:1]),
    ],
)
def test_a_gpu_counts_the_same(expression, case):
    a, b = case
    before = f"a, b = np.int64({a}), np.int64({b})"
    kernel, _ = kernel_and_python(f"40 + {expression}", "out", before)
    expected = [0]
    kernel_and_python(expression)[1](expected, a, b)
    assert constant_stored(kernel, np.zeros(1, np.int64)) == 40 + expected[0]


@pytest.mark.parametrize("expression", NOT_FOLLOWED)
def test_a_bound_that_cannot_be_followed_may_still_overflow(expression):
    kernel, python = kernel_and_python(expression)
    assert_as_python(kernel, python, OVERFLOWING)
    assert binary_for("sm_90", kernel, np.zeros(1, np.int64), 1, 1).written == (0,)


@pytest.mark.filterwarnings("ignore:.*Could not find source")
@pytest.mark.parametrize("options", [{"checked": True}, {"lineinfo": True}, {"promotion": "numpy"}])
def test_flags_pass_beside_a_report_and_line_numbers(options):
    kernel, python = kernel_and_python("count(*span(a, b))", **options)
    assert_as_python(kernel, python, OVERFLOWING + FAR)
    assert binary_for("sm_90", kernel, np.zeros(1, np.int64), 1, 1).written == (0,)


@pytest.mark.parametrize("setting", "10")
@pytest.mark.parametrize(
    ("expression", "a", "b"),
    [("count(a, max(b - 1, a))", -4, LOW), ("count(min(b + 1, a), a)", 4, HIGH)],
)
def test_a_range_stays_empty_if_min_or_max_picks_an_overflowed_bound(
    monkeypatch, setting, expression, a, b
):
    monkeypatch.setenv("NKCORE_OPTIMIZE", setting)
    assert_as_python(*kernel_and_python(expression), [(a, b)])
    kernel, _ = kernel_and_python(
        f"40 + {expression}", "out", f"a, b = np.int64({a}), np.int64({b})"
    )
    assert constant_stored(kernel, np.zeros(1, np.int64)) == 40


def test_an_array_holds_an_int64_as_in_numpy():
    kernel, python = kernel_and_python("count(a, out[0])")
    stores, _ = kernel_and_python("b + 1")
    found = np.zeros(1, np.int64)
    stores[1, 1](found, 0, HIGH)
    assert found == LOW
    expected = found.copy()
    kernel[1, 1](found, HIGH - 3, 0)
    python(expected, HIGH - 3, 0)
    assert found == expected == 0


@pytest.mark.filterwarnings("ignore:.*First-class function")
def test_a_helper_chosen_at_run_time_may_overflow():
    kernel, python = kernel_and_python("count(a, (following if a & 4 else rounded)(b))")
    for a, b in OVERFLOWING:
        found, expected = nk.zeros(1, np.int64, device="cpu"), [0]
        kernel[1, 1](found, a, b)
        python(expected, a, b)
        assert found.to_numpy().tolist() == expected


def test_an_overloaded_operator_may_overflow():
    """In a process of its own, since Numba cannot forget an overload."""
    script = f"""
        import operator, numpy as np, nkcore as nk
        from numba.extending import overload

        overload(operator.matmul)(lambda a, b: lambda a, b: a + b)

        def k(out, a, b):
            out[0] = len(range(a, b @ 1))

        nk.kernel(k)[1, 1](out := np.zeros(1, int), {HIGH - 3}, {HIGH})
        print(out[0])
    """
    assert run_script(script).strip() == "4"


@pytest.mark.parametrize(
    "index", ["following(a * b)", "count(0, 3, a * b)", "count_first(span_and_more(0, b & 3 | a))"]
)
def test_flags_that_reach_no_range_leave_no_code(index):
    kernel, _ = kernel_and_python(f"out[{index}]")
    ptx = kernel.ptx(np.zeros(9, np.int64), 1, 1)
    assert not any(word in ptx for word in ("mul.hi", ".local", "call"))
