"""A whole short program, for `starting.py` to time: fill, run a kernel, and compare."""

import contextlib
import sys
from typing import Any

import numpy as np
from numba import cuda

SIZE = 1 << 20


def scale(out: Any, x: Any, a: Any) -> None:
    i = cuda.grid(1)
    if i < x.size:
        out[i] = a * x[i]


def fill(x: Any, value: Any) -> None:
    i = cuda.grid(1)
    if i < x.size:
        x[i] = value


def count_others(count: Any, x: Any, value: Any) -> None:
    i = cuda.grid(1)
    if i < x.size and x[i] != value:
        cuda.atomic.add(count, 0, 1)


def with_nkcore(value: np.float32, latched: bool) -> bool:
    import nkcore as nk

    x, out, kernel = nk.empty(SIZE, "float32"), nk.empty(SIZE, "float32"), nk.kernel(scale)
    kernel.compile(out, x, np.float32(2))
    with nk.Latch(nk.device().default_stream) if latched else contextlib.nullcontext():
        nk.fill(x, value)
        kernel.forall(SIZE)(out, x, np.float32(2))
        found = nk.compare(out, 2 * value)
    return bool(found)


def with_numba_cuda(value: np.float32) -> bool:
    vars(np).setdefault("row_stack", lambda tup: np.vstack(tup))  # It needs this on NumPy 2.5.
    x, out = cuda.device_array(SIZE, "float32"), cuda.device_array(SIZE, "float32")
    count, jit, grid = cuda.to_device(np.zeros(1, "int64")), cuda.jit(cache=True), SIZE // 256
    jit(fill)[grid, 256](x, value)
    jit(scale)[grid, 256](out, x, np.float32(2))
    jit(count_others)[grid, 256](count, out, 2 * value)
    return not count.copy_to_host()[0]


if __name__ == "__main__":
    way, number = sys.argv[1], np.float32(sys.argv[2])
    is_right = (
        with_numba_cuda(number) if way == "numba-cuda" else with_nkcore(number, way == "latch")
    )
    raise SystemExit(0 if is_right else 1)
