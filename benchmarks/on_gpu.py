"""nkcore beside the driver, numba-cuda, CuPy and PyTorch."""

import warnings
from typing import Any

import cupy
import numpy as np
import torch
from cuda.bindings import driver
from kernels_under_test import AXPY_C, axpy
from measure import Table, device_seconds, host_seconds, require
from numba import cuda

import nkcore as nk

GIB = 1 << 30


def writing(device: nk.Device, table: Table) -> None:
    a = nk.empty(GIB // 4, "float32", device=device)

    def rate(work: Any) -> float:
        return GIB / device_seconds(device, work)

    memset = rate(lambda: driver.cuMemsetD32Async(a.ptr, 0x3F812345, a.size, 1))
    require(nk.compare(a.view("uint32"), 0x3F812345), "cuMemsetD32")
    value = np.float32(np.random.default_rng().random())
    table.rate("fill", rate(lambda: nk.fill(a, value)), "`cuMemsetD32`", memset, 0.9)
    require((a.to_torch() == float(value)).all(), "fill")
    for kind in ("hash", "ramp"):
        ours = rate(lambda kind=kind: nk.fill_pattern(a, 7, kind=kind))
        table.rate(f"pattern fill, {kind}", ours, "`cuMemsetD32`", memset, 0.9)
        require(nk.verify_pattern(a, 7, kind=kind), "pattern fill")


def reading(device: nk.Device, table: Table) -> None:
    a, b = (nk.empty(GIB // 4, "float32", device=device) for _ in range(2))
    ta, tb = a.to_torch().uniform_(1, 2), b.to_torch()
    copy = 2 * GIB / device_seconds(device, lambda: tb.copy_(ta))

    def compare(name: str, x: nk.Array, y: nk.Array, goal: float | None, **tolerance: Any) -> float:
        rate = 2 * GIB / device_seconds(device, lambda: nk.compare(x, y, **tolerance))
        table.rate(f"compare {name}", rate, "device copy", copy, goal)
        return rate

    bytes_a, bytes_b = a.view("uint8"), b.view("uint8")
    exact = compare("float32, exact", a, b, 0.9)
    close = compare("float32, tolerance, equal data", a, b, 0.9, rtol=1e-5, atol=1e-8)
    compare("uint8, exact", bytes_a, bytes_b, 0.9)
    compare("uint8, tolerance, equal data", bytes_a, bytes_b, 0.9, atol=1)
    require(nk.compare(a, b), "compare")
    for name, ours, peer in (
        ("torch.equal", exact, lambda: torch.equal(ta, tb)),
        ("torch.testing.assert_close", close, lambda: torch.testing.assert_close(ta, tb)),
    ):
        table.rate(
            "compare float32", ours, f"`{name}`", 2 * GIB / device_seconds(device, peer), None
        )

    tb.view(torch.uint8)[::4] ^= 1
    compare("float32, tolerance, all slightly off", a, b, 0.9, rtol=1e-5, atol=1e-8)
    compare("uint8, tolerance, a quarter off by one", bytes_a, bytes_b, 0.9, atol=1)
    require(nk.compare(a, b, rtol=1e-5) and nk.compare(bytes_a, bytes_b, atol=1), "tolerance")
    compare("float32, all mismatched", a, b, None)
    require(nk.compare(a, b).mismatches == a.size, "counting")

    nk.fill_pattern(a, 3)
    verify = GIB / device_seconds(device, lambda: nk.verify_pattern(a, 3))
    table.rate("verify", verify, "device copy", copy, 0.9)
    require(nk.verify_pattern(a, 3) and not nk.verify_pattern(a, 4), "verify")


def launching(device: nk.Device, table: Table) -> None:
    x, a = np.random.default_rng().random(1024, np.float32), np.float32(2)
    ours, theirs = nk.kernel(axpy), cuda.jit(axpy)
    makers = {
        "our arrays": (lambda h: nk.to_device(h, device=device), cuda.to_device, 3),
        "torch tensors": (lambda h: torch.tensor(h, device="cuda"),) * 2 + (7,),
        "CuPy arrays": (cupy.asarray, cupy.asarray, 7),
    }
    ours.ptx(x, x, a)  # On NumPy 2.5, numba-cuda compiles only once nkcore has set it up.
    times = {}
    for name, (make, make_theirs, goal) in makers.items():
        y, ours_x, peer_y, peer_x = make(0 * x), make(x), make_theirs(0 * x), make_theirs(x)
        ours[4, 256](y, ours_x, a)
        require(nk.compare(y, 2 * x), f"axpy with {name}")
        times[name] = host_seconds(device, lambda y=y, x=ours_x: ours[4, 256](y, x, a))
        peer = host_seconds(device, lambda y=peer_y, x=peer_x: theirs[4, 256](y, x, a))
        table.time(f"launch with {name}", times[name], "numba-cuda", peer, goal)
    raw, arguments = cupy.RawKernel(AXPY_C, "axpy"), (y, ours_x, a, np.int32(x.size))
    peer = host_seconds(device, lambda: raw((4,), (256,), arguments))
    table.time("launch with our arrays", times["our arrays"], "CuPy `RawKernel`", peer, None)


def allocating(device: nk.Device, table: Table) -> None:
    ours = host_seconds(device, lambda: nk.empty(1 << 18, "float32"))
    for name, make, goal in (
        ("cuda.device_array", cuda.device_array, 10),
        ("cupy.empty", cupy.empty, None),
    ):
        peer = host_seconds(device, lambda make=make: make(1 << 18, "float32"), calls=100)
        table.time("`nk.empty` and drop, 1 MiB", ours, f"`{name}`", peer, goal)


def run(device: nk.Device) -> int:
    warnings.filterwarnings("ignore", ".*Grid size")  # numba-cuda's advice about small launches
    table = Table(f"{device.model}; bandwidths are for 1 GiB operands, bytes read plus written")
    for benchmark in (writing, reading, launching, allocating):
        benchmark(device, table)
    return table.missed
