"""The launcher's native reading of an array, against `Layout`."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nkcore._base import Layout
from nkcore._compiler.signature import ArrayType
from nkcore._kernel import packing, tensor_fields

F4 = np.dtype("f4")
AXES = st.tuples(st.integers(0, 3), st.sampled_from([-12, -4, 0, 2, 4, 8, 12, 16, 24, 36]))


@given(st.lists(AXES, max_size=3), st.sampled_from([1 << 47, (1 << 47) + 2]))
def test_an_array_fits_only_the_kind_that_the_general_path_gives_it(axes, address):
    layout = Layout(F4, tuple(n for n, _ in axes), tuple(s for _, s in axes))
    order = "C" if layout.is_c_contiguous else "F" if layout.is_f_contiguous else "A"
    is_usable = layout.size and not (address | layout.stride_bits) % 4
    for kind in (ArrayType(F4, ndim, each) for ndim in range(4) for each in "CFA"):
        pack = packing.for_arrays(kind)
        if is_usable and (kind.ndim, kind.order) == (len(axes), order):
            numbers = layout.size, 4, address, *layout.shape, *layout.strides
            span = address + layout.low, address + layout.high
            expected = struct.pack(kind.format, *numbers), span, layout.size
            assert pack(address, layout.shape, layout.strides) == expected
        else:
            with pytest.raises(ValueError, match=r"^$"):
                pack(address, layout.shape, layout.strides)


@pytest.fixture(params=["native", "in Python"])
def for_tensors(request, monkeypatch):
    if request.param == "in Python":
        monkeypatch.setattr(tensor_fields, "locate", lambda sample: None)
    else:
        assert tensor_fields.locate(torch.zeros(1))
    return packing.for_tensors


@pytest.fixture
def base(device):
    return torch.zeros(4, 6, device=device.name if device.kind == "cuda" else "cpu")


def test_a_tensor_is_read_as_an_array_of_its_layout(for_tensors, base):
    for tensor, order in (base, "C"), (base[1:].T, "F"), (base[:, 2], "A"), (base[1, 1], "C"):
        kind, strides = ArrayType(F4, tensor.ndim, order), tuple(4 * n for n in tensor.stride())
        expected = packing.for_arrays(kind)(tensor.data_ptr(), tuple(tensor.shape), strides)
        assert for_tensors(kind, base)(tensor) == (*expected, base.data_ptr())
    pack = for_tensors(ArrayType(F4, 2, "C"), base)
    for other in [base.view(torch.int32), base[0], base.T, *[base.cpu()] * base.is_cuda]:
        with pytest.raises(ValueError, match=r"^$"):
            pack(other)


def test_a_tensors_shape_is_read_natively(base):
    shape_of = packing.shape_of_tensors()
    for tensor in base, base.T, base[1], base[1, 1], base[:0], torch.nn.Parameter(base):
        assert shape_of(tensor) == struct.pack(f"{tensor.ndim}q", *tensor.shape)
    for other in base.to("meta"), base.to_sparse(), np.zeros(3), None:
        with pytest.raises((ValueError, RuntimeError, BufferError)):
            shape_of(other)


def test_a_tensor_whose_memory_does_not_hold_its_values_does_not_fit(for_tensors, base):
    numbers = base.view(torch.complex64)
    kinds = ArrayType(np.dtype("c8"), 2, "C"), ArrayType(F4, 2, "A")
    for kind, plain, lazy in zip(
        kinds, (numbers, numbers.imag), (numbers.conj(), numbers.conj().imag), strict=True
    ):
        pack = for_tensors(kind, plain)
        assert pack(plain)[2] == 12
        with pytest.raises(ValueError, match=r"^$"):
            pack(lazy)


@pytest.mark.parametrize("nbytes", [0, 4, 95])
def test_a_tensor_whose_storage_has_shrunk_does_not_fit(for_tensors, base, nbytes):
    rows = base[1:]
    pack = for_tensors(ArrayType(F4, 2, "C"), rows)
    base.untyped_storage().resize_(nbytes)
    with pytest.raises((ValueError, RuntimeError)):
        pack(rows)
    base.untyped_storage().resize_(96)
    assert pack(rows)[1:] == ((base.data_ptr() + 24, base.data_ptr() + 96), 18, base.data_ptr())


def test_a_lazy_clone_gets_memory_of_its_own_before_it_is_read(for_tensors, base):
    pack = for_tensors(ArrayType(F4, 2, "C"), base)
    clone = base._lazy_clone()
    _, (low, _), _, start = pack(clone)
    assert low == start == clone.data_ptr() != base.data_ptr()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_with_no_memory_of_its_own_does_not_fit(for_tensors, base):
    pack = for_tensors(ArrayType(F4, 2, "C"), base)

    def refuse(tensor):
        with pytest.raises((ValueError, RuntimeError, BufferError)):
            pack(tensor)
        return tensor

    refuse(base.to_sparse())
    refuse(base.to_sparse_csr())
    refuse(base.to("meta"))
    refuse(torch._efficientzerotensor(4, 6, device=base.device))
    torch.vmap(refuse)(torch.stack([base, base]))
    torch.func.functionalize(refuse)(base)
