"""Shapes and strides, and NumPy's rules for the views made from them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkcore._base.dtypes import DType, as_dtype
from nkcore._base.units import as_int

MAX_NDIM = 64
_KEPT = 1024
_MAX_BYTES = (1 << 63) - 1
_new = object.__new__


class Layout:
    """Where an array's elements lie, relative to its first. `low:high` covers all its bytes."""

    __slots__ = (
        *("_row", "dtype", "high", "is_c_contiguous", "low", "nbytes", "shape", "size", "strides"),
    )

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> None:
        if (axis := len(shape)) > MAX_NDIM:
            raise ValueError(f"an array has at most {MAX_NDIM} dimensions, not {len(shape)}")
        itemsize = nbytes = high = dtype.itemsize
        if strides is None:
            strides = c_strides(shape, itemsize)
        low, is_dense = 0, True
        while axis:  # Every view runs this, and `zip` alone would cost as much.
            axis -= 1
            if (extent := shape[axis]) != 1:
                if (stride := strides[axis]) != nbytes:
                    is_dense = False
                if stride < 0:
                    low += (extent - 1) * stride
                else:
                    high += (extent - 1) * stride
                nbytes *= extent
        if not nbytes:
            low, high, is_dense = 0, 0, True
        self.dtype, self.shape, self.strides = dtype, shape, strides
        self.low, self.high, self.is_c_contiguous = low, high, is_dense
        self.nbytes, self.size = nbytes, nbytes // itemsize
        self._row: Layout | None = None  # All rows have the same.

    @classmethod
    def checked(cls, dtype: Any, shape: Any, strides: Any = None) -> Layout:
        """A layout from values that nobody has validated."""
        dtype, shape = as_dtype(dtype), as_shape(shape)
        if any(extent < 0 for extent in shape):
            raise ValueError(f"shape {shape} has a negative dimension")
        if strides is not None:
            strides = tuple(as_int(stride, "a stride") for stride in strides)
            if len(strides) != len(shape):
                raise ValueError(f"strides {strides} do not match shape {shape}")
        layout = cls(dtype, shape, strides)
        nonzero_bytes = math.prod(filter(None, shape)) * dtype.itemsize
        if max(nonzero_bytes, layout.high - layout.low, *map(abs, layout.strides)) > _MAX_BYTES:
            raise ValueError(f"an array of shape {shape} and dtype {dtype} is too big to address")
        return layout

    @property
    def is_f_contiguous(self) -> bool:
        expected = self.dtype.itemsize
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent != 1 and stride != expected:
                return self.size == 0
            expected *= extent
        return True

    @property
    def stride_bits(self) -> int:
        """The strides that are ever stepped over, or-ed together, for alignment tests."""
        bits = 0
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent > 1:
                bits |= stride
        return bits

    def index(self, key: Any) -> tuple[int, Layout]:
        """Apply basic indexing; return the byte offset and the layout of the result."""
        extents, steps = self.shape, self.strides
        if type(key) is int and extents and 0 <= key < extents[0]:
            if (row := self._row) is None:
                row = self._row = Layout(self.dtype, extents[1:], steps[1:])
            return key * steps[0], row
        if type(key) is slice and extents and self.is_c_contiguous and self.size:
            start, stop, step = key.indices(extents[0])
            if step == 1 and (count := stop - start) > 0:
                size = self.size // extents[0] * count
                return start * steps[0], _unbroken(self.dtype, (count,) + extents[1:], steps, size)  # noqa: RUF005
        parts = key if isinstance(key, tuple) else (key,)
        shape: tuple[int, ...] = ()
        strides: tuple[int, ...] = ()
        offset = axis = 0
        try:
            for part in parts:
                if type(part) is slice:
                    start, stop, step = part.indices(extents[axis])
                    count, stride = stop - start, steps[axis]
                    if step != 1 or count < 0:
                        count = len(range(start, stop, step))
                    if count:
                        offset += start * stride
                    shape += (count,)
                    strides += (stride * step if count > 1 else stride,)
                elif type(part) is int and 0 <= part < extents[axis]:
                    offset += part * steps[axis]
                elif part is None:
                    shape, strides, axis = (*shape, 1), (*strides, 0), axis - 1
                elif part is Ellipsis:
                    end = axis + self._axes_left(parts)
                    shape, strides = shape + extents[axis:end], strides + steps[axis:end]
                    axis = end - 1
                else:
                    offset += self._position(part, axis) * steps[axis]
                axis += 1
        except (IndexError, TypeError, ValueError):
            self._axes_left(parts)  # Its complaints come first.
            raise
        return offset, Layout(self.dtype, shape + extents[axis:], strides + steps[axis:])

    def _axes_left(self, parts: tuple[Any, ...]) -> int:
        ellipses = sum(part is Ellipsis for part in parts)
        used = len(parts) - ellipses - sum(part is None for part in parts)
        if ellipses > 1:
            raise IndexError("an index can only have a single ellipsis ('...')") from None
        if used > len(self.shape):
            raise IndexError(f"{used} indices are too many for shape {self.shape}") from None
        return len(self.shape) - used

    def _position(self, part: Any, axis: int) -> int:
        if isinstance(part, (bool, np.bool_, list, tuple)) or getattr(part, "ndim", 0) > 0:
            raise ValueError(
                "indexing with a mask or a list would copy; index .to_numpy(), .to_cupy() "
                "or .to_torch() instead"
            )
        try:
            position = operator.index(part)
        except TypeError:
            raise IndexError(f"an index is an integer, slice, None or ..., not {part!r}") from None
        extent = self.shape[axis]
        if not -extent <= position < extent:
            raise IndexError(f"index {position} is out of range for axis {axis} of size {extent}")
        return position % extent

    def transpose(self, axes: Sequence[int] | None) -> Layout:
        ndim = len(self.shape)
        if axes is None:
            return Layout(self.dtype, self.shape[::-1], self.strides[::-1])
        if sorted(axis + ndim * (axis < 0) for axis in axes) != list(range(ndim)):
            raise ValueError(f"axes {tuple(axes)} do not name each axis of {self.shape} once")
        shape = tuple(self.shape[axis] for axis in axes)
        return Layout(self.dtype, shape, tuple(self.strides[axis] for axis in axes))

    @functools.lru_cache(maxsize=_KEPT)  # noqa: B019, as a layout holds no memory
    def reshape(self, wanted: tuple[int, ...]) -> Layout:
        shape = wanted
        if -1 in shape and (known := -math.prod(shape)) > 0:
            axis = shape.index(-1)
            shape = (*shape[:axis], self.size // known, *shape[axis + 1 :])
        if math.prod(shape) != self.size or (shape and min(shape) < 0):
            raise ValueError(f"cannot reshape {self.shape} into {wanted}")
        if self.is_c_contiguous:
            return Layout(self.dtype, shape) if self.size else Layout.checked(self.dtype, shape)
        # Each evenly spaced run of the old layout must split exactly into new axes.
        runs = merge_axes(self.shape, self.strides)
        strides = []
        left, stride = runs.pop()
        for extent in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % extent:
                raise ValueError(
                    f"reshaping {self.shape} with strides {self.strides} into {wanted} would "
                    "copy; call .copy() first"
                )
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return Layout(self.dtype, shape, tuple(reversed(strides)))

    def view(self, dtype: DType) -> Layout:
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            same = _new(Layout)  # Working it all out again would double the call.
            same.dtype, same.shape, same.strides = dtype, self.shape, self.strides
            same.low, same.high, same.is_c_contiguous = self.low, self.high, self.is_c_contiguous
            same.nbytes, same.size, same._row = self.nbytes, self.size, None
            return same
        if not self.shape:
            problem = "a 0-d array keeps its item size"
        elif self.size and self.shape[-1] != 1 and self.strides[-1] != old:
            problem = "the last axis is not contiguous; call .copy() first"
        elif (old if new < old else self.shape[-1] * old) % new:
            problem = "the sizes in bytes do not divide evenly"
        else:
            shape = (*self.shape[:-1], self.shape[-1] * old // new)
            return Layout(dtype, shape, (*self.strides[:-1], new))
        raise ValueError(f"cannot view {self.dtype} of shape {self.shape} as {dtype}: {problem}")

    def broadcast(self, shape: tuple[int, ...]) -> Layout:
        if shape == self.shape:
            return self
        problem = ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        spare = max(0, len(self.shape) - len(shape))
        if math.prod(self.shape[:spare]) != 1:
            raise problem
        strides = [0] * len(shape)
        for axis in range(-1, spare - len(self.shape) - 1, -1):
            if self.shape[axis] == shape[axis]:
                strides[axis] = self.strides[axis]
            elif self.shape[axis] != 1:
                raise problem
        return Layout(self.dtype, shape, tuple(strides))


def _unbroken(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Layout:
    """A layout that is known to be C-contiguous and not empty, in a third of the time."""
    layout = _new(Layout)
    layout.dtype, layout.shape, layout.strides = dtype, shape, strides
    layout.low, layout.is_c_contiguous, layout._row = 0, True, None
    layout.high = layout.nbytes = size * dtype.itemsize
    layout.size = size
    return layout


def as_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is int:
        return (shape,)
    if type(shape) is tuple:
        for extent in shape:
            if type(extent) is not int:
                break
        else:
            return shape
    if isinstance(shape, (Sequence, np.ndarray)) and not isinstance(shape, (str, bytes)):
        return tuple(as_int(extent, "a dimension") for extent in shape)
    return (as_int(shape, "a shape that is not a sequence"),)


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides: tuple[int, ...] = (itemsize,) if shape else ()
    for extent in shape[:0:-1]:
        itemsize *= extent or 1
        strides = (itemsize, *strides)
    return strides


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """The fewest `(extent, *strides)` axes that visit the same addresses in the same order."""
    axes: list[tuple[int, ...]] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1:] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, *steps))
    return axes


def _dense(_: int, dtype: Any, shape: Any) -> Layout:
    dtype = as_dtype(dtype)
    itemsize = dtype.itemsize
    if type(shape) is int:
        if 0 < shape * itemsize <= _MAX_BYTES:
            return _unbroken(dtype, (shape,), (itemsize,), shape)
    elif 0 < (size := math.prod(shape)) * itemsize <= _MAX_BYTES and (
        0 < len(shape) <= MAX_NDIM and min(shape) > 0
    ):
        return _unbroken(dtype, shape, c_strides(shape, itemsize), size)
    return Layout.checked(dtype, shape)


_remembered = functools.lru_cache(maxsize=_KEPT)(_dense)


def dense_layout(shape: Any, dtype: Any) -> Layout:
    """The C-order layout for a caller's shape and dtype."""
    if type(shape) is not int:  # 4.0 and True hash like integers, and must not reach the cache.
        shape = as_shape(shape)
    try:  # Equal dtypes may differ in `align` or metadata, so a dtype's `id` is part of the key.
        return _remembered(0 if type(dtype) is str else id(dtype), dtype, shape)
    except TypeError:  # A list of fields cannot be hashed; a real mistake is raised again.
        return Layout.checked(dtype, shape)


def overlapping(spans: Sequence[tuple[int, int]]) -> list[list[int]]:
    """The numbers of the spans that are not empty, in groups that share no byte."""
    groups: list[list[int]] = []
    end = 0
    for low, high, number in sorted(
        (*span, n) for n, span in enumerate(spans) if span[0] < span[1]
    ):
        if low >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, high)
    return groups
