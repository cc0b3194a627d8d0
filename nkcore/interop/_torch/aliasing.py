"""Keeps writes right when they go to views, or to memory that another argument shares.

PyTorch may give an operator a copy of each written tensor's base, and copy that back afterwards.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_true


def with_aliases(
    fakes: Mapping[int, Any], written: Collection[int], inputs: Collection[Any]
) -> set[int]:
    """The written tensors and the views that overlap them, which must see the same copy."""
    found = set(written)
    for target in map(fakes.__getitem__, written):
        if sum(may_overlap(target, one) for one in inputs) > 1:
            raise ValueError(  # PyTorch would assume the same overlap in every later call.
                "it writes to memory that two inputs of the compiled function share; pass the "
                "whole tensor, and slice it inside"
            )
        base = _base(target)
        for slot, fake in fakes.items():
            if _base(fake) is not base and may_overlap(_base(fake), base):
                raise ValueError(
                    "it writes to memory that two arguments share, and PyTorch does not know them "
                    "as views of one tensor; call .detach() once and slice that, or call "
                    ".view(dtype) last"
                )
            if may_overlap(fake, target):
                found.add(slot)
                if fake.dtype != base.dtype:
                    raise ValueError("it writes to memory that it sees as both real and complex")
    return found


def require_own_dtype(written: Any, traced: Sequence[Any]) -> None:
    """`traced` has the graph's tensors in order, so a storage's first is the one that owns it."""
    sharing = [one for one in traced if _shares_storage(written, one)]
    is_retyped = any(one.dtype != written.dtype for one in sharing)
    if is_retyped and _base(written) is not _base(sharing[0]):
        raise ValueError(
            "it writes to a tensor that came from .view(dtype); make that call last, in the "
            "launch's arguments and on a tensor that does not require grad"
        )


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _shares_storage(one: Any, other: Any) -> bool:
    if other.layout is not torch.strided or other.is_nested:
        return False
    return bool(one.untyped_storage()._cdata == other.untyped_storage()._cdata)


def may_overlap(one: Any, other: Any) -> bool:
    if not _shares_storage(one, other):
        return False
    (low, high), (other_low, other_high) = _span(one), _span(other)
    # A size that depends on data has no value yet, and then they may.
    return bool(guard_or_true(low < other_high) and guard_or_true(other_low < high))


def _span(tensor: Any) -> tuple[int, int]:
    first = tensor.storage_offset()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def to_bases(args: Sequence[Any], written: Collection[int]) -> tuple[list[int], list[Any]]:
    """Pass each written base once, and say where in it the views lie.

    Left to itself, PyTorch misplaces a view whose base starts inside its storage, and Inductor may
    compute a tensor that is passed twice into two buffers.
    """
    views: list[int] = []
    slot_of: dict[int, int] = {}
    bases = list(args)
    for slot in written:
        if not isinstance(view := args[slot], FunctionalTensor):
            continue
        base = view if get_base(view) is None else get_base(view)
        first = slot_of.setdefault(id(base), slot)
        bases[slot] = base if slot == first else None
        if bases[slot] is not view:
            view, base = _current(view), _current(base)
            # As expressions: the graph must not read them from a view whose layout Inductor chose.
            with disable_proxy_modes_tracing():
                offset = view.storage_offset() - base.storage_offset()
                strides = [stride + 1 - 1 for stride in view.stride()]  # New, untraced objects.
            views += slot, first, view.ndim, offset, *view.shape, *strides
    return views, bases


def _current(tensor: Any) -> Any:
    """A traced write can move a tensor, and only a new view of it has the new layout."""
    return torch.ops.aten.alias(tensor)


def from_bases(views: list[int], bases: Sequence[Any]) -> list[Any]:
    args = list(bases)
    while views:
        slot, first, ndim, offset, *views = views
        shape, strides, views = views[:ndim], views[ndim : 2 * ndim], views[2 * ndim :]
        args[slot] = bases[first].as_strided(shape, strides, bases[first].storage_offset() + offset)
    return args
