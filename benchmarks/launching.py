"""What a launch costs the host, beside the driver, CuPy and numba-cuda."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import cupy
import numba
import numpy as np
import torch
from kernels_under_test import AXPY_C, axpy
from measure import Table, Work, host_seconds, require, side_by_side
from numba import cuda

import nkcore as nk

A = np.float32(2)


def _require_axpy(name: str, work: Work, y: Any, x: Any, launches: int = 1) -> None:
    """Call it after the timing, so that it takes the path that was timed."""
    nk.fill(y, 0)
    nk.device().synchronize()
    work()
    nk.device().synchronize()
    require(nk.compare(y, launches * A * x, rtol=1e-4), name)


def _native_launches(function: int, arguments: int) -> Callable[[int], int]:
    """The driver's floor: `cuLaunchKernel` in a compiled loop. Gives the sum of its statuses."""
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel
    launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    launch.restype = ctypes.c_int

    @numba.njit
    def loop(function: int, stream: int, arguments: int, count: int) -> int:
        statuses = 0
        for _ in range(count):
            statuses += launch(function, 4, 1, 1, 256, 1, 1, 0, stream, arguments, 0)
        return statuses

    return functools.partial(loop, function, 1, arguments)


def launching(device: nk.Device, table: Table) -> None:
    x = np.random.default_rng().random(1024, np.float32)
    ours, theirs, raw = nk.kernel(axpy), cuda.jit(axpy), cupy.RawKernel(AXPY_C, "axpy")
    raw_arguments = cupy.zeros(x.size, "f4"), cupy.asarray(x), A, np.int32(x.size)
    makers = {
        "our arrays": (lambda h: nk.to_device(h, device=device), cuda.to_device, 1, 3),
        "torch tensors": (lambda h: torch.tensor(h, device="cuda"),) * 2 + (1 / 1.3, 7),
        "CuPy arrays": (cupy.asarray, cupy.asarray, 1 / 1.3, 7),
    }
    ours.ptx(x, x, A)  # On NumPy 2.5, numba-cuda compiles only once nkcore has set it up.
    for name, (make, make_theirs, cupy_goal, numba_goal) in makers.items():
        y, ours_x, peer_y, peer_x = make(0 * x), make(x), make_theirs(0 * x), make_theirs(x)
        works = (
            lambda y=y, x=ours_x, a=A: ours[4, 256](y, x, a),
            lambda: raw((4,), (256,), raw_arguments),
            lambda y=peer_y, x=peer_x, a=A: theirs[4, 256](y, x, a),
        )
        seconds, by_cupy, by_numba = side_by_side(device, *works)
        for work, target in zip(works, (y, raw_arguments[0], peer_y), strict=True):
            _require_axpy(f"axpy with {name}", work, target, x)
        table.time(f"launch with {name}", seconds, "CuPy `RawKernel`", by_cupy, cupy_goal)
        table.time(f"launch with {name}", seconds, "numba-cuda", by_numba, numba_goal)


def binding(device: nk.Device, table: Table) -> None:
    x = np.random.default_rng().random(1024, np.float32)
    y, ours_x, raw = nk.to_device(0 * x), nk.to_device(x), cupy.RawKernel(AXPY_C, "axpy")
    values = [
        *(ctypes.c_void_p(array.ptr) for array in (y, ours_x)),
        ctypes.c_float(A),
        ctypes.c_int(x.size),
    ]
    addresses = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    floor = _native_launches(raw.kernel.ptr, ctypes.addressof(addresses))
    bound = nk.kernel(axpy)[4, 256].bind(y, ours_x, A)

    def hundred() -> None:
        for _ in range(100):
            bound()

    works = hundred, lambda: require(not floor(100), "cuLaunchKernel")
    seconds, least = side_by_side(device, *works, calls=3)
    for work in works:
        _require_axpy("bound launches", work, y, x, 100)
    table.time("bound launch", seconds / 100, "`cuLaunchKernel`, native loop", least / 100, 1 / 1.5)


def replaying(device: nk.Device, table: Table) -> None:
    x = np.random.default_rng().random(1024, np.float32)
    ours, theirs = nk.kernel(axpy), cuda.jit(axpy)
    y, ours_x, peer_y, peer_x = (f(h) for f in (nk.to_device, cuda.to_device) for h in (0 * x, x))
    ours.compile(y, ours_x, A)
    with nk.capture(device.default_stream) as graph:
        for _ in range(100):
            ours[4, 256](y, ours_x, A)

    def hundred_by_numba() -> None:
        for _ in range(100):
            theirs[4, 256](peer_y, peer_x, A)
        cuda.synchronize()

    raw, stream = cupy.RawKernel(AXPY_C, "axpy"), cupy.cuda.Stream()
    raw_arguments = cupy.zeros(x.size, "f4"), cupy.asarray(x), A, np.int32(x.size)
    raw.compile()
    with stream:
        stream.begin_capture()
        for _ in range(100):
            raw((4,), (256,), raw_arguments)
        by_cupy = stream.end_capture()

    works = (
        lambda: (graph.launch(), y.synchronize()),
        lambda: (by_cupy.launch(stream), stream.synchronize()),
        hundred_by_numba,
    )
    seconds, as_graph, one_by_one = side_by_side(device, *works, calls=10)
    for work, target in zip(works, (y, raw_arguments[0], peer_y), strict=True):
        _require_axpy("100 launches", work, target, x, 100)
    name = "100 launches as a graph, to completion"
    table.time(name, seconds, "CuPy's graph", as_graph, None)
    table.time(name, seconds, "numba-cuda, which has no graphs", one_by_one, 20)


def allocating(device: nk.Device, table: Table) -> None:
    ours, by_cupy = side_by_side(
        device, lambda: nk.empty(1 << 18, "float32"), lambda: cupy.empty(1 << 18, "float32")
    )
    by_numba = host_seconds(device, lambda: cuda.device_array(1 << 18, "float32"), calls=100)
    table.time("`nk.empty` and drop, 1 MiB", ours, "`cupy.empty`", by_cupy, 1 / 1.25)
    table.time("`nk.empty` and drop, 1 MiB", ours, "`cuda.device_array`", by_numba, 10)


def run(device: nk.Device) -> int:
    warnings.filterwarnings("ignore", ".*Grid size")  # numba-cuda's advice about small launches
    table = Table(f"Host cost on {device.model}")
    for benchmark in (launching, binding, replaying, allocating):
        benchmark(device, table)
    return table.missed
