"""A kernel runs on both devices, or both give the same advice."""

import importlib
import math
import re
from fractions import Fraction

import numpy as np
import pytest
from numba import int64, uint8, vectorize
from numba.extending import intrinsic
from support import BFLOAT16
from targets import ARCHES, binary_for, constant_stored, define

import nkcore as nk

RECORD = np.dtype([("n", "i2"), ("h", "f2"), ("v", "f2", (2, 2))], align=True)


def kernel_of(body, **names):
    source = "def k(y, x):\n    a, b = x[0], x[1]\n    {}"
    statement = body if "y[0] =" in body else f"y[0] = {body}"
    return nk.kernel(define(source.format(statement), **names)["k"])


def result(kernel, x):
    """From this device, if it also makes a cubin."""
    y = np.zeros(1)
    assert binary_for("sm_90", kernel, y, x).image[:4] == b"\x7fELF"
    kernel[1, 1](y, x)
    return y[0]


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_16_bit_floats_mix_with_other_numbers(dtype):
    expected = {
        "0.5 * a": 1.5,
        "a ** 2 + a // b + a % b": 11,
        "a == b": 0,
        "a > 0.5": 1,
        "max(a, 0)": 3,
        "a if b > 5 else 0.25": 0.25,
        "1 if a else 2": 1,
        "bool(-(a - a))": 0,
        "int(a) + float(b)": 5,
        "cuda.selp(True, a, b)": 3,
        "cuda.shfl_sync(1, a, 0)": 3,
        "TABLE[int(b) - 1] + ONE": 8,
        "own[1] + tile[0]": 8,
        "a * np.int8(127) * np.int8(127)": float(dtype.type(float(dtype.type(381)) * 127)),
    }
    lines = [
        "own, tile = cuda.local.array(2, x.dtype), cuda.shared.array(2, x.dtype)",
        "own[1], tile[0] = 7, True",
        *(f"y[{i}] = {expression}" for i, expression in enumerate(expected)),
    ]
    kernel = kernel_of("\n    ".join(lines), TABLE=np.array([0, 7], dtype), ONE=dtype.type(1))
    y, x = np.zeros(len(expected)), np.array([3, 2], dtype)
    assert binary_for("sm_90", kernel, y, x).written == (0,)
    kernel[1, 1](y, x)
    assert dict(zip(expected, y, strict=True)) == expected


@pytest.fixture
def bf16():
    kernel_of("a").ptx(np.ones(1), np.ones(2))  # On NumPy 2.5, the import works only after this.
    return importlib.import_module("numba.cuda.bf16")


def test_a_whole_number_that_is_passed_as_a_bfloat16_is_not_zero(bf16):
    ptx = kernel_of("bf16.hmax(a, 3)", bf16=bf16).ptx(np.zeros(1), np.ones(2, BFLOAT16))
    assert f", {np.array(3, BFLOAT16).view('u2')};" in ptx


@pytest.mark.gpu
def test_a_whole_number_as_a_bfloat16_on_a_gpu(bf16):
    assert result(kernel_of("bf16.hmax(a, 3)", bf16=bf16), np.ones(2, BFLOAT16)) == 3


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("np.uint32(a).view(np.float32)", np.full(2, 0x3F800000, "u4"), 1),
        ("a.view(np.int32)", np.ones(2, "f4"), 0x3F800000),
        ("a.view(np.uint16)", np.ones(2, "f2"), 0x3C00),
        ("math.gcd(a, b)", np.int32([-12, 18]), 6),
        ("np.round(a) + np.round(b, 1)", np.float32([2.5, 0.52]), 2.5),
        ("np.round(a) + np.ldexp(b, 2)", np.float64([3.5, 3]), 16),
        ("np.ldexp(a, 2) * np.spacing(b)", np.float32([3, 2**23]), 12),
        ("x.sum()", np.float16([3, 2]), 5),
        ("cuda.syncthreads_count(a > 0)", np.ones(2), 1),
        ("a.n + b.h + x.h[0] + b.v[1, 0]", np.array([(1, 2, [[3, 4], [5, 6]])] * 2, RECORD), 10),
    ],
)
def test_what_one_target_lacked(expression, x, expected):
    assert result(kernel_of(expression), x) == expected


def test_arithmetic_on_an_array_with_no_axes():
    def twice(y, a):
        y[0] = -a * 2 + a

    assert result(nk.kernel(twice), np.array(3, "f4")) == -3


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ufuncs_of_numbers(dtype):
    unary = "sqrt exp exp2 expm1 log1p floor ceil trunc rint abs sign square cbrt isinf isfinite"
    binary = "add subtract multiply fmod remainder floor_divide copysign logaddexp"
    calls = [f"np.{name}(a)" for name in unary.split()] + [f"np.{n}(b, a)" for n in binary.split()]
    calls.append("np.power(a, b)")
    kernel = kernel_of("\n    ".join(f"y[{i}] = {call}" for i, call in enumerate(calls)))
    y, x = np.zeros(len(calls)), np.array([2.5, -7], dtype)
    assert binary_for("sm_90", kernel, y, x).written == (0,)
    kernel[1, 1](y, x)
    expected = [eval(call, {"np": np, "a": x[0], "b": x[1]}) for call in calls]
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def to_bfloat16(value, rounding):
    step = Fraction(2) ** max(math.frexp(value)[1] - 8, -133)
    if abs(value) < 128 * step > 1:  # It became a power of two on its way to a float.
        step /= 2
    return float(rounding(Fraction(value) / step) * step)


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint32", "int64", "uint64"])
def test_directed_roundings_to_bfloat16(bf16, dtype):
    modes = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}
    lines = [f"y[{n}, i] = bf16.{dtype}_to_bfloat16_{mode}(x[i])" for n, mode in enumerate(modes)]
    source = f"def k(y, x): i = cuda.grid(1); {'; '.join(lines)}"
    kernel = nk.kernel(define(source, bf16=bf16)["k"])
    if dtype == "float32":
        x = np.float32([0, 1, 1 + 2**-8, 1 + 3 * 2**-8, math.pi, -math.pi, 1e-30, -1e30])
    else:
        limits = np.iinfo(dtype)
        high = 1 << limits.bits - 2
        edges = [limits.min, limits.min + 1, limits.max, high + 1, high + (high >> 8) + 1]
        x = np.array([0, 1, 257, 259, high + (high >> 8), *edges], dtype)
    y = np.zeros((4, x.size), BFLOAT16)
    assert binary_for("sm_90", kernel, y, x).written == (0,)
    kernel[1, x.size](y, x)
    expected = [[to_bfloat16(value, how) for value in x.tolist()] for how in modes.values()]
    assert y.astype("f8").tolist() == expected


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("sorted((a, b))[0]", "cannot allocate"),
        ("np.array([a, b])[0]", "cannot allocate"),
        ("x.max()", "loop over elements"),
        ("plain(a)", "decorate that function"),
        ("LIST[0]", "a tuple or a NumPy array"),
        ("ON_DEVICE[0]", "pass that array as an argument"),
        ("cuda.local.array(x.size, np.int8)[0]", "constant integers"),
        ("cuda.atomic.and_(x, 0, 1)", "takes an array of int32"),
        ("cuda.grid(4)", "1, 2 or 3 dimensions"),
        ("math.sqrt(NO_AXES)", re.escape("a[()]")),
        ("breaks_the_compiler()", "plainer operations"),
    ],
)
def test_both_targets_give_the_same_advice(expression, advice):
    kernel = kernel_of(
        expression,
        plain=lambda a: a,
        LIST=[1],
        ON_DEVICE=nk.zeros(1, device="cpu"),
        NO_AXES=np.array(1.0),
        breaks_the_compiler=intrinsic(lambda _: (int64(), lambda *_: {}[0])),
    )
    said = set()
    for arch in ARCHES:
        with pytest.raises(TypeError, match=advice) as caught:
            binary_for(arch, kernel, np.zeros(1), np.zeros(2))
        said.add(str(caught.value).splitlines()[-1])
    assert len(said) == 1


@pytest.mark.parametrize(
    "body",
    ["np.random.rand()", "vectorized(a)", "try: y[0] = a\n    except Exception: y[0] = b"],
)
def test_what_only_the_cpu_device_has_is_called_so(body):
    kernel = kernel_of(body, vectorized=vectorize(lambda a: a))
    with pytest.raises(TypeError, match="only the CPU device compiles this"):
        kernel.ptx(np.zeros(1), np.zeros(2))


@pytest.mark.parametrize("arch", ARCHES)
def test_a_record_with_a_bfloat16_field_is_refused(arch):
    with pytest.raises(TypeError, match="an array of its own"):
        binary_for(arch, kernel_of("1"), np.zeros(1), np.zeros(2, [("b", BFLOAT16)]))


def test_a_float32_is_not_viewed_as_a_float16():
    for arch in ARCHES:
        with pytest.raises(TypeError, match="view"):
            binary_for(arch, kernel_of("a.view(np.float16)"), np.zeros(1), np.zeros(2, "f4"))


WITH_LOCALS = {
    "njit": "helper = numba.njit(locals=LOCALS)(body)",
    "inlined": "helper = numba.njit(locals=LOCALS, inline='always')(body)",
    "signature": "helper = numba.njit('int64(int64)', locals=LOCALS)(body)",
    "jitable": "helper = numba.extending.register_jitable(locals=LOCALS)(body)",
    "overload": "helper = lambda n: None\n"
    "numba.extending.overload(helper, jit_options={'locals': LOCALS})(lambda n: body)",
}


@pytest.mark.parametrize("way", WITH_LOCALS)
def test_a_helpers_locals_have_their_declared_types(way):
    source = f"""
LOCALS = dict(total=DECLARED)
def body(n):
    total = n
    total += 100
    return total
{WITH_LOCALS[way]}
def k(y):
    y[0] = helper(200)
"""
    for declared, expected in ((uint8, 44), (int64, 300)):
        kernel, y = nk.kernel(define(source, DECLARED=declared)["k"]), np.zeros(1, "i8")
        kernel[1, 1](y)
        assert y[0] == expected
        assert constant_stored(kernel, y) == expected


@pytest.mark.parametrize("kind", ["float", "np.float32"])
@pytest.mark.parametrize(
    ("test", "for_nans"),
    [
        *((test, 1) for test in ("v != v", "np.isnan(v)", "np.not_equal(v, w)")),
        *((test, 0) for test in ("v == w", "v <= w", "v >= w", "(v, 1) == (w, 1)")),
        ("complex(1, v) == complex(1, w)", 0),
    ],
)
def test_a_nan_from_constants_is_unequal_to_itself(test, for_nans, kind):
    value = f"{kind}(0) / {kind}(N)"
    source = f"def k(out, N: nk.Const): v = {value}; w = {value}; out[0] = {test}"
    kernel, out = nk.kernel(define(source, nk=nk)["k"]), np.full(1, 9)
    for n, expected in ((0, for_nans), (2, 1 - for_nans)):
        kernel[1, 1](out, n)
        assert out[0] == expected
    assert constant_stored(kernel, out, 2) == 1 - for_nans
    ptx = kernel.ptx(out, 0)
    (found,) = re.findall(r"(?s)setp\.(nan|num)\..*selp\.\w+\s+\S+ (\d), (\d),", ptx)
    assert int(found[1 if found[0] == "nan" else 2]) == for_nans


def test_a_comparison_with_a_literal_has_no_test_for_nan():
    kernel = nk.kernel(define("def k(out, x): out[0] = 0.5 <= x[0]")["k"])
    assert kernel.ptx(np.zeros(1), np.zeros(1)).count("setp.") == 1


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("max((out[0], 0), (out[1], 1))[1]", "between tuples with an if"),
        ("cuda.selp(flag, 1, 0)", r"(?s):2: .*as a\[\(\)\]"),
    ],
)
def test_both_targets_give_the_line_and_the_remedy(arch, value, message):
    kernel = nk.kernel(define(f"def k(out, flag):\n out[0] = {value}")["k"], promotion="numpy")
    with pytest.raises(TypeError, match=message):
        binary_for(arch, kernel, np.zeros(2), np.array(True))
