"""Lets a comparison find its operands again, to draw them, without keeping device memory alive."""

import weakref
from typing import Any

import numpy as np

from nkcore import _runtime
from nkcore._exchange.libraries import is_cupy_array, is_tensor
from nkcore._memory.allocation import Anchor
from nkcore._memory.sites import ipython_shell
from nkcore._ops.comparison import Comparison
from nkcore._units import MiB
from nkcore._view import View

LARGEST = 64 * MiB


class _Operands(tuple[Any, ...]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # They mean nothing in another process.


def noted(comparison: Comparison, actual: Any, expected: Any, equal_nan: bool) -> Comparison:
    comparison._operands = _Operands((_remember(actual), _remember(expected), equal_nan))
    return comparison


def _remember(obj: Any) -> Any:
    if isinstance(obj, View):
        anchor = obj._anchor
        if anchor is not None and anchor.source is None:
            # Only an anchor keeps memory, and this outlasts a view that was made for the call.
            return anchor.allocation, obj._ptr, obj._layout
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
    with _runtime.lock:
        _runtime.drain()
        return View(Anchor.another(allocation), ptr, layout) if allocation.anchors else None
