"""`nk.fill` and `nk.fill_pattern`."""

import hashlib
import struct
from functools import partial
from typing import Any

import numpy as np

from nkcore import _modes, _order
from nkcore._device import Device
from nkcore._dtypes import encode
from nkcore._exchange.inbound import operand
from nkcore._lane import Lane
from nkcore._layout import Layout
from nkcore._ops import transfer, walks
from nkcore._ops.device_copy import copy_views, temporary
from nkcore._ops.operands import Staging, Target, require_writable, usual_lane
from nkcore._ops.walks import LINE, Ints
from nkcore._units import as_int
from nkcore._view import View
from nkcore.kernels.params import HASH, RAMP, VECTOR

PATTERN = struct.Struct("@qQ")  # kind, key


def fill(a: Any, value: Any, *, stream: Any = None) -> None:
    """Queue setting every element of `a` to `value`. Bytes outside the view are untouched."""
    if (lane := usual_lane(stream, a, a)) is not None and not a._readonly:
        fill_view(a, encode(value, a._layout.dtype), lane)
        return
    target = Target(stream)
    found = operand(a, target.lane)
    require_writable("the array", found)
    element = encode(value, found._layout.dtype)
    lane = target.choose({"the array": found})
    if isinstance(found, View):
        fill_view(found, element, lane)
    else:
        staging = Staging([found])
        fill_view(staging.views(lane, [0])[0], element, lane)
        staging.copy_back()


def fill_view(view: View, element: bytes, lane: Lane) -> None:
    layout = view._layout
    if not layout.size:
        return
    if VECTOR % len(element):  # Such an element does not tile a vector, so broadcast it.
        one = temporary(lane, Layout(layout.dtype, ()))
        with _modes.changed(capture=None):
            transfer.upload(one, np.frombuffer(element, layout.dtype).reshape(()), lane)
        if _modes.capture_now():  # The graph may be launched on any stream, in any mode.
            _order.hide_setup(one, lane)
        copy_views(view, one._part(0, one._layout.broadcast(layout.shape)), lane)
        return
    device, value = lane.device, element * (VECTOR // len(element))
    plan, command = _fill_at(device, lane.handle, view._ptr, layout)
    if command:
        _order.enqueue(lane, (), (view,), (command + value, device._backend.submit))
    else:
        issue = partial(plan.queue, lane, view._ptr, 0, value)
        _order.enqueue(lane, (), (view,), issue, len(plan.passes))


@walks.remembered
def _fill_at(device: Device, stream: int, ptr: int, layout: Layout) -> tuple[walks.Plan, bytes]:
    plan = _fill_plan(device, layout.shape, layout.dtype.itemsize, ptr % LINE, layout.strides)
    return plan, plan.command(stream, ptr, 0)


@walks.remembered
def _fill_plan(device: Device, shape: Ints, itemsize: int, a: int, strides: Ints) -> walks.Plan:
    start, _, axes = walks.in_memory_order(walks.in_c_order(shape, strides))
    if (a + start) % itemsize and axes and axes[-1][1] == itemsize:  # As bytes, it has vectors.
        itemsize, axes = 1, [*axes[:-1], (axes[-1][0] * itemsize, 1, 0)]
    return walks.plan(device, "fill", walks.Operands(a, itemsize), axes, start=(start, 0))


def fill_pattern(a: Any, seed: int = 0, *, kind: str = "hash", stream: Any = None) -> None:
    """Queue writing a pattern to the bytes of `a`, in C order, for `verify_pattern` to check.

    The bytes are the same on every device. `"hash"` does not repeat, and may change between
    releases. `"ramp"` is `(seed + i) % 256`.
    """
    pattern = PATTERN.pack(*pattern_of(seed, kind))
    target = Target(stream)
    found = operand(a, target.lane)
    require_writable("the array", found)
    lane = target.choose({"the array": found})
    staging = Staging([found])
    (view,) = staging.views(lane, [0])
    if view._layout.size:
        plan = pattern_plan("fill_pattern", view, lane)
        issue = partial(plan.queue, lane, view._ptr, 0, pattern)
        _order.enqueue(lane, (), (view,), issue, len(plan.passes))
    staging.copy_back()


def pattern_of(seed: int, kind: str) -> tuple[int, int]:
    seed = as_int(seed, "seed")
    if kind == "ramp":
        return RAMP, seed % 256
    if kind == "hash":  # Mixed, so that near seeds give unrelated patterns.
        return HASH, int.from_bytes(hashlib.blake2s(hex(seed).encode(), digest_size=8).digest())
    raise ValueError(f"kind must be 'hash' or 'ramp', not {kind!r}")


def pattern_plan(kernel: str, view: View, lane: Lane) -> walks.Plan:
    layout = view._layout
    itemsize, a = layout.dtype.itemsize, view._ptr % LINE
    return _pattern_plan(lane.device, kernel, layout.shape, itemsize, a, layout.strides)


@walks.remembered
def _pattern_plan(
    device: Device, kernel: str, shape: Ints, itemsize: int, a: int, strides: Ints
) -> walks.Plan:
    axes = walks.merged([*walks.in_c_order(shape, strides), (itemsize, 1, 0)])
    reduces = kernel == "verify_pattern"
    return walks.plan(device, kernel, walks.Operands(a, 1), axes, keep_order=True, reduces=reduces)
