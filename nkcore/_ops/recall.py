"""Lets a comparison find its operands again, to draw them, without keeping device memory alive."""

import weakref
from typing import Any

import numpy as np

from nkcore._base import MiB
from nkcore._exchange.libraries import is_cupy_array, is_tensor
from nkcore._memory.allocation import AllocationRef
from nkcore._memory.callers import ipython_shell
from nkcore._memory.view import HasView, View
from nkcore._runtime import process

LARGEST = 64 * MiB


class Remembered(tuple[Any, ...]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # They mean nothing in another process.


def remember(obj: Any) -> Any:
    if isinstance(obj, HasView):
        ref = (view := obj._view).ref
        if ref is not None and ref.source is None:
            # Only a reference keeps memory, and this outlasts a view that was made for the call.
            return ref.allocation, view.ptr, view.layout
    elif isinstance(obj, np.ndarray):
        # In a notebook, what is expected is often worked out in the call.
        if obj.flags.owndata and obj.nbytes <= LARGEST and ipython_shell() is not None:
            return obj
    elif not (is_tensor(obj) or is_cupy_array(obj)):
        return None
    return weakref.ref(obj) if type(obj).__weakrefoffset__ else None


def recall(remembered: Any) -> Any:
    """The operand, or `None` if it has gone."""
    if isinstance(remembered, weakref.ref):
        return remembered()
    if not isinstance(remembered, tuple):
        return remembered
    allocation, ptr, layout = remembered
    with process.lock:
        process.drain()
        return View(AllocationRef.another(allocation), ptr, layout) if allocation.refs else None
