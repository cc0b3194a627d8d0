"""Shapes and strides, and NumPy's rules for the views made from them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nkcore._base.dtypes import DType, as_dtype
from nkcore._base.units import as_int

MAX_NDIM = 64
_MAX_BYTES = (1 << 63) - 1


class Layout:
    """Where an array's elements lie, relative to its first. `low:high` covers all its bytes."""

    __slots__ = ("_is_c", "dtype", "high", "low", "nbytes", "packed", "shape", "size", "strides")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> None:
        if len(shape) > MAX_NDIM:
            raise ValueError(f"an array has at most {MAX_NDIM} dimensions, not {len(shape)}")
        self.dtype = dtype
        self.shape = shape
        self.strides = c_strides(shape, dtype.itemsize) if strides is None else strides
        self._is_c = True if strides is None else None  # until somebody asks
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.packed: Any = None  # The launcher keeps its form of this layout here.
        low = high = 0
        if self.size:
            high = dtype.itemsize
            for extent, stride in zip(shape, self.strides, strict=True):
                if stride < 0:
                    low += (extent - 1) * stride
                else:
                    high += (extent - 1) * stride
        self.low, self.high = low, high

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
    def is_c_contiguous(self) -> bool:
        if self._is_c is None:
            self._is_c = self._is_dense(zip(self.shape[::-1], self.strides[::-1], strict=True))
        return self._is_c

    @property
    def is_f_contiguous(self) -> bool:
        return self._is_dense(zip(self.shape, self.strides, strict=True))

    def _is_dense(self, axes_inner_first: Iterable[tuple[int, int]]) -> bool:
        expected = self.dtype.itemsize
        for extent, stride in axes_inner_first:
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
        if type(key) is int and self.shape and -self.shape[0] <= key < self.shape[0]:
            rest = _shared_layout(id(self.dtype), self.dtype, self.shape[1:], self.strides[1:])
            return key % self.shape[0] * self.strides[0], rest
        parts = key if isinstance(key, tuple) else (key,)
        ellipses = sum(part is Ellipsis for part in parts)
        used = len(parts) - ellipses - sum(part is None for part in parts)
        if ellipses > 1:
            raise IndexError("an index can only have a single ellipsis ('...')")
        if used > len(self.shape):
            raise IndexError(f"{used} indices are too many for shape {self.shape}")
        offset = axis = 0
        shape: list[int] = []
        strides: list[int] = []
        for part in parts if ellipses else (*parts, Ellipsis):
            if part is None:
                shape.append(1)
                strides.append(0)
            elif part is Ellipsis:
                end = axis + len(self.shape) - used
                shape += self.shape[axis:end]
                strides += self.strides[axis:end]
                axis = end
            elif isinstance(part, slice):
                picked = range(*part.indices(self.shape[axis]))
                count, stride = len(picked), self.strides[axis]
                offset += picked.start * stride if count else 0
                shape.append(count)
                strides.append(stride * picked.step if count > 1 else stride)
                axis += 1
            else:
                offset += self._position(part, axis) * self.strides[axis]
                axis += 1
        return offset, Layout(self.dtype, tuple(shape), tuple(strides))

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

    def reshape(self, wanted: tuple[int, ...]) -> Layout:
        shape = wanted
        known = math.prod(extent for extent in shape if extent != -1)
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(self.size // known if extent == -1 else extent for extent in shape)
        if math.prod(shape) != self.size or any(extent < 0 for extent in shape):
            raise ValueError(f"cannot reshape {self.shape} into {wanted}")
        if self.is_c_contiguous:
            return Layout.checked(self.dtype, shape)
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
            return Layout(dtype, self.shape, self.strides)
        problem = f"cannot view {self.dtype} of shape {self.shape} as {dtype}"
        if not self.shape:
            raise ValueError(f"{problem}: a 0-d array keeps its item size")
        if self.size and self.shape[-1] != 1 and self.strides[-1] != old:
            raise ValueError(f"{problem}: the last axis is not contiguous; call .copy() first")
        if (old if new < old else self.shape[-1] * old) % new:
            raise ValueError(f"{problem}: the sizes in bytes do not divide evenly")
        shape = (*self.shape[:-1], self.shape[-1] * old // new)
        return Layout(dtype, shape, (*self.strides[:-1], new))

    def broadcast(self, shape: tuple[int, ...]) -> Layout:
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


def as_shape(shape: Any) -> tuple[int, ...]:
    if isinstance(shape, (Sequence, np.ndarray)) and not isinstance(shape, (str, bytes)):
        return tuple(as_int(extent, "a dimension") for extent in shape)
    return (as_int(shape, "a shape that is not a sequence"),)


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(reversed(strides))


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


_remembered = functools.lru_cache(maxsize=1024)(Layout.checked)
# Equal dtypes may differ in `align` or metadata, so a dtype's `id` is part of these keys.
_remembered_by_id = functools.lru_cache(maxsize=1024)(lambda _, *spec: Layout.checked(*spec))
_shared_layout = functools.lru_cache(maxsize=1024)(lambda _, *parts: Layout(*parts))


def dense_layout(shape: Any, dtype: Any) -> Layout:
    """The C-order layout for a caller's shape and dtype."""
    # 4.0 and True hash like integers, so only exact integers may reach the cache.
    if type(shape) is tuple:
        for extent in shape:
            if type(extent) is not int:
                shape = as_shape(shape)
                break
    elif type(shape) is not int:
        shape = as_shape(shape)
    if type(dtype) is str or dtype is None:
        return _remembered(dtype, shape)
    try:
        layout: Layout = _remembered_by_id(id(dtype), dtype, shape)
    except TypeError:  # A list of fields cannot be hashed; a real mistake is raised again.
        return Layout.checked(dtype, shape)
    return layout
