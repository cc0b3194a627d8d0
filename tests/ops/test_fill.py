import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same_bytes, placements, random_bytes, shapes

import nkcore as nk


@st.composite
def any_placement(draw):
    return draw(placements(draw(st.sampled_from(DTYPES)), draw(shapes)))


def raw_view(array):
    return array.view((np.void, array.dtype.itemsize))


@given(any_placement(), st.integers(0, 99))
def test_fill_writes_the_view_and_nothing_else(place, seed):
    expected = random_bytes(place.nbytes, seed)
    ours = nk.to_device(expected)
    value = (
        random_bytes(place.dtype.itemsize, seed) % 2 * (1 + 62 * (place.dtype != bool))
    ).astype("u1")
    value = value.view(place.dtype)[0]
    place.view(expected)[...] = value
    nk.fill(place.view(ours), value)
    assert_same_bytes(ours, expected)


@given(any_placement(), st.integers(-300, 300), st.sampled_from(["ramp", "hash"]))
def test_a_pattern_follows_c_order_in_any_layout(place, seed, kind):
    expected = random_bytes(place.nbytes, 1)
    ours, view = nk.to_device(expected), place.view(expected)
    if kind == "ramp":
        pattern = ((seed + np.arange(view.nbytes)) % 256).astype("u1")
    else:
        pattern = nk.empty(view.nbytes, "u1")
        nk.fill_pattern(pattern, seed)
        pattern = pattern.to_numpy()
    raw_view(view)[...] = raw_view(pattern.view(view.dtype).reshape(view.shape))
    nk.fill_pattern(place.view(ours), seed, kind=kind)
    assert_same_bytes(ours, expected)
    assert nk.verify_pattern(place.view(ours), seed, kind=kind)

    if view.nbytes:
        wrong = np.unique(np.random.default_rng(abs(seed)).integers(0, view.nbytes, 3))
        damaged = pattern.copy()
        damaged[wrong] ^= 0x10
        nk.copy(place.view(ours), damaged.view(view.dtype).reshape(view.shape))
        found = nk.verify_pattern(place.view(ours), seed, kind=kind)
        assert (found.mismatches, found.first_index) == (wrong.size, (wrong[0],))
        assert (found.actual, found.expected) == (damaged[wrong[0]], pattern[wrong[0]])
        assert (found.size, found.max_abs_error) == (view.nbytes, 16)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("value", [0.1, -0.0, 1e39, -np.inf, np.nan, 2**24 + 1, 2**62 + 2**38 + 1])
def test_python_numbers_round_as_in_numpy(dtype, value):
    expected = np.empty(3, dtype)
    with np.errstate(over="ignore"):
        expected[()] = value
    assert nk.full(3, value, dtype).to_numpy().tobytes() == expected.tobytes()


def test_a_dtype_that_reuses_one_of_numpys_characters_is_not_taken_for_it():
    dtype = np.dtype(ml_dtypes.float8_e4m3b11fnuz)  # "L", like uint64
    assert nk.full(9, 1, dtype).to_numpy().tobytes() == np.ones(9, dtype).tobytes()


@pytest.mark.parametrize(("dtype", "skew"), [("u1", 0), ("f4", 3), ("c16", 48)])
def test_a_fill_larger_than_the_caches(dtype, skew):
    expected = np.zeros((33 << 20) + 300, "u1")
    ours, value = nk.to_device(expected), np.arange(1, 17, dtype="u1").view(dtype)[0]
    for raw in (expected, ours):
        raw[skew : skew + (33 << 20) + 80].view(dtype)[...] = value
    assert np.array_equal(ours.to_numpy(), expected)


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8", "c16"])
@pytest.mark.parametrize("skew", [1, 7, 9, 24, 127])
def test_a_long_fill_at_any_address_keeps_the_bytes_of_the_value_in_order(dtype, skew):
    expected = np.zeros(400_000, "u1")
    ours, value = nk.to_device(expected), np.arange(1, 17, dtype="u1").view(dtype)[0]
    for raw in (expected, ours):
        raw[skew : skew + 160_000].view(dtype)[...] = value
        raw[200_000 + skew :][: 100 * 1603].reshape(100, 1603)[:, :1600].view(dtype)[...] = value
    assert_same_bytes(ours, expected)


def test_the_hash_does_not_repeat_and_depends_on_the_seed():
    words = nk.empty((2, 1 << 18), "uint64")
    nk.fill_pattern(words[0], 0)
    nk.fill_pattern(words[1], 1)
    assert np.unique(words.to_numpy()).size == words.size
    assert nk.verify_pattern(words[0], 1).mismatches > 0.99 * words[0].nbytes


@pytest.mark.gpu
def test_the_hash_is_the_same_on_the_cpu_device():
    a = nk.empty(100_003, "u1")[3:]
    nk.fill_pattern(a, 5)
    assert nk.verify_pattern(nk.to_device(a, device="cpu"), 5)


def test_more_axes_than_one_pass_takes():
    base = nk.zeros((3,) * 8, "int16")
    expected, key = np.zeros(base.shape, "int16"), (slice(None, None, 2),) * 8
    nk.fill(base[key], 7)
    expected[key] = 7
    assert_same_bytes(base, expected)
    nk.fill_pattern(base[key], kind="ramp")
    assert base[key].to_numpy().tobytes() == bytes(range(256)) * 2
    assert nk.verify_pattern(base[key], kind="ramp")
    wanted = base[key].copy()
    base[key][1, 0, 1, 0, 1, 0, 1, 0] = base[key][1, 1, 0, 0, 0, 0, 0, 0] = 1
    found = nk.compare(base[key], wanted)
    assert (found.mismatches, found.first_index, found.actual) == (2, (1, 0) * 4, 1)


def test_host_arrays_are_filled_before_the_call_returns():
    a = np.zeros((4, 4), "f4")
    nk.fill(a[:, 1], 2)
    assert a.sum(axis=0).tolist() == [0, 8, 0, 0]
    nk.fill_pattern(a, 3, kind="ramp")
    assert a.view("u1")[0, :2].tolist() == [3, 4]
    assert nk.verify_pattern(a, 3, kind="ramp")


def test_pinned_memory_is_filled_in_place(device):
    a = nk.empty(1000, "i4", memory=device.pinned_memory)
    nk.fill(a, -2)
    assert (np.asarray(a) == -2).all()


def test_an_unknown_pattern_is_refused():
    with pytest.raises(ValueError, match="'hash' or 'ramp'"):
        nk.fill_pattern(nk.empty(1), kind="noise")
    with pytest.raises(TypeError, match="seed"):
        nk.verify_pattern(nk.empty(1), 0.5)
