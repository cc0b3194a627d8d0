import copy
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support import BFLOAT16, DTYPES, assert_same_bytes, assign, random_bytes

import nkcore as nk

EMPTY_AND_SCALAR = [(0,), (3, 0), ()]


def view_steps(expected):
    """One view operation, as a function that works on either library's array."""
    extents = st.sampled_from([-1, 1, 2, 3, 4, 6, 12, expected.size])
    return st.one_of(
        npst.basic_indices(expected.shape, allow_newaxis=True).map(lambda key: ("index", key)),
        st.permutations(range(expected.ndim)).map(lambda axes: ("transpose", axes)),
        st.lists(extents, max_size=3).map(lambda shape: ("reshape", shape)),
        st.sampled_from(["u1", "u2", "i4", "u8", "S3"]).map(lambda dtype: ("view", dtype)),
    )


def numpy_step(array, step, argument):
    if step == "index":
        key = argument if isinstance(argument, tuple) else (argument,)
        return array[key if ... in key else (*key, ...)]
    if step == "reshape":
        return array.reshape(argument, copy=False)
    return getattr(array, step)(argument)


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4))
def test_views_agree_with_numpy(data, shape):
    expected = base = np.arange(np.prod(shape, dtype=int), dtype="i4").reshape(shape)
    ours = root = nk.to_device(expected)
    for _ in range(5):
        step, argument = data.draw(view_steps(expected))
        apply = ours.__getitem__ if step == "index" else getattr(ours, step)
        try:
            expected = numpy_step(expected, step, argument)
        except ValueError:
            with pytest.raises(ValueError, match=r"cannot|would copy"):
                apply(argument)
            continue
        ours = apply(argument)
        assert (ours.shape, ours.dtype, ours.nbytes) == (
            expected.shape,
            expected.dtype,
            expected.nbytes,
        )
        assert ours.to_numpy().tobytes() == expected.tobytes()
        if expected.size:
            assert ours.ptr - root.ptr == expected.ctypes.data - base.ctypes.data
            stepped = [axis for axis, extent in enumerate(expected.shape) if extent > 1]
            assert [ours.strides[i] for i in stepped] == [expected.strides[i] for i in stepped]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_goes_to_the_device_and_back(dtype):
    values = random_bytes(12 * dtype.itemsize, 0).view(dtype).reshape(3, 4)
    back = nk.to_device(values).to_numpy()
    assert (back.dtype, back.shape, back.tobytes()) == (dtype, (3, 4), values.tobytes())
    assert nk.zeros((3, 4), dtype).to_numpy().tobytes() == bytes(values.nbytes)


@pytest.mark.parametrize("shape", EMPTY_AND_SCALAR)
def test_empty_and_scalar_shapes_work_everywhere(shape):
    a = nk.full(shape, 3, "float32")
    nk.fill(a, 4)
    assert nk.compare(a, 4)
    assert nk.compare(a, a.copy())
    nk.fill_pattern(a)
    assert nk.verify_pattern(a)
    assign.forall(a.size)(a.reshape(a.size), a.reshape(a.size))
    for other in (a.to_numpy(), a.to_torch(), nk.asarray(a.__dlpack__())):
        assert tuple(other.shape) == shape
        assert "float32" in str(other.dtype)
    assert (a.ptr == 0) == (a.size == 0)


def test_an_empty_slice_touches_nothing():
    a = nk.full(4, 1, "int32")
    nk.fill(a[2:2], 9)
    assign[1, 32](a[2:2], a[2:2])
    assert nk.compare(a[2:2], 5)
    assert a[2:2].to_torch().shape == (0,)
    assert a.to_numpy().tolist() == [1] * 4


def test_defaults_are_numpys(device):
    assert nk.empty(3).dtype == nk.zeros([3]).dtype == np.float64
    assert [nk.full(2, value).dtype for value in (1, 1.0, True, 1j)] == ["i8", "f8", "?", "c16"]
    assert nk.empty(2, "bfloat16").dtype == BFLOAT16
    like = nk.zeros_like(np.ones((2, 3), "i2").T)
    assert (like.shape, like.strides, like.device) == ((3, 2), (4, 2), device)
    assert nk.to_device([[1, 2], [3, 4]]).to_numpy().tolist() == [[1, 2], [3, 4]]


def test_assignment_fills_broadcasts_and_copies():
    expected, ours = np.zeros((3, 4), "f4"), nk.zeros((3, 4), "f4")
    for array in (expected, ours):
        array[0] = 5
        array[1:, ::-2] = [1, 2]
        array[:, 0] = np.arange(3.0)[None]
        array[2] = array[0, ::-1]
        array[:2, 1] = array[2, 3]
    np.testing.assert_array_equal(ours.to_numpy(), expected)
    with pytest.raises(ValueError, match="broadcast"):
        ours[0] = [1, 2, 3]


def test_one_element_has_a_value():
    a = nk.to_device([0, 7])
    assert (a[1].item(), int(a[1]), float(a[1:]), bool(a[0]), a[1].ndim) == (7, 7, 7.0, False, 0)
    assert [int(element) for element in a] == [0, 7]
    with pytest.raises(ValueError, match="one element"):
        bool(a)
    with pytest.raises(TypeError, match=r"nk\.compare"):
        a == 7  # noqa: B015


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: nk.empty(-1)),
        (ValueError, lambda: nk.empty((1 << 40, 1 << 40))),
        (ValueError, lambda: nk.empty((1,) * 65)),
        (TypeError, lambda: (nk.empty(4), nk.empty(4.0))),
        (TypeError, lambda: (nk.empty((4, 1)), nk.empty((4, True)))),
        (TypeError, lambda: nk.empty("4")),
        (TypeError, lambda: nk.empty(4, "no such dtype")),
        (TypeError, lambda: nk.empty(4, object)),
        (TypeError, lambda: nk.empty(4, ">f4")),
        (TypeError, lambda: nk.empty(4, memory="pinned")),
        (TypeError, lambda: nk.empty(4, stream=7)),
        (ValueError, lambda: nk.empty(4, device="tpu")),
        (nk.DeviceError, lambda: nk.empty(4, device="cuda:99")),
        (nk.OutOfMemoryError, lambda: nk.empty(1 << 50, "u1")),
        (ValueError, lambda: nk.full(4, 256, "u1")),
        (ValueError, lambda: nk.full(4, np.int64(-1), "u1")),
        (ValueError, lambda: nk.full(4, float("nan"), "i4")),
        (TypeError, lambda: nk.full(4, 1j, "f4")),
        (TypeError, lambda: nk.full(4, "1", "f4")),
        (TypeError, lambda: nk.full(4, None)),
        (TypeError, lambda: nk.to_device(np.ma.masked_equal([1, 2], 1))),
        (TypeError, lambda: nk.Device("cpu")),
        (TypeError, lambda: nk.Stream(nk.device())),
        (TypeError, lambda: nk.zeros(1) == [0]),
        (IndexError, lambda: nk.empty(4)[4]),
        (IndexError, lambda: nk.empty(4)[0, 0]),
        (IndexError, lambda: nk.empty(4)[1.0]),
        (ValueError, lambda: nk.empty(4)[[0, 1]]),
        (ValueError, lambda: nk.empty(4)[np.ones(4, bool)]),
        (ValueError, lambda: nk.empty((2, 2)).transpose(0, 0)),
        (ValueError, lambda: nk.empty(4).to_numpy(np.empty(5))),
        (ValueError, lambda: nk.Buffer("1 parsec")),
        (ValueError, lambda: nk.Buffer(10).view("f4")),
        (ValueError, lambda: nk.Buffer(10).view("f4", 3)),
    ],
)
def test_bad_input_is_refused_and_the_device_stays_usable(error, call):
    with pytest.raises(error):
        call()
    assert nk.compare(nk.full(4, 1), 1)


def test_a_conflict_names_both_devices(device):
    other = nk.device("cpu:1")
    for call in (
        lambda: nk.empty(1, device=other, stream=device.stream()),
        lambda: nk.empty(1, device=other, memory=device.memory),
        lambda: nk.fill(nk.empty(1), 0, stream=other.stream()),
        lambda: nk.compare(nk.empty(1), nk.empty(1, device=other)),
        lambda: assign[1, 1](nk.empty(1), nk.empty(1, device=other)),
    ):
        with pytest.raises(ValueError, match="cpu:1") as raised:
            call()
        assert device.name in str(raised.value)


def test_closing_leaves_views_valid(pool):
    with nk.full(64, 1, "int32", memory=pool) as a:
        view = a[8:]
    a.close()
    assert a.closed
    assert a.shape == (64,)
    assert "closed" in repr(a)
    for use in (
        a.to_numpy,
        a.copy,
        a.__enter__,
        lambda: a[0],
        lambda: a.ptr,
        lambda: nk.fill(a, 0),
    ):
        with pytest.raises(nk.ClosedError):
            use()
    nk.full(64, 2, "int32", memory=pool)
    assert nk.compare(view, 1)


def test_read_only_survives_views():
    a = nk.full(8, 1, "int32").as_readonly()
    for target in (a, a[2:], a.reshape(2, 4).T, a.view("u1"), a.buffer, a.buffer.view("i4")):
        with pytest.raises(ValueError, match="read-only"):
            nk.fill(target, 0)
    with pytest.raises(ValueError, match="read-only"):
        a[0] = a[1]
    assert not a.copy().readonly
    assert nk.compare(a, 1)


def test_a_buffer_is_one_allocation(device):
    buffer = nk.Buffer("1KiB")
    assert (buffer.nbytes, buffer.device, buffer.ptr % 256) == (1024, device, 0)
    nk.fill(buffer, 1)
    words = buffer.view("uint16", (2, 3))
    assert words[1].buffer is buffer
    assert buffer.view("f8").shape == (128,)
    buffer.close()
    assert nk.compare(words, 0x0101)
    assert nk.Buffer("2 kB").nbytes == 2000
    assert nk.Buffer(0).ptr == 0


def test_plain_pickle_and_copy_take_the_values(device):
    a = nk.to_device(np.arange(6.0), memory=device.pinned_memory)[::-2]
    duplicates = pickle.loads(pickle.dumps(a)), copy.copy(a), copy.deepcopy(a)
    nk.fill(a, 0)
    for duplicate in duplicates:
        assert (duplicate.device, np.asarray(duplicate).tolist()) == (device, [5, 3, 1])
    assert isinstance(pickle.loads(pickle.dumps(a.buffer)), nk.Buffer)


def test_a_stored_pickle_opens_without_its_gpu():
    stored = (
        b"cnkcore._array\n_unpickle\n(cnumpy\narray\n((lI1\naI2\naVint16\ntR"
        b"Vcuda:77\nVdevice\nI00\ntR."
    )
    assert pickle.loads(stored).to_numpy().tolist() == [1, 2]


def test_repr_does_not_wait(first, device):
    with nk.Latch(first):
        a = nk.full((2, 3), 1, "f4", stream=first)
        assert repr(a) == f"<nkcore.Array float32 (2, 3) on {device.name}>"
        assert "pending" in repr(nk.compare(a, 1, stream=first))
    assert weakref.ref(a)() is a


def test_new_arrays_can_have_another_dtype():
    values = np.array([[1.5, -2.5], [3, 4]]).T
    for source in (values, values.tolist(), nk.to_device(values)):
        for dtype in ("f4", "i2", "f8", "bfloat16"):
            made = nk.to_device(source, dtype=dtype)
            np.testing.assert_array_equal(made.to_numpy(), values.astype(made.dtype), strict=True)
            assert made.dtype.name == ("bfloat16" if len(dtype) > 2 else np.dtype(dtype).name)
    for like in (values, nk.to_device(values)):
        assert nk.empty_like(like, dtype="u1").strides == (2, 1)
        assert_same_bytes(nk.zeros_like(like, dtype="c8"), np.zeros((2, 2), "c8"))
    with pytest.raises(TypeError, match="objects"):
        nk.to_device(values, dtype=object)
