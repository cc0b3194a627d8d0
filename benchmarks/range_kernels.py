"""One sum under many shapes of loop. Each of `m` threads adds up `n` of the `n * m` values."""

from collections.abc import Callable
from typing import Any

from numba import cuda


@cuda.jit(device=True)
def total(x: Any, start: int, stop: int, step: int) -> float:
    s = 0.0
    for i in range(start, stop, step):
        s += x[i]
    return s


@cuda.jit(device=True)
def element(x: Any, i: int) -> Any:
    return x[i]


@cuda.jit(device=True)
def chunk(count: int, t: int, threads: int) -> tuple[int, int]:
    size = (count + threads - 1) // threads
    return t * size, min(t * size + size, count)


def step_from_an_argument(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t, s = cuda.grid(1), 0.0
    for i in range(t, n * m, m):
        s += x[i]
    out[t] = s


def falling(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t, s = cuda.grid(1), 0.0
    for i in range(x.size - m + t, -1, -m):
        s += x[i]
    out[t] = s


def start_from_memory(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t, s = cuda.grid(1), 0.0
    for i in range(zero[0] + t, x.size, cuda.gridsize(1)):
        s += x[i]
    out[t] = s


def grid_stride_in_a_helper(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t = cuda.grid(1)
    out[t] = total(x, t, n * m, cuda.gridsize(1))


def while_loop(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    i, s = cuda.grid(1), 0.0
    while i < x.size:
        s += x[i]
        i += m
    out[cuda.grid(1)] = s


def while_with_a_helper(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    i, s = cuda.grid(1), 0.0
    while i < x.size:
        s += element(x, i)
        i += m
    out[cuda.grid(1)] = s


def while_with_a_remainder(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    i, s = cuda.grid(1), 0.0
    while i < x.size:
        s += x[i % (1 << 30)]
        i += m
    out[cuda.grid(1)] = s


def computed_bounds(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t, s = cuda.grid(1), 0.0
    for i in range(t * n, min(t * n + n, x.size)):
        s += x[i]
    out[t] = s


def bounds_from_a_helper(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t = cuda.grid(1)
    start, stop = chunk(n * m, t, m)
    out[t] = total(x, start, stop, 1)


def flat_index(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t, s = cuda.grid(1), 0.0
    for j in range(n):
        s += x[j * m + t]
    out[t] = s


def clamped_index(out: Any, x: Any, zero: Any, n: int, m: int) -> None:
    t, s = cuda.grid(1), 0.0
    for j in range(n):
        s += x[min(j * m + t, x.size - 1)]
    out[t] = s


_IN_RUNS = computed_bounds, bounds_from_a_helper
KERNELS: tuple[Callable[..., None], ...] = (
    step_from_an_argument,
    falling,
    start_from_memory,
    grid_stride_in_a_helper,
    while_loop,
    while_with_a_helper,
    while_with_a_remainder,
    flat_index,
    clamped_index,
    *_IN_RUNS,
)


def expected(kernel: Callable[..., None], x: Any, n: int) -> Any:
    return x.reshape(-1, n).sum(1) if kernel in _IN_RUNS else x.reshape(n, -1).sum(0)
