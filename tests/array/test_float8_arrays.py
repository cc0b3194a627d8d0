"""Arrays of 8-bit floats, outside kernels."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from support import FLOAT8, assign, run_script

import nkcore as nk

every_float8 = pytest.mark.parametrize("dtype", FLOAT8, ids=str)


def all_values(dtype):
    return np.arange(256, dtype="u1").view(dtype)


def assert_same(ours, values):
    assert (ours.dtype, ours.to_numpy().tobytes()) == (values.dtype, values.tobytes())


@every_float8
def test_storing_copying_pickling_and_sharing(dtype):
    values = all_values(dtype).reshape(16, 16)
    a = nk.to_device(values)
    assert_same(a.T[::-2].copy(), values.T[::-2])
    assert_same(pickle.loads(pickle.dumps(a)), values)
    assert_same(a.view("u1").view(dtype.name), values)
    with nk.share(a) as handle:
        assert_same(nk.attach(handle.name), values)
    assert a[3, 0].item() == float(values[3, 0])
    assert dtype.name in a._repr_html_()


@every_float8
def test_filling(dtype):
    for value in (1, 0.3, -0.0, True, 1e30, 10**30, np.nan, np.float32(3.3), dtype.type(2)):
        assert_same(nk.full(19, value, dtype), np.full(19, float(value)).astype(dtype))
    for value in ("1", 1j):
        with pytest.raises(TypeError, match="cannot store"):
            nk.full(1, value, dtype)


def test_a_name_needs_no_import():
    assert run_script("import nkcore; print(nkcore.empty(1, 'float8_e5m2').dtype)") == (
        "float8_e5m2\n"
    )
    with pytest.raises(TypeError, match="no dtype float8_e9"):
        nk.empty(1, "float8_e9")


@every_float8
@pytest.mark.parametrize("equal_nan", [False, True])
def test_comparing_every_pair(dtype, equal_nan):
    actual, expected = np.repeat(all_values(dtype), 256), np.tile(all_values(dtype), 256)
    x, y = actual.astype("f4"), expected.astype("f4")
    for tolerance in ({"rtol": 0, "atol": 0}, {"rtol": 0.13, "atol": 0.01}):
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(x, y, equal_nan=equal_nan, **tolerance)
        for other in (expected, y):
            found = nk.compare(nk.to_device(actual), other, equal_nan=equal_nan, **tolerance)
            assert (found.mismatches, found.first_index) == (wrong.sum(), (wrong.argmax(),))
    a = nk.to_device(actual)  # Whole vectors of one value, which are not decoded unless in doubt.
    assert nk.compare(a, a, equal_nan=equal_nan).mismatches == np.isnan(x).sum() * (not equal_nan)


@every_float8
def test_what_a_mismatch_reports(dtype):
    a = nk.full(40, 2, dtype)
    nk.testing.assert_close(a, 2)
    a[33] = 4
    found = nk.compare(a, 2)
    assert (found.first_index, found.actual, found.expected) == ((33,), 4, 2)
    assert (found.max_abs_error, found.max_rel_error) == (2, 1)
    assert str(pickle.loads(pickle.dumps(found))) == str(found)
    with pytest.raises(AssertionError, match="1 of 40 elements differ\n"):
        nk.testing.assert_close(a, nk.full(40, 2, dtype))


@every_float8
def test_dlpack_and_numpy(dtype):
    values = all_values(dtype)
    a = nk.to_device(values)
    assert np.asarray(nk.to_device(values, device="cpu")).dtype == dtype
    assert not hasattr(a, "__cuda_array_interface__")
    if dtype.name == "float8_e5m3fnu":
        with pytest.raises(BufferError, match="DLPack has no dtype"):
            a.__dlpack__()
    else:
        assert_same(nk.asarray(a.__dlpack__(max_version=(1, 1))), values)


@pytest.mark.parametrize("dtype", [d for d in FLOAT8 if hasattr(torch, d.name)], ids=str)
def test_tensors(dtype):
    values, theirs = all_values(dtype), getattr(torch, dtype.name)
    a = nk.to_device(values)
    for tensor in (a.to_torch(), torch.from_dlpack(a)):
        assert (tensor.dtype, tensor.data_ptr()) == (theirs, a.ptr)
        assert_same(nk.asarray(tensor), values)
    assert nk.empty(0, theirs).to_torch().dtype == theirs
    tensor = torch.empty(4, dtype=theirs, device=tensor.device)
    for _ in range(2):
        assign[1, 4](tensor, torch.tensor([0.5, 1, 2, 4.1], device=tensor.device))
    assert tensor.float().tolist() == [0.5, 1, 2, 4]


def test_a_type_that_pytorch_lacks():
    with pytest.raises(TypeError, match="PyTorch has no dtype float8_e3m4"):
        nk.empty(1, ml_dtypes.float8_e3m4).to_torch()


def test_cupy_has_none():
    with pytest.raises(TypeError, match=r"CuPy has no dtype float8_e5m2.*view\('uint8'\)"):
        nk.empty(1, ml_dtypes.float8_e5m2).to_cupy()
