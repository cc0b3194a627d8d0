"""Kernels written on nkcore.lang: a sum beside CuPy's, layer norm and softmax beside Triton's."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
import torch
from measure import Table, device_seconds, require
from numba import cuda

import nkcore as nk
from nkcore import lang

ROWS, WIDTH, ELEMENTS = 16384, 4096, 1 << 28  # 1 GiB of float32
LOADS = 4  # of 16 bytes, for each thread's share of a row
ZERO, ONE, LOWEST = np.float32(0), np.float32(1), np.float32(-np.inf)
SHARE, EPSILON = np.float32(1 / WIDTH), np.float32(1e-5)


def block_sums_for(n: int) -> nk.Kernel:
    @nk.kernel(launch_bounds=(512, 4))
    def block_sums(out: Any, x: Any) -> None:
        thread, whole, total = cuda.grid(1), x.size - x.size % n, ZERO
        for at in range(thread * n, whole, cuda.gridsize(1) * n):
            for value in lang.load(x, at, n):
                total += value
        if whole + thread < x.size:
            total += x[whole + thread]
        total = lang.block_reduce(total, operator.add)
        if cuda.threadIdx.x == 0:
            out[cuda.blockIdx.x] = total

    return block_sums


@cuda.jit(device=True)
def load_share(row: Any, first: int, step: int, n: int) -> Any:
    """All before any is used, so that they are in flight together."""
    a, b = lang.load(row, first, n), lang.load(row, first + step, n)
    return a, b, lang.load(row, first + 2 * step, n), lang.load(row, first + 3 * step, n)


def layer_norm_for(n: int, threads: int) -> nk.Kernel:
    @nk.kernel(fastmath=True)
    def layer_norm(y: Any, x: Any, weight: Any, bias: Any) -> None:
        row, first, step = cuda.blockIdx.x, np.uint16(cuda.threadIdx.x) * n, threads * n
        loaded = load_share(x[row], first, step, n)
        kept, total, squares = cuda.local.array((LOADS, n), np.float32), ZERO, ZERO
        for part in range(LOADS):
            for k in range(n):
                kept[part, k] = loaded[part][k]
                total += kept[part, k]
        mean = lang.block_reduce(total, operator.add) * SHARE
        for part in range(LOADS):
            for k in range(n):
                kept[part, k] -= mean
                squares += kept[part, k] * kept[part, k]
        scale = ONE / math.sqrt(lang.block_reduce(squares, operator.add) * SHARE + EPSILON)
        for part in range(LOADS):
            at = first + part * step
            w, b = lang.load(weight, at, n), lang.load(bias, at, n)
            for k in range(n):
                kept[part, k] = kept[part, k] * scale * np.float32(w[k]) + np.float32(b[k])
            lang.store(y[row], at, kept[part])

    return layer_norm


def softmax_for(n: int, threads: int) -> nk.Kernel:
    @nk.kernel(fastmath=True)  # Triton's exp and division are approximate too.
    def softmax(y: Any, x: Any) -> None:
        row, first, step = cuda.blockIdx.x, np.uint16(cuda.threadIdx.x) * n, threads * n
        loaded = load_share(x[row], first, step, n)
        kept, largest, total = cuda.local.array((LOADS, n), np.float32), LOWEST, ZERO
        for part in range(LOADS):
            for k in range(n):
                kept[part, k] = loaded[part][k]
                largest = max(largest, kept[part, k])
        largest = lang.block_reduce(largest, max)
        for part in range(LOADS):
            for k in range(n):
                kept[part, k] = math.exp(kept[part, k] - largest)
                total += kept[part, k]
        scale = ONE / lang.block_reduce(total, operator.add)
        for part in range(LOADS):
            for k in range(n):
                kept[part, k] *= scale
            lang.store(y[row], first + part * step, kept[part])

    return softmax


def total(device: nk.Device, table: Table) -> None:
    import cupy

    x = nk.empty(ELEMENTS, "float32", device=device)
    theirs, out = x.to_cupy(), nk.empty(1, "float32", device=device)
    theirs[:] = cupy.arange(ELEMENTS, dtype="int32") % 1021
    expected, times = float(theirs.sum(dtype="float64")), {}
    for n, blocks_per_sm in itertools.product((4, 8), (4, 32)):
        sums = nk.empty(blocks_per_sm * device.sm_count, "float32", device=device)
        kernel = block_sums_for(n)

        def ours(kernel: nk.Kernel = kernel, sums: nk.Array = sums) -> None:
            kernel[sums.size, 512](sums, x)
            kernel[1, 512](out, sums)

        nk.fill(out, 0)
        times[f"{n} a load, {blocks_per_sm} blocks an SM"] = device_seconds(device, ours)
        require(math.isclose(out.item(), expected, rel_tol=1e-5), "the sum")
    best, peer = min(times, key=times.__getitem__), device_seconds(device, theirs.sum)
    table.time(f"sum of 1 GiB of float32: {best}", times[best], "cupy.sum", peer, 1 / 1.05)
    cupy.get_default_memory_pool().free_all_blocks()


def over_rows(name: str, dtype: str, device: nk.Device, table: Table) -> None:
    import triton_kernels

    is_softmax, kind = name == "softmax", getattr(torch, dtype)
    n = 16 // kind.itemsize
    threads = WIDTH // (LOADS * n)
    kernel = (softmax_for if is_softmax else layer_norm_for)(n, threads)
    tritons = (triton_kernels.softmax if is_softmax else triton_kernels.layer_norm)[(ROWS,)]
    shapes = [(ROWS, WIDTH)] if is_softmax else [(ROWS, WIDTH), (WIDTH,), (WIDTH,)]

    inputs = [torch.randn(shape, device="cuda", dtype=kind) for shape in shapes]
    y, (x, *rest) = torch.empty_like(inputs[0]), (tensor.float() for tensor in inputs)
    expected = x.softmax(1) if is_softmax else torch.nn.functional.layer_norm(x, (WIDTH,), *rest)
    rtol, atol = 1e-4 if dtype == "float32" else 1e-2, 1e-9 if is_softmax else 1e-4

    def checked_time(who: str, launch: Any, **options: int) -> float:
        y.fill_(math.nan)
        seconds = device_seconds(device, lambda: launch(y, *inputs, **options))
        require(torch.allclose(y.float(), expected, rtol, atol), f"{name}, {dtype}, {who}")
        return seconds

    seconds = checked_time("nkcore", kernel[ROWS, threads])
    peer = min(checked_time("Triton", tritons, WIDTH=WIDTH, num_warps=w) for w in (4, 8))
    table.time(f"{name} of {ROWS:,} x {WIDTH:,}, {dtype}", seconds, "Triton", peer, 1 / 1.1)


def run(device: nk.Device) -> int:
    table, rows = Table(f"Kernels on nkcore.lang on {device.model}"), {"sum": total}
    for name in ("layer norm", "softmax"):
        for dtype in ("float32", "bfloat16"):
            rows[f"{name}, {dtype}"] = functools.partial(over_rows, name, dtype)
    for name, benchmark in rows.items():
        with table.surviving(name):
            benchmark(device, table)
    nk.reclaim()
    torch.cuda.empty_cache()
    return table.missed
