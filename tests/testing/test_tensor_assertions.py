"""The assertions take tensors as a PyTorch test has them."""

import pytest
import torch

import nkcore as nk

pytestmark = pytest.mark.parametrize("check", [nk.testing.assert_close, nk.testing.assert_equal])


def test_a_tensor_may_require_grad(device, check):
    weights = torch.nn.Parameter(torch.ones(3, device=device.kind))
    doubled = weights * 2
    loss = (doubled * doubled).sum()
    check(weights, 1)
    check(nk.full(3, 2, "float32"), doubled)
    check(loss, loss)
    with pytest.raises(AssertionError, match="3 of 3 elements differ"):
        check(doubled, weights)
    loss.backward()
    check(weights.grad, 8)


def test_a_tensor_may_be_a_lazy_view(device, check):
    conjugate = torch.full((3,), 1 + 2j, device=device.kind).conj()
    check(conjugate, 1 - 2j)
    check(conjugate.imag, -2)
