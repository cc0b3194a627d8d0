"""The one kernel that every launcher is timed with."""

from typing import Any

from numba import cuda

AXPY_C = """
extern "C" __global__ void axpy(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""


def axpy(y: Any, x: Any, a: Any) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]
