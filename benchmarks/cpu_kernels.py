"""Kernels with barriers and grid-stride loops on the CPU device, and checked kernels on a GPU."""

import os
import subprocess
import sys
import time
from typing import Any

import numba
import numpy as np
from kernels_under_test import axpy
from measure import Table, device_seconds, host_seconds, require, wall_seconds
from numba import cuda, float32

import nkcore as nk

TILE, BLOCK = 16, 256
SIMULATED_SIDE, SIMULATED_SIZE = 48, 1 << 12


def tiled_matmul(c: Any, a: Any, b: Any) -> None:
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for tile in range(a.shape[1] // TILE):
        left[y, x] = a[row, tile * TILE + x]
        right[y, x] = b[tile * TILE + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    c[row, column] = total


def tree_reduction(sums: Any, x: Any) -> None:
    scratch = cuda.shared.array(BLOCK, float32)
    t = cuda.threadIdx.x
    scratch[t] = x[cuda.grid(1)]
    cuda.syncthreads()
    half = BLOCK // 2
    while half > 0:
        if t < half:
            scratch[t] += scratch[t + half]
        cuda.syncthreads()
        half //= 2
    if t == 0:
        sums[cuda.blockIdx.x] = scratch[0]


def strided_axpy(y: Any, x: Any, a: Any) -> None:
    for i in range(cuda.grid(1), y.size, cuda.gridsize(1)):
        y[i] += a * x[i]


@numba.njit
def triple_loop(c: Any, a: Any, b: Any) -> None:
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            total = float32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total


class Case:
    """A kernel, its launch sizes and inputs, and the first argument that it must give."""

    def __init__(self, function: Any, sizes: Any, inputs: list[Any], expected: Any) -> None:
        self.function, self.sizes, self.inputs, self.expected = function, sizes, inputs, expected

    def on(self, device: nk.Device) -> list[nk.Array]:
        return [nk.to_device(a, device=device) for a in (0 * self.expected, *self.inputs)]

    def check(self, result: Any) -> None:
        require(np.allclose(result, self.expected, rtol=1e-4), self.function.__name__)

    def seconds(self, device: nk.Device, timer: Any = wall_seconds) -> float:
        arrays, launch = self.on(device), nk.kernel(self.function)[self.sizes]
        seconds: float = timer(device, lambda: launch(*arrays))
        self.check(arrays[0].to_numpy())
        return seconds


def matmul(side: int) -> Case:
    a, b = np.random.default_rng(0).random((2, side, side), np.float32)
    return Case(tiled_matmul, ((side // TILE,) * 2, (TILE, TILE)), [a, b], a @ b)


def reduction(size: int) -> Case:
    x = np.random.default_rng(0).random(size, np.float32)
    return Case(tree_reduction, (size // BLOCK, BLOCK), [x], x.reshape(-1, BLOCK).sum(1))


def simulated_cases() -> dict[str, Case]:
    return {
        f"tiled matmul, {SIMULATED_SIDE}²": matmul(SIMULATED_SIDE),
        f"tree reduction, {SIMULATED_SIZE:,}": reduction(SIMULATED_SIZE),
    }


def simulate() -> None:
    """Runs in a process of its own, because Numba chooses its simulator at import."""
    for case in simulated_cases().values():
        result, start = 0 * case.expected, time.perf_counter()
        cuda.jit(case.function)[case.sizes](result, *case.inputs)
        print(time.perf_counter() - start)
        case.check(result)


def on_cpu(device: nk.Device) -> int:
    table = Table(f"Kernels on the CPU device: {device.model}, {device.sm_count} cores")
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    simulated = subprocess.check_output([sys.executable, __file__], env=environment).split()
    for (name, case), theirs in zip(simulated_cases().items(), simulated, strict=True):
        table.time(name, case.seconds(device), "Numba's simulator", float(theirs), 5000)

    case = matmul(256)
    result = 0 * case.expected
    theirs = wall_seconds(device, lambda: triple_loop(result, *case.inputs))
    case.check(result)
    table.time("tiled matmul, 256²", case.seconds(device), "`@njit` triple loop", theirs, 1 / 3)

    x, a = nk.full(1 << 24, 1, "float32", device=device), np.float32(2)
    plain, expected = nk.kernel(axpy).forall(x.size), nk.zeros_like(x)
    theirs = wall_seconds(device, lambda: plain(expected, x, a))
    for blocks, threads in ((32, 256), (1024, 256), (1024, 32)):
        strided, y = nk.kernel(strided_axpy)[blocks, threads], nk.zeros_like(x)
        ours = wall_seconds(device, lambda strided=strided, y=y: strided(y, x, a))
        require(nk.compare(y, expected), "strided axpy")
        name = f"grid-stride axpy, 16M, [{blocks}, {threads}]"
        table.time(name, ours, "an element for each thread", theirs, 1 / 3)
    return table.missed


def on_gpu(device: nk.Device) -> int:
    table = Table(f"Kernels on {device.model}")
    for name, case in (
        ("tiled matmul, 2048²", matmul(2048)),
        ("tree reduction, 64M", reduction(1 << 26)),
    ):
        ours = case.seconds(device, device_seconds)
        arrays = [cuda.to_device(a) for a in (0 * case.expected, *case.inputs)]
        launch = cuda.jit(case.function)[case.sizes]
        theirs = device_seconds(device, lambda launch=launch, arrays=arrays: launch(*arrays))
        case.check(arrays[0].copy_to_host())
        table.time(name, ours, "numba-cuda", theirs, 0.97)

    x, a = nk.full(1 << 26, 1, "float32", device=device), np.float32(2)
    y, expected = nk.zeros_like(x), nk.zeros_like(x)
    plain, checked = nk.kernel(axpy), nk.kernel(axpy, checked=True)
    for name, size, timer, goal in (
        ("checked axpy, 64M", x.size, device_seconds, 1 / 1.5),
        ("checked launch, host time", 1, host_seconds, None),
    ):
        ours = timer(device, checked.forall(size).bind(y, x, a))
        theirs = timer(device, plain.forall(size).bind(expected, x, a))
        require(nk.compare(y, expected), "checked axpy")
        table.time(name, ours, "unchecked", theirs, goal)
    return table.missed


if __name__ == "__main__":
    simulate()
