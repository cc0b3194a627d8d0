"""The problems of tuning.py: a kernel, its space, its arguments, and the same in PyTorch."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cuda

import nkcore as nk
from nkcore import lang


@nk.kernel(promotion="numpy")
def matmul(c: Any, a: Any, b: Any, TX: nk.Const, RY: nk.Const, RX: nk.Const, K: nk.Const) -> None:
    """A block of TX x 16 threads, each with RY x RX elements. The tiles divide the matrices."""
    left = cuda.shared.array((16 * RY, K + 1), np.float32)
    right = cuda.shared.array((K, TX * RX), np.float32)
    sums = cuda.local.array((RY, RX), np.float32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    top, first = cuda.blockIdx.y * 16 * RY, cuda.blockIdx.x * TX * RX
    for i in range(RY):
        for j in range(RX):
            sums[i, j] = 0
    for start in range(0, a.shape[1], K):
        for t in range(y * TX + x, 16 * RY * K, 16 * TX):
            left[t // K, t % K] = a[top + t // K, start + t % K]
        for t in range(y * TX + x, K * TX * RX, 16 * TX):
            row, column = t // (TX * RX), t % (TX * RX)
            right[row, column] = b[start + row, first + column]
        cuda.syncthreads()
        for k in range(K):
            for i in range(RY):
                for j in range(RX):
                    sums[i, j] += left[y + 16 * i, k] * right[k, x + TX * j]
        cuda.syncthreads()
    for i in range(RY):
        for j in range(RX):
            c[top + y + 16 * i, first + x + TX * j] = sums[i, j]


@nk.kernel(promotion="numpy")
def layer_norm(y: Any, x: Any, THREADS: nk.Const, V: nk.Const) -> None:
    row, width, total, squares = cuda.blockIdx.x, x.shape[1], 0.0, 0.0
    for at in range(cuda.threadIdx.x * V, width, THREADS * V):
        for value in lang.load(x[row], at, V):
            total += value
            squares += value * value
    mean = lang.block_reduce(total, operator.add) / width
    variance = lang.block_reduce(squares, operator.add) / width - mean * mean
    scale, part = 1 / math.sqrt(variance + 1e-5), cuda.local.array(V, np.float32)
    for at in range(cuda.threadIdx.x * V, width, THREADS * V):
        values = lang.load(x[row], at, V)
        for k in range(V):
            part[k] = (values[k] - mean) * scale
        lang.store(y[row], at, part)


@nk.kernel(promotion="numpy")
def stencil(out: Any, u: Any, BX: nk.Const, BY: nk.Const, ROWS: nk.Const) -> None:
    j = cuda.blockIdx.x * BX + cuda.threadIdx.x
    top = (cuda.blockIdx.y * BY + cuda.threadIdx.y) * ROWS
    for k in range(ROWS):
        i = top + k
        if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
            out[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def stencil_in_torch(u: Any) -> Any:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return torch.nn.functional.pad(0.25 * around, (1, 1, 1, 1))


class Problem(NamedTuple):
    kernel: nk.Kernel
    space: dict[str, list[int]]
    launch: Callable[..., Any]
    inputs: int
    shape: tuple[int, int]  # of every array
    in_torch: Callable[..., Any]


def problems(side: int) -> list[Problem]:
    """Each choice has code of its own. `side` is a multiple of 128."""
    return [
        Problem(
            matmul,
            {"TX": [16, 32], "RY": [1, 2, 4, 8], "RX": [2, 4], "K": [16, 32]},
            lambda TX, RY, RX: ((side // (TX * RX), side // (16 * RY)), (TX, 16)),
            2,
            (side, side),
            lambda a, b: a.double() @ b.double(),
        ),
        Problem(
            layer_norm,
            {"THREADS": [32, 64, 128, 192, 256, 384, 512, 1024], "V": [1, 2, 4, 8]},
            lambda THREADS: (8 * side, THREADS),
            1,
            (8 * side, 4 * side),
            lambda x: torch.nn.functional.layer_norm(x, x.shape[1:]),
        ),
        Problem(
            stencil,
            {"BX": [32, 64, 128, 256], "BY": [1, 4], "ROWS": [1, 2, 4, 8]},
            lambda BX, BY, ROWS: ((4 * side // BX, 8 * side // (BY * ROWS)), (BX, BY)),
            1,
            (8 * side, 4 * side),
            stencil_in_torch,
        ),
    ]
