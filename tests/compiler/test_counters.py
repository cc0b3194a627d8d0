"""A GPU's compiler can count the turns of `i += step`, and that still wraps as in NumPy."""

import re
import textwrap

import numpy as np
import pytest
from numba import cuda
from targets import define

import nkcore as nk
from nkcore._kernel import specializations

HIGH, LOW = (1 << 63) - 1, 1 << 62
HELPERS = f"""
HIGH, LOW = {HIGH}, {LOW}

@device
def read(x, i):
    return x[i]

@device
def total(x, i, n, step):
    s = np.float32(0)
    while i < n:
        s += x[i & 255]
        i += step
    return s
"""


def function(body, device):
    source = f"{HELPERS}\ndef k(out, x, n, m):\n{textwrap.indent(body, '    ')}"
    return define(source, device=device)["k"]


def compiled(body, **options):
    return nk.kernel(function(body, cuda.jit(device=True)), **options)


def assert_unrolled_without_tests_of_sign(ptx):
    assert ptx.count("ld.global") > 4
    assert len(re.findall(r"selp\.b64|shr\.s64", ptx)) <= 1  # One may choose the limit.


def loop(condition, use, step):
    return f"while {condition}:\n    s += {use}\n    i += {step}"


@pytest.mark.parametrize("promotion", ["numba", "numpy"])
@pytest.mark.parametrize(
    "statements",
    [
        loop("i < n", "x[i & 255]", "m"),
        loop("i <= n * m", "read(x, i)", "2 * m"),
        loop("x.size > i", "x[i // 2]", "out.shape[0]"),
        loop("i < n", "x[i] * (i & 1)", "cuda.blockDim.x * cuda.gridDim.x"),
        "i = 0\n" + loop("i < np.int64(out[0])", "x[i * m] * i", "1"),
        "i = cuda.threadIdx.x\n" + loop("i < n", "x[min(i, m)]", "m"),
        "while True:\n    if i >= n: break\n    s += x[i >> 1]\n    i = m + i",
        "for _ in range(n):\n    s += x[i] * (i & 1)\n    i += m",
        "s = total(x, i, x.size, m)",
        "if n > x.size: n = x.size\n" + loop("i < n", "x[i & 255]", "m"),
        "if i >= np.int64(x[0]): return\n" + loop("i < n", "x[i & 255]", "m"),
    ],
)
def test_a_gpu_unrolls_it_and_knows_that_it_is_not_negative(statements, promotion):
    body = f"i, s = cuda.grid(1), np.float32(0)\n{statements}\nout[cuda.grid(1)] = s"
    x = np.zeros(1 << specializations.LARGE_BITS, "f4")
    ptx = compiled(body, promotion=promotion).ptx(x.copy(), x, 100, 5)
    assert_unrolled_without_tests_of_sign(ptx)


@pytest.mark.parametrize("step", ["32", "cuda.blockDim.x", "cuda.gridsize(1)"])
@pytest.mark.parametrize("limit", ["n", "np.int64(out[0])"])
def test_a_slow_counter_needs_no_assumptions(limit, step):
    statements = loop("i < end", "x[i // 2]", step)
    body = f"i, s, end = cuda.grid(1), np.float32(0), {limit}\n{statements}\nout[1] = s"
    ptx = compiled(body).ptx(np.zeros(9, "f4"), np.zeros(9, "f4"), -1, -1)
    assert_unrolled_without_tests_of_sign(ptx)


# The start, the head of a loop and its body. The counter wraps, though its terms are positive.
WRAPPING = [
    ("HIGH - 9 + x.size", "while i < HIGH", "i += m"),
    ("HIGH - 9 + x.size", "while i < HIGH - n", "i += m + m"),
    ("HIGH - x.size", "while i <= HIGH", "i += 1"),
    ("HIGH - x.size", "while True", "if i > HIGH - n + 1: break\ni += 1"),
    ("HIGH - 5 + x.size", "while i < HIGH", "i += 3"),
    ("x.size", "while i < 9", "i += HIGH - n"),
    ("x.size", "while i < 9", "i += HIGH"),
    ("x.size", "while i > 2", "i += LOW - m"),
    ("n", "for j in range(m)", "if j == 0: x[i] = 1\ni += LOW - 1"),
    ("n", "for j in range(m)", "if i < 9: x[0] = 1\ni += LOW - 1"),
    ("n; x[i] = 1", "for j in range(m)", "i += LOW - 1"),
    ("n", "while i < 9", "i += LOW - 1\ni += LOW - 1\ni += LOW - 1"),
    ("n", "for j in range(m)", "if np.int32(i) > 9: break\ni += LOW - 256"),
    ("HIGH - 2 - x.size", "for j in range(m + m)", "i += 1"),
    ("x.size", "while i < HIGH", "i += 1\ni += LOW - 1"),
    ("x.size", "for j in range(m)", "if j == 2: i = HIGH - n\nif i < HIGH: i += 2"),
    ("n; k = i", "while k < 9", "i += LOW - 1"),
]


@pytest.mark.parametrize(("start", "head", "turn"), WRAPPING)
def test_it_wraps_where_it_has_no_room(start, head, turn):
    turn = textwrap.indent(f"{turn}\nif i < 0 or (turns := turns + 1) > 9: break", "    ")
    body = f"turns = 0; i = {start}\n{head}:\n{turn}\nout[0] = i >> 40; out[1] = turns"
    given = np.int64(1), np.int64(5)
    compiled(body, specialize=True)[1, 1](found := nk.zeros(2, "i8"), nk.zeros(3, "f4"), *given)
    in_numpy = function(body.replace("x.size", "np.int64(3)"), lambda plain: plain)
    with np.errstate(over="ignore"):
        in_numpy(expected := np.zeros(2, "i8"), np.zeros(3), *given)
    assert expected[0] < 0
    np.testing.assert_array_equal(found.to_numpy(), expected)


@pytest.mark.parametrize(
    "statements",
    ["for _ in range(n): i += 40503", "j = 0\nwhile j < n:\n    i += 40503\n    j += 1"],
)
def test_a_total_of_short_steps_keeps_its_sign(statements):
    """The CPU device can finish 2⁴⁸ such turns. A GPU would never, so this must not launch."""
    kernel = compiled(f"i = 0\n{statements}\nout[0] = i < 0")
    ptx = kernel.ptx(np.zeros(1, "i8"), np.zeros(3, "f4"), 1 << 48, 0)
    assert re.search(r"shr\.u64\s.*, 63;", ptx)


def test_a_step_may_come_from_a_long_chain_of_products():
    body = "i = 0\n" + "m = m * m\n" * 40 + "while i < n: i += m\nout[0] = i"
    compiled(body)[1, 1](found := nk.zeros(1, "i8"), nk.zeros(3, "f4"), 7, -1)
    assert found.item() == 7
