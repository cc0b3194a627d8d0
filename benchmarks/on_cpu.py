"""The CPU device beside `@njit` and NumPy."""

import statistics
import time
from typing import Any

import numba
import numpy as np
from kernels_under_test import axpy
from measure import ROUNDS, Table, Work, require, wall_seconds

import nkcore as nk


@numba.njit
def axpy_loop(y: Any, x: Any, a: Any) -> None:
    for i in range(y.size):
        y[i] += a * x[i]


def streaming(device: nk.Device, table: Table) -> None:
    rng = np.random.default_rng()
    x, value = rng.random(1 << 26, np.float32), np.float32(rng.random())
    y = x.copy()
    a, b = nk.to_device(x, device=device), nk.to_device(y, device=device)
    ours = wall_seconds(device, lambda: require(nk.compare(a, b, rtol=1e-5), "compare"))
    peer = wall_seconds(device, lambda: require(np.array_equal(x, y), "array_equal"))
    table.time("compare with tolerance, 256 MiB", ours, "`numpy.array_equal`", peer, 1)
    ours = wall_seconds(device, lambda: nk.fill(a, value))
    peer = wall_seconds(device, lambda: x.fill(value))
    require(np.array_equal(a.to_numpy(), x), "fill")
    table.time("fill, 256 MiB", ours, "`ndarray.fill`", peer, 1)


def beside_python(device: nk.Device, table: Table) -> None:
    """A stream that needed the GIL would wait 5 ms for it at each kernel."""
    stream, launches = device.stream(), 500
    x = nk.full(1 << 14, 1, "float32", stream=stream)
    y = nk.zeros_like(x, stream=stream)
    launch = nk.kernel(axpy_loop.py_func)[1, 1, stream]
    launch(y, x, np.float32(0))

    def run_python() -> None:
        end = time.perf_counter() + 0.03
        while time.perf_counter() < end:
            pass

    def seconds(meanwhile: Work) -> float:
        with nk.Latch(stream):
            start = stream.record(timing=True)
            for _ in range(launches):
                launch(y, x, np.float32(1))
            end = stream.record(timing=True)
        meanwhile()
        return end.elapsed_since(start)

    busy, idle = (
        statistics.median(seconds(meanwhile) for _ in range(ROUNDS))
        for meanwhile in (run_python, lambda: time.sleep(0.03))
    )
    require(nk.compare(y, 2 * ROUNDS * launches), "queued kernels")
    table.time(
        f"{launches} queued kernels while Python runs", busy, "while it sleeps", idle, 1 / 1.5
    )


def run(device: nk.Device) -> int:
    table = Table(f"CPU device: {device.model}, {device.sm_count} cores")
    rng = np.random.default_rng()

    x, y, a = rng.random(1 << 24, np.float32), rng.random(1 << 24, np.float32), np.float32(2)
    ours_x, ours_y = nk.to_device(x, device=device), nk.to_device(y, device=device)
    launch = nk.kernel(axpy).forall(x.size)
    ours = wall_seconds(device, lambda: launch(ours_y, ours_x, a))
    peer = wall_seconds(device, lambda: axpy_loop(y, x, a))
    require(nk.compare(ours_y, y), "axpy")
    table.time("axpy, 16M float32", ours, "`@njit`", peer, 1 / 1.5)

    actual = rng.random(1 << 26, np.float32) + 1
    ours_actual = nk.to_device(actual, device=device)
    for name, expected in (
        ("equal data", actual.copy()),
        ("all slightly off", np.nextafter(actual, 3)),
    ):
        ours_expected = nk.to_device(expected, device=device)
        ours = wall_seconds(
            device,
            lambda e=ours_expected: nk.testing.assert_close(ours_actual, e, rtol=1e-5, atol=0),
        )
        peer = wall_seconds(
            device, lambda e=expected: np.testing.assert_allclose(actual, e, rtol=1e-5), rounds=1
        )
        table.time(f"compare, 256 MiB, {name}", ours, "`assert_allclose`", peer, 10)
    streaming(device, table)
    beside_python(device, table)
    return table.missed
