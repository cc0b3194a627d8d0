"""The CPU device beside `@njit` and NumPy."""

from typing import Any

import numba
import numpy as np
from kernels_under_test import axpy
from measure import Table, require, wall_seconds

import nkcore as nk


@numba.njit
def axpy_loop(y: Any, x: Any, a: Any) -> None:
    for i in range(y.size):
        y[i] += a * x[i]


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
            device, lambda e=expected: np.testing.assert_allclose(actual, e, rtol=1e-5)
        )
        table.time(f"compare, 256 MiB, {name}", ours, "`assert_allclose`", peer, 10)
    return table.missed
