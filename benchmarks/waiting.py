"""How promptly and how cheaply awaits and event sets wait."""

import asyncio
import contextlib
import math
import statistics
import threading
import time
from collections.abc import Awaitable
from typing import Any

import numpy as np
from measure import require
from numba import cuda

import nkcore as nk

AWAITS, SETS = 1000, 100
BEAT = 0.005
WATCH_SECONDS = 1
LOAD_SECONDS = 3


class Report:
    def __init__(self, title: str) -> None:
        self.missed = 0
        print(f"\n{title}\n\n| | Figure | Goal |\n|---|--:|---|")

    def row(self, name: str, value: float, unit: str, below: float | None = None) -> None:
        verdict = (
            "" if below is None else f"under {below:g}: {'met' if value < below else 'MISSED'}"
        )
        self.missed += below is not None and value >= below
        print(f"| {name} | {value:,.1f} {unit} | {verdict} |", flush=True)


async def share_of_a_core() -> float:
    wall, used = time.perf_counter(), time.process_time()
    await asyncio.sleep(WATCH_SECONDS)
    return 100 * (time.process_time() - used) / (time.perf_counter() - wall)


async def heartbeat(report: Report, name: str, below: float | None) -> None:
    lateness = []
    for _ in range(150):
        due = time.perf_counter() + BEAT
        await asyncio.sleep(BEAT)
        lateness.append(time.perf_counter() - due)
    worst = statistics.quantiles(lateness, n=100)[-1]
    report.row(f"{name}: 5 ms heartbeat, late by (99th percentile)", worst * 1e3, "ms", below)


async def wake_up(report: Report, device: nk.Device, held_for: float, rounds: int) -> None:
    async def resumed(awaitable: Awaitable[Any]) -> float:
        await awaitable
        return time.perf_counter()

    stream, samples = device.stream(), []
    for _ in range(rounds):
        with nk.Latch(stream):
            task = asyncio.create_task(resumed(stream))
            await asyncio.sleep(held_for)
            released = time.perf_counter()
        samples.append(await task - released)
    # The CPU device's latch naps between looks, and that is most of its figure.
    goal = 400 if device.kind == "cuda" else None
    name = f"release to resume after {held_for * 1e3:g} ms held, median"
    report.row(name, statistics.median(samples) * 1e6, "µs", goal)


async def after_kernels(report: Report, device: nk.Device) -> None:
    """With no latch, an await polls. This is how much later than a spinning wait it ends."""
    a, stream, lateness = nk.empty(1 << 28, "u1", device=device), device.stream(), []

    def work() -> float:
        start = time.perf_counter()
        for _ in range(40):
            nk.fill(a, 1, stream=stream)
        return start

    for _ in range(15):
        start = work()
        while not stream.is_done:
            pass
        spun, start = time.perf_counter() - start, work()
        await stream
        lateness.append(time.perf_counter() - start - spun)
    name = f"end of {spun * 1e3:.0f} ms of kernels to resume, median"
    report.row(name, statistics.median(lateness) * 1e6, "µs")


@nk.kernel
def run_until(stop, rounds):
    for _ in range(rounds):
        if cuda.atomic.add(stop, 0, 0):
            return
        cuda.nanosleep(1_000_000)


async def crowd(report: Report, device: nk.Device, count: int) -> None:
    """Behind a running kernel, because awaits behind a latch are not polled."""
    busy, streams = device.stream(), [device.stream() for _ in range(count)]
    name = f"{AWAITS:,} awaits on {count} stream{'s' * (count > 1)}"
    stop = nk.zeros(1, "i4", memory=device.pinned_memory)
    on_host = np.asarray(stop)
    # About half a minute at most. The CPU device does not sleep.
    run_until[1, 1, busy](stop, 30_000 if device.kind == "cuda" else 1 << 31)
    try:
        for stream in streams:
            stream.wait(busy)
        if count == 1:
            report.row("a running kernel and no awaits: processor", await share_of_a_core(), "%")
            await heartbeat(report, "no awaits", None)
        awaited = streams * (AWAITS // count // 2)
        tasks = [*map(asyncio.ensure_future, [*(stream.record() for stream in awaited), *awaited])]
        await asyncio.sleep(0.2)
        # On the CPU device the kernel itself runs on the processor.
        goal = 5 if device.kind == "cuda" else None
        report.row(f"{name}: processor", await share_of_a_core(), "%", goal)
        await heartbeat(report, name, BEAT * 1e3)
        require(not any(task.done() for task in tasks), "an await ended before the kernel")
    finally:
        on_host[0], stopped = 1, time.perf_counter()
    await asyncio.gather(*tasks)
    report.row(f"{name}: all resumed after", (time.perf_counter() - stopped) * 1e3, "ms")


async def idle_sets(report: Report, origin: str) -> None:
    timeout, lateness = 0.3, []

    def blocking(events: nk.system.DeviceEvents) -> None:
        due = time.monotonic() + timeout
        with contextlib.suppress(TimeoutError):
            events.wait(timeout)
        lateness.append(time.monotonic() - due)

    async def suspending(events: nk.system.DeviceEvents) -> None:
        due = time.monotonic() + timeout
        with contextlib.suppress(TimeoutError):
            await events.wait_async(timeout)
        lateness.append(time.monotonic() - due)

    name = f"{SETS} {origin} sets"
    with contextlib.ExitStack() as stack:
        with nk.system.DeviceEvents() as everything:  # Other programs cause the common kinds.
            rare = next(k for k in everything.kinds if k not in ("clock", "pstate", "xid"))
        sets = [stack.enter_context(nk.system.DeviceEvents(kinds=rare))]
        report.row(f"1 {origin} set: processor", await share_of_a_core(), "%", 5)
        sets += [stack.enter_context(nk.system.DeviceEvents(kinds=rare)) for _ in range(SETS - 1)]
        threads = [threading.Thread(target=blocking, args=(events,)) for events in sets[::2]]
        for thread in threads:
            thread.start()
        await asyncio.gather(*map(suspending, sets[1::2]))
        for thread in threads:
            thread.join()
        require(len(lateness) == SETS and min(lateness) >= 0, "an idle wait did not time out")
        report.row(f"{name}, threads and tasks: latest timeout", max(lateness) * 1e3, "ms", 50)

        tasks = [asyncio.create_task(events.wait_async()) for events in sets]
        report.row(f"{name}: processor", await share_of_a_core(), "%", 5)
        start = time.perf_counter()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        report.row(f"{name}: cancel all", (time.perf_counter() - start) * 1e3, "ms", 50)


async def clock_event(report: Report, clocks: nk.system.DeviceEvents, device: nk.Device) -> None:
    """Clocks change when an idle card starts work, and when matrix products reach its power cap."""
    import torch

    task = asyncio.create_task(clocks.wait_async())
    matrix = torch.randn(8192, 8192, dtype=torch.float16, device=device.name)
    start = time.monotonic()
    while not task.done() and time.monotonic() - start < LOAD_SECONDS:
        for _ in range(20):
            matrix @ matrix
        await device.default_stream
        await asyncio.sleep(0)  # An await of finished work gives the other task no turn.
    waited = math.inf if task.cancel() else time.monotonic() - start
    require(not task.done() or task.result().kind == "clock", "the kind of event")
    report.row("load until a clock event comes through wait_async", waited, "s", LOAD_SECONDS + 1)


async def measure() -> int:
    with contextlib.ExitStack() as stack:
        clocks = None
        with contextlib.suppress(nk.DeviceError):  # Listen before a context wakes the card.
            clocks = stack.enter_context(nk.system.DeviceEvents(kinds="clock"))
        device = nk.device()
        report = Report(f"Waiting on {device.model}")
        if device.kind == "cuda":
            await clock_event(report, clocks or nk.system.DeviceEvents(kinds="clock"), device)
    await wake_up(report, device, 0.002, 200)
    await wake_up(report, device, 0.05, 20)
    if device.kind == "cuda":
        await after_kernels(report, device)
    await crowd(report, device, 1)
    await crowd(report, device, 100)
    if device.kind == "cuda":
        await idle_sets(report, "NVML")
    else:
        with nk.testing.ScriptedSource():
            await idle_sets(report, "scripted")
    return report.missed


def run() -> int:
    return asyncio.run(measure())
