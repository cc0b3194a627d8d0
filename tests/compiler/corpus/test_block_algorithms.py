"""Kernels that use shared memory and barriers, each against NumPy."""

import math

import numpy as np
import pytest
from numba import cuda, float32, float64, int32, int64

import nkcore as nk

TILE = 16
BLOCK = 128


@pytest.fixture
def rng():
    return np.random.default_rng(6)


def test_tiled_matmul_with_ragged_edges(rng):
    @nk.kernel
    def matmul(c, a, b):
        left = cuda.shared.array((TILE, TILE), float32)
        right = cuda.shared.array(shape=(TILE, TILE), dtype=float32)
        column, row = cuda.grid(2)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        total = float32(0)
        for start in range(0, a.shape[1], TILE):
            left[y, x] = right[y, x] = 0
            if row < a.shape[0] and start + x < a.shape[1]:
                left[y, x] = a[row, start + x]
            if column < b.shape[1] and start + y < b.shape[0]:
                right[y, x] = b[start + y, column]
            cuda.syncthreads()
            for k in range(TILE):
                total += left[y, k] * right[k, x]
            cuda.syncthreads()
        if row < c.shape[0] and column < c.shape[1]:
            c[row, column] = total

    a, b, c = rng.random((50, 70), "f4"), rng.random((70, 37), "f4"), nk.empty((50, 37), "f4")
    matmul[(3, 4), (TILE, TILE)](c, a, b)
    nk.testing.assert_close(c, a @ b, rtol=1e-5, atol=0)
    assert matmul.compile(c, a, b).shared_bytes == 2 * TILE * TILE * 4


def test_transpose_through_a_padded_tile(rng):
    padded = 33

    @nk.kernel
    def transpose(out, a):
        tile = cuda.shared.array((32, padded), np.int32)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        left, top = 32 * cuda.blockIdx.x, 32 * cuda.blockIdx.y
        for row in range(y, 32, cuda.blockDim.y):
            tile[row, x] = a[top + row, left + x]
        cuda.syncthreads()
        for row in range(y, 32, cuda.blockDim.y):
            out[left + row, top + x] = tile[x, row]

    a, out = rng.integers(0, 999, (64, 96), "i4"), nk.empty((96, 64), "i4")
    transpose[(3, 2), (32, 8)](out, a)
    nk.testing.assert_equal(out, a.T)


@cuda.jit(device=True)
def block_sum(scratch, value):
    t = cuda.threadIdx.x
    scratch[t] = value
    cuda.syncthreads()
    half = cuda.blockDim.x // 2
    while half > 0:
        if t < half:
            scratch[t] += scratch[t + half]
        cuda.syncthreads()
        half //= 2
    total = scratch[0]
    cuda.syncthreads()
    return total


def test_dot_product_by_a_grid_stride_loop_and_a_tree(rng):
    @nk.kernel
    def dot(out, a, b):
        partial = 0
        for i in range(cuda.grid(1), a.size, cuda.gridsize(1)):
            partial += a[i] * b[i]
        total = block_sum(cuda.shared.array(0, int64), partial)
        if cuda.threadIdx.x == 0:
            cuda.atomic.add(out, 0, total)

    for size, threads in ((10_001, 256), (5, 1024), (77, 1)):
        (a, b), out = rng.integers(-99, 99, (2, size)), nk.zeros(1, "i8")
        dot[7, threads, 0, 8 * threads](out, a, b)
        assert out.item() == a @ b


def test_the_last_block_to_finish_adds_up_the_others(rng):
    @nk.kernel
    def total(out, partials, finished, x):
        scratch = cuda.shared.array(BLOCK, int64)
        is_last = cuda.shared.array(1, np.bool_)
        t = cuda.threadIdx.x
        mine = block_sum(scratch, x[cuda.grid(1)])
        if t == 0:
            partials[cuda.blockIdx.x] = mine
            cuda.threadfence()
            is_last[0] = cuda.atomic.inc(finished, 0, cuda.gridDim.x) == cuda.gridDim.x - 1
            cuda.threadfence()
        cuda.syncthreads()
        if is_last[0]:
            out[0] = block_sum(scratch, partials[t] if t < partials.size else 0)

    x, out = rng.integers(0, 999, 40 * BLOCK), nk.zeros(1, "i8")
    total[40, BLOCK](out, nk.empty(40, "i8"), nk.zeros(1, "u4"), x)
    assert out.item() == x.sum()


def test_layer_norm(rng):
    @nk.kernel(fastmath=True)
    def normalise(x):
        scratch = cuda.shared.array(BLOCK, float64)
        row, t = x[cuda.blockIdx.x], cuda.threadIdx.x
        centred = row[t] - block_sum(scratch, row[t]) / BLOCK
        row[t] = centred / math.sqrt(block_sum(scratch, centred**2) / BLOCK)

    x = rng.random((5, BLOCK))
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    normalise[5, BLOCK](x)
    np.testing.assert_allclose(x, expected, atol=1e-9)


def test_scan_with_two_buffers_that_swap(rng):
    @nk.kernel
    def scan(x):
        source, target = cuda.shared.array(BLOCK, int32), cuda.shared.array(BLOCK, int32)
        t, distance = cuda.threadIdx.x, 1
        source[t] = x[cuda.blockIdx.x, t]
        while distance < BLOCK:
            cuda.syncthreads()
            target[t] = source[t] + (source[t - distance] if t >= distance else 0)
            source, target = target, source
            distance *= 2
        x[cuda.blockIdx.x, t] = source[t]

    x = rng.integers(0, 99, (3, BLOCK), "i4")
    expected = x.cumsum(1)
    scan[3, BLOCK](x)
    np.testing.assert_array_equal(x, expected)


def test_work_efficient_scan(rng):
    @nk.kernel
    def scan(out, x):
        tree = cuda.shared.array(0, int32)
        t, n, step = cuda.threadIdx.x, x.size, 1
        tree[2 * t], tree[2 * t + 1] = x[2 * t], x[2 * t + 1]
        while step < n:
            cuda.syncthreads()
            right = 2 * step * (t + 1) - 1
            if right < n:
                tree[right] += tree[right - step]
            step <<= 1
        if t == 0:
            tree[n - 1] = 0
        while step > 1:
            step >>= 1
            cuda.syncthreads()
            right = 2 * step * (t + 1) - 1
            if right < n:
                tree[right - step], tree[right] = tree[right], tree[right] + tree[right - step]
        cuda.syncthreads()
        out[2 * t], out[2 * t + 1] = tree[2 * t], tree[2 * t + 1]

    x, out = rng.integers(0, 99, 512, "i4"), nk.empty(512, "i4")
    scan[1, 256, 0, x.nbytes](out, x)
    nk.testing.assert_equal(out, x.cumsum() - x)


def test_histogram_with_a_copy_for_each_block(rng):
    @nk.kernel
    def histogram(counts, data):
        own = cuda.shared.array(256, np.uint32)
        for value in range(cuda.threadIdx.x, 256, cuda.blockDim.x):
            own[value] = 0
        cuda.syncthreads()
        i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        while i < len(data):
            cuda.atomic.add(own, data[i], 1)
            i += cuda.blockDim.x * cuda.gridDim.x
        cuda.syncthreads()
        for value in range(cuda.threadIdx.x, 256, cuda.blockDim.x):
            cuda.atomic.add(counts, value, own[value])

    data, counts = rng.integers(0, 256, 50_001, "u1"), nk.zeros(256, "u4")
    histogram[9, 96](counts, data)
    nk.testing.assert_equal(counts, np.bincount(data))


def test_convolution_with_a_halo_and_constant_weights(rng):
    weights = rng.random((3, 3))

    @nk.kernel
    def convolve(out, image):
        taps = cuda.const.array_like(weights)
        tile = cuda.shared.array((10, 10), float64)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        row, column = 8 * cuda.blockIdx.y + y, 8 * cuda.blockIdx.x + x
        tile[y, x] = image[row, column]
        cuda.syncthreads()
        if x >= 8 or y >= 8:
            return
        total = 0.0
        for i in range(3):
            for j in range(3):
                total += taps[i, j] * tile[y + i, x + j]
        out[row, column] = total

    image, out = rng.random((26, 34)), nk.empty((24, 32))
    convolve[(4, 3), (10, 10)](out, image)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3))
    nk.testing.assert_close(out, (windows * weights).sum((2, 3)))


def test_bitonic_sort(rng):
    @nk.kernel
    def sort(rows):
        keys = cuda.shared.array(BLOCK, rows.dtype)
        t, size = cuda.threadIdx.x, 2
        keys[t] = rows[cuda.blockIdx.x, t]
        cuda.syncthreads()
        while size <= BLOCK:
            gap = size // 2
            while gap:
                other = t ^ gap
                if other > t and (keys[t] > keys[other]) == (t & size == 0):
                    keys[t], keys[other] = keys[other], keys[t]
                cuda.syncthreads()
                gap //= 2
            size *= 2
        rows[cuda.blockIdx.x, t] = keys[t]

    rows = rng.random((4, BLOCK), "f4")
    expected = np.sort(rows)
    sort[4, BLOCK](rows)
    np.testing.assert_array_equal(rows, expected)


def test_odd_even_sort_until_nothing_moves(rng):
    @nk.kernel
    def sort(x):
        moved = True
        while cuda.syncthreads_or(int32(moved)):
            moved = False
            for parity in range(2):
                i = 2 * cuda.threadIdx.x + parity
                if i + 1 < x.size and x[i] > x[i + 1]:
                    x[i], x[i + 1] = x[i + 1], x[i]
                    moved = True
                cuda.syncthreads()

    x = rng.permutation(99)
    sort[1, 50](x)
    assert x.tolist() == list(range(99))


def test_n_body_with_a_local_accumulator(rng):
    @nk.kernel
    def accelerate(out, bodies):
        tile = cuda.shared.array((32, 4), float64)
        pull, offset = cuda.local.array(3, float64), cuda.local.array(3, float64)
        i = cuda.grid(1)
        pull[:] = 0
        for start in range(0, len(bodies), 32):
            for k in range(4):
                tile[cuda.threadIdx.x, k] = bodies[start + cuda.threadIdx.x, k]
            cuda.syncthreads()
            for other in tile:
                squared = 0.01
                for k in range(3):
                    offset[k] = other[k] - bodies[i, k]
                    squared += offset[k] ** 2
                for k in range(3):
                    pull[k] += other[3] * offset[k] * cuda.libdevice.rsqrt(squared) ** 3
            cuda.syncthreads()
        for k in range(3):
            out[i, k] = pull[k]

    bodies, out = rng.random((96, 4)), nk.empty((96, 3))
    accelerate[3, 32](out, bodies)
    offsets = bodies[:, :3] - bodies[:, None, :3]
    strengths = bodies[:, 3] * ((offsets**2).sum(2) + 0.01) ** -1.5
    nk.testing.assert_close(out, (offsets * strengths[..., None]).sum(1))


def test_heat_steps_in_a_3d_block_with_two_views_of_dynamic_memory(rng):
    @nk.kernel
    def diffuse(field, steps):
        memory = cuda.shared.array(0, float64)
        old, new = memory[:120], memory[120:]
        x, y, z = cuda.threadIdx.x, cuda.threadIdx.y, cuda.threadIdx.z
        at = 30 * z + 6 * y + x
        old[at] = field[z, y, x]
        for _ in range(steps):
            cuda.syncthreads()
            new[at] = (old[at - x + (x + 1) % 6] + old[(at + 30) % new.size]) / 2
            old, new = new, old
        field[z, y, x] = old[at]

    field = rng.random((4, 5, 6))
    expected = field.copy()
    for _ in range(3):
        expected = (np.roll(expected, -1, 2) + np.roll(expected, -1, 0)) / 2
    diffuse[1, (6, 5, 4), 0, 2 * field.nbytes](field, 3)
    np.testing.assert_allclose(field, expected)


def test_edit_distance_along_diagonals(rng):
    @nk.kernel
    def distances(table, a, b):
        i = cuda.threadIdx.x
        if i > a.size:
            return
        for diagonal in range(a.size + b.size + 1):
            j = diagonal - i
            if 0 <= j <= b.size and (i == 0 or j == 0):
                table[i, j] = i + j
            elif 0 <= j <= b.size:
                swap = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
                table[i, j] = min(swap, table[i - 1, j] + 1, table[i, j - 1] + 1)
            cuda.syncthreads()

    a, b, table = rng.integers(0, 4, 40), rng.integers(0, 4, 25), nk.empty((41, 26), "i8")
    distances[1, 96](table, a, b)
    expected = np.add.outer(np.arange(41), np.arange(26))
    for i, j in np.ndindex(40, 25):
        steps = expected[i, j] + (a[i] != b[j]), expected[i, j + 1] + 1, expected[i + 1, j] + 1
        expected[i + 1, j + 1] = min(steps)
    nk.testing.assert_equal(table, expected)
