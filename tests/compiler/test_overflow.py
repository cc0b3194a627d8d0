"""int64 arithmetic wraps as NumPy's does, whatever the compiler knows of its operands' signs."""

import re

import numpy as np
import pytest
from targets import define

import nkcore as nk
from nkcore._kernel import specializations

SIZE, SEED = 1 << specializations.LARGE_BITS, 5
HELPERS = """
BIG, GOLD, HIGH = 6364136223846793005, 0x61C8864680B583EB, (1 << 63) - 1

@device
def mixed(a, b):
    return a * BIG + b

@device
def mixed_twice(a):
    return mixed(mixed(a, 1), a), a

@device
def with_slot(h):
    return h, h & 255

@device
def shifted(h):
    return h >> 40

@device
def at(row, width, column):
    return row * width + column

@device
def read(x, i):
    return x[i]

@device
def count(a, b, step=1):
    steps = 0
    for _ in range(a, b, step):
        steps += 1
        if steps == 9:
            break
    return steps
"""
HASHES = [
    "h = t * BIG",
    "h = seed * BIG",
    "h = out.size * BIG + t",
    "h = (t + 1) * 2654435761 * 2246822519 * 3",
    "h = HIGH + t",
    "h = -HIGH - t - seed",
    "h = t; h *= BIG; h += 1",
    "h = t\n    for _ in range(seed): h = h * 1000003 + 12345",
    "h = t\n    for _ in range(seed): h += GOLD",
    "h = t\n    for _ in range(seed): h, i = with_slot(h + GOLD); h += out[i + 64, 0]",
    "h = GOLD + seed + GOLD\n    pair = h, 99; h += out[pair[1], 0]",
    "h = GOLD + (t << 30) * 2 + GOLD\n    if 64 <= h < 99: out[h, 0] = 1",
    "h = GOLD + (t << 30) * 2 + GOLD\n    out[h - h // 1000 * 1000 + 64, 0] = 0",
    "h = (t + seed) ** 7",
    "h = operator.mul(t, BIG)",
    "h = np.multiply(t, BIG)",
    "h = mixed(t, seed)",
    "h, _ = mixed_twice(seed + t)",
    "h = at(t, BIG, 0) + read(out[0], at(0, seed, 0)) * 0",
]
USES = "h >> 40", "shifted(h)", "h % 1000", "h // 7", "h < 0", "max(h, 3)", "h / 2.0**40"


def source(statements):
    return f"{HELPERS}\ndef k(out, seed):\n    t = cuda.grid(1)\n    {statements}"


def compiled(statements, **options):
    return nk.kernel(
        define(f"device = cuda.jit(device=True)\n{source(statements)}")["k"], **options
    )


@pytest.mark.parametrize(
    ("setting", "options"),
    [("0", {}), ("1", {}), ("1", {"specialize": True, "promotion": "numpy"})],
)
@pytest.mark.parametrize("hashed", HASHES)
def test_a_hash_is_numpys(monkeypatch, setting, options, hashed):
    monkeypatch.setenv("NKCORE_OPTIMIZE", setting)
    statements = "\n    ".join([hashed, *(f"out[t, {i}] = {use}" for i, use in enumerate(USES))])
    found, expected = nk.zeros((SIZE, len(USES)), "i8"), np.zeros((SIZE, len(USES)), "i8")
    compiled(statements, **options)[2, 32](found, SEED)
    in_numpy = source(statements).replace("out.size", "np.int64(out.size)")
    names = define(in_numpy.replace("cuda.grid(1)", "T"), device=lambda plain: plain)
    with np.errstate(over="ignore"):
        for names["T"] in np.arange(64):
            names["k"](expected, np.int64(SEED))
    np.testing.assert_array_equal(found.to_numpy(), expected)


@pytest.mark.parametrize("hashed", HASHES)
def test_a_gpu_keeps_the_sign_of_a_hash(hashed):
    ptx = compiled(f"{hashed}\n    out[t, 1] = h >> 40").ptx(np.zeros((SIZE, 2), "i8"), SEED)
    assert re.findall(r"shr\.(\w+)\s.*, 40;", ptx) == ["s64"]


@pytest.mark.parametrize(
    ("bounds", "steps"),
    [
        ("HIGH - 1, HIGH - 7 + seed + seed", 4),
        ("HIGH - 4 + t + seed, HIGH, -3", 1),
        ("-HIGH - 1, -(1 << 61) * seed + seed, -1", 9),
        ("HIGH + out.size, at(HIGH // 4, seed, 0), 2", 9),
        ("HIGH - 1, at(HIGH // 5, seed, 3), -3", 0),
    ],
)
def test_a_bound_overflows_though_its_terms_are_known_to_be_positive(bounds, steps):
    out = nk.zeros(1, "i8")
    compiled(f"out[0] = count({bounds})", specialize=True)[1, 1](out, SEED)
    assert out.item() == steps


@pytest.mark.parametrize(
    "statement",
    [
        "out[0] = out[h] if 0 <= h < out.size else 1",
        "out[0] = 1 if h < 0 or h >= out.size else out[h]",
        "out[0] = out[h] if seed == 0 else 1 if h < out.size else 2",
        "out[0] = 1 if h < 1 else out[h] if h < out.size else 2",
        "out[0] = 1 if h < GOLD + seed else out[h] if h < out.size else 2",
        "pair = h, t; out[pair[1]] = pair[0] < seed",
        "cuda.atomic.compare_and_swap(out, h, 0); out[0] = h < seed",
    ],
)
def test_a_guard_sees_that_a_sum_has_wrapped(statement):
    kernel = compiled(f"h = GOLD + seed + GOLD; {statement}", specialize=True)
    kernel[1, 1](out := nk.zeros(3, "i8"), SEED)
    assert out[0].item() == 1


def test_a_difference_from_a_uint64_may_fit_an_int64():
    compiled("out[t] = max(2**63 - (t + 1), 0)")[1, 2](out := nk.zeros(2, "i8"), SEED)
    assert out.to_numpy().tolist() == [2**63 - 1, 2**63 - 2]


ROW = "t * out.shape[1]"


@pytest.mark.parametrize(
    "statements",
    [
        f"out[0, {ROW} * seed] = 1",
        f"out[0, at({ROW}, seed, 0)] = 1",
        f"out[t, 0] = read(out[1], {ROW} * seed)",
        f"cuda.atomic.add(out, (0, {ROW} * seed), 1)",
        f"out[t, 0] = lang.load(out[1], {ROW} * seed, 1)[0]",
        f"if (i := {ROW} * seed) < out[0, 0]: out[1, i] = 1",
        "i = t\n    while i < out[0, 0]:\n        out[1, i] = 1\n        i += seed",
    ],
)
def test_a_gpu_still_takes_an_index_of_positive_terms_for_positive(statements):
    kernel = compiled(f"{statements}\nfrom nkcore import lang")
    out, tests_sign = np.zeros((SIZE, 20), "i8"), re.compile(r"selp\.|shr\.s")
    assert not tests_sign.search(kernel.ptx(out, SEED))
    assert tests_sign.search(kernel.ptx(out, -SEED))
