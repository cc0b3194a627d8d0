"""The launches and inputs of `codegen_kernels`, at any scale."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import codegen_kernels as kernels
import numpy as np

CUDA_SOURCE = Path(kernels.__file__).with_suffix(".cu").read_text()

Shape = tuple[int, ...]


class Problem(NamedTuple):
    """The kernel's first argument is its result, which starts as zeros."""

    function: Callable[..., None]
    launch: tuple[Shape, Shape]
    result: Shape
    inputs: tuple[Any, ...]
    sizes: Shape  # which C++ takes after the inputs
    dtype: str = "float32"


def _covering(*extent: int, block: Shape = (256,)) -> tuple[Shape, Shape]:
    return tuple(-(-n // threads) for n, threads in zip(extent, block, strict=True)), block


def problems(side: int, sm_count: int) -> Iterator[Problem]:
    """The largest arrays have `side`² elements. It is a power of two, and at least 64."""
    n, square, rng = side * side, (side, side), np.random.default_rng(0)
    x = rng.random(n, np.float32)
    image, pixels = x.reshape(square), _covering(*square, block=(32, 8))
    striding = (min(16 * sm_count, n // 1024),), (256,)

    def random(*shape: int) -> Any:
        return rng.random(shape, np.float32)

    yield Problem(kernels.saxpy, _covering(n), (n,), (x, 2.0), (n,))
    yield Problem(kernels.gelu, striding, (n,), (x,), (n,))
    yield Problem(kernels.heat, pixels, square, (image, 0.1), square)
    yield Problem(kernels.blur, pixels, square, (image, random(7, 7)), (*square, 7))

    edge = min(256, side // 4)
    batch = x.reshape(-1, 4, edge, edge)
    yield Problem(kernels.to_nhwc, _covering(n), (len(batch), edge, edge, 4), (batch,), batch.shape)

    m = side // 4
    factors = random(m, m), random(m, m)
    yield Problem(kernels.matmul, _covering(m, m, block=(32, 8)), (m, m), factors, (m,))
    yield Problem(kernels.tiled_matmul, _covering(m, m, block=(16, 16)), (m, m), factors, (m,))

    m = 4 * side
    yield Problem(kernels.nbody, _covering(m, block=(128,)), (m, 3), (random(m, 4),), (m,))

    m = n // 16  # rows of seven entries
    starts, rows = np.arange(m + 1, dtype=np.int32) * 7, np.arange(m, dtype=np.int32)
    columns = (rows[:, None] + np.arange(0, 21, 3, dtype=np.int32)).ravel() % m
    yield Problem(kernels.spmv, _covering(m), (m,), (starts, columns, x[: 7 * m], random(m)), (m,))

    yield Problem(kernels.distances, pixels, square, (random(side, 3), random(side, 3)), (side, 3))
    yield Problem(kernels.histogram, striding, (kernels.BINS,), (x,), (n,), "int32")

    tiles = (side // kernels.SIDE,) * 2, (kernels.SIDE, 8)
    yield Problem(kernels.transpose, tiles, square, (image,), square)

    m = n // 2
    options = x[:m] + 0.5, x[m:] + 0.25, 0.02, 0.3
    yield Problem(kernels.black_scholes, _covering(m), (m,), options, (m,))

    wide = x.reshape(2 * side, side // 2)
    by_row, gain = ((len(wide),), (kernels.BLOCK,)), random(side // 2)
    yield Problem(kernels.rms_norm, by_row, wide.shape, (wide, gain), gain.shape)

    m, old = side // 2, (3 * side // 8, 3 * side // 8, 3)
    colours = x[: math.prod(old)].reshape(old)
    launch = _covering(m, m, block=(32, 8))
    yield Problem(kernels.resize, launch, (m, m, 3), (colours, 0.75), (m, *old[1:]))
