"""Plans and launches the passes of a built-in kernel over one or two layouts."""

import dataclasses
import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from nkcore._backends import GEOMETRY, Function, Tuning
from nkcore._base import merge_axes, round_up
from nkcore._runtime import loading
from nkcore._runtime.context import Context
from nkcore._runtime.work import Batch, KernelLaunch, Work
from nkcore.kernels.params import MAX_AXES, VECTOR, Line, Tiling

Axis = tuple[int, ...]  # extent, stride in a, stride in b; while planning, also in the index

Ints = tuple[int, ...]
F = TypeVar("F", bound=Callable[..., object])

ONE_THREAD = GEOMETRY.pack(1, 1, 1, 1, 1, 1, 0)
LINE = 128  # A plan holds for all addresses that are equal modulo this.

_ADDRESSES = struct.Struct("@2q")
_WALK = struct.Struct(f"@{17 + 4 * MAX_AXES}q")  # kernels.params.Walk, after the two addresses
# A walk along one run, with the fields that depend on its length apart: extent and `last_whole`.
_RUN = struct.Struct(f"@2q16sq48sq{_WALK.size - 80}s")
_EXACT_BITS = 5
_MAX_BLOCKS = (1 << 31) - 1


class Plan(NamedTuple):
    """The launches of one operation, apart from the stream, the addresses and the values."""

    function: Function
    passes: list[tuple[bytes, int, int, bytes]]  # geometry, the two offsets, and the walk

    def work(self, a: int, b: int, values: bytes = b"") -> Work:
        function, passes = self
        launches = []
        for geometry, at, bt, walk in passes:
            parameters = _ADDRESSES.pack(a + at, b + bt) + walk + values
            launches.append(KernelLaunch(function, geometry, parameters))
        return launches[0] if len(launches) == 1 else Batch(launches)


def remembered(planner: F) -> F:
    """Planning costs several times what a launch does."""
    return functools.lru_cache(maxsize=1024)(planner)  # type: ignore[return-value]


@remembered
def along_run(
    context: Context, kernel: str, a: int, b: int, nbytes: int, unit: int, values: bytes = b""
) -> KernelLaunch:
    """A pass over contiguous bytes, in aligned units. Lengths within 6% share their tiles."""
    extent = rounded = nbytes // unit
    if (spare := extent.bit_length() - _EXACT_BITS) > 0:
        rounded = -(-extent >> spare) << spare
    function, geometry, head, middle, short_by, tail = _run(
        context, kernel, a % LINE, rounded, unit
    )
    last_whole = extent - short_by if short_by else -1
    walk = _RUN.pack(a, b, head, extent, middle, last_whole, tail)
    return KernelLaunch(function, geometry, walk + values)


@remembered
def _run(context: Context, kernel: str, a: int, extent: int, unit: int) -> tuple[Any, ...]:
    b_stride = unit if kernel == "strided_copy" else 0
    found = plan(context, kernel, Addresses(a, unit, 0, unit), [(extent, unit, b_stride)])
    ((geometry, _, _, walk),) = found.passes
    _, _, head, _, middle, last_whole, tail = _RUN.unpack(_ADDRESSES.pack(0, 0) + walk)
    return found.function, geometry, head, middle, last_whole >= 0 and extent - last_whole, tail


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


class Addresses(NamedTuple):
    """Addresses modulo `LINE`, and item sizes. Without a `b`, its strides are zero."""

    a: int
    a_size: int
    b: int = 0
    b_size: int = 1


def plan(
    context: Context,
    kernel: str,
    operands: Addresses,
    axes: Sequence[Axis],
    *,
    start: tuple[int, int] = (0, 0),
    keep_order: bool = False,
    vectorize: bool = True,
    reduces: bool = False,
) -> Plan:
    """One pass, unless there are more axes than a kernel takes.

    Elements are indexed in the order of `axes`. The first lies `start` bytes from the addresses.
    """
    outer, inner = axes[:-MAX_AXES], axes[-MAX_AXES:] or [(1, operands.a_size, 0)]
    extents = [axis[0] for axis in inner]
    inner = [(*axis, math.prod(extents[n + 1 :])) for n, axis in enumerate(inner)]
    is_crosswise = not keep_order and _sort_for_memory(inner)
    *row_axes, line_axis = inner
    operands = operands._replace(a=operands.a + start[0], b=operands.b + start[1])
    line, lead = _cut_line(operands, line_axis, [*outer, *row_axes], vectorize)
    rows = math.prod(axis[0] for axis in row_axes)
    tuning = context.backend.tuning
    if kernel == "strided_copy" and not is_crosswise:
        tuning = dataclasses.replace(tuning, chunk=tuning.copy_chunk)
    geometry, tiling = _tile(tuning, line, lead, rows, is_crosswise, reduces)
    padded = [*row_axes, *[(1, 0, 0, 1)] * (MAX_AXES - len(inner)), line_axis]
    columns = itertools.chain(*zip(*padded, strict=True))
    shared = *line, *tiling, max(0, len(row_axes) - 1), *columns
    corners = list(itertools.product(*(range(axis[0]) for axis in outer)))
    passes = []
    for number, corner in enumerate(corners):
        a = start[0] + sum(i * axis[1] for i, axis in zip(corner, outer, strict=True))
        b = start[1] + sum(i * axis[2] for i, axis in zip(corner, outer, strict=True))
        walk = _WALK.pack(number * rows * line.extent, number == len(corners) - 1, *shared)
        passes.append((geometry, a, b, walk))
    return Plan(loading.builtin(context, kernel), passes)


def _sort_for_memory(axes: list[Axis]) -> bool:
    """Put the axis that is closest in `a` last. If another is closest in `b`, it comes next."""
    axes.sort(key=lambda axis: -abs(axis[1] or math.inf))
    closest = min(reversed(axes), key=lambda axis: abs(axis[2] or math.inf))
    if closest is axes[-1] or not axes[-1][2]:
        return False
    axes.remove(closest)
    axes.insert(-1, closest)
    return True


def _cut_line(
    operands: Addresses, axis: Axis, others: Sequence[Axis], vectorize: bool
) -> tuple[Line, int]:
    """The runs of a row, and the most positions by which they may start before it."""
    (a, a_size, b, b_size), (extent, a_stride, b_stride, index_stride) = operands, axis
    a_steps = functools.reduce(operator.or_, (other[1] for other in others), 0)
    b_steps = functools.reduce(operator.or_, (other[2] for other in others), b_stride)
    is_aligned = not ((a | a_steps) % a_size or (b | b_steps) % b_size)
    per_run, last_whole, mask = 1, -1, 0
    if vectorize and is_aligned and a_stride == a_size and extent * a_size >= VECTOR:
        per_run = VECTOR // a_size
        # A warp that straddles cache lines moves more sectors than it uses.
        last_whole, mask = extent - per_run, (VECTOR if others else LINE) - 1
    lead = (mask if a_steps & mask else a & mask) // a_size
    log2 = a_size.bit_length() - 1
    strides = a_stride, b_stride, index_stride
    return Line(extent, a_size, b_size, *strides, per_run, last_whole, mask, log2), lead


def _tile(
    tuning: Tuning, line: Line, lead: int, rows: int, is_crosswise: bool, reduces: bool
) -> tuple[bytes, Tiling]:
    runs = _parts(lead + line.extent, line.per_run)
    cross_threads = tuning.cross_reduce_threads if reduces else tuning.cross_threads
    along = min(_power_of_two(runs), cross_threads if is_crosswise else tuning.threads)
    along = max(along, tuning.threads // _power_of_two(rows))
    down = tuning.threads // along
    chunk = min(tuning.chunk, _parts(runs * rows, tuning.spread_blocks))
    width = round_up(min(runs, chunk, tuning.cross_runs if is_crosswise else chunk), along)
    height = round_up(max(1, chunk // width), down)
    most = tuning.reduce_blocks if reduces else _MAX_BLOCKS
    width = max(width, round_up(_parts(runs, max(1, most // _parts(rows, height))), along))
    across = _parts(runs, width)
    height = max(height, round_up(_parts(rows, max(1, most // across)), down))
    geometry = GEOMETRY.pack(across * _parts(rows, height), 1, 1, along, down, 1, 0)
    return geometry, Tiling(across, width * line.per_run, height, rows)


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
