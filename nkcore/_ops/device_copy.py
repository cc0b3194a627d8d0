"""Copies between two views on one device."""

from nkcore import _builtins, _order
from nkcore._lane import Lane
from nkcore._layout import Layout
from nkcore._memory.resource import MemoryResource, allocate
from nkcore._ops import walks
from nkcore._view import View
from nkcore.kernels.params import VECTOR


def temporary(lane: Lane, layout: Layout, memory: MemoryResource | None = None) -> View:
    anchor = allocate(lane.device._memory if memory is None else memory, layout.nbytes, lane)
    return View(anchor, anchor.allocation.ptr, layout)


def dense(view: View) -> Layout:
    return Layout(view._layout.dtype, view._layout.shape)


def copy_views(dst: View, src: View, lane: Lane) -> int:
    """Equal shapes and item sizes, in any layouts. Returns the copy's position on the lane."""
    if not dst._layout.size or (dst._ptr, dst._layout.strides) == (src._ptr, src._layout.strides):
        return _order.enqueue(lane, [src], [dst], lambda: None)
    (dst_low, dst_high), (src_low, src_high) = dst._span(), src._span()
    if dst_low < src_high and src_low < dst_high:
        between = temporary(lane, dense(src))
        copy_views(between, src, lane)
        src = between

    itemsize = dst._layout.dtype.itemsize
    to, source, axes = walks.in_memory_order(
        dst._ptr, src._ptr, walks.in_c_order(dst._layout, src._layout)
    )
    axes = walks.merged([*axes, (itemsize, 1, 1)])
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 1
    # The driver's copy from host memory to host memory would block the caller.
    would_block = not lane.backend.is_host and all(v._allocation().is_on_host for v in (dst, src))
    if not axes and not would_block:
        return _order.enqueue(
            lane, [src], [dst], lambda: lane.backend.copy(lane.handle, to, source, run)
        )

    bits = VECTOR | run | to | source
    for _, dst_stride, src_stride in axes:
        bits |= dst_stride | src_stride
    unit = bits & -bits
    axes = walks.merged([*axes, (run // unit, unit, unit)])
    passes = walks.plan(lane.backend.tuning, to, unit, axes, source, unit, vectorize=False)
    function = _builtins.function(lane.device, "strided_copy")

    def issue() -> None:
        for geometry, walk in passes:
            walks.launch(lane, function, geometry, walk)

    return _order.enqueue(lane, [src], [dst], issue, len(passes))
