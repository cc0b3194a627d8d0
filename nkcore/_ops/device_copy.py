"""Copies between two views on one device."""

import enum
from functools import partial

import numpy as np

from nkcore import _order
from nkcore._device import Device
from nkcore._lane import Lane
from nkcore._layout import Layout, dense_layout
from nkcore._memory.allocation import Anchor
from nkcore._memory.pool import PoolAllocation
from nkcore._memory.resource import MemoryResource, allocate
from nkcore._ops import walks
from nkcore._ops.walks import LINE, Ints
from nkcore._view import View
from nkcore.kernels.params import VECTOR


class _Way(enum.Enum):
    NOTHING = enum.auto()
    ONE_RUN = enum.auto()
    THROUGH_TEMPORARY = enum.auto()


def pinned_bytes(device: Device, nbytes: int) -> View:
    """Pinned memory that the host may touch at once."""
    pool = device._staging
    allocation = PoolAllocation(pool, pool._take(nbytes, None), nbytes)
    return View(Anchor(allocation), allocation.ptr, dense_layout(nbytes, np.uint8))


def temporary(lane: Lane, layout: Layout, memory: MemoryResource | None = None) -> View:
    anchor = allocate(lane.device._memory if memory is None else memory, layout.nbytes, lane)
    return View(anchor, anchor.allocation.ptr, layout)


def dense(view: View) -> Layout:
    return Layout(view._layout.dtype, view._layout.shape)


def copy_views(dst: View, src: View, lane: Lane) -> int:
    """Equal shapes and item sizes, in any layouts. Returns the copy's position on the lane."""
    to, source, a, b = dst._layout, src._layout, dst._ptr, src._ptr
    device = lane.device
    kinds = dst._open_anchor().allocation.kind, src._open_anchor().allocation.kind
    way = _choose_way(device, lane.handle, a, to, b, source, kinds)
    if isinstance(way, bytes):
        return _order.enqueue(lane, (src,), (dst,), (way, device._backend.submit))
    if way is _Way.ONE_RUN:
        run = partial(copy_run, lane, a + to.low, b + to.low, to.nbytes)
        return _order.enqueue(lane, (src,), (dst,), run)
    if way is _Way.NOTHING:
        return _order.enqueue(lane, (src,), (dst,), lambda: None)
    if way is _Way.THROUGH_TEMPORARY:
        _order.claim(lane, (src,), (dst,))
        between = temporary(lane, dense(src))
        copy_views(between, src, lane)
        return copy_views(dst, between, lane)
    issue = partial(way.queue, lane, a, b, b"")
    return _order.enqueue(lane, (src,), (dst,), issue, len(way.passes))


def copy_run(lane: Lane, dst: int, src: int, nbytes: int) -> None:
    # A capture replaces `lane.backend`, so it is looked up only when the copy is queued.
    lane.backend.copy(lane.handle, dst, src, nbytes)


@walks.remembered
def _choose_way(
    device: Device, stream: int, a: int, to: Layout, b: int, source: Layout, kinds: tuple[str, str]
) -> _Way | walks.Plan | bytes:
    """The bytes are the command of a launch that makes the whole copy."""
    if not to.size or (a == b and to.strides == source.strides):
        return _Way.NOTHING
    if a + to.low < b + source.high and b + source.low < a + to.high:
        return _Way.THROUGH_TEMPORARY
    backend, itemsize = device._backend, to.dtype.itemsize
    is_small = kinds == ("device", "device") and to.nbytes <= backend.tuning.launched_copy_bytes
    # The driver's copy from host memory to host memory would block the caller.
    would_block = "device" not in kinds and not backend.is_host
    is_one_run = _is_one_run(to.shape, itemsize, to.strides, source.strides)
    if is_one_run and not (is_small or would_block):
        return _Way.ONE_RUN
    plan = _plan(device, to.shape, itemsize, a % LINE, to.strides, b % LINE, source.strides)
    return plan.command(stream, a, b) or plan


@walks.remembered
def _is_one_run(shape: Ints, itemsize: int, a_strides: Ints, b_strides: Ints) -> bool:
    axes = walks.in_memory_order(walks.in_c_order(shape, a_strides, b_strides))[2]
    return not axes or (len(axes) == 1 and axes[0][1:] == (itemsize, itemsize))


@walks.remembered
def _plan(
    device: Device, shape: Ints, itemsize: int, a: int, a_strides: Ints, b: int, b_strides: Ints
) -> walks.Plan:
    a_start, b_start, axes = walks.in_memory_order(walks.in_c_order(shape, a_strides, b_strides))
    axes = walks.merged([*axes, (itemsize, 1, 1)])
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 1
    bits = VECTOR | run | (a + a_start) | (b + b_start)
    for _, a_stride, b_stride in axes:
        bits |= a_stride | b_stride
    unit = bits & -bits
    axes = walks.merged([*axes, (run // unit, unit, unit)])
    operands = walks.Operands(a, unit, b, unit)
    return walks.plan(device, "strided_copy", operands, axes, start=(a_start, b_start))
