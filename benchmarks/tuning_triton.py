"""Triton's side of tuning.py: the same problems, with as many choices."""

import itertools

import triton
import triton.language as tl


@triton.jit
def matmul(c, a, b, height, width, BY: tl.constexpr, BX: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(1) * BY + tl.arange(0, BY)[:, None]
    columns = tl.program_id(0) * BX + tl.arange(0, BX)[None, :]
    sums = tl.zeros((BY, BX), tl.float32)
    for start in range(0, width, K):
        k = start + tl.arange(0, K)
        left = tl.load(a + rows * width + k[None, :])
        right = tl.load(b + k[:, None] * width + columns)
        sums += tl.dot(left, right, input_precision="ieee")
    tl.store(c + rows * width + columns, sums)


@triton.jit
def layer_norm(y, x, height, width, BX: tl.constexpr):
    first = tl.program_id(0) * width
    totals, squares = tl.zeros((BX,), tl.float32), tl.zeros((BX,), tl.float32)
    for start in range(0, width, BX):
        values = tl.load(x + first + start + tl.arange(0, BX))
        totals += values
        squares += values * values
    mean = tl.sum(totals, axis=0) / width
    scale = 1 / tl.sqrt(tl.sum(squares, axis=0) / width - mean * mean + 1e-5)
    for start in range(0, width, BX):
        at = first + start + tl.arange(0, BX)
        tl.store(y + at, (tl.load(x + at) - mean) * scale)


@triton.jit
def stencil(out, u, height, width, BY: tl.constexpr, BX: tl.constexpr):
    i = tl.program_id(1) * BY + tl.arange(0, BY)[:, None]
    j = tl.program_id(0) * BX + tl.arange(0, BX)[None, :]
    inside = (i > 0) & (i < height - 1) & (j > 0) & (j < width - 1)
    at = u + i * width + j
    around = tl.load(at - width, mask=inside) + tl.load(at + width, mask=inside)
    around += tl.load(at - 1, mask=inside) + tl.load(at + 1, mask=inside)
    tl.store(out + i * width + j, 0.25 * around, mask=inside)


SPACES = {
    "matmul": {"warps": [4, 8], "BY": [16, 32, 64, 128], "BX": [32, 64], "K": [16, 32]},
    "layer_norm": {"BX": [32, 64, 128, 256, 512, 1024, 2048, 4096], "warps": [1, 2, 4, 8]},
    "stencil": {"BX": [32, 64, 128, 256], "warps": [4, 8], "BY": [1, 2, 4, 8]},
}


def configs(name):
    rows = itertools.product(*SPACES[name].values())
    choices = [dict(zip(SPACES[name], row, strict=True)) for row in rows]
    return [triton.Config(one, num_warps=one.pop("warps")) for one in choices]


def tune_and_launch(name, some_configs, *tensors):
    height, width = tensors[0].shape

    def grid(meta):
        return (height,) if name == "layer_norm" else (width // meta["BX"], height // meta["BY"])

    triton.autotune(some_configs, key=[])(globals()[name])[grid](*tensors, height, width)
