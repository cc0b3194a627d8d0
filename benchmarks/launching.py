"""What a launch costs the host, beside the driver, CuPy and numba-cuda."""

import ctypes
import functools
import warnings

import cupy
import numpy as np
import torch
from cuda.bindings import driver
from kernels_under_test import AXPY_C, axpy
from measure import Table, host_seconds, require, side_by_side
from numba import cuda

import nkcore as nk


def launching(device: nk.Device, table: Table) -> None:
    x, a = np.random.default_rng().random(1024, np.float32), np.float32(2)
    ours, theirs, raw = nk.kernel(axpy), cuda.jit(axpy), cupy.RawKernel(AXPY_C, "axpy")
    raw_arguments = cupy.zeros(x.size, "f4"), cupy.asarray(x), a, np.int32(x.size)
    makers = {
        "our arrays": (lambda h: nk.to_device(h, device=device), cuda.to_device, 1, 3),
        "torch tensors": (lambda h: torch.tensor(h, device="cuda"),) * 2 + (1 / 1.3, 7),
        "CuPy arrays": (cupy.asarray, cupy.asarray, 1 / 1.3, 7),
    }
    ours.ptx(x, x, a)  # On NumPy 2.5, numba-cuda compiles only once nkcore has set it up.
    for name, (make, make_theirs, cupy_goal, numba_goal) in makers.items():
        y, ours_x, peer_y, peer_x = make(0 * x), make(x), make_theirs(0 * x), make_theirs(x)
        ours[4, 256](y, ours_x, a)
        require(nk.compare(y, 2 * x), f"axpy with {name}")
        seconds, by_cupy, by_numba = side_by_side(
            device,
            lambda y=y, x=ours_x: ours[4, 256](y, x, a),
            lambda: raw((4,), (256,), raw_arguments),
            lambda y=peer_y, x=peer_x: theirs[4, 256](y, x, a),
        )
        table.time(f"launch with {name}", seconds, "CuPy `RawKernel`", by_cupy, cupy_goal)
        table.time(f"launch with {name}", seconds, "numba-cuda", by_numba, numba_goal)

    y, ours_x, peer_y, peer_x = (make(h) for make in makers["our arrays"][:2] for h in (0 * x, x))
    values = [
        ctypes.c_void_p(y.ptr),
        ctypes.c_void_p(ours_x.ptr),
        ctypes.c_float(2),
        ctypes.c_int(0),
    ]
    addresses = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    function, stream = driver.CUfunction(raw.kernel.ptr), driver.CUstream(1)
    floor = functools.partial(
        driver.cuLaunchKernel,
        function,
        4,
        1,
        1,
        256,
        1,
        1,
        0,
        stream,
        ctypes.addressof(addresses),
        0,
    )
    require(not floor()[0], "cuLaunchKernel")
    seconds, least = side_by_side(device, ours[4, 256].bind(y, ours_x, a), floor)
    table.time("bound launch", seconds, "`cuLaunchKernel`, prepared", least, 1 / 1.5)

    with nk.capture(device.default_stream) as graph:
        nk.fill(y, 0)
        for _ in range(100):
            ours[4, 256](y, ours_x, a)
    graph.launch()
    require(nk.compare(y, 200 * x, rtol=1e-4), "the graph")
    with nk.capture(device.default_stream) as graph:
        for _ in range(100):
            ours[4, 256](y, ours_x, a)

    def hundred_by_numba() -> None:
        for _ in range(100):
            theirs[4, 256](peer_y, peer_x, a)
        cuda.synchronize()

    seconds, peer = side_by_side(
        device, lambda: (graph.launch(), y.synchronize()), hundred_by_numba, calls=10
    )
    table.time("100 launches as a graph, to completion", seconds, "numba-cuda", peer, 20)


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
    launching(device, table)
    allocating(device, table)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(run(nk.device()))
