"""A round trip between two processes: fill an array, hand it over, read a byte, reply."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

from measure import Table, require

import nkcore as nk

MIB = 1 << 20
TRIPS, WARM_UP = 1500, 300
SPAWN = multiprocessing.get_context("spawn")


def answer_channel(channel: nk.Channel) -> None:
    for array in channel:
        channel.send(array[0].item())


def answer_queue(inbox: Any, outbox: Any) -> None:
    while (array := inbox.get()) is not None:
        outbox.put(array[0].item())
        del array


def trip_seconds(
    array: Any, filled: Any, fill: Callable[[Any, int], object], send: Any, receive: Any
) -> float:
    samples = []
    for trip in range(TRIPS):
        start = time.perf_counter()
        fill(filled, trip % 251)
        send(array)
        answer = receive()
        samples.append(time.perf_counter() - start)
        require(answer == trip % 251, "the byte that the other process read")
    return statistics.median(samples[WARM_UP:])


def through_channel(arrays: list[nk.Array]) -> list[float]:
    """Only the first MiB of each is filled, so that the fill's own time is the same."""
    ours, theirs = nk.Channel.pair()
    process = SPAWN.Process(target=answer_channel, args=(theirs,))
    process.start()
    with ours:
        times = [trip_seconds(a, a[:MIB], nk.fill, ours.send, ours.recv) for a in arrays]
    process.join()
    return times


def through_queue(array: Any, fill: Callable[[Any, int], object]) -> float:
    there, back = SPAWN.Queue(), SPAWN.Queue()
    process = SPAWN.Process(target=answer_queue, args=(there, back))
    process.start()
    seconds = trip_seconds(array, array, fill, there.put, back.get)
    there.put(None)
    process.join()
    return seconds


def run(device: nk.Device) -> int:
    import torch
    import torch.multiprocessing  # Teaches multiprocessing's queues to carry tensors.

    on_gpu = device.kind == "cuda"
    table = Table(f"Hand-off on {device.model}: fill 1 MiB, hand it over, read a byte, reply")
    small, large = through_channel([nk.empty(n * MIB, "u1", device=device) for n in (1, 1024)])
    queued = through_queue(nk.empty(MIB, "u1", device=device), nk.fill)
    tensor = torch.empty(MIB, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    peer = "`torch.multiprocessing.Queue`", through_queue(tensor, torch.Tensor.fill_)
    table.time("`Channel`", small, *peer, 6 if on_gpu else None)
    table.time("`multiprocessing.Queue`", queued, *peer, 1.5 if on_gpu else None)
    table.time("`Channel`, the first MiB of a 1 GiB array", large, "a 1 MiB array", small, 0.8)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(run(nk.device()))
