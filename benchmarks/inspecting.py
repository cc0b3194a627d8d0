"""What `check` and `explain` cost, once compiled."""

import functools
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from cpu_kernels import TILE, strided_axpy, tiled_matmul, tree_reduction
from kernels_under_test import axpy
from measure import Table, require, wall_seconds
from numba import cuda

import nkcore as nk

MILLION = 1 << 20


def matmul(device: nk.Device, side: int) -> tuple[Any, list[nk.Array]]:
    arrays = [nk.full((side, side), 1, "f4", device=device) for _ in range(3)]
    return nk.kernel(tiled_matmul)[(side // TILE,) * 2, (TILE, TILE)], arrays


def _peak() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def check_an_axpy(size: int, dtype: str) -> None:
    """In a process of its own, whose peak memory is then the check's."""
    kernel, y = nk.kernel(axpy), np.ones(size, dtype)
    x, a = y if y.itemsize == 1 else y.copy(), y[0]  # The worst case has only written bytes.
    kernel.forall(1).check(y[:1], x[:1], a)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, start = _peak(), time.perf_counter()
    require(kernel.forall(size).check(y, x, a).ok, "the axpy has no race")
    print(time.perf_counter() - start, _peak() - before)


def checking(device: nk.Device, table: Table) -> None:
    launch, arrays = matmul(device, 512)
    plain = wall_seconds(device, lambda: launch(*arrays))
    require(nk.compare(arrays[0], 512), "the product")
    seconds = wall_seconds(device, lambda: require(launch.check(*arrays).ok, "no race"), 3)
    table.time("check a tiled matmul, 512²", seconds, "its plain run", plain, 1 / 100)
    table.time("check a tiled matmul, 512²", seconds, "the limit", 10, 1)
    for name, dtype, nbytes in ("an axpy", "f4", 8), ("an axpy of bytes in place", "u1", 1):
        commands = ([sys.executable, __file__, str(n * MILLION), dtype] for n in (4, 64))
        (small, _), (large, peak) = (
            map(float, subprocess.check_output(c).split()) for c in commands
        )
        table.time(f"check {name}, 64M", large, "16 times that of 4M", 16 * small, 0.67)
        table.size("its memory", int(peak), "its arguments", nbytes * 64 * MILLION, 1 / 8)


def count_under_a_lock(counts: Any, lock: Any, keys: Any) -> None:
    while cuda.atomic.cas(lock, 0, 0, 1):
        pass
    cuda.threadfence()
    counts[keys[cuda.grid(1)]] += 1
    cuda.threadfence()
    cuda.atomic.exch(lock, 0, 0)


def checking_a_lock(device: nk.Device, table: Table) -> None:
    """Each thread learns of a write from long ago through all the holders since."""

    def seconds(threads: int) -> float:
        keys = np.random.default_rng(0).integers(0, threads, threads)
        launch = nk.kernel(count_under_a_lock).forall(threads)
        arguments = np.zeros(threads, "i4"), np.zeros(1, "i4"), keys
        return wall_seconds(device, lambda: require(launch.check(*arguments).ok, "no race"), 3)

    small, large = seconds(MILLION // 16), seconds(MILLION // 4)
    table.time("check a lock, 256K threads", large, "4 times that of 64K", 4 * small, 0.5)


def explaining(device: nk.Device, table: Table) -> None:
    y, x = (nk.zeros(256 * MILLION, "f4", device=device) for _ in range(2))
    for name, (launch, arguments) in {
        "a tiled matmul, 8,192²": matmul(device, 8192),
        "a tree reduction, 256M": (nk.kernel(tree_reduction)[MILLION, 256], [y, x]),
        "an axpy in one block, 256M": (nk.kernel(strided_axpy)[1, 256], [y, x, np.float32(2)]),
    }.items():
        explain = functools.partial(launch.explain, *arguments)
        require(any(line.sectors for line in explain().lines), name)
        table.time(f"explain {name}", wall_seconds(device, explain, 1), "the limit", 5, 1)


def run(device: nk.Device) -> int:
    table = Table(f"Checking and explaining on {device.model}")
    for benchmark in (checking, checking_a_lock, explaining):
        with table.surviving(benchmark.__name__):
            benchmark(device, table)
    return table.missed


if __name__ == "__main__":
    check_an_axpy(int(sys.argv[1]), sys.argv[2])
