"""An integer to a negative power is Python's float where it can be, and is otherwise reported."""

import contextlib
import enum
import textwrap
import warnings

import numba
import numpy as np
import pytest
from numba import types
from numba.extending import overload
from targets import ARCHES, binary_for, constant_stored, define

import nkcore as nk

REMEDY = "make the base a float"
STORE = "\nif y: out[0] = y"  # From 3.12, Python would copy a plain store into each branch.
HELPERS = """
E, BITS, BIG = -2, 3, 2**62 + 1
Mode = enum.IntEnum("Mode", "ONE")

@jit
def inverse(n): return n ** -2

@jit
def scaled(x): return x * 2 ** -BITS

@jit
def shifted(x): return x * 10 ** (BITS - 5)

@jit
def put(out, is_big, small): out[0] = BIG if is_big else small
"""
both_promotions = pytest.mark.parametrize("promotion", ["numba", "numpy"])


def function_of(body, jit="cuda.jit(device=True)"):
    lines = textwrap.indent(f"n = 3\n{body}", " ")
    return define(f"jit = {jit}\n{HELPERS}\ndef k(out):\n{lines}", enum=enum)["k"]


def python_gives(body):
    function_of(body, "lambda f: f")(out := [0])
    return int(out[0])


def check(body, expected, expecting=contextlib.nullcontext, **options):
    kernel, out = nk.kernel(function_of(body), **options), np.zeros(1, "i8")
    with expecting():
        kernel[1, 1](out)
    with expecting():
        assert out[0] == constant_stored(kernel, out) == expected


def warning():
    return pytest.warns(RuntimeWarning, match=REMEDY)


@both_promotions
@pytest.mark.parametrize(
    "body",
    [
        "out[0] = 900 * n ** -2 + int(n ** -2) + (n ** -1 < 0.5)",
        "e = -2; out[0] = 900 * n ** e",
        "out[0] = 900 * pow(n, -2) + 9000 * operator.pow(n, E)",
        "out[0] = 800 * scaled(1.0 * n)",
        "small = n ** -2; y = small if n * n < 2 else 7.0" + STORE,
        "t = 0.0\nfor k in range(1, 3): t += k ** -2\nout[0] = 400 * t",
        "t = 0.0\nfor k in range(3): t += k * 2 ** -BITS\nout[0] = 800 * t",
        "n += 1; n **= -1; out[0] = 400 * n",
        "out[0] = 900 * abs(-n ** E) + math.floor(90 * n ** E + 0.5)",
        "out[0] = 800 * min(max(n * 2 ** -BITS, -1.0), 1.0)",
        "t = 0.0\nfor v in (n ** -1, n ** E): t += 900 * v\nout[0] = t",
        "out[0] = 800 * (0.5, 2 ** -BITS)[n - 2] + 900 * (n * 1) ** E",
        "a, b = 2 ** -BITS, 4 ** -BITS; y = 800 * (a if n * n > 2 else b)" + STORE,
        "t = n ** -1, n ** E; out[0] = 900 * t[0] + 9000 * t[n - 2]",
        "out[0] = (lambda v, e: 900 * v ** e)(n, -2)",
        "out[0] = BIG * 10 ** E if E >= 0 else BIG // 10 ** -E",
    ],
)
def test_a_constant_exponent_gives_pythons_float(body, promotion):
    check(body, python_gives(body), promotion=promotion)


def test_so_does_a_const():
    source = "def k(out, x, e: nk.Const): out[0] = x[0] * 2 ** -e"
    kernel = nk.kernel(define(source, nk=nk)["k"], promotion="numpy")
    kernel[1, 1](out := np.zeros(1, "f4"), x := np.full(1, 3, "f4"), 2)
    assert out[0] == 0.75
    assert "f64" not in kernel.ptx(out, x, 2)


def test_so_does_a_recursive_helper():
    source = """
    @cuda.jit(device=True)
    def series(n): return 0.5 * n ** E + n ** -1 + series(n - 1) if n else 0.0
    def k(out, n): out[0] = series(n)
    """
    exec(textwrap.dedent(source), names := define("", E=-2) | {"__name__": __name__})
    (kernel := nk.kernel(names["k"]))[1, 1](out := np.zeros(1), 2)
    assert out[0] == 2.125
    assert "rcp.rn.f64" in kernel.ptx(out, 2)


@both_promotions
@pytest.mark.parametrize(
    "body",
    [
        "e = BITS - 5; y = BIG * 10 ** e if e >= 0 else BIG // 10 ** -e" + STORE,
        "y = BIG * 10 ** E if n * n > 9 else BIG // 10 ** -E" + STORE,
        "out[0] = shifted(BIG) if n * n > 9 else BIG",
        "e = -2; y = BIG * 10 ** e if n * n > 9 else BIG" + STORE,
        "y = BIG if n * n > 1 else n ** -1" + STORE,
        "y = n ** -1 if n * n > 9 else 1\nif n * n: out[0] = y * BIG",
        "t = 0\nfor k in range(3, n): t += k ** -2\nout[0] = t + BIG",
        "y = None\nif n * n > 1: y = BIG\nif n * n > 9: y = 10 ** E\nif y is not None: out[0] = y",
        "y = n * n > 1 or 10 ** E\nif n * n: out[0] = y * BIG",
        "y = Mode.ONE\nif n * n > 9: y = 10 ** E\nif n * n: out[0] = y * BIG",
        "y = BIG * 10 ** E if n * n > 9 else BIG\nif (0.5, 2 ** -BITS)[n - 2]: out[0] = y",
        "out[0] = max(10 ** E, 1) * BIG",
        "put(out, n, 10 ** E)",
        "out[0] = max(BIG, 10 ** E) - 1 + (1, 10 ** E)[n - 3]",
    ],
)
def test_the_float_does_not_spread_to_integers(body, promotion):
    check(body, python_gives(body), warning, promotion=promotion)


@pytest.mark.parametrize(
    "body",
    ["out[0] = (n - 4) ** -1 & 3", "out[(n - 2) ** -1 - 1] = n", "out[inverse(n - 2) - 1] = n"],
)
def test_it_stays_an_integer_where_a_float_cannot_be(body):
    check(body, 3, warning)


def test_or_where_an_overload_refuses_one():
    def twice(v):
        raise NotImplementedError

    @overload(twice, target="generic")
    def _(v):
        assert isinstance(v, types.Integer)
        return lambda v: 2 * v

    kernel = nk.kernel(define("def k(out): out[0] = twice(1 + out.size ** -1)", twice=twice)["k"])
    with warning():
        kernel[1, 1](out := np.zeros(1, "i8"))
    assert out[0] == 4


@both_promotions
@pytest.mark.parametrize("checked", [False, True])
def test_a_zero_base_gives_infinity(promotion, checked):
    source = """
    def k(out, x, n):
        out[0], out[1], out[2], out[3] = x[0] ** n, x[0] ** -2, math.pow(x[0], n), (n + 2) ** -2
    """
    kernel = nk.kernel(define(source)["k"], promotion=promotion, checked=checked)
    kernel[1, 1](out := np.zeros(4), np.zeros(1), -2)
    assert out.tolist() == [np.inf] * 4


@pytest.mark.parametrize("power", ["(n - 3.0) ** -n", "inverse(n - 3.0)"])
def test_but_a_try_catches_it(power):
    body = f"try: out[0] = {power}\nexcept Exception: out[0] = -1"
    nk.kernel(function_of(body))[1, 1](out := nk.zeros(1, device="cpu"))
    assert out.item() == python_gives(body) == -1


def test_the_hosts_own_code_still_raises_for_one():
    nk.kernel(define("def k(x, n): x[0] **= n")["k"], cache=False)[1, 1](np.zeros(1), -2)
    with pytest.raises(ZeroDivisionError):
        numba.njit(lambda x, n: x**n)(0.0, -2)


@pytest.mark.parametrize("arch", ARCHES)
def test_the_disk_cache_does_not_hide_the_warning(arch):
    for _ in range(2):
        with warning():
            binary = binary_for(arch, function_of("out[0] = max(n, n ** E)"), np.zeros(1))
        assert not binary.sites  # So graphs can take it.


def test_a_checked_kernel_warns_of_any_other_exponent():
    source = "def k(out, x, y):\n i = cuda.grid(1)\n out[i] = x[i] ** y[i]"
    kernel, out = nk.kernel(define(source)["k"], checked=True), np.zeros(3, "i8")
    fractions, units, exponents = np.array([[1, 2, -1], [1, -1, -1], [-5, -3, -4]])
    with warning() as caught:
        kernel[1, 3](out, fractions, exponents)
    assert out.tolist() == [1, 0, 1]
    assert caught[0].lineno == 3
    kernel[1, 3](out, units, exponents)
    assert out.tolist() == [1, -1, 1]
    for arch in ARCHES:
        assert any(REMEDY in site.text for site in binary_for(arch, kernel, out, out, out).sites)
    (finding,) = kernel[1, 3].check(out, fractions, exponents).findings
    assert REMEDY in str(finding)


def test_that_warning_does_not_displace_an_error():
    kernel = nk.kernel(define("def k(out, e): out[0] = 2 ** e; out[5] = 1")["k"], checked=True)
    with warning(), pytest.raises(nk.KernelError, match="out of range"):
        warnings.simplefilter("error")
        kernel[1, 1](np.zeros(2), -1)
