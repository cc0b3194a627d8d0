"""Branches on constants, on both targets."""

import enum
import re

import numpy as np
import pytest
from numba import cuda
from targets import ARCHES, binary_for, define, writes_on_both

import nkcore as nk

Color = enum.Enum("Color", "RED BLUE")
VALUES = {"MODE": "add", "SHAPE": (2, 3), "V": 6, "DT": np.float32, "C": Color.RED, "NO": None}
CONDITIONS = [
    *('MODE in ("add", "fused")', 'MODE not in ("add",)', "len(SHAPE) == 3", "SHAPE[0] == 2"),
    *("V % 4 == 0", "V & 2", "not V // 7", "-V // 4 == -2", "DT is np.float32", "DT != np.float32"),
    *("C == Color.BLUE", "NO is None and V > 9", "V < 0 or SHAPE == (2, 3)", "half == 3"),
]


@pytest.mark.parametrize("promotion", ["numba", "numpy"])
def test_the_side_that_is_not_taken_need_not_compile(promotion):
    lines, names = [], VALUES | {"np": np, "Color": Color, "half": 3}
    for at, condition in enumerate(CONDITIONS):
        good, bad = f"out[{at}] = 1", "out.missing"
        first, second = (good, bad) if eval(condition, names) else (bad, good)
        lines.append(f"    if {condition}: {first}\n    else: {second}")
    parameters = ", ".join(f"{name}: nk.Const" for name in VALUES)
    source = f"def k(out, {parameters}):\n    half = V // 2\n" + "\n".join(lines)
    kernel = nk.kernel(define(source, nk=nk, Color=Color)["k"], promotion=promotion)
    kernel[1, 1](out := np.zeros(len(CONDITIONS)), **VALUES)
    assert out.all()
    assert writes_on_both(kernel, out, *VALUES.values()) == {0}


@pytest.mark.parametrize("promotion", ["numba", "numpy"])
def test_a_branch_agrees_with_the_value_of_its_condition(promotion):
    conditions = "M == 0.1", "EPS > 0.1", "M * 3 == 0.3", "N * N > 0", "~YES"
    body = "".join(
        f"    out[{at}, 0] = bool({each})\n    if {each}: out[{at}, 1] = 1\n"
        for at, each in enumerate(conditions)
    )
    source = f"def k(out, M: nk.Const, N: nk.Const, YES: nk.Const):\n{body}"
    function = define(source, nk=nk, EPS=np.float32(0.1))["k"]
    out = np.zeros((len(conditions), 2))
    nk.kernel(function, promotion=promotion)[1, 1](out, np.float32(0.1), 3 << 30, True)
    assert out[:, 1].tolist() == out[:, 0].tolist()
    assert out[:2, 1].tolist() == ([1, 0] if promotion == "numpy" else [0, 1])


def test_a_branch_on_an_argument_or_a_changing_variable_stays():
    @nk.kernel
    def count(out, n, V: nk.Const):
        left = V
        while left > 0:
            left -= 1
            if n % V == 0:
                out[cuda.grid(1)] += 1

    for n, expected in (6, 3), (7, 0):
        count[1, 1](out := np.zeros(1), n, 3)
        assert out[0] == expected


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("value", "words"), [(lambda v: v, "@cuda.jit(device=True)"), (2**64, "does not fit in 64")]
)
def test_a_constant_that_no_kernel_can_hold_says_why(arch, value, words):
    @nk.kernel
    def apply(x, OP: nk.Const):
        x[0] = OP(x[0])

    with pytest.raises(TypeError, match=re.escape(words)):
        binary_for(arch, apply, np.zeros(1), value)
