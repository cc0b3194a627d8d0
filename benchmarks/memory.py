"""The allocator: its time with many live arrays, and its peak beside PyTorch's."""

import bisect
import random
import statistics
import time
from collections.abc import Callable

from measure import Table

import nkcore as nk

MIB = 1 << 20
STEPS = 3000

Trace = list[tuple[int, int]]  # (slot, bytes): drop what the slot holds, then fill it if bytes > 0


def churn_seconds(device: nk.Device, counts: list[int]) -> list[float]:
    """Replacing a random one of so many live arrays by one of a random size."""
    rng, samples = random.Random(0), [[] for _ in counts]
    pools = [nk.Pool(device) for _ in counts]
    arrays = [
        [nk.empty(256 * rng.randint(1, 32), "uint8", memory=pool) for _ in range(count)]
        for pool, count in zip(pools, counts, strict=True)
    ]
    for _ in range(15):  # In turns, so that a busy moment of the machine hits both.
        for pool, live, times in zip(pools, arrays, samples, strict=True):
            steps = [(rng.randrange(len(live)), 256 * rng.randint(1, 32)) for _ in range(STEPS)]
            start = time.perf_counter()
            for slot, nbytes in steps:
                live[slot] = nk.empty(nbytes, "uint8", memory=pool)
            times.append((time.perf_counter() - start) / STEPS)
    return [statistics.median(times) for times in samples]


def random_trace(seed: int, slots: int, largest: int) -> Trace:
    """Sizes are log-uniform from 512 bytes up, and a fifth of the steps only drop."""
    rng = random.Random(seed)
    return [
        (rng.randrange(slots), int(512 * (largest / 512) ** rng.random()) * (rng.random() > 0.2))
        for _ in range(20 * slots + STEPS)
    ]


def replay(trace: Trace, make: Callable[[int], object]) -> None:
    live = {}
    for slot, nbytes in trace:
        live.pop(slot, None)
        if nbytes:
            live[slot] = make(nbytes)


def our_peak(device: nk.Device, trace: Trace) -> int:
    with nk.Pool(device) as pool:
        replay(trace, lambda nbytes: nk.empty(nbytes, "uint8", memory=pool))
        return pool.stats().peak


def torch_peak(device: nk.Device, trace: Trace) -> int:
    import torch

    torch.cuda.init()  # Its statistics cannot be reset before this.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device.index)
    before = torch.cuda.memory_reserved(device.index)
    replay(trace, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device.name))
    peak = torch.cuda.max_memory_reserved(device.index) - before
    torch.cuda.empty_cache()
    return peak


class TorchModel:
    """The rules of PyTorch's caching allocator on one stream, for a machine without a GPU."""

    def __init__(self) -> None:
        self.reserved = 0
        self.free: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # size, address
        self.size_from: dict[int, int] = {}
        self.start_of_end: dict[int, int] = {}

    def allocate(self, nbytes: int) -> tuple[int, int]:
        size = -(-nbytes // 512) * 512
        small = size <= MIB
        index = bisect.bisect_left(self.free[small], (size, 0))
        if index < len(self.free[small]):
            found, address = self.free[small][index]
            self._remove(small, address)
        else:
            found = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
            address = 2 * self.reserved  # With gaps, so that segments never merge.
            self.reserved += found
        if found - size <= (0 if small else MIB):
            return address, found
        self._insert(small, address + size, found - size)
        return address, size

    def deallocate(self, address: int, size: int) -> None:
        small = size <= MIB
        if address + size in self.size_from:
            size += self._remove(small, address + size)
        if address in self.start_of_end:
            address = self.start_of_end[address]
            size += self._remove(small, address)
        self._insert(small, address, size)

    def _insert(self, small: bool, address: int, size: int) -> None:
        bisect.insort(self.free[small], (size, address))
        self.size_from[address], self.start_of_end[address + size] = size, address

    def _remove(self, small: bool, address: int) -> int:
        size = self.size_from.pop(address)
        del self.start_of_end[address + size]
        self.free[small].remove((size, address))
        return size


def model_peak(trace: Trace) -> int:
    model, live = TorchModel(), {}
    for slot, nbytes in trace:
        if slot in live:
            model.deallocate(*live.pop(slot))
        if nbytes:
            live[slot] = model.allocate(nbytes)
    return model.reserved


def run(device: nk.Device) -> int:
    table = Table(f"The allocator on {device.model}")
    few, many = churn_seconds(device, [10_000, 100_000])
    table.time("replace one of 100,000 live arrays", many, "one of 10,000", few, 1 / 1.5)
    for slots, largest in ((1000, 4 * MIB), (300, 64 * MIB), (50, 256 * MIB)):
        trace = random_trace(slots, slots, largest)
        if device.kind == "cuda":
            peer, theirs = "PyTorch", torch_peak(device, trace)
        else:
            peer, theirs = "a model of PyTorch", model_peak(trace)
        name = f"peak reserved, {slots:,} arrays of up to {largest // MIB} MiB"
        table.size(name, our_peak(device, trace), peer, theirs, 1 / 1.1)
    return table.missed
