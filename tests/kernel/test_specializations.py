"""Which code a launch runs, and that it never shows in a result."""

import collections
import enum
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda
from targets import define

import nkcore as nk
from nkcore import _compiler
from nkcore._compiler.assumptions import Assumptions, Placement
from nkcore._kernel import geometry, specializations

WIDTH = 1 << specializations.LARGE_BITS


@pytest.fixture
def compiled(monkeypatch):
    """Lists what is asked of the compiler. The CPU device does as a GPU does."""
    monkeypatch.setattr(specializations, "ONLY_ON_REQUEST", ())
    calls, real = [], _compiler.compile_variants
    monkeypatch.setattr(_compiler, "compile_variants", lambda *a: calls.append(a[-1]) or real(*a))
    return calls


def add_row_sums(out, x):
    i = cuda.grid(1)
    if i < x.shape[0]:
        for j in range(x.shape[1]):
            out[i] += x[i, j]


def check_sums(kernel, x, stream=None):
    out = nk.zeros(x.shape[0], x.dtype)
    kernel.forall(out.size, stream=stream)(out, x)
    assert nk.compare(out, x.to_numpy().sum(1))


def numbers(*shape):
    return nk.to_device(np.arange(np.prod(shape)).reshape(shape))


def test_a_hundred_batch_sizes_compile_three_variants(compiled):
    kernel, x = nk.kernel(add_row_sums), numbers(100, WIDTH)
    for batch in range(1, 101):
        check_sums(kernel, x[:batch])
    assert [len(wanted) for wanted in compiled] == [2, 1]
    assert compiled[0][1].shapes == ((1,), (1, None))
    assert compiled[1][0].shapes == ((None,), (None, None))


def test_consecutive_batches_of_odd_rows_compile_three_variants(compiled):
    kernel, x, start = nk.kernel(add_row_sums), numbers(60, WIDTH + 1), 0
    for batch in range(4, 11):
        check_sums(kernel, x[start : (start := start + batch)])
    assert [len(wanted) for wanted in compiled] == [2, 1]


def test_whatever_changes_it_compiles_at_most_three_times(compiled):
    kernel, x = nk.kernel(add_row_sums), numbers(32 * WIDTH)
    for start, rows, width in (
        (0, WIDTH, 3),
        (0, WIDTH, 4),
        (1, WIDTH, 5),
        (0, 2, WIDTH),
        (3, 9, WIDTH),
    ):
        for _ in range(2):
            check_sums(kernel, x[start : start + rows * width].reshape(rows, width))
    assert len(compiled) == 3


def test_small_arrays_and_checked_kernels_get_only_general_code(compiled):
    check_sums(nk.kernel(add_row_sums), numbers(100, 3))
    check_sums(nk.kernel(add_row_sums, checked=True), numbers(WIDTH, 3))
    assert compiled == [(None,), (None,)]


def test_the_environment_turns_it_off(compiled, monkeypatch):
    monkeypatch.setenv("NKCORE_OPTIMIZE", "0")
    check_sums(nk.kernel(add_row_sums, specialize=True), numbers(WIDTH, 3))
    assert compiled == [(None,)]


def test_specialize_compiles_for_each_layout_and_warns_once_past_the_limit(compiled, monkeypatch):
    monkeypatch.setattr(specializations, "MOST_EXACT", 3)
    kernel, x = nk.kernel(add_row_sums, specialize=True), numbers(40, 60)
    for view in 2 * [x[:, :20], x[::2, :20], x[::-2, :20:2]]:
        check_sums(kernel, view)
    assert [wanted[-1].strides[1] for wanted in compiled] == [(480, 8), (960, 8), (-960, 16)]
    with pytest.warns(RuntimeWarning, match="add_row_sums has been compiled for 3 layouts"):
        check_sums(kernel, x[:, :21])
    for view in x[:, :22], x, x[:5]:
        check_sums(kernel, view)
    assert compiled[3:] == [(None, compiled[3][1])]


def test_a_kernel_sees_its_arrays_true_layouts():
    @nk.kernel(specialize=True)
    def describe(out, pair, last):
        a, b = pair[1], last
        out[0], out[1], out[2], out[3] = a.size, a.itemsize, a.shape[1], a.strides[0]
        out[4], out[5], out[6] = b.size, b.strides[0], pair[0].imag

    out, x = nk.zeros(7), nk.zeros((6, 10), "i2")
    for a, b in (x, x[0]), (x[::-2, 1:], x[:, 3]), (x.T, x[:1, 0]), (x[:0], x[0]):
        describe[1, 1](out, (2j, a), b)
        assert out.to_numpy().tolist() == [
            a.size,
            2,
            a.shape[1],
            a.strides[0],
            b.size,
            b.strides[0],
            2,
        ]


def test_behind_a_latch_other_sizes_and_overlaps_run_the_general_code(compiled, first):
    kernel, x = nk.kernel(add_row_sums), nk.full((WIDTH, 4), 1)
    out, narrow = nk.zeros(WIDTH, x.dtype), nk.full((WIDTH, 2), 1)
    kernel.compile(out, x)
    with nk.Latch(first):
        kernel.forall(WIDTH, stream=first)(out, narrow)
        kernel[1, 1, first](x.reshape(-1)[2:], x)
    assert nk.compare(out, 2)
    assert x[0].to_numpy().tolist() == [1, 1, 7, 1]
    assert len(compiled) == 1
    check_sums(kernel, narrow)
    assert len(compiled) == 2


def test_a_launch_does_not_wait_to_load_for_a_kernel_that_waits_for_it(
    compiled, monkeypatch, device, first
):
    @nk.kernel
    def wait_for_host(flag, patience):
        while cuda.atomic.add(flag, 0, 0) == 0 and flag[1] < patience:
            flag[1] += 1
            cuda.nanosleep(100_000)

    monkeypatch.setattr(specializations, "_PATIENCE", 0.01)
    kernel, narrow, out = nk.kernel(add_row_sums), numbers(WIDTH, 2), nk.zeros(WIDTH, "i8")
    check_sums(kernel, numbers(WIDTH, 3))
    flag = nk.zeros(2, "i4", memory=nk.Pool(kind="pinned"))
    on_host, patience = np.asarray(flag), 600_000 if device.kind == "cuda" else 1 << 30
    with nk.ordering("off"):
        wait_for_host[1, 1, first](flag, patience)
        kernel.forall(WIDTH, stream=first)(out, narrow)
        on_host[0] = 1
        first.synchronize()
    (variant,) = kernel._state.variants.values()
    assert (on_host[1] < patience, len(variant.specializations._loaded)) == (True, 1)
    assert nk.compare(out, narrow.to_numpy().sum(1))
    device.synchronize()
    kernel.forall(WIDTH)(out, narrow)
    assert nk.compare(out, 2 * narrow.to_numpy().sum(1))
    assert (len(compiled), len(variant.specializations._loaded)) == (3, 2)  # with `wait_for_host`


def test_other_arrays_do_not_bring_in_a_changed_global():
    names = define("def k(out): out[0] = VALUE", VALUE=1)
    kernel = nk.kernel(names["k"], specialize=True)
    kernel[1, 1](nk.zeros(1))
    names["VALUE"] = 2
    with pytest.warns(RuntimeWarning, match="keeps the old value"):
        kernel[1, 1](out := nk.zeros(2))
    assert out[0].item() == 1


@pytest.mark.parametrize("specialize", [False, True])
def test_arguments_may_overlap_after_a_launch_in_which_they_did_not(compiled, specialize):
    kernel = nk.kernel(add_row_sums, specialize=specialize)
    for _ in range(2):
        for is_inside, expected in (False, 5), (True, 7):
            x, apart = nk.full((WIDTH, 4), 1), nk.full(WIDTH, 1)
            out = x.reshape(-1)[2 : 2 + WIDTH] if is_inside else apart
            kernel[1, 1](out, x)
            assert out[0].item() == expected


Pair = collections.namedtuple("Pair", "first second")
Level = enum.IntEnum("Level", {"LOW": -2, "HIGH": 2, "FAR": 1 << 40})


def echo(out, flag, size: nk.Const, byte, pair, real, last=-9):
    out[0], out[1], out[2] = byte + size * flag, pair[0], pair[1][0]
    out[3], out[4], out[5] = pair[1][1], real, last


@pytest.mark.parametrize("options", [{}, {"specialize": True}, {"promotion": "numpy"}])
@pytest.mark.parametrize("changed", range(4))
@pytest.mark.parametrize("value", [-1, 1 << 30])
def test_an_integer_may_stop_looking_like_a_size(compiled, options, changed, value):
    kernel, out = nk.kernel(echo, **options), nk.zeros(WIDTH, "i8")
    for is_changed in False, False, True, True, False:  # The second of each takes the launcher.
        given = [0, 5, (1 << 30) - 1, 7]
        if is_changed:
            given[changed] = value
        pair = Pair(given[0], (np.int32(given[1]), np.int64(given[2])))
        kernel[1, 1](out, True, -3, np.int8(-4), pair, -6.0, given[3])
        assert out[:6].to_numpy().tolist() == [-7, *given[:3], -6, given[3]]
    assert [wanted[-1].sizelike for wanted in compiled] == [(0, 1, 2, 3), ()]


def test_defaults_members_and_unsigned_integers_keep_their_values(compiled):
    kernel, out = nk.kernel(echo), nk.zeros(WIDTH, "i8")
    for level in 2 * [Level.HIGH] + 2 * [Level.LOW] + [Level.FAR]:
        kernel[1, 1](out, False, 1, np.uint32(1 << 31), (np.uint64(1 << 40), (3, level)), 0.0)
        assert out[:6].to_numpy().tolist() == [1 << 31, 1 << 40, 3, level, 0, -9]
    assert [wanted[-1].sizelike for wanted in compiled] == [(0, 1), ()]


def store_sum(out, a, b, c):
    out[0] = a + b + c


@pytest.mark.parametrize("specialize", [False, True])
def test_integers_cost_one_compilation_between_them(compiled, specialize):
    kernel, out = nk.kernel(store_sum, specialize=specialize), nk.zeros(WIDTH, "i8")
    for terms in itertools.product([1, -2, 1 << 40], repeat=3):
        kernel[1, 1](out, *terms)
        assert out[0].item() == sum(terms)
    assert len(compiled) == 2


def test_behind_a_latch_a_negative_integer_runs_the_general_code(compiled, first):
    kernel, out = nk.kernel(store_sum), nk.zeros(WIDTH, "i8")
    kernel[1, 1, first](out, 1, 2, 3)
    with nk.Latch(first):
        kernel[1, 1, first](out, 1, -20, 3)
    assert (out[0].item(), len(compiled)) == (-16, 1)


def test_the_last_code_to_be_compiled_fits_any_integers(compiled):
    kernel = nk.kernel(store_sum)
    x = nk.zeros(WIDTH + 1, "i8")
    for out, blocks in (x, 1), (x[1:], 1), (x, (1 << 20) + 1):
        kernel[blocks, 1](out, 1, 2, 3)
    assert [wanted[-1].sizelike for wanted in compiled] == [(0, 1, 2), (0, 1, 2), ()]


@st.composite
def places(draw):
    shape = draw(st.tuples(st.sampled_from([1, 3, 20]), st.sampled_from([4, 1 << 31])))
    address, size = draw(st.sampled_from([0, 4, 16, 48, 1 << 40])), shape[0] * shape[1]
    return Placement(size, address, address, address + 4 * size, shape, (4 * shape[1], 4))


launches = st.tuples(
    st.lists(places(), min_size=3, max_size=3),
    st.sampled_from([1, 1 << 20, 1 + (1 << 20)]),
    st.lists(st.sampled_from([0, (1 << 30) - 1, 1 << 30, -1]), min_size=2, max_size=2),
)


@given(launches, launches, launches, st.lists(st.booleans(), min_size=3, max_size=3))
def test_code_is_chosen_only_where_all_that_it_assumes_is_true(one, other, launch, written):
    assumed = Assumptions.exact(*one).shared_with(Assumptions.exact(*other))
    apart = assumed.apart(written)
    test = " and ".join(specializations._conditions(assumed, apart, written)) or "True"

    def is_chosen(places, blocks, integers):
        names = {"read_blocks": specializations._read_blocks, "n0": integers[0], "n1": integers[1]}
        names["geometry"] = geometry.pack(blocks, 1, 0)[0]
        for i, place in enumerate(places):
            names |= {f"size{i}": place.size, f"at{i}": place.address, f"span{i}": place[2:4]}
            for part in "shape", "strides":
                names |= {f"{part}{i}_{axis}": n for axis, n in enumerate(getattr(place, part))}
        return eval(test, names)

    assert is_chosen(*one)
    assert is_chosen(*other)
    true = Assumptions.exact(*launch)
    both = assumed.shared_with(true)
    fields = "shapes", "strides", "aligned", "is_short", "sizelike"
    holds = all(getattr(both, name) == getattr(assumed, name) for name in fields)
    assert is_chosen(*launch) == (holds and set(apart) <= set(true.apart(written)))
