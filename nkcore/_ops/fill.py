"""`nk.fill` and `nk.fill_pattern`."""

import hashlib
import struct
from typing import Any

import numpy as np

from nkcore import _builtins, _order
from nkcore._dtypes import encode
from nkcore._exchange.inbound import operand
from nkcore._lane import Lane
from nkcore._layout import Layout
from nkcore._ops import transfer, walks
from nkcore._ops.device_copy import copy_views, temporary
from nkcore._ops.operands import Staging, Target, require_writable
from nkcore._units import as_int
from nkcore._view import View
from nkcore.kernels.params import HASH, RAMP, VECTOR

PATTERN = struct.Struct("@qQ")  # kind, key


def fill(a: Any, value: Any, *, stream: Any = None) -> None:
    """Queue setting every element of `a` to `value`. Bytes outside the view are untouched."""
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
        transfer.upload(one, np.frombuffer(element, layout.dtype).reshape(()), lane)
        copy_views(view, one._part(0, one._layout.broadcast(layout.shape)), lane)
        return
    ptr, _, axes = walks.in_memory_order(view._ptr, 0, walks.in_c_order(layout))
    passes = walks.plan(lane.backend.tuning, ptr, len(element), axes)
    _write("fill", view, lane, passes, element * (VECTOR // len(element)))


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
        passes = walks.plan(lane.backend.tuning, view._ptr, 1, byte_axes(view._layout))
        _write("fill_pattern", view, lane, passes, pattern)
    staging.copy_back()


def pattern_of(seed: int, kind: str) -> tuple[int, int]:
    seed = as_int(seed, "seed")
    if kind == "ramp":
        return RAMP, seed % 256
    if kind == "hash":  # Mixed, so that near seeds give unrelated patterns.
        return HASH, int.from_bytes(hashlib.blake2s(hex(seed).encode(), digest_size=8).digest())
    raise ValueError(f"kind must be 'hash' or 'ramp', not {kind!r}")


def byte_axes(layout: Layout) -> list[walks.Axis]:
    return walks.merged([*walks.in_c_order(layout), (layout.dtype.itemsize, 1, 0)])


def _write(kernel: str, view: View, lane: Lane, passes: list[walks.Pass], rest: bytes) -> None:
    function = _builtins.function(lane.device, kernel)

    def issue() -> None:
        for geometry, walk in passes:
            walks.launch(lane, function, geometry, walk + rest)

    _order.enqueue(lane, (), [view], issue, len(passes))
