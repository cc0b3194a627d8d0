"""nkcore beside the driver, numba-cuda, CuPy and PyTorch."""

from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from measure import Table, device_seconds, require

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


def run(device: nk.Device) -> int:
    table = Table(f"{device.model}; bandwidths are for 1 GiB operands, bytes read plus written")
    for benchmark in (writing, reading):
        benchmark(device, table)
    return table.missed
