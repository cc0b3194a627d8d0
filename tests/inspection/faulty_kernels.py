"""Correct kernels, each with the change that breaks it.

`faulty:` gives the code that takes a line's place, and `found` marks the lines that the findings
must then name. A barrier whose removal is not reported says why after `spare:`.
"""

import operator

import numpy as np
from numba import cuda, float32, int32

from nkcore import lang

N, BLOCK = 256, 64
POINT = np.dtype([("x", "f4"), ("y", "f4")], align=True)
CASES = {}


def usual():
    return np.zeros(N, "f4"), np.random.default_rng(0).random(N, "f4") + 1


def with_counter():
    return *usual(), np.zeros(N, "i4")


def bins():
    return np.zeros(8, "i4"), np.arange(N, dtype="i4") % 8


def matrices():
    return np.zeros((16, 16), "f4"), *np.random.default_rng(0).random((2, 16, 16), "f4")


def overlapping():
    whole = np.arange(N + 1, dtype="f4")
    return whole[1:], whole[:-1]


def case(kind, array, launch=(N // BLOCK, BLOCK), arguments=usual):
    def add(function):
        CASES[function.__name__] = function, kind, array, launch, arguments

    return add


# Shared memory


@case("race", "s")
def reverse(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[cuda.grid(1)]  # found
    cuda.syncthreads()  # faulty: pass
    out[cuda.grid(1)] = s[BLOCK - 1 - t]  # found


@case("race", "s")
def broadcast_from_the_thread_that_runs_first(out, x):
    s = cuda.shared.array(1, float32)
    if cuda.threadIdx.x == 0:
        s[0] = x[cuda.blockIdx.x]  # found
    cuda.syncthreads()  # faulty: pass
    out[cuda.grid(1)] = s[0]  # found


@case("race", "s")
def tree(out, x):
    s, t, half = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x, BLOCK // 2
    s[t] = x[cuda.grid(1)]
    cuda.syncthreads()
    while half:
        if t < half:
            s[t] += s[t + half]  # found
        cuda.syncthreads()  # faulty: pass
        half //= 2
    if t == 0:
        out[cuda.blockIdx.x] = s[0]


@case("race", "s")
def scan_in_place(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[cuda.grid(1)]
    for step in range(6):
        cuda.syncthreads()
        before = s[t - (1 << step)] if t >= 1 << step else float32(0)  # found
        cuda.syncthreads()  # faulty: pass
        s[t] += before  # found
    out[cuda.grid(1)] = s[t]


@case("race", "left", ((2, 2), (8, 8)), matrices)
def tile_is_replaced_too_early(c, a, b):
    left = cuda.shared.array((8, 8), float32)
    (column, row), x, y, total = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
    for start in range(0, 16, 8):
        left[y, x] = a[row, start + x]  # found
        cuda.syncthreads()
        for k in range(8):
            total += left[y, k] * b[start + k, column]  # found
        cuda.syncthreads()  # faulty: pass
    c[row, column] = total


@case("race", "tile", (1, (16, 16)), matrices)
def transpose(out, a, _):
    tile, (x, y) = cuda.shared.array((16, 17), float32), cuda.grid(2)
    tile[y, x] = a[y, x]  # found
    cuda.syncthreads()  # faulty: pass
    out[y, x] = tile[x, y]  # found


@case("race", "s", (2, (4, 4, 4)))
def block_of_three_axes(out, x):
    s, t = cuda.shared.array((4, 4, 4), float32), cuda.threadIdx
    s[t.z, t.y, t.x] = x[t.x]  # found
    cuda.syncthreads()  # faulty: pass
    out[BLOCK * cuda.blockIdx.x + 16 * t.z + 4 * t.y + t.x] = s[3 - t.z, t.y, t.x]  # found


@case("race", "own", arguments=bins)
def histogram_is_cleared_too_late(counts, x):
    own, t = cuda.shared.array(8, int32), cuda.threadIdx.x
    if t < 8:
        own[t] = 0  # found
    cuda.syncthreads()  # faulty: pass
    cuda.atomic.add(own, x[cuda.grid(1)], 1)  # found
    cuda.syncthreads()
    if t < 8:
        cuda.atomic.add(counts, t, own[t])


@case("race", "total")
def sum_without_an_atomic(out, x):
    total = cuda.shared.array(1, float32)
    if cuda.threadIdx.x == 0:
        total[0] = 0
    cuda.syncthreads()
    cuda.atomic.add(total, 0, x[cuda.grid(1)])  # found, faulty: total[0] += x[cuda.grid(1)]
    cuda.syncthreads()
    out[cuda.grid(1)] = total[0]


@case("race", "s")
def double_buffer_with_one_half(out, x):
    s, t, now = cuda.shared.array((2, BLOCK), float32), cuda.threadIdx.x, 0
    s[0, t] = x[cuda.grid(1)]
    for _ in range(4):
        cuda.syncthreads()
        later = 1 - now  # faulty: later = now
        s[later, t] = s[now, t] + s[now, (t + 1) % BLOCK]  # found
        now = later
    out[cuda.grid(1)] = s[now, t]


@case("race", "memory", (N // BLOCK, BLOCK, 0, 8 * BLOCK))
def views_of_dynamic_memory_overlap(out, x):
    memory, t = cuda.shared.array(0, float32), cuda.threadIdx.x
    first = memory[:BLOCK]
    second = memory[BLOCK:]  # faulty: second = memory[BLOCK - 1 :]
    first[t] = x[t]  # found
    second[t] = -x[t]  # found
    cuda.syncthreads()
    out[cuda.grid(1)] = first[BLOCK - 1 - t] + second[t]


@case("race", None, (N // BLOCK, BLOCK, 0, 4 * BLOCK))
def dynamic_memory_as_two_types(out, x):
    words, t = cuda.shared.array(0, int32), cuda.threadIdx.x
    octets = cuda.shared.array(0, np.uint8)
    words[t] = t  # found
    out[cuda.grid(1)] = octets[4 * t + 3]  # found, faulty: out[cuda.grid(1)] = octets[4 * t - 1]


@cuda.jit(device=True)
def swap_ends(s, value):
    s[cuda.threadIdx.x] = value  # found
    cuda.syncthreads()
    value = s[BLOCK - 1 - cuda.threadIdx.x]  # found
    cuda.syncthreads()  # faulty: pass
    return value


@case("race", "scratch")
def helper_is_called_twice(out, x):
    scratch = cuda.shared.array(BLOCK, float32)
    out[cuda.grid(1)] = swap_ends(scratch, swap_ends(scratch, x[cuda.grid(1)]) + 1)


@case("race", "s")
def slice_is_assigned(out, x):
    s, t = cuda.shared.array(2 * BLOCK + 1, float32), cuda.threadIdx.x
    s[2 * t : 2 * t + 2] = x[t]  # found, faulty: s[2 * t : 2 * t + 3] = x[t]
    out[cuda.grid(1)] = 0


@case("race", "s")
def counting_barrier(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[t]  # found
    count = cuda.syncthreads_count(t < 3)  # faulty: count = 3
    out[cuda.grid(1)] = s[count]  # found


# Warps


@case("race", "s", (8, 32))
def lanes_are_not_in_lockstep(out, x):
    s, t = cuda.shared.array(32, float32), cuda.threadIdx.x
    s[t] = x[cuda.grid(1)]
    cuda.syncwarp()
    for half in (16, 8, 4, 2, 1):
        if t < half:
            s[t] += s[t + half]  # found
        cuda.syncwarp()  # faulty: pass
    if t == 0:
        out[cuda.blockIdx.x] = s[0]


@case("race", "s")
def syncwarp_between_warps(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[t]  # found
    cuda.syncthreads()  # faulty: cuda.syncwarp()
    out[cuda.grid(1)] = s[t ^ 32]  # found


@case("race", "s")
def mask_leaves_the_partner_out(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[t]  # found
    cuda.syncwarp(0xFFFF << (t & 16))  # faulty: cuda.syncwarp(0xFF << (t & 24))
    out[cuda.grid(1)] = s[t ^ 8]  # found


@case("race", "s")
def order_passes_through_two_masks(out, x):
    s, t = cuda.shared.array(1, float32), cuda.threadIdx.x
    if t == 0:
        s[0] = x[0]  # found
    if t < 2:
        cuda.syncwarp(3)  # faulty: pass
    if 1 <= t < 3:
        cuda.syncwarp(6)
    if t == 2:
        out[cuda.blockIdx.x] = s[0]  # found


@case("race", "s")
def shuffle_orders_nothing(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[t]  # found
    other = cuda.shfl_xor_sync(0xFFFFFFFF, t, 1)
    cuda.syncwarp()  # faulty: pass
    out[cuda.grid(1)] = s[other]  # found


@case("race", "s")
def vote_orders_nothing(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[t]  # found
    cuda.syncwarp()  # faulty: cuda.ballot_sync(0xFFFFFFFF, t > 0)
    out[cuda.grid(1)] = s[t & 32]  # found


@case("race", "s")
def warp_reduction_orders_nothing(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    s[t] = x[t]  # found
    total = lang.warp_reduce(x[t], operator.add)
    cuda.syncwarp()  # faulty: pass
    out[cuda.grid(1)] = total + s[t & 32]  # found


# Global memory


@case("race", "counts", arguments=bins)
def histogram(counts, x):
    cuda.atomic.add(counts, x[cuda.grid(1)], 1)  # found, faulty: counts[x[cuda.grid(1)]] += 1


@case("race", "out")
def each_block_adds_its_sum(out, x):
    total = lang.block_reduce(x[cuda.grid(1)], operator.add)
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(out, 0, total)  # found, faulty: out[0] += total


@case("race", "out")
def largest_by_a_test_and_a_store(out, x):
    value = x[cuda.grid(1)]
    cuda.atomic.max(out, 0, value)  # found, faulty: out[0] = max(out[0], value)


@case("race", "out")
def block_index_is_forgotten(out, x):
    i = cuda.grid(1)
    out[i] = x[i]  # found, faulty: out[cuda.threadIdx.x] = x[i]


@case("race", "out")
def stride_of_one_block(out, x):
    step = cuda.gridsize(1)  # faulty: step = cuda.blockDim.x
    for i in range(cuda.grid(1), out.size, step):
        out[i] += x[i]  # found


@case("race", "x")
def stencil_in_place(out, x):
    i = cuda.grid(1)
    out[i] = x[i] + x[i - 1]  # found, faulty: x[i] = x[i] + x[i - 1]


@case("race", "out")
def barrier_does_not_reach_other_blocks(out, x):
    grid, i = cuda.cg.this_grid(), cuda.grid(1)
    out[i] = x[i]  # found
    grid.sync()  # faulty: cuda.syncthreads()
    x[i] = out[N - 1 - i]  # found


@case("race", "x")
def steps_with_one_grid_barrier(out, x):
    grid, i = cuda.cg.this_grid(), cuda.grid(1)
    for _ in range(3):
        out[i] = x[N - 1 - i]  # found
        grid.sync()
        x[i] = out[i] + 1  # found
        grid.sync()  # faulty: pass


@case("race", "out", (1, N))
def global_memory_within_a_block(out, x):
    t = cuda.threadIdx.x
    out[t] = x[t]  # found
    cuda.syncthreads()  # faulty: pass
    x[t] = out[t // 2]  # found


@case("race", None, (1, N), overlapping)
def arguments_overlap(out, x):
    value = x[cuda.grid(1)]  # found
    cuda.syncthreads()  # faulty: pass
    out[cuda.grid(1)] = 2 * value  # found


@case("race", "out", (1, (16, 16)), matrices)
def view_of_a_column(out, a, _):
    x, y = cuda.grid(2)
    out[y][x] = a[y, x]  # found
    cuda.syncthreads()  # faulty: pass
    a[y, x] = out[:, y][x]  # found


@case("race", "points", (1, BLOCK), lambda: (np.zeros(BLOCK, POINT),))
def fields_of_a_record(points):
    t = cuda.threadIdx.x
    points[t].x = t + 1  # found
    points[t - 1].y = -t  # found, faulty: points[t - 1].x = -t


@case("race", "out")
def single_bytes_of_a_word(out, x):
    i = cuda.grid(1)
    out.view(np.uint8)[i] = i + 1  # found, faulty: out.view(np.uint8)[i // 2] = i + 1


@case("race", "out", (1, BLOCK))
def wide_stores_overlap(out, x):
    t = cuda.threadIdx.x
    values = lang.load(x, 4 * t, 4)
    lang.store(out, 4 * t, values)  # found, faulty: lang.store(out, 2 * t, values)


@case("race", "pair[1]", arguments=lambda: (usual(),))
def array_in_a_tuple(pair):
    i = cuda.grid(1)
    pair[1][i] = pair[0][i] + i  # found, faulty: pair[1][i // 2] = pair[0][i] + i


@case("race", "count", arguments=with_counter)
def atomic_beside_a_plain_read(out, x, count):
    slot = cuda.atomic.add(count, 0, 1)  # found
    x[cuda.grid(1)] = slot  # found, faulty: x[cuda.grid(1)] = count[0]


@case("race", "count", arguments=with_counter)
def atomics_of_two_widths(out, x, count):
    wide = count.view(np.int64)
    cuda.atomic.add(count, 1, 1)  # found
    cuda.atomic.add(wide, 1, 1)  # found, faulty: cuda.atomic.add(wide, 0, 1)


# Fences


@case("race", "out", arguments=with_counter)
def last_block_without_a_release(out, x, count):
    total = lang.block_reduce(x[cuda.grid(1)], operator.add)
    if cuda.threadIdx.x == 0:
        out[cuda.blockIdx.x] = total  # found
        cuda.threadfence()  # faulty: pass
        if cuda.atomic.add(count, 0, 1) == cuda.gridDim.x - 1:
            cuda.threadfence()
            out[N - 1] = out[: cuda.gridDim.x].sum()  # found


@case("race", "out", arguments=with_counter)
def last_block_without_an_acquire(out, x, count):
    is_last, t = cuda.shared.array(1, int32), cuda.threadIdx.x
    out[cuda.grid(1)] = x[t]  # found
    cuda.syncthreads()
    if t == 0:
        cuda.threadfence()
        is_last[0] = cuda.atomic.add(count, 0, 1) == cuda.gridDim.x - 1
        cuda.threadfence()  # faulty: pass
    cuda.syncthreads()
    if is_last[0]:
        count[1 + t] = out[t]  # found


@case("race", "out", arguments=with_counter)
def lock_without_a_release(out, x, lock):
    while cuda.atomic.cas(lock, 0, 0, 1):
        pass
    cuda.threadfence()
    out[0] += x[cuda.grid(1)]  # found
    cuda.threadfence()  # faulty: pass
    cuda.atomic.exch(lock, 0, 0)


@case("race", "out", arguments=with_counter)
def lock_with_the_fence_of_a_block(out, x, lock):
    if cuda.threadIdx.x < 2:
        while cuda.atomic.cas(lock, 0, 0, 1):
            pass
        cuda.threadfence()  # faulty: cuda.threadfence_block()
        out[0] += x[cuda.grid(1)]  # found
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)


@case("race", "out", arguments=with_counter)
def chain_of_blocks(out, x, ready):
    b = cuda.blockIdx.x
    if cuda.threadIdx.x == 0:
        while b and not cuda.atomic.add(ready, b - 1, 0):
            pass
        cuda.threadfence()
        out[b] = x[b] + (out[b - 1] if b else 0)  # found
        cuda.threadfence()  # faulty: pass
        cuda.atomic.exch(ready, b, 1)


@case("race", "flag", (1, BLOCK), with_counter)
def plain_flag(out, x, flag):
    if cuda.threadIdx.x == 32:
        cuda.atomic.exch(flag, 0, 1)  # found
    elif cuda.threadIdx.x == 0:
        while not cuda.atomic.add(flag, 0, 0):  # found, faulty: while not flag[0]:
            pass


# Memory that was never written


@case("uninitialized", "s")
def tail_is_not_filled(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    if t < 50:
        s[t] = x[t]
    else:
        s[t] = 0  # faulty: pass
    cuda.syncthreads()
    out[cuda.grid(1)] = s[BLOCK - 1 - t]  # found


@case("uninitialized", "s")
def only_the_first_block_fills_it(out, x):
    s, t = cuda.shared.array(BLOCK, float32), cuda.threadIdx.x
    if cuda.blockIdx.x >= 0:  # faulty: if cuda.blockIdx.x == 0:
        s[t] = x[t]
    out[cuda.grid(1)] = s[t]  # found


@case("uninitialized", "total")
def atomic_on_what_was_not_cleared(out, x):
    total = cuda.shared.array(1, float32)
    if cuda.threadIdx.x == 0:
        total[0] = 0  # faulty: pass
    cuda.syncthreads()
    cuda.atomic.add(total, 0, x[cuda.grid(1)])  # found


@case("uninitialized", "sums")
def local_accumulator(out, x):
    sums = cuda.local.array(4, float32)
    sums[:] = 0  # faulty: sums[:3] = 0
    for k in range(8):
        sums[k % 4] += x[k]  # found
    out[cuda.grid(1)] = sums[0]


# Bounds, asserts and barriers


@case("bounds", "x", (5, BLOCK))
def guard_is_one_too_wide(out, x):
    i = cuda.grid(1)
    if i < x.size:  # faulty: if i <= x.size:
        out[i % N] = x[i]  # found


@case("bounds", "s")
def halo_is_too_short(out, x):
    s, t = cuda.shared.array(BLOCK + 1, float32), cuda.threadIdx.x
    s[t + 1] = x[t]  # found, faulty: s[t + 2] = x[t]


@case("bounds", "x", (1, BLOCK))
def wide_load_past_the_end(out, x):
    t = cuda.threadIdx.x
    out[t] = lang.load(x, 4 * t, 4)[0]  # found, faulty: out[t] = lang.load(x, 4 * t + 1, 4)[0]


@case("assert", None)
def assertion(out, x):
    assert x[cuda.grid(1)] >= 1  # found, faulty: assert x[cuda.grid(1)] >= 1.5


@case("barrier", None)
def barrier_in_each_branch(out, x):
    if cuda.blockIdx.x < 2:  # faulty: if cuda.threadIdx.x < 2:
        cuda.syncthreads()  # found, spare: nothing is shared
    else:
        cuda.syncthreads()  # found, spare: nothing is shared


@case("barrier", None)
def barrier_that_some_go_round(out, x):
    if cuda.blockIdx.x < 2:  # faulty: if cuda.threadIdx.x < 16:
        cuda.syncthreads()  # found, spare: nothing is shared
    out[cuda.grid(1)] = 1  # found
