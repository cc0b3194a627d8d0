"""Loops whose bounds, steps or indices come from arguments and memory, beside numba-cuda's code."""

import functools
import itertools
from typing import Any

import cupy
from codegen import for_numba_cuda
from measure import Table, device_seconds, require
from numba import cuda
from range_kernels import KERNELS, expected

import nkcore as nk

VALUES, BLOCK = 1 << 27, 256  # So many that numba-cuda's launches do not starve the GPU.
TURNS = 2, 16


def _measure(device: nk.Device, table: Table, name: str, function: Any, x: Any, n: int) -> None:
    threads, sums = VALUES // n, expected(function, x, n)
    arrays = cupy.empty(threads, "float32"), x, cupy.zeros(1, "int64")

    def checked_time(who: str, kernel: Any, *given: Any) -> float:
        arrays[0].fill(-1)
        work = functools.partial(kernel[threads // BLOCK, BLOCK], *given, n, threads)
        seconds = device_seconds(device, work, calls=3)
        require(cupy.array_equal(arrays[0], sums), f"{name}, {who}")
        return seconds

    # nkcore goes first, because on NumPy 2.5 numba-cuda needs it to load the compiler.
    ours = checked_time("nkcore", nk.kernel(function, cache=False), *arrays)
    theirs = checked_time("numba-cuda", cuda.jit(function), *map(for_numba_cuda, arrays))
    table.time(name, ours, "numba-cuda", theirs, 0.95)


def run(device: nk.Device) -> int:
    table = Table(f"Shapes of loop on {device.model}")
    x = (cupy.arange(VALUES, dtype="int32") % 1021).astype("float32")
    for function, n in itertools.product(KERNELS, TURNS):
        with table.surviving(name := f"{function.__name__}, {n} turns"):
            _measure(device, table, name, function, x, n)
    del x
    cupy.get_default_memory_pool().free_all_blocks()
    return table.missed
