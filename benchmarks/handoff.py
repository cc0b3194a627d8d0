"""A round trip between two processes: fill an array, hand it over, read a byte, reply."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import frames
from measure import Table, require

import nkcore as nk

MIB = 1 << 20
ROUNDS, TRIPS, WARM_UP = 12, 150, 30
SPAWN = multiprocessing.get_context("spawn")


class Link(NamedTuple):
    send: Callable[[Any], None]
    receive: Callable[[], Any]


def answer_channel(channel: nk.Channel) -> None:
    for array in channel:
        channel.send(array[0].item())


def answer_queue(inbox: Any, outbox: Any) -> None:
    while (array := inbox.get()) is not None:
        outbox.put(array[0].item())
        del array


@contextlib.contextmanager
def channel() -> Iterator[Link]:
    ours, theirs = nk.Channel.pair()
    process = SPAWN.Process(target=answer_channel, args=(theirs,))
    process.start()
    with ours:
        yield Link(ours.send, ours.recv)
    process.join()


@contextlib.contextmanager
def queues() -> Iterator[Link]:
    there, back = SPAWN.Queue(), SPAWN.Queue()
    process = SPAWN.Process(target=answer_queue, args=(there, back), daemon=True)
    process.start()
    yield Link(there.put, back.get)
    there.put(None)
    process.join()


def trips(link: Link, array: Any, fill: Callable[[Any, int], object]) -> list[float]:
    """Only the first MiB is filled, so that the fill's own time is always the same."""
    samples, filled = [], array if len(array) == MIB else array[:MIB]
    for trip in range(TRIPS):
        start = time.perf_counter()
        fill(filled, trip)
        link.send(array)
        answer = link.receive()
        samples.append(time.perf_counter() - start)
        require(answer == trip, "the byte that the other process read")
    return samples[WARM_UP:]


def round_trips(device: nk.Device, table: Table) -> None:
    import torch
    import torch.multiprocessing  # Teaches multiprocessing's queues to carry tensors.

    on_gpu = device.kind == "cuda"
    small, large = (nk.empty(count * MIB, "u1", device=device) for count in (1, 1024))
    tensor = torch.empty(MIB, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    with channel() as fast, queues() as plain, queues() as torchs:
        ways = [
            (fast, small, nk.fill),
            (fast, large, nk.fill),
            (plain, small, nk.fill),
            (torchs, tensor, torch.Tensor.fill_),
        ]
        samples: list[list[float]] = [[] for _ in ways]
        for _ in range(ROUNDS):  # In turn, because the time to wake a thread drifts.
            for way, found in zip(ways, samples, strict=True):
                found += trips(*way)
    by_channel, larger, queued, by_torch = map(statistics.median, samples)
    peer = "`torch.multiprocessing.Queue`", by_torch
    table.time("`Channel`", by_channel, *peer, 6 if on_gpu else None)
    table.time("`multiprocessing.Queue`", queued, *peer, 1.5 if on_gpu else None)
    table.time("`Channel`, a 1 GiB array", larger, "a 1 MiB array", by_channel, 0.8)


def run(device: nk.Device) -> int:
    table = Table(
        f"Hand-off on {device.model}; a trip fills 1 MiB, sends it, reads a byte, replies"
    )
    for name, benchmark in (("round trips", round_trips), ("frames", frames.run)):
        with table.surviving(name):
            benchmark(device, table)
    return table.missed
