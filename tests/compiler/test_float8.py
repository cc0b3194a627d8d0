"""Kernels convert 8-bit floats bit for bit as ml_dtypes does."""

import math

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from support import BFLOAT16, FLOAT8
from targets import ARCHES, binary_for, define, writes_on_both

import nkcore as nk

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)


@nk.kernel
def convert(decoded, copied, codes, from_singles, singles, from_doubles, doubles):
    i = cuda.grid(1)
    if i < codes.size:
        decoded[i], copied[i] = codes[i], codes[i]
    if i < singles.size:
        from_singles[i] = singles[i]
    if i < doubles.size:
        from_doubles[i] = doubles[i]


def edges(values, wide):
    """Each value, each tie, their neighbours, the ends of the wide type, and random bits."""
    steps = np.unique(np.abs(values[np.isfinite(values)])).astype("f8")
    steps = np.concatenate([[0], steps, [2 * steps[-1] - steps[-2], 2 * steps[-1]]])
    limits, word = np.finfo(wide), f"u{np.dtype(wide).itemsize}"
    ends = [limits.smallest_subnormal, limits.tiny, limits.max, np.inf, np.nan]
    marks = np.concatenate([steps, (steps[1:] + steps[:-1]) / 2, ends]).astype(wide).view(word)
    noise = np.random.default_rng(0).integers(0, 256, 1 << 17, "u1").view(word)
    found = np.concatenate([marks - 1, marks, marks + 1, noise]).view(wide)
    return np.concatenate([found, -found])


def rounded_to_odd(doubles):
    """Float32s that round as these do. Some versions of ml_dtypes round a double twice."""
    near = doubles.astype("f4")
    is_inexact = (near != doubles) & ~np.isnan(doubles)
    return ((near.view("u4") - (abs(near) > abs(doubles))) | is_inexact).view("f4")


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_value_and_rounding_edge(dtype):
    codes = np.arange(256, dtype="u1").view(dtype)
    with np.errstate(all="ignore"):
        values = codes.astype("f4")
        singles, doubles = edges(values, "f4"), edges(values, "f8")
        expected = singles.astype(dtype), rounded_to_odd(doubles).astype(dtype)
        if dtype.name == "float8_e8m0fnu":  # Before 0.7, ml_dtypes rounded some of these up.
            for source, theirs in zip((singles, doubles), expected, strict=True):
                theirs.view("u1")[(source > 0) & (source < 1.5 * 2.0**-127)] = 0
    decoded, copied = np.zeros(256, "f4"), np.zeros(256, dtype)
    found = np.zeros(singles.size, dtype), np.zeros(doubles.size, dtype)
    arguments = decoded, copied, codes, found[0], singles, found[1], doubles
    convert.forall(singles.size)(*arguments)
    assert decoded.view("u4").tolist() == values.view("u4").tolist()
    assert copied.tobytes() == codes.tobytes()
    for source, ours, theirs in zip((singles, doubles), found, expected, strict=True):
        assert source[ours.view("u1") != theirs.view("u1")].tolist() == []
    assert writes_on_both(convert, *arguments) == {0, 1, 3, 5}


@cuda.jit(device=True)
def first_of(x):
    return x[0]


@cuda.jit(device=True)
def doubled(value):
    return value * 2


@pytest.mark.parametrize("checked", [False, True])
def test_an_element_acts_as_a_float32(checked):
    def use(out, x, other, half, brain, scalar):
        tile = cuda.shared.array(2, ml_dtypes.float8_e4m3fn)
        own = cuda.local.array(2, x.dtype)
        tile[0], own[1] = 3, scalar
        out[0] = x[0] + x[1] * other[0] - (-x[0])
        out[1] = np.float32(x[0]) + float(x[0]) + int(x[1]) + abs(x[1]) + math.sqrt(other[0])
        out[2] = max(x[0], x[1]) + (x[0] > x[1]) + (10 if x[0] else 20)
        out[3] = x[0] if out.size > 1 else 0.25
        out[4] = ml_dtypes.float8_e4m3fn(1.06) + tile[0] + own[1] + doubled(first_of(x))
        total = 0
        for value in x:
            total += value
        out[5] = total
        x[0] += 1
        x[1], other[0], half[0], brain[0] = half[0], x[1], x[0], x[0]
        x[2], x[3] = brain[1], True

    kernel = nk.kernel(use, checked=checked)
    for _ in range(2):  # A repeated launch may take another path.
        arrays = [
            np.zeros(6),
            np.array([1.5, -2, 0, 0], E4M3),
            np.array([4], E5M2),
            np.array([7], "f2"),
            np.array([0, 9], BFLOAT16),
        ]
        arrays = [nk.to_device(array) for array in arrays]
        kernel[1, 1](*arrays, E5M2.type(0.5))
        found = [array.to_numpy().tolist() for array in arrays]
        assert found == [[-5, 5, 12.5, 1.5, 7.5, -0.5], [2.5, 7, 9, 1], [-2], [2.5], [2.5, 9]]
    assert writes_on_both(kernel, *arrays, E5M2.type(0.5)) == {0, 1, 2, 3, 4}


def test_the_type_that_a_global_names_is_in_the_cache_key():
    for dtype, rounded in ((E4M3, 1.125), (E5M2, 1)):
        x = nk.full(1, 1.1)
        nk.kernel(define("def k(x): x[0] = T(x[0])", T=dtype.type)["k"])[1, 1](x)
        assert x.item() == rounded


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("line", "dtype"),
    [("x[0] = 1j", E4M3), ("x[0] = TABLE[0]", E5M2), ("x[0].a = 1", [("a", E4M3)])],
)
def test_what_is_refused(arch, line, dtype):
    kernel = define(f"def k(x): {line}", TABLE=np.ones(2, E5M2))["k"]
    with pytest.raises(TypeError):
        binary_for(arch, kernel, np.zeros(1, dtype))
