"""Launch sizes. The CPU device has a GPU's limits, so that code carries over."""

import math
from collections.abc import Sequence
from typing import Any

from nkcore._backends import GEOMETRY
from nkcore._base import as_int

_GRID_LIMITS = ((1 << 31) - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 64)
MAX_THREADS = 1024


def _dimensions(size: Any, what: str, limits: tuple[int, int, int]) -> tuple[int, ...]:
    parts = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    if not 1 <= len(parts) <= 3:
        raise ValueError(f"the {what} has one to three dimensions, not {size!r}")
    sizes = (*(as_int(part, f"the {what} size") for part in parts), 1, 1)[:3]
    if not all(1 <= extent <= limit for extent, limit in zip(sizes, limits, strict=True)):
        raise ValueError(f"the {what} size {size} must be from 1 to {limits} along x, y and z")
    return sizes


def pack(grid: Any, block: Any, sharedmem: Any) -> tuple[bytes, int, int]:
    """The packed sizes, the threads in a block, and the bytes of dynamic shared memory."""
    sizes = _dimensions(grid, "grid", _GRID_LIMITS) + _dimensions(block, "block", _BLOCK_LIMITS)
    threads, shared = math.prod(sizes[3:]), as_int(sharedmem, "sharedmem")
    if threads > MAX_THREADS:
        raise ValueError(f"a block has at most {MAX_THREADS} threads, and {block} has {threads}")
    if not 0 <= shared < 1 << 31:
        raise ValueError(f"sharedmem must be a number of bytes that a block can have, not {shared}")
    return GEOMETRY.pack(*sizes, shared), threads, shared


def covering(extents: Sequence[Any], block: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A grid and a block. Given only a count of threads, warps lie along the last axis."""
    sizes = [as_int(extent, "an extent") for extent in extents]
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"forall needs one to three extents of zero or more, not {extents}")
    if isinstance(block, (tuple, list)):
        if len(block) != len(sizes):
            raise ValueError(f"forall needs a block with as many axes as {extents}, not {block}")
        sides = list(_dimensions(block, "block", _BLOCK_LIMITS)[: len(sizes)])
    else:
        (left, _, _), sides = _dimensions(block, "block", _BLOCK_LIMITS), []
        for size, limit in reversed(list(zip(sizes, _BLOCK_LIMITS, strict=False))):
            sides.insert(0, min(left, limit, 1 << max(size - 1, 0).bit_length()))
            left //= sides[0]
    grid = tuple(-(-size // side) for size, side in zip(sizes, sides, strict=True))
    if any(blocks > most for blocks, most in zip(grid, _GRID_LIMITS, strict=False)):
        raise ValueError(
            f"forall({extents}) needs a grid of {grid} blocks, past the limits {_GRID_LIMITS}; put "
            "the longest axis first, or launch over the total and work out the indices"
        )
    return grid, tuple(sides)
