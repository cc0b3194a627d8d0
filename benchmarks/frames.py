"""A producer sends each new 1080p frame to two consumers, which run a kernel on it."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from measure import Table, require
from numba import cuda

import nkcore as nk

SHAPE = 1080, 1920, 3
ROUNDS = 3
PATIENCE = 60
SPAWN = multiprocessing.get_context("spawn")
END_OF_ROUND, END = "end of round", "end"

Link = tuple[Callable[[Any], None], Callable[[], Any]]  # send, receive


@nk.kernel
def accumulate(total: Any, frame: Any) -> None:
    i = cuda.grid(1)
    if i < total.size:
        total[i] += frame[i]


def consume_arrays(channel: nk.Channel, device: str) -> None:
    """At the end of a round it answers with the sum, or None unless all pixels agree on it."""
    sample = nk.zeros(SHAPE, "u1", device=device).reshape(-1)
    total = nk.zeros(sample.size, "i4", device=device)
    launch = accumulate.forall(total.size)
    launch(total, sample)
    with channel:
        while not isinstance(frame := channel.recv(), str) or frame != END:
            if isinstance(frame, str):
                first = total[0].item()
                channel.send(first if nk.compare(total, first) else None)
                nk.fill(total, 0)
            else:
                launch(total, frame.reshape(-1))


def consume_tensors(inbox: Any, outbox: Any, device: str) -> None:
    import torch

    total = torch.zeros(SHAPE, dtype=torch.int32, device=device)
    total.add_(torch.zeros(SHAPE, dtype=torch.uint8, device=device))
    while not isinstance(frame := inbox.get(), str) or frame != END:
        if isinstance(frame, str):
            first = total[0, 0, 0].item()
            outbox.put(first if (total == first).all() else None)
            total.zero_()
        else:
            total.add_(frame)


@contextlib.contextmanager
def _running(target: Callable[..., None], arguments: tuple[Any, ...], link: Link) -> Iterator[Link]:
    process = SPAWN.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield link
        link[0](END)
        process.join(PATIENCE)
    finally:
        process.kill()


def array_consumer(device: str) -> contextlib.AbstractContextManager[Link]:
    ours, theirs = nk.Channel.pair()
    return _running(consume_arrays, (theirs, device), (ours.send, lambda: ours.recv(PATIENCE)))


def tensor_consumer(device: str) -> contextlib.AbstractContextManager[Link]:
    there, back = SPAWN.Queue(), SPAWN.Queue()
    there.cancel_join_thread()  # Or a consumer that failed would hang the exit.
    link = there.put, lambda: back.get(timeout=PATIENCE)
    return _running(consume_tensors, (there, back, device), link)


def seconds_a_frame(links: list[Link], make: Callable[[int], Any], count: int) -> float:
    """From the first frame until both consumers have finished with the last."""
    values = [1 + number % 255 for number in range(count)]
    start = time.perf_counter()
    for value in values:
        frame = make(value)
        for send, _ in links:
            send(frame)
    for send, _ in links:
        send(END_OF_ROUND)
    sums = [receive() for _, receive in links]
    elapsed = time.perf_counter() - start
    require(sums == [sum(values)] * len(links), "the sum of the frames")
    return elapsed / max(count, 1)


def run(device: nk.Device, table: Table) -> None:
    import torch
    import torch.multiprocessing  # Teaches multiprocessing's queues to carry tensors.

    on_gpu = device.kind == "cuda"
    where, count = (device.name, 400) if on_gpu else ("cpu", 20)

    def tensor(value: int) -> Any:
        return torch.full(SHAPE, value, dtype=torch.uint8, device=where)

    ours, theirs = [], []
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(array_consumer(device.name)) for _ in range(2)]
        queues = [stack.enter_context(tensor_consumer(where)) for _ in range(2)]
        tensor(0), nk.full(1, 0, "u1", device=device)  # Loading code is not what is measured,
        seconds_a_frame(channels + queues, tensor, 0)  # and nor is starting the consumers.
        for _ in range(ROUNDS):
            with nk.Pool(device) as pool:
                ours.append(
                    seconds_a_frame(channels, lambda v: nk.full(SHAPE, v, "u1", memory=pool), count)
                )
            time.sleep(0.3)  # The consumers unmap that pool's memory, off the clock.
            if on_gpu:
                torch.cuda.ipc_collect()
                torch.cuda.empty_cache()
            theirs.append(seconds_a_frame(queues, tensor, count))
    name, peer = "new 1080p frames to two consumers, cold pool", "`torch.multiprocessing.Queue`"
    rate, peers_rate = 1 / statistics.median(ours), 1 / statistics.median(theirs)
    table.frequency(name, rate, peer, peers_rate, 1 if on_gpu else None)
