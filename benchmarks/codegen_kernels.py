"""Kernels as people write them, with no care for types. `codegen_kernels.cu` has each in C++."""

import math
from typing import Any

from numba import cuda, float32, int32

TILE, SIDE, BINS, BLOCK = 16, 32, 256, 256
PADDED = SIDE + 1


def saxpy(y: Any, x: Any, a: float) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


def gelu(y: Any, x: Any) -> None:
    for i in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        v = x[i]
        y[i] = 0.5 * v * (1.0 + math.tanh(0.7978845608 * (v + 0.044715 * v**3)))


def heat(out: Any, u: Any, rate: float) -> None:
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
        out[i, j] = u[i, j] + rate * (around - 4 * u[i, j])


def blur(out: Any, image: Any, weights: Any) -> None:
    j, i = cuda.grid(2)
    height, width = image.shape
    if i < height and j < width:
        radius, total = weights.shape[0] // 2, 0.0
        for a in range(weights.shape[0]):
            for b in range(weights.shape[1]):
                row = min(max(i + a - radius, 0), height - 1)
                column = min(max(j + b - radius, 0), width - 1)
                total += weights[a, b] * image[row, column]
        out[i, j] = total


def to_nhwc(out: Any, x: Any) -> None:
    t = cuda.grid(1)
    if t < x.size:
        _, channels, height, width = x.shape
        n, h = t // (channels * height * width), t // (channels * width) % height
        w, c = t // channels % width, t % channels
        out[n, h, w, c] = x[n, c, h, w]


def matmul(c: Any, a: Any, b: Any) -> None:
    j, i = cuda.grid(2)
    if i < c.shape[0] and j < c.shape[1]:
        for k in range(a.shape[1]):
            c[i, j] += a[i, k] * b[k, j]


def tiled_matmul(c: Any, a: Any, b: Any) -> None:
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    j, i = cuda.grid(2)
    x, y, total = cuda.threadIdx.x, cuda.threadIdx.y, 0.0
    for tile in range(a.shape[1] // TILE):
        left[y, x] = a[i, tile * TILE + x]
        right[y, x] = b[tile * TILE + y, j]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    c[i, j] = total


def nbody(pull: Any, p: Any) -> None:
    i = cuda.grid(1)
    if i < p.shape[0]:
        x = y = z = 0.0
        for j in range(p.shape[0]):
            dx, dy, dz = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
            inverse = 1.0 / math.sqrt(dx * dx + dy * dy + dz * dz + 0.01)
            force = p[j, 3] * inverse * inverse * inverse
            x += force * dx
            y += force * dy
            z += force * dz
        pull[i, 0], pull[i, 1], pull[i, 2] = x, y, z


def spmv(y: Any, starts: Any, columns: Any, values: Any, x: Any) -> None:
    row = cuda.grid(1)
    if row < y.size:
        total = float32(0)
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total


def distances(out: Any, p: Any, q: Any) -> None:
    j, i = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        total = float32(0)
        for k in range(p.shape[1]):
            total += (p[i, k] - q[j, k]) ** 2
        out[i, j] = math.sqrt(total)


def histogram(counts: Any, x: Any) -> None:
    own = cuda.shared.array(BINS, int32)
    for k in range(cuda.threadIdx.x, BINS, cuda.blockDim.x):
        own[k] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        cuda.atomic.add(own, min(int(x[i] * BINS), BINS - 1), 1)
    cuda.syncthreads()
    for k in range(cuda.threadIdx.x, BINS, cuda.blockDim.x):
        cuda.atomic.add(counts, k, own[k])


def transpose(out: Any, x: Any) -> None:
    tile = cuda.shared.array((SIDE, PADDED), float32)
    top, left, lane = cuda.blockIdx.y * SIDE, cuda.blockIdx.x * SIDE, cuda.threadIdx.x
    for k in range(cuda.threadIdx.y, SIDE, cuda.blockDim.y):
        tile[k, lane] = x[top + k, left + lane]
    cuda.syncthreads()
    for k in range(cuda.threadIdx.y, SIDE, cuda.blockDim.y):
        out[left + k, top + lane] = tile[lane, k]


@cuda.jit(device=True)
def normal_cdf(x: Any) -> Any:
    return 0.5 + 0.5 * math.erf(x * 0.7071067812)


def black_scholes(call: Any, spot: Any, years: Any, rate: float, volatility: float) -> None:
    i = cuda.grid(1)
    if i < call.size:
        spread = volatility * math.sqrt(years[i])
        d = (math.log(spot[i]) + rate * years[i]) / spread + 0.5 * spread
        call[i] = spot[i] * normal_cdf(d) - math.exp(-rate * years[i]) * normal_cdf(d - spread)


def rms_norm(y: Any, x: Any, gain: Any) -> None:
    sums = cuda.shared.array(BLOCK, float32)
    row, t, total = cuda.blockIdx.x, cuda.threadIdx.x, 0.0
    for j in range(t, x.shape[1], BLOCK):
        total += x[row, j] * x[row, j]
    sums[t] = total
    cuda.syncthreads()
    half = BLOCK // 2
    while half > 0:
        if t < half:
            sums[t] += sums[t + half]
        cuda.syncthreads()
        half //= 2
    scale = 1.0 / math.sqrt(sums[0] / x.shape[1] + 1e-6)
    for j in range(t, x.shape[1], BLOCK):
        y[row, j] = x[row, j] * scale * gain[j]


def resize(out: Any, image: Any, scale: float) -> None:
    j, i = cuda.grid(2)
    if i < out.shape[0] and j < out.shape[1]:
        top, left = int(i * scale), int(j * scale)
        bottom, right = min(top + 1, image.shape[0] - 1), min(left + 1, image.shape[1] - 1)
        down, across = i * scale - top, j * scale - left
        for c in range(image.shape[2]):
            upper = (1 - across) * image[top, left, c] + across * image[top, right, c]
            lower = (1 - across) * image[bottom, left, c] + across * image[bottom, right, c]
            out[i, j, c] = (1 - down) * upper + down * lower
