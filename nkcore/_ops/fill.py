"""`nk.fill` and `nk.fill_pattern`."""

import hashlib
import struct
from typing import Any

import numpy as np

from nkcore._base import Layout, as_int, encode
from nkcore._exchange.inbound import operand
from nkcore._memory.view import View
from nkcore._ops import transfer, walks
from nkcore._ops.device_copy import copy_views, temporary
from nkcore._ops.operands import StreamChoice, require_writable, usual_case
from nkcore._ops.staging import Staging
from nkcore._ops.walks import LINE, Ints
from nkcore._ordering import rule, submit
from nkcore._runtime import modes
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Work
from nkcore.kernels.params import HASH, RAMP, VECTOR

PATTERN = struct.Struct("@qQ")  # kind, key


def fill(a: Any, value: Any, *, stream: Any = None) -> None:
    """Queue setting every element of `a` to `value`. Bytes outside the view are untouched."""
    if (usual := usual_case(stream, a, a)) and not (view := usual[1]).readonly:
        fill_view(view, encode(value, view.layout.dtype), usual[0])
        return
    choice = StreamChoice(stream)
    found = operand(a, choice.state)
    require_writable("the array", found)
    element = encode(value, found.layout.dtype)
    state = choice.choose({"the array": found})
    if isinstance(found, View):
        fill_view(found, element, state)
    else:
        staging = Staging([found])
        fill_view(staging.views(state, [0])[0], element, state)
        staging.copy_back()


def clear(view: View, stream: StreamState) -> None:
    """For a new array. The driver's memset costs the host less than any launch does."""
    allocation = (view.ref or view.open_ref()).allocation
    start, nbytes = view.ptr, view.layout.nbytes
    if nbytes and allocation.kind == "device" and (memset := stream.backend.clear):
        accesses = ((allocation, (start, start + nbytes), True),)
        if rule.queue(stream, accesses, memset, (start, nbytes, stream.handle)):
            return
    fill_view(view, b"\0", stream)


def fill_view(view: View, element: bytes, stream: StreamState) -> None:
    layout = view.layout
    if not layout.size:
        return
    if VECTOR % len(element):  # Such an element does not tile a vector, so broadcast it.
        one = temporary(stream, Layout(layout.dtype, ()))
        with modes.changed(capture=None):
            transfer.upload(one, np.frombuffer(element, layout.dtype).reshape(()), stream)
        if modes.capture_now():  # The graph may be launched on any stream, in any mode.
            submit.hide_setup(one, stream)
        copy_views(view, one.part(0, one.layout.broadcast(layout.shape)), stream)
        return
    value = element * (VECTOR // len(element))
    work: Work
    if layout.is_c_contiguous:
        work = walks.along_run(stream.context, "fill", view.ptr, 0, layout.nbytes, 1, value)
    else:
        a, itemsize = view.ptr % LINE, layout.dtype.itemsize
        plan = _fill_plan(stream.context, layout.shape, itemsize, a, layout.strides)
        work = plan.work(view.ptr, 0, value)
    submit.enqueue(stream, (), (view,), work)


@walks.remembered
def _fill_plan(context: Context, shape: Ints, itemsize: int, a: int, strides: Ints) -> walks.Plan:
    start, _, axes = walks.in_memory_order(walks.in_c_order(shape, strides))
    if (a + start) % itemsize and axes and axes[-1][1] == itemsize:  # As bytes, it has vectors.
        itemsize, axes = 1, [*axes[:-1], (axes[-1][0] * itemsize, 1, 0)]
    return walks.plan(context, "fill", walks.Addresses(a, itemsize), axes, start=(start, 0))


def fill_pattern(a: Any, seed: int = 0, *, kind: str = "hash", stream: Any = None) -> None:
    """Queue writing a pattern to the bytes of `a`, in C order, for `verify_pattern` to check.

    The bytes are the same on every device. `"hash"` does not repeat, and may change between
    releases. `"ramp"` is `(seed + i) % 256`.
    """
    pattern = PATTERN.pack(*pattern_of(seed, kind))
    choice = StreamChoice(stream)
    found = operand(a, choice.state)
    require_writable("the array", found)
    state = choice.choose({"the array": found})
    staging = Staging([found])
    (view,) = staging.views(state, [0])
    if view.layout.size:
        plan = pattern_plan("fill_pattern", view, state)
        submit.enqueue(state, (), (view,), plan.work(view.ptr, 0, pattern))
    staging.copy_back()


def pattern_of(seed: int, kind: str) -> tuple[int, int]:
    seed = as_int(seed, "seed")
    if kind == "ramp":
        return RAMP, seed % 256
    if kind == "hash":  # Mixed, so that near seeds give unrelated patterns.
        return HASH, int.from_bytes(hashlib.blake2s(hex(seed).encode(), digest_size=8).digest())
    raise ValueError(f"kind must be 'hash' or 'ramp', not {kind!r}")


def pattern_plan(kernel: str, view: View, stream: StreamState) -> walks.Plan:
    layout = view.layout
    itemsize, a = layout.dtype.itemsize, view.ptr % LINE
    return _pattern_plan(stream.context, kernel, layout.shape, itemsize, a, layout.strides)


@walks.remembered
def _pattern_plan(
    context: Context, kernel: str, shape: Ints, itemsize: int, a: int, strides: Ints
) -> walks.Plan:
    axes = walks.merged([*walks.in_c_order(shape, strides), (itemsize, 1, 0)])
    reduces = kernel == "verify_pattern"
    addresses = walks.Addresses(a, 1)
    return walks.plan(context, kernel, addresses, axes, keep_order=True, reduces=reduces)
