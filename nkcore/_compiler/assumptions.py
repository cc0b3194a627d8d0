"""What a kernel may be compiled to take for granted about a launch's arrays and integers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nkcore._compiler.signature import ArgType, ArrayType, ScalarType, leaves

ALIGNMENT = 16  # of the widest load
SIZE_BITS = 31
INTEGER_BITS = 30  # LLVM can then tell that `thread * n + n` does not overflow.
BLOCK_BITS = 20  # With 1,024 threads to a block, a thread's index then fits in 32 bits.
_SMALL_EXTENT = 16
_ALLOCATED = 256  # Every allocator aligns to this.

Known = tuple[int | None, ...]


class Placement(NamedTuple):
    """An array of one launch. Its bytes lie from `low` up to `high`."""

    size: int
    address: int
    low: int
    high: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Assumptions:
    """The first three have an item for each array, those inside tuples too."""

    shapes: tuple[Known, ...]
    strides: tuple[Known, ...]
    aligned: tuple[bool, ...]
    overlapping: tuple[tuple[int, int], ...]  # The only pairs that may.
    is_short: bool  # Every size and extent fits in SIZE_BITS, and `gridDim.x` in BLOCK_BITS.
    sizelike: tuple[int, ...]  # The integers, by number, that lie from 0 up to 2 ** INTEGER_BITS.

    @classmethod
    def exact(
        cls, places: Sequence[Placement], blocks: int, integers: Sequence[int]
    ) -> Assumptions:
        pairs = itertools.combinations(enumerate(places), 2)
        longest = max(n for place in places for n in (place.size, *place.shape))
        return cls(
            tuple(place.shape for place in places),
            tuple(place.strides for place in places),
            tuple(not place.address % ALIGNMENT for place in places),
            tuple((i, j) for (i, a), (j, b) in pairs if a.low < b.high and b.low < a.high),
            not (longest >> SIZE_BITS or (blocks - 1) >> BLOCK_BITS),
            tuple(i for i, value in enumerate(integers) if 0 <= value < 1 << INTEGER_BITS),
        )

    def likely_to_last(self, kinds: Sequence[ArrayType]) -> Assumptions:
        """Small extents, such as a filter's or a point's, and the dense axis of a strided view."""
        shapes = (_where(shape, range(_SMALL_EXTENT + 1)) for shape in self.shapes)
        strides = (
            _where(steps, [kind.dtype.itemsize] * (kind.order == "A"))
            for steps, kind in zip(self.strides, kinds, strict=True)
        )
        return replace(self, shapes=tuple(shapes), strides=tuple(strides))

    def without_luck(self, places: Sequence[Placement]) -> Assumptions:
        """Consecutive slices are aligned only now and then, unless the rows' length sees to it."""
        lasting = (
            not one.address % _ALLOCATED or (len(one.shape) > 1 and not one.strides[0] % ALIGNMENT)
            for one in places
        )
        return replace(self, aligned=tuple(map(min, self.aligned, lasting)))

    def shared_with(self, other: Assumptions) -> Assumptions:
        return Assumptions(
            tuple(map(_common, self.shapes, other.shapes)),
            tuple(map(_common, self.strides, other.strides)),
            tuple(map(min, self.aligned, other.aligned)),
            tuple(sorted({*self.overlapping, *other.overlapping})),
            self.is_short and other.is_short,
            # All or none, so that seeds and offsets cost one compilation between them.
            self.sizelike if set(self.sizelike) <= set(other.sizelike) else (),
        )

    def widest(self) -> Assumptions:
        """For the last code to be compiled, which any shapes and integers should fit."""
        unknown = tuple((None,) * len(shape) for shape in self.shapes)
        aligned = (False,) * len(unknown)
        return replace(self, shapes=unknown, strides=unknown, aligned=aligned, sizelike=())

    def apart(self, written: Sequence[bool]) -> tuple[int, ...]:
        """The arrays that share no written byte with another."""
        shared = {i for pair in self.overlapping if any(written[i] for i in pair) for i in pair}
        return tuple(i for i in range(len(written)) if i not in shared)


def _where(values: Known, wanted: Sequence[int]) -> Known:
    return tuple(value if value in wanted else None for value in values)


def _common(ours: Known, theirs: Known) -> Known:
    return tuple(a if a == b else None for a, b in zip(ours, theirs, strict=True))


def arrays_in(signature: Sequence[ArgType]) -> Iterator[tuple[int, ArrayType]]:
    """Each with the position of its parameter."""
    for position, kind in enumerate(signature):
        yield from ((position, leaf) for leaf in leaves([kind]) if isinstance(leaf, ArrayType))


def is_integer(kind: ArgType) -> bool:
    """Whether `Assumptions.sizelike` numbers it: an int32 or an int64."""
    return isinstance(kind, ScalarType) and kind.dtype.kind == "i" and kind.dtype.itemsize >= 4


def count_integers(signature: Sequence[ArgType]) -> int:
    return sum(map(is_integer, leaves(signature)))


def written_arrays(signature: Sequence[ArgType], parameters: Sequence[int]) -> list[bool]:
    return [position in parameters for position, _ in arrays_in(signature)]
