"""nkcore's kernels inside PyTorch, beside Triton's; and the memory that temporaries take."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from measure import Table, require, side_by_side
from numba import cuda

import nkcore as nk

ROWS, WIDTH = 64, 256
WARPS = WIDTH // 32
SHARE, EPSILON = np.float32(1 / WIDTH), np.float32(1e-5)
ELEMENTS, STEPS = 64 << 20, 60  # 256 MiB of float32


@nk.kernel
def add(out: Any, x: Any, y: Any) -> None:
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] + y[i]


@cuda.jit(device=True)
def row_mean(value: Any) -> Any:
    sums = cuda.shared.array(WARPS, np.float32)
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
    cuda.syncthreads()  # The last call's sums have been read.
    if cuda.laneid == 0:
        sums[cuda.threadIdx.x // 32] = value
    cuda.syncthreads()
    total = np.float32(0)
    for warp in range(WARPS):
        total += sums[warp]
    return total * SHARE


@nk.kernel
def normalize(y: Any, means: Any, scales: Any, x: Any, weight: Any, bias: Any) -> None:
    row, column = cuda.blockIdx.x, cuda.threadIdx.x
    mean = row_mean(x[row, column])
    centred = x[row, column] - mean
    scale = np.float32(1) / math.sqrt(row_mean(centred * centred) + EPSILON)
    y[row, column] = centred * scale * weight[column] + bias[column]
    if column == 0:
        means[row], scales[row] = mean, scale


@nk.kernel
def differentiate(
    dx: Any, dweight: Any, dbias: Any, dy: Any, x: Any, weight: Any, means: Any, scales: Any
) -> None:
    row, column = cuda.blockIdx.x, cuda.threadIdx.x
    normal, gradient = (x[row, column] - means[row]) * scales[row], dy[row, column]
    weighted = gradient * weight[column]
    along, mean = row_mean(weighted * normal), row_mean(weighted)
    dx[row, column] = (weighted - normal * along - mean) * scales[row]
    cuda.atomic.add(dweight, column, gradient * normal)
    cuda.atomic.add(dbias, column, gradient)


def layer_norm_with(forward: Callable[..., object], backward: Callable[..., object]) -> Any:
    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, weight: Any, bias: Any) -> Any:
            y, means, scales = torch.empty_like(x), x.new_empty(ROWS), x.new_empty(ROWS)
            forward(y, means, scales, x, weight, bias)
            ctx.save_for_backward(x, weight, means, scales)
            return y

        @staticmethod
        def backward(ctx: Any, dy: Any) -> Any:
            x, weight, means, scales = ctx.saved_tensors
            gradients = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(weight)
            backward(*gradients, dy, x, weight, means, scales)
            return gradients

    return LayerNorm.apply


def new_tensors(device: nk.Device, table: Table) -> None:
    import triton_kernels

    like = torch.empty(1024, device="cuda")

    def ours(make: Any = torch.empty_like) -> Any:
        out, x, y = make(like), make(like), make(like)
        add[4, 256](out, x, y)
        return out, x, y

    def tritons(make: Any = torch.empty_like) -> Any:
        out, x, y = make(like), make(like), make(like)
        triton_kernels.add[(4,)](out, x, y, 1024, BLOCK=256)
        return out, x, y

    seconds, peer = side_by_side(device, ours, tritons)
    for work in (ours, tritons):
        out, x, y = work(torch.rand_like)
        require(torch.equal(out, x + y), f"the sum, {work.__name__}")
    table.time("three new tensors and a launch", seconds, "Triton", peer, 1)


def layer_norm(device: nk.Device, table: Table) -> None:
    import triton_kernels

    ours = layer_norm_with(
        lambda *tensors: normalize[ROWS, WIDTH](*tensors),
        lambda *tensors: differentiate[ROWS, WIDTH](*tensors),
    )
    tritons = layer_norm_with(
        lambda *tensors: triton_kernels.normalize[(ROWS,)](*tensors, WIDTH=WIDTH),
        lambda *tensors: triton_kernels.differentiate[(ROWS,)](*tensors, WIDTH=WIDTH),
    )
    shapes = (ROWS, WIDTH), (WIDTH,), (WIDTH,)
    inputs = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
    dy = torch.randn(ROWS, WIDTH, device="cuda")

    def step(function: Any) -> list[Any]:
        y = function(*inputs)
        return [y, *torch.autograd.grad(y, inputs, dy)]

    seconds, peer = side_by_side(device, lambda: step(ours), lambda: step(tritons), calls=100)
    with torch.no_grad():
        for tensor in (*inputs, dy):
            tensor.normal_()
    expected = step(lambda x, *rest: torch.nn.functional.layer_norm(x, (WIDTH,), *rest))
    for name, function in (("nkcore", ours), ("Triton", tritons)):
        pairs = zip(step(function), expected, strict=True)
        require(all(torch.allclose(a, b, 1e-3, 1e-3) for a, b in pairs), f"layer norm, {name}")
    table.time(f"layer norm of {ROWS} x {WIDTH}, forward and backward", seconds, "Triton", peer, 1)


def _iterate(device: nk.Device, f: Callable[[Any], Any], ones: Callable[[int], Any]) -> None:
    x = ones(ELEMENTS)
    for _ in range(STEPS):
        x = f(x)
    require(nk.compare(x, 2.0**STEPS), "x = f(x)")
    device.synchronize()


def _doubling(library: Any) -> Callable[[Any], Any]:
    def f(x: Any) -> Any:
        out = library.empty_like(x)
        add.forall(len(x))(out, x, x)
        return out

    return f


def torch_memory(device: nk.Device, table: Table) -> None:
    """What the allocator reserved, which also counts blocks that are free but not yet usable."""

    def peak(f: Callable[[Any], Any]) -> int:
        f(torch.ones(1024, device="cuda"))
        device.synchronize()
        nk.reclaim()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_stats().get("reserved_bytes.large_pool.current", 0)
        torch.cuda.reset_peak_memory_stats()
        _iterate(device, f, lambda n: torch.ones(n, device="cuda"))
        return int(torch.cuda.memory_stats()["reserved_bytes.large_pool.peak"] - before)

    own, ours = peak(lambda x: x + x), peak(_doubling(torch))
    table.size("peak of `x = f(x)`, a 256 MiB tensor", ours, "PyTorch's own kernel", own, 1)


def cupy_memory(device: nk.Device, table: Table) -> None:
    import cupy

    def peak(f: Callable[[Any], Any]) -> int:
        f(cupy.ones(1024, "f4"))
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            _iterate(device, f, lambda n: cupy.ones(n, "f4"))
        return int(pool.total_bytes())  # A pool gives nothing back unless it must.

    own, ours = peak(lambda x: x + x), peak(_doubling(cupy))
    table.size("peak of `x = f(x)`, a 256 MiB CuPy array", ours, "CuPy's own kernel", own, 1)


def run(device: nk.Device) -> int:
    table = Table(f"Inside PyTorch on {device.model}")
    for benchmark in (new_tensors, layer_norm, torch_memory, cupy_memory):
        with table.surviving(benchmark.__name__):
            benchmark(device, table)
    nk.reclaim()
    torch.cuda.empty_cache()
    return table.missed
