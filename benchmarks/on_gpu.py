"""nkcore beside the driver, numba-cuda, CuPy and PyTorch."""

from typing import Any

import cupy
import numpy as np
import starting
import torch
from cuda.bindings import driver
from measure import Table, device_seconds, require, side_by_side, wall_seconds

import nkcore as nk

GIB = 1 << 30
OTHER_DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float64", "complex64", "complex128"),
]


def writing(device: nk.Device, table: Table) -> None:
    raw = nk.empty(GIB + 16, "uint8", device=device)
    a = raw[:GIB].view("float32")

    def rate(work: Any) -> float:
        return GIB / device_seconds(device, work)

    memset = rate(lambda: driver.cuMemsetD32Async(a.ptr, 0x3F812345, a.size, 1))
    require(nk.compare(a.view("uint32"), 0x3F812345), "cuMemsetD32")
    for name, skew, goal in (("", 0, 0.97), (", from an odd address", 3, 0.9)):
        part = raw[skew : skew + GIB]
        floats, value = part.view("float32"), np.float32(np.random.default_rng().random())
        ours = rate(lambda floats=floats, value=value: nk.fill(floats, value))
        table.rate(f"fill{name}", ours, "`cuMemsetD32`", memset, goal)
        require((part.copy().view("float32").to_torch() == float(value)).all(), "fill")
        for kind in ("hash", "ramp"):
            ours = rate(lambda part=part, kind=kind: nk.fill_pattern(part, 7, kind=kind))
            table.rate(f"pattern fill, {kind}{name}", ours, "`cuMemsetD32`", memset, 0.9)
            require(nk.verify_pattern(part.copy(), 7, kind=kind), "pattern fill")
        ramp = torch.arange(7, 7 + 256, device="cuda").to(torch.uint8)
        require((part.copy().to_torch().view(-1, 256) == ramp).all(), "ramp")


def _randomize(tensor: Any, dtype: str) -> None:
    """Random values with no NaN among them."""
    typed = tensor.view(getattr(torch, dtype))
    if typed.is_floating_point() or typed.is_complex():
        typed.normal_()
    else:
        tensor.view(torch.uint8).random_(2 if dtype == "bool" else 256)


def reading(device: nk.Device, table: Table) -> None:
    a, b = (nk.empty(GIB // 4, "float32", device=device) for _ in range(2))
    ta, tb = a.to_torch().uniform_(1, 2), b.to_torch()
    copy = 2 * GIB / device_seconds(device, lambda: tb.copy_(ta))

    def rate(work: Any, nbytes: int = 2 * GIB) -> float:
        return nbytes / device_seconds(device, work)

    def compare(name: str, x: nk.Array, y: nk.Array, goal: float | None, **tolerance: Any) -> None:
        ours = rate(lambda: nk.compare(x, y, **tolerance))
        table.rate(f"compare {name}", ours, "device copy", copy, goal)

    compare("float32, exact", a, b, 0.97)
    compare("float32, tolerance", a, b, 0.97, rtol=1e-5, atol=1e-8)
    for name, rtol, peer, goal in (
        ("torch.equal", 0, lambda: require(torch.equal(ta, tb), "torch.equal"), 1.3),
        ("torch.testing.assert_close", 1e-5, lambda: torch.testing.assert_close(ta, tb), 10),
    ):
        ours = rate(lambda rtol=rtol: require(nk.compare(a, b, rtol=rtol), "compare"))
        table.rate("compare float32, result read", ours, f"`{name}`", rate(peer), goal)

    bytes_a, bytes_b = a.view("uint8"), b.view("uint8")
    tb.view(torch.uint8)[::4] ^= 1
    compare("float32, tolerance, all slightly off", a, b, 0.9, rtol=1e-5, atol=1e-8)
    compare("uint8, tolerance, a quarter off by one", bytes_a, bytes_b, 0.9, atol=1)
    require(nk.compare(a, b, rtol=1e-5) and nk.compare(bytes_a, bytes_b, atol=1), "tolerance")
    tb.uniform_(3, 4)
    compare("float32, all mismatched", a, b, 0.5)
    found = nk.compare(a, b)
    require(found.mismatches == a.size and found.first_index == (0,), "counting")

    square_a, square_b = (x.reshape(16384, 16384) for x in (a, b))
    ours = rate(lambda: nk.copy(square_b, square_a.T))
    table.rate("copy of a transposed 16,384² float32", ours, "device copy", copy, 0.7)
    require(torch.equal(tb.view(16384, -1), ta.view(16384, -1).T), "transposed copy")
    compare("with a transposed 16,384² float32", square_b, square_a.T, 0.7)
    require(nk.compare(square_b, square_a.T) and not nk.compare(square_b, square_a), "transposed")

    slowest = {}
    for dtype in OTHER_DTYPES:
        _randomize(ta, dtype)
        tb.copy_(ta)
        x, y = a.view(dtype), b.view(dtype)
        for name, tolerance in (("exact", {}), ("tolerance", {"rtol": 1e-3, "atol": 1})):
            ours = rate(lambda x=x, y=y, tolerance=tolerance: nk.compare(x, y, **tolerance))
            slowest[name] = min(slowest.get(name, (ours, dtype)), (ours, dtype))
            require(nk.compare(x, y, **tolerance), f"compare {dtype}")
        y[-1] = not x[-1].item()
        require(nk.compare(x, y).first_index == (x.size - 1,), f"a mismatch in {dtype}")
    for name, (ours, dtype) in slowest.items():
        which = f"slowest of {len(OTHER_DTYPES)} other dtypes ({dtype})"
        table.rate(f"compare, {name}, {which}", ours, "device copy", copy, 0.97)

    for kind in ("hash", "ramp"):  # It reads bytes, so the dtype makes no difference.
        nk.fill_pattern(a, 3, kind=kind)
        ours = rate(lambda kind=kind: nk.verify_pattern(a, 3, kind=kind), GIB)
        table.rate(f"verify, {kind}", ours, "device copy", copy, 0.97)
        require(nk.verify_pattern(a, 3, kind=kind) and not nk.verify_pattern(a, 4, kind=kind), kind)


def comparing_little(device: nk.Device, table: Table) -> None:
    values = np.random.default_rng().random(1024, np.float32)
    a, b = (nk.to_device(values, device=device) for _ in range(2))
    ta, tb = (torch.tensor(values, device="cuda") for _ in range(2))
    ours, peer = side_by_side(
        device,
        lambda: require(nk.compare(a, b), "compare"),
        lambda: require(torch.equal(ta, tb), "torch.equal"),
    )
    table.time("compare of 4 KiB, result read", ours, "`torch.equal`", peer, 1)


def transferring(device: nk.Device, table: Table) -> None:
    values = np.random.default_rng().integers(0, 1 << 63, GIB // 8)
    a, theirs = nk.to_device(values, device=device), cupy.asarray(values)
    for name, work, peer, peer_work, goal in (
        (
            "`to_device`",
            lambda: nk.to_device(values),
            "`cupy.asarray`",
            lambda: cupy.asarray(values),
            2.5,
        ),
        ("`to_numpy`", a.to_numpy, "CuPy's `get`", theirs.get, 4),
    ):
        ours, other = wall_seconds(device, work, 5), wall_seconds(device, peer_work, 3)
        table.rate(f"{name}, ordinary memory", GIB / ours, peer, GIB / other, goal)
    require(nk.compare(nk.to_device(values), theirs), "to_device")
    require(np.array_equal(a.to_numpy(), values), "to_numpy")


def run(device: nk.Device) -> int:
    table = Table(f"{device.model}; bandwidths are for 1 GiB operands, bytes read plus written")
    for benchmark in (writing, reading, comparing_little, transferring, starting.run):
        benchmark(device, table)
    return table.missed
