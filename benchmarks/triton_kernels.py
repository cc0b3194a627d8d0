"""Triton's side of pytorch.py and lang.py."""

import triton
import triton.language as tl


@triton.jit
def add(out, x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(out + at, tl.load(x + at, mask=inside) + tl.load(y + at, mask=inside), mask=inside)


@triton.jit
def normalize(y, means, scales, x, weight, bias, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, WIDTH)
    values = tl.load(x + row * WIDTH + columns)
    mean = tl.sum(values, axis=0) / WIDTH
    centred = values - mean
    scale = 1 / tl.sqrt(tl.sum(centred * centred, axis=0) / WIDTH + 1e-5)
    result = centred * scale * tl.load(weight + columns) + tl.load(bias + columns)
    tl.store(y + row * WIDTH + columns, result)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)


@triton.jit
def differentiate(dx, dweight, dbias, dy, x, weight, means, scales, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, WIDTH)
    at = row * WIDTH + columns
    scale = tl.load(scales + row)
    normal = (tl.load(x + at) - tl.load(means + row)) * scale
    gradient = tl.load(dy + at)
    weighted = gradient * tl.load(weight + columns)
    along = tl.sum(weighted * normal, axis=0) / WIDTH
    mean = tl.sum(weighted, axis=0) / WIDTH
    tl.store(dx + at, (weighted - normal * along - mean) * scale)
    tl.atomic_add(dweight + columns, gradient * normal)
    tl.atomic_add(dbias + columns, gradient)


@triton.jit
def layer_norm(y, x, weight, bias, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    values = tl.load(x + at).to(tl.float32)
    centred = values - tl.sum(values, axis=0) / WIDTH
    scale = 1 / tl.sqrt(tl.sum(centred * centred, axis=0) / WIDTH + 1e-5)
    w, b = tl.load(weight + columns).to(tl.float32), tl.load(bias + columns).to(tl.float32)
    tl.store(y + at, centred * scale * w + b)


@triton.jit
def softmax(y, x, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + at).to(tl.float32)
    powers = tl.exp(values - tl.max(values, axis=0))
    tl.store(y + at, powers * (1 / tl.sum(powers, axis=0)))
