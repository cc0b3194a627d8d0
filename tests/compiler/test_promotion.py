"""`promotion="numpy"`: the same source, run by Python on NumPy's scalars, is the oracle."""

import collections
import math
import pickle
import re

import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import xoroshiro128p_uniform_float32
from numba.extending import overload
from support import BFLOAT16
from targets import binary_for, define, writes_on_both

import nkcore as nk

Pair = collections.namedtuple("Pair", "scale shift")
CONSTANTS = {"THIRD": 1 / 3, "WIDE": np.float64(1 / 3), "PAIR": Pair(0.1, 3), "TAPS": (0.1, 0.7)}
CONSTANTS["Pair"] = Pair
HELPERS = """
@device
def scaled(v, by=0.1):
    return v * by

@device
def tenth(n):
    return n / 10, 0.3

@device
def scaled_by(v, pair):
    return v * pair.scale

@device
def swapped(pair):
    return Pair(pair.shift, pair.scale)

@device
def relu(v):
    if v < 0:
        return 0.0
    return v
"""


def sources(lines):
    """The kernel and the plain function. A line is an expression, or statements that set `r`."""
    body = [line if re.search(r"\br = ", line) else f"r = {line}" for line in lines]
    text = "".join(f"{line}\nout[{at}] = r\n" for at, line in enumerate(body))
    text = f"a, b = x[0], x[1]\n{text}".replace("\n", "\n    ")
    source = f"{HELPERS}\ndef k(out, x, p, q):\n    {text}"
    compiled = define(source, device=cuda.jit(device=True), **CONSTANTS)["k"]
    return nk.kernel(compiled, promotion="numpy"), define(source, device=lambda f: f, **CONSTANTS)


def check(lines, x, p, q, dtype="f8", expected=None):
    """Runs on this device, and gives the PTX."""
    kernel, plain = sources(lines)
    got, want = np.zeros(len(lines), dtype), np.zeros(len(lines), dtype)
    with np.errstate(over="ignore"):
        (sources(expected)[1] if expected else plain)["k"](want, x, p, q)
    kernel[1, 1](got, x, p, q)
    assert dict(zip(lines, got.tolist(), strict=True)) == dict(
        zip(lines, want.tolist(), strict=True)
    )
    return kernel.ptx(got, x, p, q)


def doubles(ptx):
    return set(re.findall(r"^\s*([a-z][\w.]*\.f64[\w.]*)", ptx, re.MULTILINE))


# No product is added to, because a compiler may fuse the two.
SINGLES = [
    *("0.1 * a", "a + THIRD", "a / 3", "1 / a", "a * math.pi", "a * PAIR.scale", "a ** 2", "-a"),
    *("a * x.size", "a / x.shape[0]", "a / len(x)", "a * p", "a * q", "a * TAPS[1]", "a == 1.1"),
    *("max(a, 0.3) / 3", "min(3.3, a, 2) / 3", "np.maximum(a, 1.3)", "abs(a) * 0.1"),
    "a * (a > 1) / 3",
    *("scaled(a)", "scaled(a, 0.3)", "scaled(0.3, a)", "relu(a) * 0.1", "a * tenth(4)[1]"),
    *("(a if p > 5 else 0.1) * a", "float(b) * a", "a * math.sqrt(2)", "a * np.int16(3)"),
    "r = 0.0\nfor i in range(2):\n    for j in range(x.size): r += x[j]",
    "s = 0\nfor v in x: s += v\nr = 0.0\nfor i in range(3): r += np.sqrt(s)",
    "t = (0.0, 0)\nfor v in x: t = (t[0] + v, t[1] + 1)\nr = t[0] / t[1]",
    "r = a\nfor w in TAPS: r *= w",
    "r = a\nfor i, v in enumerate(x): r = r / (i + 3)",
    "r = -math.inf\nfor v in x: r = max(r, v)\nr = r * 0.1",
]


def test_float32_stays_float32():
    x = np.array([1.1, 2.7, 0.3], "f4")
    ptx = check(SINGLES, x, 3, np.float32(0.7))
    # `out` is float64, to show every digit.
    assert doubles(ptx) <= {"cvt.f64.f32", "mov.f64", "selp.f64", "st.global.f64"}


@pytest.mark.parametrize("shift", [3, 0.3, np.float32(0.3), np.float64(0.3)], ids=repr)
def test_a_named_tuple_holds_pythons_numbers(shift):
    lines = [
        *("a * p.scale", "a * p[1]", "a * q[0].scale", "scaled_by(a, p)", "scaled_by(a, PAIR)"),
        *("scaled_by(a, Pair(0.7, b))", "a * swapped(p).scale", "a * swapped(q[1].shift).shift"),
        "a * (p if a > 0 else Pair(0.7, p.shift)).scale",
        "w = Pair(0.0, 0)\nfor e in x: w = Pair(w.scale + e, w.shift + 1)\nr = w.scale / w.shift",
        *("a / Pair(3, 0.5).scale", "a / Pair(shift=(3, 1), scale=b).shift[0]"),
        "z = Pair(0.0, 0), 1\nfor e in x: z = Pair(z[0].scale + e, 1), 2\nr = z[0].scale",
        "u, v = p\nr = a * u",
        "t = p\nfor v in x: t = Pair(t.scale / 3, t.shift)\nr = a * t.scale",
    ]
    pair = Pair(0.1, shift)
    check(lines, np.array([1.1, 2.7], "f4"), pair, (pair, Pair(2, pair)))


def test_only_pythons_scalars_are_weak():
    def scale(out, x, by, more):
        out[0], out[1], out[2] = x[0] * by, x[0] * more[0], x[0] * WIDE

    WIDE = CONSTANTS["WIDE"]
    kernel, x = nk.kernel(scale, promotion="numpy"), np.array([1.1], "f4")
    out, want, on_device = nk.zeros(3, "f8"), np.zeros(3), nk.to_device(x)
    for by in (0.1, np.float64(0.1)) * 2:  # The second round takes the launcher.
        kernel[1, 1](out, on_device, by, (by,))
        scale(want, x, by, (by,))
        assert out.to_numpy().tolist() == want.tolist()
    assert "mul.f64" in kernel.ptx(out, x, 0.1, (0.1,))


@pytest.mark.parametrize("dtype", ["u1", "i4", "u8"])
def test_integers_keep_their_type(dtype):
    lines = [
        *("a - 5", "b - 5", "a + p", "a * 31", "a // 7", "a % 7", "a * b", "(a << 3) >> 2", "~b"),
        *("a ^ 1", "a + x.size", "a * q", "a > -1", "a > p - 9", "a == a - 1", "b - p < 0"),
        *(
            "max(a, 100) * 3",
            "x[2] ** 2",
            "x[2] ** 5",
            "divmod(a, 7)[0]",
            "a ** 2",
            "scaled(a, 3)",
            "p - 9 >= a",
            "p - 1 == b",
            "b != -2",
        ),
        "r = 0\nfor i in range(3): r = r * 31 + x[i] + i",
    ]
    top = np.iinfo(dtype).max
    x = np.array([top - 1, 2, top // 3], dtype)
    ptx = check(lines, x, 3, np.dtype(dtype).type(9), "u8" if dtype == "u8" else "i8")
    assert not doubles(ptx)


def test_typed_numbers_mix_as_in_numpy():
    lines = [
        *("a * q", "q * 0.1", "q / 3", "a * np.float64(0.1)", "a * np.sqrt(2.0)", "p / 3"),
        *("a * np.complex64(1) * 0.1", "a * 0.1j", "p * 1j", "a * (p / 3)", "a / math.sqrt(q)"),
        "r = -1\nif p < 0: r = np.uint8(q)",
        "min(np.uint8(q), 256 + x.size)",
    ]
    check(lines, np.array([1.1, 2.7], "f4"), 0.7, np.int32(9), "c16")


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_16_bit_floats_stay_but_variables_that_meet_them_are_float32(dtype):
    lines = {
        "0.1 * a": "x.dtype.type(0.1) * a",
        "a / 3": "a / x.dtype.type(3)",
        "a + p": "a + x.dtype.type(p)",
        "a * q": "np.float32(a) * q",
        "a > 1": "True",
        "max(a, 1.3)": "x.dtype.type(1.3)",
        "math.sqrt(b)": "np.sqrt(b)",
        "r = 0.0\nfor v in x: r += v": "np.float32(a) + np.float32(b) + np.float32(x[2])",
        "(a if p else 0) / 3": "np.float32(a) / 3",
    }
    x = np.array([1.1, 2.7, 1000], dtype)
    ptx = check(list(lines), x, 3, np.float32(0.7), "f4", list(lines.values()))
    assert not doubles(ptx)


def test_indices_and_math_need_no_double_precision():
    @nk.kernel(promotion="numpy")
    def wave(y, x):
        for i in range(cuda.grid(1), y.size, cuda.gridsize(1)):
            v = x[i] + i + cuda.threadIdx.x * cuda.blockDim.x + cuda.laneid
            s = math.tanh(0.1 * v**3) + math.pow(v, 0.5) + math.atan2(v, 2) + v**-2 + v**i
            y[i] = cuda.fma(s, 0.5, 1) + cuda.selp(i > 0, v, 0.25) + v % 2.5 + v // 2

    x, y = np.array([1.5], "f4"), np.zeros(1, "f4")
    wave[1, 1](y, x)
    s = math.tanh(0.3375) + 1.5**0.5 + math.atan2(1.5, 2) + 1.5**-2 + 1
    assert y[0] == pytest.approx(s / 2 + 1 + 0.25 + 1.5, rel=1e-5)
    assert not doubles(wave.ptx(y, x))


def test_other_kinds_of_helper():
    def times(v, by):
        raise NotImplementedError

    @overload(times)
    def _(v, by):
        return (lambda v, by: v * by) if str(by) == "float64" else None

    @cuda.jit(device=True, inline="always")
    def inlined(v, by):
        return v * by

    @cuda.jit(device=True)
    def power(v, n):
        return v if n < 2 else v * power(v, n - 1)

    def use(out, x, states, n):
        out[0], out[1], out[2] = times(x[0], 0.1), inlined(x[0], 0.1), power(x[0], n) * 0.1
        out[3] = xoroshiro128p_uniform_float32(states, cuda.grid(1))

    x, ours, default = np.array([1.1], "f4"), np.zeros(4), np.zeros(4)
    kernel = nk.kernel(use, promotion="numpy", checked=True)
    kernel[1, 1](ours, x, nk.random_states(1, 7), 2)
    nk.kernel(use)[1, 1](default, x, nk.random_states(1, 7), 2)
    assert ours.tolist() == [x[0] * 0.1, x[0] * 0.1, x[0] * x[0] * 0.1, default[3]]
    assert default[0] == float(x[0]) * 0.1
    assert binary_for("sm_90", kernel, ours, x, nk.random_states(1, 7), 2).written == (0, 2)


def test_the_option_is_pickled_and_keys_the_cache():
    def tenth(out, x):
        out[0] = 0.1 * x[0]

    x, out = np.array([1.1], "f4"), np.zeros(1)
    nk.kernel(tenth)[1, 1](out, x)
    assert out[0] == 0.1 * float(x[0])
    pickle.loads(pickle.dumps(nk.kernel(tenth, promotion="numpy")))[1, 1](out, x)
    assert out[0] == float(0.1 * x[0])


def test_bad_input():
    with pytest.raises(ValueError, match='promotion must be "numba" or "numpy"'):
        nk.kernel(promotion="torch")
    kernel, x = sources(["a + 300"])[0], np.zeros(2, "u1")
    for compile_it in (kernel.compile, kernel.ptx):
        with pytest.raises(TypeError, match=r"(?s):\d+: .*300 does not fit the uint8.*np\.int64"):
            compile_it(x, x, 0, 0)


@pytest.mark.parametrize(
    ("lines", "p"),
    [
        (["0.1 * p", "p == 2.7", "-p * 0.1", "r = 0.1\nr *= p"], np.array(2.7, "f4")),
        (["(p - 5) % 8", "0 if p is None else 1"], np.array(2**60 + 1, "u8")),
    ],
    ids=["f4", "u8"],
)
def test_a_0d_array_is_promoted_as_its_element_is(lines, p):
    check(lines, np.ones(2, p.dtype), p, 0)


@pytest.mark.parametrize(("dtype", "p"), [("u4", -1), ("i4", 2**33 + 5)])
def test_min_and_max_do_not_wrap_pythons_integers(dtype, p):
    check(["min(a, p)", "max(a, p)", "max(p, a, b)"], np.array([7, 9], dtype), p, 0, "i8")


@pytest.mark.parametrize("line", ["max(a, -1)", "r = -1\nif p: r = a"])
def test_a_negative_literal_does_not_become_a_uint64(line):
    kernel, x = sources([line])[0], np.zeros(2, "u8")
    for compile_it in (kernel.compile, kernel.ptx):
        with pytest.raises(TypeError, match=r"(?s):\d+: .*-1 does not fit the uint64"):
            compile_it(x, x, 0, 0)


def test_sum_adds_as_plus_does():
    lines = [
        *("sum(x) * 0.1", "sum((a, b)) * 0.1", "sum((a, b), 0.3)", "sum(TAPS) * a"),
        *("sum(x, start=q) * 0.1", "sum((a, np.int16(2))) * 0.1"),
    ]
    ptx = check(lines, np.array([1.1, 2.7], "f4"), 0, np.float32(0.7))
    assert doubles(ptx) <= {"cvt.f64.f32", "mov.f64", "st.global.f64"}
    assert writes_on_both(sources(["sum(x)"])[0], np.zeros(1), np.zeros(2), 0, 0) == {0}


@pytest.mark.parametrize("dtype", ["f2", "f4", "c8"])
def test_in_rounds_pythons_numbers_as_equality_does(dtype):
    lines = ["a in (1.1, 2.5)", "a not in (0.3, 1.1)", "b in (1, 2)", "a in (p, 3.0)"]
    lines += ["q in (1, 3)", "1.1 in (a, b)", "p in (b, b)", "a in (WIDE, 1.1)", "a in TAPS"]
    lines += ["(a, 1) == (1.1, 1)", "(p, b) != (a, 2)", "Pair(a, 1) == Pair(p, 1)"]
    lines += ["((a,), 1) == ((1.1,), 1)", "(a, 1) in ((0.3, 1), (p, 1))", "(p, 1) in ((a, 1),)"]
    only_single = ["1.1 in x", "(a, 1) <= (p, 1, 0)"]
    check(lines + only_single * (dtype == "f4"), np.array([1.1, 2], dtype), 1.1, 3)


@pytest.mark.parametrize("dtype", ["u8", "i8", "u4", "i1"])
def test_a_long_shift_moves_every_bit_out(dtype):
    lines = ["a << p", "a >> p", "b >> p", "a << 64", "b >> 70", "r = a\nr <<= p", "b << q"]
    for count in 0, 5, 63, 64, 65, 127:
        check(lines, np.array([5, -7]).astype(dtype), count, 3, dtype)
