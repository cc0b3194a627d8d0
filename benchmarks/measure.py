"""Timers, and the table that the benchmarks fill in."""

import contextlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import nkcore as nk

ROUNDS = 9

Work = Callable[[], object]


def device_seconds(device: nk.Device, work: Work, calls: int = 10) -> float:
    """The median time of one call on the default stream, between events, in a run of calls."""
    stream, samples = device.default_stream, []
    for _ in range(ROUNDS + 1):
        work()  # Keeps the device busy while the first timed call is queued.
        start = stream.record(timing=True)
        for _ in range(calls):
            work()
        samples.append(stream.record(timing=True).elapsed_since(start) / calls)
    return statistics.median(samples[1:])


def host_seconds(device: nk.Device, work: Work, calls: int = 500, rounds: int = ROUNDS) -> float:
    """The median host time of one call. The device is drained between rounds, off the clock."""
    samples = []
    for _ in range(rounds + 1):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


def side_by_side(device: nk.Device, *works: Work, calls: int = 300) -> list[float]:
    """Like `host_seconds`, in alternating rounds, so that the machine's moods touch all alike."""
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(2 * ROUNDS + 2):
        for work, found in zip(works, samples, strict=True):
            device.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            found.append((time.perf_counter() - start) / calls)
    return [statistics.median(found[1:]) for found in samples]


def wall_seconds(device: nk.Device, work: Work, rounds: int = ROUNDS) -> float:
    """The median time from a call to the end of its work."""
    return host_seconds(device, lambda: (work(), device.synchronize()), 1, rounds)


def require(condition: object, what: str) -> None:
    if not condition:
        raise SystemExit(f"wrong result: {what}")


@dataclass
class Table:
    """Markdown. A ratio above 1 means that nkcore is faster."""

    title: str
    missed: int = 0

    def __post_init__(self) -> None:
        print(f"\n{self.title}\n\n| | nkcore | Peer | Peer's figure | Ratio | Goal |")
        print("|---|--:|---|--:|--:|---|")

    def rate(self, name: str, ours: float, peer: str, theirs: float, goal: float | None) -> None:
        self._row(
            name, f"{ours / 1e9:,.0f} GB/s", peer, f"{theirs / 1e9:,.0f} GB/s", ours / theirs, goal
        )

    def time(self, name: str, ours: float, peer: str, theirs: float, goal: float | None) -> None:
        self._row(name, _duration(ours), peer, _duration(theirs), theirs / ours, goal)

    def size(self, name: str, ours: int, peer: str, theirs: int, goal: float | None) -> None:
        self._row(name, f"{ours >> 20:,} MiB", peer, f"{theirs >> 20:,} MiB", theirs / ours, goal)

    def frequency(
        self, name: str, ours: float, peer: str, theirs: float, goal: float | None
    ) -> None:
        self._row(name, f"{ours:,.0f}/s", peer, f"{theirs:,.0f}/s", ours / theirs, goal)

    @contextlib.contextmanager
    def surviving(self, name: str) -> Iterator[None]:
        """A row that fails or gives a wrong result is a missed goal, and the others still run."""
        try:
            yield
        except (Exception, SystemExit):
            traceback.print_exc(file=sys.stdout)
            print(f"| {name} | | | | | FAILED |", flush=True)
            self.missed += 1

    def _row(
        self, name: str, ours: str, peer: str, theirs: str, ratio: float, goal: float | None
    ) -> None:
        verdict = "" if goal is None else f"{goal:.2f} {'met' if ratio >= goal else 'MISSED'}"
        self.missed += goal is not None and ratio < goal
        print(f"| {name} | {ours} | {peer} | {theirs} | {ratio:.2f} | {verdict} |", flush=True)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"
