"""What ordering costs: in strict mode, traced, with many arrays or views, and in a long run."""

import gc
import random
import statistics
import time
import tracemalloc

import numpy as np
from kernels_under_test import axpy
from measure import Table, require, side_by_side

import nkcore as nk

KERNEL = nk.kernel(axpy)
A = np.float32(1)


def modes(device: nk.Device, table: Table) -> None:
    y, x = nk.zeros(32, "f4"), nk.full(32, 1, "f4")

    def hundred() -> None:
        for _ in range(100):
            KERNEL[1, 32](y, x, A)

    def strictly() -> None:
        with nk.ordering("strict"):
            hundred()

    plain, strict = side_by_side(device, hundred, strictly, calls=5)
    table.time("launch, strict", strict / 100, "launch", plain / 100, 1 / 3)
    with nk.trace() as trace:
        (traced,) = side_by_side(device, hundred, calls=2)
    require("operations 4,000," in repr(trace), "a traced launch")
    table.time("launch, traced", traced / 100, "launch", plain / 100, None)


def timing(device: nk.Device, table: Table) -> None:
    """`nk.timeit` must keep the host out of the device's time."""
    y, x = nk.zeros(32, "f4"), nk.full(32, 1, "f4")
    launch = KERNEL[1, 32].bind(y, x, A)
    plain, slept = nk.timeit(launch), nk.timeit(lambda: (time.sleep(0.001), launch()))
    require(slept.host >= 0.001 and not slept.includes_host, "the host's time")
    require(slept.device < 0.0001, "a device time without the sleep")
    # On the CPU device this figure varies by a microsecond, which is as much as the kernel takes.
    goal = 0.8 if device.kind == "cuda" else None
    table.time("device time after a 1 ms host sleep", slept.device, "without", plain.device, goal)


def scaling(device: nk.Device, table: Table) -> None:
    x = nk.full(32, 1, "f4")

    def seconds_each(targets: list[nk.Array]) -> float:
        """One launch on each target, in a random order."""
        random.shuffle(targets)
        device.synchronize()
        start = time.perf_counter()
        for y in targets:
            KERNEL[1, 32](y, x, A)
        seconds = (time.perf_counter() - start) / len(targets)
        require(nk.compare(targets[1], 1), "a launch among many")
        return seconds

    for name, make in (
        ("live arrays", lambda count: [nk.zeros(32, "f4") for _ in range(count)]),
        ("disjoint views of one array", lambda count: list(nk.zeros((count, 32), "f4"))),
    ):
        rounds = [[seconds_each(make(count)) for count in (10_000, 100_000)] for _ in range(3)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        table.time(f"launch on each of 100,000 {name}", many, "of 10,000", few, 0.75)


def growth(device: nk.Device) -> int:
    y, x, streams = nk.zeros(32, "f4"), nk.full(32, 1, "f4"), (device.stream(), device.stream())

    def traced_after(launches: int) -> int:
        for turn in range(launches // 100):
            launch = KERNEL[1, 32, streams[turn % 2]].bind(y, x, A)
            for _ in range(100):
                launch()
            if turn % 100 == 99:
                y.synchronize()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = traced_after(50_000), traced_after(1_000_000)
    tracemalloc.stop()
    require(nk.compare(y, 1_050_000), "a million launches")
    print(f"\nA million launches on two streams changed Python's heap by {late - early:,} bytes.")
    return late - early > 65_536


def run(device: nk.Device) -> int:
    table = Table(f"Tracking on {device.model}")
    modes(device, table)
    timing(device, table)
    scaling(device, table)
    return table.missed + growth(device)
