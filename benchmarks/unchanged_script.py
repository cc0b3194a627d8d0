"""A program for numba-cuda alone, which `unchanged.py` runs with and without nkcore."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda, float32

SIDE, TILE, LAUNCHES = 64, 16, 2000

vars(np).setdefault("row_stack", lambda tup: np.vstack(tup))  # numba-cuda needs it on NumPy 2.5.


@cuda.jit
def axpy(y: Any, x: Any, a: Any) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


@cuda.jit
def matmul(c: Any, a: Any, b: Any) -> None:
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x], right[y, x] = a[row, start + x], b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    c[row, column] = total


def median_seconds(work: Callable[[], object]) -> float:
    """After a run that compiles: of 9 runs, or of fewer once they have taken 20 seconds."""
    work()
    samples: list[float] = []
    while len(samples) < 9 and sum(samples) < 20:
        start = time.perf_counter()
        work()
        cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def launches() -> float:
    x, y = cuda.to_device(np.ones(1 << 16)), cuda.to_device(np.zeros(1 << 16))
    rounds = []

    def loop() -> None:
        rounds.append(LAUNCHES)
        for _ in range(LAUNCHES):
            axpy[256, 256](y, x, 1.0)

    seconds = median_seconds(loop) / LAUNCHES
    np.testing.assert_array_equal(y.copy_to_host(), sum(rounds))
    return seconds


def test_matmul() -> None:
    a, b = np.random.default_rng(0).random((2, SIDE, SIDE), np.float32)
    c = cuda.device_array_like(a)
    matmul[(SIDE // TILE,) * 2, (TILE, TILE)](c, cuda.to_device(a), cuda.to_device(b))
    np.testing.assert_allclose(c.copy_to_host(), a @ b, rtol=1e-5)


if __name__ == "__main__":
    print(launches() if sys.argv[1] == "launches" else median_seconds(test_matmul))
