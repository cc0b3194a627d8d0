"""Copies between two views on one device."""

import numpy as np

from nkcore._base import Layout, dense_layout
from nkcore._device import MemoryResource, allocate
from nkcore._memory.heap import Heap
from nkcore._memory.pool import allocate_in
from nkcore._memory.view import View
from nkcore._ops import walks
from nkcore._ops.walks import LINE, Ints
from nkcore._ordering import submit
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Batch, Copy, Work
from nkcore.kernels.params import VECTOR


def internal(heap: Heap, nbytes: int, stream: StreamState | None) -> View:
    ref = allocate_in(heap, nbytes, stream)
    return View(ref, ref.allocation.ptr, dense_layout(nbytes, np.uint8))


def pinned_bytes(context: Context, nbytes: int) -> View:
    """Pinned memory that the host may touch at once."""
    return internal(context.staging, nbytes, None)


def temporary(stream: StreamState, layout: Layout, memory: MemoryResource | None = None) -> View:
    ref = allocate(stream.context.memory if memory is None else memory, layout.nbytes, stream)
    return View(ref, ref.allocation.ptr, layout)


def dense(view: View) -> Layout:
    return Layout(view.layout.dtype, view.layout.shape)


def copy_views(dst: View, src: View, stream: StreamState) -> int:
    """Equal shapes and item sizes, in any layouts. Returns the copy's position on the stream."""
    a, to, b, source = dst.ptr, dst.layout, src.ptr, src.layout
    if not to.size or (a == b and to.strides == source.strides):
        return submit.enqueue(stream, (src,), (dst,), Batch(()))
    if a + to.high <= b + source.low or b + source.high <= a + to.low:
        return submit.enqueue(stream, (src,), (dst,), _choose_way(stream.context, dst, src))
    submit.claim(stream, (src,), (dst,))
    between = temporary(stream, dense(src))
    copy_views(between, src, stream)
    return copy_views(dst, between, stream)


def _choose_way(context: Context, dst: View, src: View) -> Work:
    a, to, b, source = dst.ptr, dst.layout, src.ptr, src.layout
    backend, itemsize, nbytes = context.backend, to.dtype.itemsize, to.nbytes
    if not (to.is_c_contiguous and source.is_c_contiguous):
        if not _is_one_run(to.shape, itemsize, to.strides, source.strides):
            plan = _plan(
                context, to.shape, itemsize, a % LINE, to.strides, b % LINE, source.strides
            )
            return plan.work(a, b)
        a, b = a + to.low, b + to.low
    kinds = dst.allocation().kind, src.allocation().kind
    is_small = kinds == ("device", "device") and nbytes <= backend.tuning.launched_copy_bytes
    # The driver's copy from host memory to host memory would block the caller.
    if is_small or ("device" not in kinds and not backend.is_host):
        bits = VECTOR | nbytes | a | b
        return walks.along_run(context, "strided_copy", a, b, nbytes, bits & -bits)
    return Copy(a, b, nbytes)


@walks.remembered
def _is_one_run(shape: Ints, itemsize: int, a_strides: Ints, b_strides: Ints) -> bool:
    axes = walks.in_memory_order(walks.in_c_order(shape, a_strides, b_strides))[2]
    return not axes or (len(axes) == 1 and axes[0][1:] == (itemsize, itemsize))


@walks.remembered
def _plan(
    context: Context, shape: Ints, itemsize: int, a: int, a_strides: Ints, b: int, b_strides: Ints
) -> walks.Plan:
    a_start, b_start, axes = walks.in_memory_order(walks.in_c_order(shape, a_strides, b_strides))
    axes = walks.merged([*axes, (itemsize, 1, 1)])
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 1
    bits = VECTOR | run | (a + a_start) | (b + b_start)
    for _, a_stride, b_stride in axes:
        bits |= a_stride | b_stride
    unit = bits & -bits
    axes = walks.merged([*axes, (run // unit, unit, unit)])
    operands = walks.Addresses(a, unit, b, unit)
    return walks.plan(context, "strided_copy", operands, axes, start=(a_start, b_start))
