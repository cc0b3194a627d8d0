"""Keeps writes right when they go to views, or to memory that another argument shares.

PyTorch may give an operator a copy of each written tensor's base, and copy that back afterwards.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor


def with_aliases(fakes: Mapping[int, Any], written: Collection[int]) -> set[int]:
    """The written tensors and the other views of their bases, which must see the same copy."""
    found = set(written)
    for target in map(fakes.__getitem__, written):
        base = _base(target)
        for slot, fake in fakes.items():
            if _base(fake) is base:
                found.add(slot)
                if fake.dtype != base.dtype:
                    raise ValueError("it writes to memory that it sees as both real and complex")
            elif _may_overlap(_base(fake), base):
                raise ValueError(
                    "it writes to memory that two arguments share, and PyTorch does not know them "
                    "as views of one tensor; call .detach() or .view(dtype) once, and slice that"
                )
    return found


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _may_overlap(one: Any, other: Any) -> bool:
    if one.untyped_storage()._cdata != other.untyped_storage()._cdata:
        return False
    (low, high), (other_low, other_high) = _span(one), _span(other)
    return bool(low < other_high and other_low < high)


def _span(tensor: Any) -> tuple[int, int]:
    first = tensor.storage_offset()
    last = first + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def to_bases(args: Sequence[Any], written: Collection[int]) -> tuple[list[int], list[Any]]:
    """Put each written view's base in its place, and say where in the base it lies.

    PyTorch would do the same, but misplaces the view if the base starts inside its storage.
    """
    views, bases = [], list(args)
    for slot in written:
        view = args[slot]
        if isinstance(view, FunctionalTensor) and (base := get_base(view)) is not None:
            offset = view.storage_offset() - base.storage_offset()
            views += slot, view.ndim, offset, *view.shape, *view.stride()
            bases[slot] = base
    return views, bases


def from_bases(views: list[int], bases: Sequence[Any]) -> list[Any]:
    args = list(bases)
    while views:
        slot, ndim, offset, *views = views
        shape, strides, views = views[:ndim], views[ndim : 2 * ndim], views[2 * ndim :]
        args[slot] = args[slot].as_strided(shape, strides, args[slot].storage_offset() + offset)
    return args
