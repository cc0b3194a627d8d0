"""The kernels that loops.py launches, in Python and in CUDA C."""

from typing import Any

import cupy
from numba import cuda

import nkcore as nk

_SOURCE = """
extern "C" __global__ void scale(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i];
}

extern "C" __global__ void scale_2d(float* y, const float* x, float a, int m, int n, int pitch) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i < m && j < n) y[i * pitch + j] = a * x[i * pitch + j];
}

extern "C" __global__ void add_seven(
    float* y, float* a, float* b, float* c, float* d, float* e, float* f, float* g, int n
) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i];
}
"""
raw, raw_2d, raw_seven = (cupy.RawKernel(_SOURCE, n) for n in ("scale", "scale_2d", "add_seven"))


@nk.kernel
def scale(y: Any, x: Any, a: Any = 2.0) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] = a * x[i]


@nk.kernel
def scale_2d(y: Any, x: Any, a: Any) -> None:
    j, i = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = a * x[i, j]


@nk.kernel
def scale_pair(pair: Any, a: Any) -> None:
    i = cuda.grid(1)
    if i < pair[0].size:
        pair[0][i] = a * pair[1][i]


@nk.kernel
def add_seven(y: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i]
