"""Shifts and powers of integers give NumPy's results on both targets."""

import itertools

import numpy as np
import pytest
from targets import constant_stored, define

import nkcore as nk

BASES = 0, 1, -1, 3, -7, 600_000_006, 2**63 - 1, -(2**63)
COUNTS = 0, 1, 2, 21, 39, 63, 64, 70, 2**16 + 1, 2**32, 2**63 - 1
PROMOTIONS = "numba", "numpy"


def kernel_of(expression, **options):
    source = f"""
    def k(out, x, y):
        i = cuda.grid(1)
        a, b = x[i], y[i]
        out[i] = {expression}
    """
    return nk.kernel(define(source)["k"], **options)


@pytest.mark.parametrize("promotion", PROMOTIONS)
@pytest.mark.parametrize("dtype", ["i8", "u8"])
@pytest.mark.parametrize(
    "expression", ["a << b", "a >> b", "a ** b", "pow(a, b) ^ a ** 21", "operator.lshift(a, b)"]
)
def test_the_result_is_numpys(expression, dtype, promotion):
    counts = (*COUNTS, -1, -64) if "<<" in expression or ">>" in expression else COUNTS
    a, b = np.array(list(itertools.product(BASES, counts))).T.astype(dtype, order="C")
    out = np.zeros_like(a)
    kernel_of(expression, promotion=promotion)[1, a.size](out, a, b)
    assert out.tolist() == eval(expression, define("", a=a, b=b)).tolist()


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
@pytest.mark.parametrize("name", ["left_shift", "right_shift", "power"])
def test_so_is_a_ufuncs(name, dtype):
    counts = 0, 1, 7, 8, 16, 21, 32, 39, 63, 64, 127
    a, b = np.array(list(itertools.product(BASES, counts))).T.astype(dtype, order="C")
    out = np.zeros_like(a)
    kernel_of(f"np.{name}(a, b)")[1, a.size](out, a, b)
    assert out.tolist() == getattr(np, name)(a, b).tolist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("(n + 1) ** 21", 7**21),
        ("(n - 3) ** (6 * n + 3)", 3**39),
        ("pow(n * 100_000_001, 2)", 600_000_006**2),
        ("((1 << n + 58) - 1) & 255", 255),
        ("(-n >> n + 64) & 255", 255),
        ("(n >> n + 58) + 5", 5),
        ("np.power(n + 1, 21)", 7**21),
        ("np.right_shift(-n, n + 64) & 255", 255),
    ],
)
def test_a_gpus_compiler_folds_it_to_the_same(expression, expected):
    source = f"def k(out): n = np.int64(6); out[0] = {expression}"
    assert constant_stored(nk.kernel(define(source)["k"]), np.zeros(1, "i8")) == expected


def test_a_constant_exponent_leaves_only_products():
    plain, ptx = (kernel_of(each).ptx(*[np.zeros(1, "i8")] * 3) for each in ("a", "a ** 5"))
    assert ptx.count("mul.lo.s64") == plain.count("mul.lo.s64") + 3
    assert "bra" not in ptx
    assert "f64" not in ptx
