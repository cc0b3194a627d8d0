"""Plans and launches the passes of a built-in kernel over one or two layouts."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from nkcore._backends import COMMAND_HEAD, GEOMETRY, Function, Tuning
from nkcore._lane import Lane
from nkcore._layout import merge_axes
from nkcore._units import round_up
from nkcore.kernels.params import MAX_AXES, VECTOR

Axis = tuple[int, ...]  # extent, stride in a, stride in b

Ints = tuple[int, ...]
F = TypeVar("F", bound=Callable[..., object])

ONE_THREAD = GEOMETRY.pack(1, 1, 1, 1, 1, 1, 0)
LINE = 128  # A plan holds for all addresses that are equal modulo this.

_HEAD = struct.Struct(COMMAND_HEAD)
_HEAD_AND_OPERANDS = struct.Struct(COMMAND_HEAD + "2q")
_WALK = struct.Struct(f"@{9 + 3 * MAX_AXES}q")  # kernels.params.Walk, after the two addresses
_MAX_BLOCKS = (1 << 31) - 1


class Pass(NamedTuple):
    geometry: bytes
    a_offset: int
    b_offset: int
    walk: bytes


class Plan(NamedTuple):
    """The launches of one operation, apart from the stream, the addresses and the values."""

    function: Function
    passes: list[Pass]

    def queue(self, lane: Lane, a: int, b: int, parameters: bytes) -> None:
        function, backend = self.function.handle, lane.backend
        for geometry, a_offset, b_offset, walk in self.passes:
            head = _HEAD_AND_OPERANDS.pack(
                function, lane.handle, geometry, a + a_offset, b + b_offset
            )
            if status := backend.submit(head + walk + parameters):
                backend.launch_failed(status)


def remembered(planner: F) -> F:
    """Planning costs several times what a launch does."""
    return functools.lru_cache(maxsize=1024)(planner)  # type: ignore[return-value]


def launch(lane: Lane, function: Function, geometry: bytes, parameters: bytes) -> None:
    if status := lane.backend.submit(
        _HEAD.pack(function.handle, lane.handle, geometry) + parameters
    ):
        lane.backend.launch_failed(status)


def in_c_order(shape: Ints, a_strides: Ints, b_strides: Ints | None = None) -> list[Axis]:
    return merge_axes(shape, a_strides, (0,) * len(shape) if b_strides is None else b_strides)


def in_memory_order(axes: Sequence[Axis]) -> tuple[int, int, list[Axis]]:
    """The same pairs of elements, visited by rising address in `a`, and the first's offsets."""
    a = b = 0
    rising = []
    for extent, a_stride, b_stride in axes:
        if a_stride < 0:
            a, b = a + (extent - 1) * a_stride, b + (extent - 1) * b_stride
            a_stride, b_stride = -a_stride, -b_stride
        rising.append((extent, a_stride, b_stride))
    rising.sort(key=lambda axis: -axis[1])
    return a, b, merged(rising)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    return merge_axes(*zip(*axes, strict=True)) if axes else []


def plan(
    tuning: Tuning,
    a: int,
    a_size: int,
    axes: Sequence[Axis],
    b: int = 0,
    b_size: int = 0,
    *,
    start: tuple[int, int] = (0, 0),
    has_b: bool = True,
    vectorize: bool = True,
    max_blocks: int = _MAX_BLOCKS,
) -> list[Pass]:
    """One pass, unless there are more axes than a kernel takes.

    `a` and `b` are addresses modulo `LINE`, and the walk begins `start` bytes from them.
    """
    a, b = a + start[0], b + start[1]
    outer, inner = axes[:-MAX_AXES], axes[-MAX_AXES:] or [(1, a_size, b_size)]
    count = math.prod(axis[0] for axis in inner)
    head = vectors = 0
    per_vector = VECTOR // a_size
    is_dense = len(inner) == 1 and inner[0][1] == a_size and a % a_size == 0
    if (
        vectorize
        and is_dense
        and (not (b_size and has_b) or (inner[0][2] == a_size and (a - b) % VECTOR == 0))
    ):
        head = min(count, -a % VECTOR // a_size)
        vectors = (count - head) // per_vector
    loose = count - vectors * per_vector
    work = max(vectors, loose)
    chunk = max(tuning.chunk, round_up(-(-work // max_blocks), tuning.threads))
    geometry = GEOMETRY.pack(-(-work // chunk), 1, 1, tuning.threads, 1, 1, 0)
    padded = [*reversed(inner), *[(1, 0, 0)] * (MAX_AXES - len(inner))]
    columns = [value for column in zip(*padded, strict=True) for value in column]
    passes = []
    for number, index in enumerate(itertools.product(*(range(axis[0]) for axis in outer))):
        a_at = start[0] + sum(i * axis[1] for i, axis in zip(index, outer, strict=True))
        b_at = start[1] + sum(i * axis[2] for i, axis in zip(index, outer, strict=True))
        counts = chunk, head, vectors, per_vector, loose, number * count, len(inner)
        passes.append(Pass(geometry, a_at, b_at, _WALK.pack(a_size, b_size, *counts, *columns)))
    return passes
