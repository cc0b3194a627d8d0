"""The launcher's native reading of an array, against `Layout`."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nkcore._base import Layout
from nkcore._compiler.signature import ArrayType
from nkcore._kernel import packing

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


@pytest.mark.parametrize("is_native", [True, False])
def test_a_tensor_is_read_as_an_array_of_its_layout(device, monkeypatch, is_native):
    if not is_native:
        monkeypatch.setattr(packing, "_describer", lambda: 0)
    base = torch.zeros(4, 6, device=device.name if device.kind == "cuda" else "cpu")
    for tensor, order in (base, "C"), (base[1:].T, "F"), (base[:, 2], "A"), (base[1, 1], "C"):
        kind, strides = ArrayType(F4, tensor.ndim, order), tuple(4 * n for n in tensor.stride())
        expected = packing.for_arrays(kind)(tensor.data_ptr(), tuple(tensor.shape), strides)
        assert packing.for_tensors(kind, base)(tensor) == expected
    pack = packing.for_tensors(ArrayType(F4, 2, "C"), base)
    for other in [base.view(torch.int32), base[0], base.T, *[base.cpu()] * base.is_cuda]:
        with pytest.raises(ValueError, match=r"^$"):
            pack(other)
