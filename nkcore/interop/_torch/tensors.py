"""What must be known of the fake tensors that a traced launch is given."""

from collections.abc import Mapping, Set
from typing import Any

import torch


def stand_in(fake: Any, kind: type) -> Any:
    """A tiny real tensor for which a kernel compiles to the same code, or is refused alike."""
    is_plain = kind in (torch.Tensor, torch.nn.Parameter) and fake.layout is torch.strided
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(fake)
    if not is_plain or is_wrapped or fake.is_nested or fake.is_conj() or fake.is_neg():
        raise TypeError("it is given a tensor that is not a plain, dense one")
    shape, strides = [1] * fake.ndim, [1] * fake.ndim
    if not fake.is_contiguous():
        if fake.permute(*reversed(range(fake.ndim))).is_contiguous():
            shape[:2], strides[:2] = (2, 2), (1, 2)
        else:
            shape[0] = strides[0] = 2
    return torch.empty_strided(
        shape, strides, dtype=fake.dtype, device=fake.device, requires_grad=fake.requires_grad
    )


def with_aliases(fakes: Mapping[int, Any], written: Set[int]) -> set[int]:
    """The written tensors, and those that share memory with one.

    PyTorch may give an operator copies of the tensors that it writes. Only views that it also
    counts as written are then views of the same copy.
    """
    found = set(written)
    for slot, fake in fakes.items():
        for other in map(fakes.__getitem__, written):
            if fake.untyped_storage()._cdata == other.untyped_storage()._cdata:
                found.add(slot)
    return found
