"""The kernels that `tests/nsight.py` compares with Nsight Compute.

A case that `may_differ` says what the compiler does to its accesses. In the others, the machine
code for sm_90 runs one instruction for each access that the source makes.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32, float64, int32, uint8

from nkcore import lang

N, BLOCK, SIDE = 2048, 256, 48
LARGE = 128 * 128  # From here on, a kernel is compiled for its arrays' layouts.
PARTICLE = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4"), ("mass", "f4")], align=True)
TILES = (SIDE // 16,) * 2, (16, 16)


class Case(NamedTuple):
    function: Callable[..., None]
    launch: tuple[Any, ...]
    arguments: tuple[np.ndarray, ...]
    may_differ: str


CASES = {}


def case(*arguments, launch=(N // BLOCK, BLOCK), may_differ=""):
    def add(function):
        CASES[function.__name__] = Case(function, launch, arguments, may_differ)

    return add


def ones(shape=N, dtype="f4"):
    return np.ones(shape, dtype)


def below(limit):
    return np.random.default_rng(limit).integers(0, limit, N, "i4")


def square(side=SIDE):
    return ones((side, side))


# Global memory


@case(ones(N - 77), ones(N - 77))
def ragged_axpy(y, x):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += 2 * x[i]


@case(ones(LARGE), ones(LARGE + 3), launch=(LARGE // BLOCK, BLOCK))
def stencil(out, x):
    i = cuda.grid(1)
    out[i] = x[i] + x[i + 1] + x[i + 3]


@case(ones(dtype="u1"), ones(3 * N, "u1"))
def every_third_byte(out, x):
    out[cuda.grid(1)] = x[3 * cuda.grid(1)]


@case(ones(dtype="i2"), ones(dtype="f8"))
def reversed_doubles(out, x):
    out[cuda.grid(1)] = x[N - 1 - cuda.grid(1)]


@case(ones(), ones())
def one_value_for_a_block(out, x):
    out[cuda.grid(1)] = x[cuda.blockIdx.x]


@case(ones(), ones(LARGE), below(LARGE))
def gather(out, x, where):
    out[cuda.grid(1)] = x[where[cuda.grid(1)]]


@case(ones(), below(300))
def scatter(out, where):
    out[where[cuda.grid(1)]] = 2


@case(square(128), square(128), launch=((4, 16), (32, 8)))
def naive_transpose(out, x):
    column, row = cuda.grid(2)
    out[column, row] = x[row, column]


@case(ones((6, 10, 14)), launch=(2, (7, 5, 3)))
def odd_blocks(out):
    x, y, z = cuda.grid(3)
    out[z, y, x] = 2


@case(ones(), np.zeros(N, PARTICLE))
def field_of_records(out, particles):
    out[cuda.grid(1)] = particles[cuda.grid(1)].mass


@case(ones(4 * N), ones(4 * N))
def wide_copy(out, x):
    lang.store(out, 4 * cuda.grid(1), lang.load(x, 4 * cuda.grid(1), 4))


@case(ones(), ones(), below(3))
def some_lanes(out, x, keys):
    i = cuda.grid(1)
    if keys[i] == 0:
        out[i] = x[i]


@case(ones(5 * N), ones(5 * N))
def grid_stride(out, x):
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        out[i] = x[i]


@case(ones(2 * N))
def atomics_apart(out):
    cuda.atomic.add(out, 2 * cuda.grid(1), float32(1))


# Shared memory


@case(square(128), square(128), launch=((4, 4), (32, 32)))
def tile_with_conflicts(out, x):
    tile, t, (column, row) = cuda.shared.array((32, 32), float32), cuda.threadIdx, cuda.grid(2)
    tile[t.y, t.x] = x[row, column]
    cuda.syncthreads()
    out[row, column] = tile[t.x, t.y]


@case(square(), square(), launch=TILES)
def padded_tile(out, x):
    tile, t, (column, row) = cuda.shared.array((16, 17), float32), cuda.threadIdx, cuda.grid(2)
    tile[t.y, t.x] = x[row, column]
    cuda.syncthreads()
    out[row, column] = tile[t.x, t.y]


@case(ones(), ones())
def interleaved_tree(out, x):
    s, t, apart = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x, 1
    s[t] = x[cuda.grid(1)]
    while apart < cuda.blockDim.x:
        cuda.syncthreads()
        at = 2 * apart * t
        if at < BLOCK:
            s[at] += s[at + apart]
        apart *= 2
    cuda.syncthreads()
    out[cuda.grid(1)] = s[0]


@case(ones(), below(BLOCK), launch=(N // BLOCK, BLOCK, 0, 4 * BLOCK))
def table_in_dynamic_memory(out, keys):
    table, t = cuda.shared.array(0, int32), cuda.threadIdx.x
    table[t] = t
    cuda.syncthreads()
    out[cuda.grid(1)] = table[keys[cuda.grid(1)]]


@case(ones())
def shared_bytes(out):
    s, t = cuda.shared.array(8 * BLOCK, uint8), cuda.threadIdx.x
    s[t] = t
    cuda.syncthreads()
    out[cuda.grid(1)] = s[8 * t % BLOCK]


@case(ones(dtype="f8"))
def shared_doubles(out):
    s, t = cuda.shared.array(BLOCK, float64), cuda.threadIdx.x
    s[t] = t
    cuda.syncthreads()
    out[cuda.grid(1)] = s[2 * t % BLOCK]


@case(ones(dtype="f8"))
def doubles_read_in_pairs(out):
    s, t = cuda.shared.array(BLOCK, float64), cuda.threadIdx.x
    s[t] = t
    cuda.syncthreads()
    out[cuda.grid(1)] = s[t // 2]


@case(ones(), ones())
def block_sum(out, x):
    out[cuda.grid(1)] = lang.block_reduce(x[cuda.grid(1)], operator.add)


# The compiler merges accesses


@case(square(), square(), square(), launch=TILES, may_differ="reads a row of a tile in vectors")
def tiled_matmul(c, a, b):
    left, right = cuda.shared.array((16, 16), float32), cuda.shared.array((16, 16), float32)
    (column, row), x, y, total = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
    for start in range(0, SIDE, 16):
        left[y, x], right[y, x] = a[row, start + x], b[start + y, column]
        cuda.syncthreads()
        for k in range(16):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    c[row, column] = total


@case(ones(), ones(), may_differ="reads an element once")
def square_of(out, x):
    i = cuda.grid(1)
    out[i] = x[i] * x[i]


@case(ones(), ones((N, 8)), may_differ="reads a row in vectors, and keeps the sum in a register")
def row_sums(out, x):
    i = cuda.grid(1)
    for k in range(8):
        out[i] += x[i, k]


@case(ones(64, "i4"), below(64), may_differ="counts equal keys in one step")
def histogram(counts, keys):
    own, t = cuda.shared.array(64, int32), cuda.threadIdx.x
    if t < 64:
        own[t] = 0
    cuda.syncthreads()
    cuda.atomic.add(own, keys[cuda.grid(1)], 1)
    cuda.syncthreads()
    if t < 64:
        cuda.atomic.add(counts, t, own[t])
