"""What `nkcore.lang` runs. Its docstrings are there.

Every shuffle names the whole warp: lanes that a block lacks count as having left, and what is read
from one is never used. Only barriers order shared memory.
"""

from typing import Any

import numpy as np
from numba import cuda

from nkcore.kernels.lang_memory import load, store
from nkcore.kernels.lang_values import (
    cast_like,
    from_words,
    prepared,
    shuffled,
    to_words,
    word_count,
)
from nkcore.kernels.walk import device_function

__all__ = ["block_reduce", "block_scan", "load", "store", "warp_reduce", "warp_scan"]

WARP, STEPS = 32, 5


@device_function
def warp_reduce(value: Any, op: Any) -> Any:
    own, combine = prepared(value, op)
    _, lane, lanes, _ = _place()
    return shuffled(cuda.shfl_sync, _reduce(own, combine, np.int32(lanes - lane)), 0)


@device_function
def warp_scan(value: Any, op: Any) -> Any:
    own, combine = prepared(value, op)
    return _scan(own, combine, _place()[1])


# Both of these write one array before their first barrier and another before their second, and
# read each right after that barrier. So a barrier also lies between a read and the next call's
# write.


@device_function
def block_reduce(value: Any, op: Any) -> Any:
    own, combine = prepared(value, op)
    warp, lane, lanes, warps = _place()
    of_warps = cuda.shared.array((WARP, word_count(own)), np.int32)
    of_block = cuda.shared.array((1, word_count(own)), np.int32)

    total = _reduce(own, combine, np.int32(lanes - lane))
    if lane == 0:
        _put(of_warps, warp, total)
    cuda.syncthreads()
    if warp == 0:
        if lane < warps:
            total = _get(of_warps, lane, own)
        total = _reduce(total, combine, np.int32(warps - lane))
        if lane == 0:
            _put(of_block, warp, total)
    cuda.syncthreads()
    return _get(of_block, np.int32(0), own)


@device_function
def block_scan(value: Any, op: Any) -> Any:
    own, combine = prepared(value, op)
    warp, lane, lanes, warps = _place()
    of_warps = cuda.shared.array((WARP, word_count(own)), np.int32)
    up_to_warps = cuda.shared.array((WARP, word_count(own)), np.int32)

    result = _scan(own, combine, lane)
    if lane == lanes - 1:
        _put(of_warps, warp, result)
    cuda.syncthreads()
    if warp == 0:
        is_used = lane < warps
        total = _get(of_warps, lane, own) if is_used else own
        total = _scan(total, combine, np.int32(lane if is_used else 0))
        _put(up_to_warps, lane, total)
    cuda.syncthreads()
    if warp > 0:
        result = cast_like(combine(_get(up_to_warps, np.int32(warp - 1), own), result), own)
    return result


@device_function
def _place() -> Any:
    """This thread's warp and lane, how many lanes that warp has, and how many warps the block."""
    at, size = cuda.threadIdx, cuda.blockDim
    thread = np.uint32(at.x + size.x * (at.y + size.y * at.z))
    threads = np.uint32(size.x * size.y * size.z)
    warp, lane = np.int32(thread >> STEPS), np.int32(thread & (WARP - 1))
    lanes = min(np.int32(threads - warp * WARP), np.int32(WARP))
    return warp, lane, lanes, np.int32((threads + WARP - 1) >> STEPS)


@device_function
def _reduce(value: Any, combine: Any, lanes_left: Any) -> Any:
    """Over this lane and those above, `lanes_left` in all. Neighbours meet first, to keep order."""
    for step in range(STEPS):
        above = shuffled(cuda.shfl_down_sync, value, 1 << step)
        if 1 << step < lanes_left:
            value = cast_like(combine(value, above), above)
    return value


@device_function
def _scan(value: Any, combine: Any, lanes_below: Any) -> Any:
    for step in range(STEPS):
        below = shuffled(cuda.shfl_up_sync, value, 1 << step)
        if 1 << step <= lanes_below:
            value = cast_like(combine(below, value), below)
    return value


@device_function
def _put(rows: Any, row: Any, value: Any) -> None:
    words = to_words(value)
    for at in range(len(words)):
        rows[row, at] = words[at]


@device_function
def _get(rows: Any, row: Any, like: Any) -> Any:
    words = cuda.local.array(word_count(like), np.int32)
    for at in range(len(words)):
        words[at] = rows[row, at]
    return from_words(words, like)
