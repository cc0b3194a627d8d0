import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import (
    context_of,
    heap_of,
    staging_in_use,
)
from support import BFLOAT16, NUMBERS, RECORD, assert_waiting, placements, shapes

import nkcore as nk

SPECIALS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 6e-8, 1e-40, 65504.0, 127.0, 128.0]
TOLERANCES = [(0, 0), (0, 0), (1e-3, 0), (0, 1), (0, 40), (0.05, 0.5), (1e-6, 1e-8), (2, 0)]


def numbers(dtype, size, rng):
    """Ordinary values, with the ends of the range and the special ones mixed in."""
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        ends = np.array([info.min, info.min + 1, info.max - 1, info.max, info.max // 2], dtype)
        return np.where(
            rng.random(size) < 0.2, rng.choice(ends, size), rng.integers(0, 127, size, dtype)
        )
    values = np.where(rng.random(size) < 0.05, rng.choice(SPECIALS, size), rng.normal(0, 50, size))
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-1, 2, size)
    return values.astype(dtype)


def near(values, dtype, share, rng):
    """The same values, apart from a share that is a little or entirely different."""
    same = (values if dtype.kind == "c" else values.real).astype(dtype)
    nudged = (same * (1 + rng.choice([1e-7, 1e-3, 1.1e-3, 0.05], values.size))).astype(dtype)
    if dtype.kind in "iu":
        nudged = same + rng.choice([1, 2, 40, 41], values.size).astype(dtype)
    other = np.where(rng.random(values.size) < 0.7, nudged, numbers(dtype, values.size, rng))
    return np.where(rng.random(values.size) < share, other, same).astype(dtype)


def laid_out(values, place):
    raw = np.zeros(place.nbytes, "u1")
    place.view(raw)[...] = values
    return place.view(nk.to_device(raw))


def check_against_numpy(found, actual, expected, rtol=0, atol=0, equal_nan=False):
    x, y = (v.astype("f4") if v.dtype == BFLOAT16 else v for v in (actual, expected))
    is_exact = x.dtype.kind in "biu" and y.dtype.kind in "biu" and not (rtol or atol)
    if is_exact:
        x, y = x.astype(object), y.astype(object)
        wrong = np.asarray(x != y, bool)
    else:
        wrong = np.asarray(~np.isclose(x, y, rtol, atol, equal_nan))
        x, y = (v.astype("c16" if "c" in x.dtype.kind + y.dtype.kind else "f8") for v in (x, y))
    assert (found.mismatches, found.size, found.equal) == (wrong.sum(), wrong.size, not wrong.any())
    if not wrong.any():
        assert (found.first_index, found.actual, found.max_abs_error) == (None, None, 0)
        return
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    assert found.first_index == index
    np.testing.assert_equal(
        (found.actual, found.expected), (actual[index].item(), expected[index].item())
    )
    error = np.abs(x[wrong] - y[wrong]).astype("f8")
    np.testing.assert_allclose(found.max_abs_error, error.max(), rtol=1e-12)
    relative = error / np.abs(y[wrong]).astype("f8")
    np.testing.assert_allclose(found.max_rel_error, relative.max(), rtol=1e-12)


@settings(max_examples=600)
@given(st.data(), shapes, st.sampled_from(TOLERANCES), st.booleans(), st.integers(0, 999))
def test_compare_agrees_with_numpy_isclose(data, shape, tolerance, equal_nan, seed):
    dtype = data.draw(st.sampled_from(NUMBERS))
    other = data.draw(st.one_of(st.just(dtype), st.sampled_from(NUMBERS)))
    rng, size = np.random.default_rng(seed), int(np.prod(shape))
    with np.errstate(all="ignore"):
        actual = numbers(dtype, size, rng)
        expected = near(actual, other, data.draw(st.sampled_from([0, 0.01, 0.5])), rng)
        actual, expected = actual.reshape(shape), expected.reshape(shape)
        place = data.draw(placements(dtype, shape))
        their_place = place if other == dtype and seed % 2 else data.draw(placements(other, shape))
        found = nk.compare(
            laid_out(actual, place),
            laid_out(expected, their_place),
            rtol=tolerance[0],
            atol=tolerance[1],
            equal_nan=equal_nan,
        )
        check_against_numpy(found, actual, expected, *tolerance, equal_nan)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8", "c16"])
@pytest.mark.parametrize("shape", [(256, 512), (301, 1027), (3, 70, 130)])
@pytest.mark.parametrize("share", [0.0001, 1])
def test_transposed_operands_of_many_tiles(dtype, shape, share):
    rng, dtype = np.random.default_rng(7), np.dtype(dtype)
    with np.errstate(all="ignore"):
        actual = numbers(dtype, np.prod(shape), rng)
        actual, expected = actual.reshape(shape), near(actual, dtype, share, rng).reshape(shape)
        upright = nk.to_device(actual), nk.to_device(expected)
        turned = nk.to_device(actual.T).T, nk.to_device(expected.T).T
        for a, b in ((upright[0], turned[1]), (turned[0], upright[1]), turned):
            found = nk.compare(a, b, rtol=1e-3, equal_nan=True)
            check_against_numpy(found, actual, expected, 1e-3, 0, True)


@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("tolerance", [(0, 0), (0.5, 0), (0, 2), (3, 1e38)])
@pytest.mark.parametrize("size", [4, 100])  # The CPU device takes long runs in wider vectors.
def test_every_pair_of_special_float32_is_judged_rightly(size, tolerance, equal_nan):
    with np.errstate(all="ignore"):
        for pair in itertools.product([*SPECIALS, 3e38, -3e38], repeat=2):
            actual, expected = (np.float32([5, 5, value] + [5] * (size - 3)) for value in pair)
            options = dict(zip(("rtol", "atol"), tolerance, strict=True), equal_nan=equal_nan)
            check_against_numpy(
                nk.compare(actual, expected, **options), actual, expected, **options
            )


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16"])
@pytest.mark.parametrize("other", [2, np.nan])
def test_one_mismatch_is_found_wherever_it_is_in_a_run(dtype, other):
    a, b = nk.full(300, 1, dtype), nk.full(301, 1, dtype)[1:]
    for index in range(300):
        a[index], b[index] = other * 2, other  # Two NaNs have the same bits, and still differ.
        found = nk.compare(a, b)
        assert (found.mismatches, found.first_index) == (1, (index,))
        a[index] = b[index] = 1


def test_the_edge_of_the_tolerance_in_a_run_of_near_float32():
    expected = np.random.default_rng(0).uniform(-2, 2, 200).astype("f4")
    edges = expected + np.float32(0.01) + np.float32(0.3) * abs(expected)
    outcomes = set()
    for index, edge in enumerate(edges):
        for value in (np.nextafter(edge, -9), edge, np.nextafter(edge, 9)):
            actual = np.nextafter(expected, 9)
            actual[index] = value
            found = nk.compare(actual, expected, rtol=0.3, atol=0.01)
            check_against_numpy(found, actual, expected, 0.3, 0.01)
            outcomes.add(found.equal)
    assert outcomes == {True, False}


def test_each_comparison_keeps_its_own_result_whenever_it_is_read():
    ones = nk.full(64, 1, "i4")
    for _ in range(3):  # Later rounds use the memory that earlier reports landed in.
        found = [nk.compare(ones[:count], 0 if count % 2 else 1) for count in range(1, 30)]
        with ThreadPoolExecutor(3) as threads:
            counts = list(threads.map(lambda one: one.mismatches, found[::-1] * 2))
        assert counts == [count * (count % 2) for count in range(29, 0, -1)] * 2


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("atol", [1, 7, 31, 32, 200])
def test_every_pair_of_bytes_is_judged_rightly(dtype, atol):
    # Each pair has a vector to itself, so that no neighbour sends it down the slow path.
    pairs = np.zeros((2, 256, 256, 16), dtype)
    pairs[:, :, :, 5] = np.indices((256, 256)).astype(dtype)
    with np.errstate(all="ignore"):
        check_against_numpy(nk.compare(*nk.to_device(pairs), atol=atol), *pairs, atol=atol)


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
@pytest.mark.parametrize("equal_nan", [False, True])
def test_every_16_bit_float_is_judged_rightly(dtype, equal_nan):
    bits = np.arange(1 << 16, dtype="u2")
    with np.errstate(all="ignore"):
        for shift, rtol in ((0, 0), (1, 7e-4), (3, 0.02)):
            actual, expected = bits.view(dtype), (bits + shift).view(dtype)
            found = nk.compare(actual, expected, rtol=rtol, equal_nan=equal_nan)
            check_against_numpy(found, actual, expected, rtol, 0, equal_nan)


@pytest.mark.parametrize(
    ("dtype", "value", "scalar", "equal"),
    [
        ("f4", 0.1, 0.1, True),
        ("f4", 0.1, np.float64(0.1), False),
        ("bfloat16", 0.1, 0.1, True),
        ("f4", -0.0, 0, True),
        ("f4", np.nan, np.nan, False),
        ("f4", 2, 2 + 0j, True),
        ("c8", 0.1, 0.1, True),
        ("u1", 255, -1, False),
        ("u1", 0, 256, False),
        ("i4", 2, 2.5, False),
        ("i4", 2, 2.0, True),
        ("i8", 2**62 + 1, 2**62, False),
        ("i8", -1, 2**64 - 1, False),
        ("u8", 2**64 - 1, 2**64 - 1, True),
        ("?", True, 1, True),
        ("?", True, 2, False),
    ],
)
def test_scalars(dtype, value, scalar, equal):
    found = nk.compare(nk.full(101, value, dtype)[1:], scalar)
    assert found.mismatches == (0 if equal else 100)


def test_one_byte_past_two_gibibytes(pool):
    a = nk.empty(2**31 + 5, "uint8", memory=pool)
    nk.fill(a, 1)
    a[-1] = 2
    found = nk.compare(a, 1)
    assert (found.mismatches, found.first_index, found.actual) == (1, (2**31 + 4,), 2)
    assert nk.compare(a[:: -(2**20)], 1).first_index == (0,)
    nk.fill_pattern(a, kind="ramp")
    a[-1] = 0
    assert nk.verify_pattern(a, kind="ramp").first_index == (2**31 + 4,)


def test_comparing_takes_no_scratch_memory(device):
    a, b = nk.zeros(1 << 22, "f4"), nk.zeros(1 << 22, "f8")[::-1]
    assert nk.compare(a[:1], 0)
    heaps = heap_of(device.memory), context_of(device).scratch
    before = staging_in_use(device) + sum(heap.live for heap in heaps)
    with nk.Latch(device.default_stream):
        found = nk.compare(a, b, rtol=1e-3)
        now = staging_in_use(device) + sum(heap.live for heap in heaps)
    assert now - before <= 1024
    assert found


def test_the_result_is_that_of_the_moment_it_was_queued(first):
    a = nk.full(10, 1.5, "f4", stream=first)
    with nk.Latch(first):
        earlier = nk.compare(a, 2, stream=first)
        nk.fill(a, 2, stream=first)
        later = nk.compare(a, 2, stream=first)
        assert_waiting(earlier)
    assert later
    assert (earlier.mismatches, earlier.actual, earlier.is_done) == (10, 1.5, True)


def test_assertions_say_what_differs():
    a = nk.to_device(np.float32([[1, 2], [3, 4]]))
    nk.testing.assert_equal(a, [[1, 2], [3, 4]])
    nk.testing.assert_close(a, np.float64([[1, 2], [3, 4.00001]]))
    with pytest.raises(AssertionError) as raised:
        nk.testing.assert_equal(a, [[1, 2], [6, 5]])
    assert str(raised.value) == (
        "2 of 4 elements differ\nfirst at (1, 0): actual 3.0, expected 6\n"
        "largest error: absolute 3, relative 0.5"
    )
    with pytest.raises(AssertionError, match=r"rtol=1.3e-06, atol=1e-05"):
        nk.testing.assert_close(a, np.float32([[1, 2], [3, 4.0001]]))
    with pytest.raises(AssertionError, match="shape"):
        nk.testing.assert_close(a, a[0])


@pytest.mark.parametrize(
    ("error", "arguments", "keywords"),
    [
        (ValueError, (np.zeros(3), np.zeros(4)), {}),
        (ValueError, (np.zeros(3), 0), {"rtol": -1}),
        (ValueError, (np.zeros(3), 0), {"atol": float("nan")}),
        (TypeError, (np.zeros(3), 0), {"atol": "1"}),
        (TypeError, (np.zeros(3), "0"), {}),
        (TypeError, (np.zeros(3), None), {}),
        (ValueError, (np.zeros(3, "u8"), 2**64), {}),
        (TypeError, (np.zeros(3, RECORD), 0), {}),
    ],
)
def test_bad_input(error, arguments, keywords):
    with pytest.raises(error):
        nk.compare(*arguments, **keywords)
