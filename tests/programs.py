"""Random programs on four streams, against NumPy: `python tests/programs.py COUNT [-j PROCESSES]`.

Three threads take turns at one program's steps, so its order is defined. Another runs a program of
its own on the same streams and pool meanwhile. Steps make fresh views and temporaries, and tensors
while any of the streams is PyTorch's current one.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import torch
from support import PATIENCE, assign, increase

import nkcore as nk

SIDE = 12


def in_torch(stream):
    """Makes it PyTorch's current stream. The CPU has none."""
    is_gpu = stream.device.kind == "cuda"
    return torch.cuda.stream(stream.to_torch()) if is_gpu else contextlib.nullcontext()


def new_tensor(device, value):
    where = device.name if device.kind == "cuda" else "cpu"
    return torch.full((SIDE, SIDE), value, dtype=torch.int64, device=where)


def as_argument(tensor):
    """A call would copy a CPU tensor, and wait."""
    return tensor if tensor.is_cuda else nk.asarray(tensor)


class Program:
    def __init__(self, seed, streams, pool):
        self.rng, self.streams, self.pool = random.Random(seed), streams, pool
        self.arrays, self.latches, self.checks = [], [], []

    def slices(self, shape):
        def one(extent):
            step = self.rng.choice([1, 1, 2, -1] if 2 * extent <= SIDE else [1, -1])
            start = self.rng.randint(0, SIDE - (extent - 1) * abs(step) - 1)
            stop = start + (extent - 1) * abs(step)
            return (
                slice(start, stop + 1, step)
                if step > 0
                else slice(stop, start - 1 if start else None, step)
            )

        return tuple(map(one, shape))

    def view(self, shape):
        pair, key = self.rng.choice(self.arrays), self.slices(shape)
        flip = self.rng.random() < 0.3
        return [(array.T if flip else array)[key] for array in pair]

    def line(self, length):
        """Views of views, of a kind and at a place that may never have been seen."""
        pair, rng = self.rng.choice(self.arrays), self.rng
        at, start = rng.randrange(SIDE), rng.randint(0, SIDE - length)
        make = rng.choice(
            [
                lambda a: a[at],
                lambda a: a[:, at],
                lambda a: a.T[::-1][at, ::-1],
                lambda a: a.reshape(-1)[at * 7 :],
                lambda a: a.reshape(-1)[:: SIDE + 1],
                lambda a: a.reshape(2, -1, 3)[at % 2, :, at % 3],
                lambda a: a.view("u1")[at].view("i8"),
            ]
        )
        return [make(array)[start : start + length] for array in pair]

    def step(self):
        rng, stream = self.rng, self.rng.choice(self.streams)
        shape, value = (rng.randint(1, SIDE), rng.randint(1, SIDE)), rng.randint(1, 1000)
        action = rng.choice("ffcccckkkvvnnudlrwVVVhttTTNe") if self.arrays else "n"
        if action == "n":
            made = nk.full((SIDE, SIDE), value, "i8", memory=self.pool, stream=stream)
            self.arrays.append((made, np.full((SIDE, SIDE), value)))
        elif action == "d":
            self.arrays.pop(rng.randrange(len(self.arrays)))
        elif action == "l":
            self.latches.append(nk.Latch(stream, timeout=PATIENCE))
        elif action == "r" and self.latches:
            self.latches.pop(rng.randrange(len(self.latches))).release()
        elif action == "w":
            stream.wait(rng.choice(self.streams))
        elif action in "Vht":
            self.through_fresh_views(action, stream, shape[0], value)
        elif action in "TNe":
            side = rng.choice(self.streams)
            with in_torch(side):
                self.with_tensors(action, rng.choice([stream, None]), side.device, shape, value)
        else:
            self.touch(action, stream, shape, value)

    def through_fresh_views(self, action, stream, length, value):
        ours, theirs = self.line(length)
        if action == "V":
            increase[1, SIDE, stream](ours, value)
            theirs += value
        elif action == "h":
            halves = [array.view("i4")[length - 1, 1::2] for array in self.rng.choice(self.arrays)]
            nk.fill(halves[0], value, stream=stream)
            halves[1][...] = value
        else:  # Each temporary is dropped while work on other streams may still need it.
            source, values = self.line(length)
            for _ in range(self.rng.randint(1, 3)):
                made_on, written_on = self.rng.choices(self.streams, k=2)
                temporary = nk.empty_like(source, memory=self.pool, stream=made_on)
                assign[1, SIDE, written_on](temporary, source)
                source = temporary
            assign[1, SIDE, stream](ours, source)
            theirs[...] = values.copy()

    def with_tensors(self, action, stream, device, shape, value):
        if action == "e" and device.kind == "cuda":  # On the CPU it would wait for a latch.
            ours, theirs = self.rng.choice(self.arrays)
            ours.to_torch().add_(value)
            theirs += value
            return
        tensor, values = new_tensor(device, value), np.full((SIDE, SIDE), value + 1)
        increase[SIDE, SIDE, stream](as_argument(tensor.view(-1)), 1)
        if action == "N":
            self.arrays.append((nk.asarray(tensor), values))
            return
        (source, row), (ours, theirs) = self.line(SIDE), self.view(shape)
        assign[1, SIDE, stream](as_argument(tensor[:, 0]), source)
        values[:, 0] = row
        nk.copy(ours, as_argument(tensor[: shape[0], : shape[1]]), stream=stream)
        theirs[...] = values[: shape[0], : shape[1]]
        del tensor
        new_tensor(device, -1)  # It spoils the result if it is given that memory too early.

    def touch(self, action, stream, shape, value):
        ours, theirs = self.view(shape)
        if action == "c":
            source, their_source = self.view(shape)
            nk.copy(ours, source, stream=stream)
            theirs[...] = their_source.copy()
        elif action == "k":
            increase[1, SIDE, stream](ours[0], value)
            theirs[0] += value
        elif action == "u":
            theirs[...] = np.arange(theirs.size).reshape(shape) + value
            nk.copy(ours, theirs, stream=stream)
        elif action == "v":
            self.checks.append((ours.copy(stream=stream), theirs.copy()))
        else:
            nk.fill(ours, value, stream=stream)
            theirs[...] = value

    def release(self):
        while self.latches:
            self.latches.pop().release()

    def check(self, seed):
        for ours, theirs in (*self.checks, *self.arrays):
            np.testing.assert_array_equal(ours.to_numpy(), theirs, err_msg=f"seed {seed}")


def load_code(device):
    """Loading waits for every stream, so it cannot happen under a latch."""
    sample = nk.empty(4, "i8")
    for out, x in itertools.product((sample, sample[::2]), repeat=2):
        increase.compile(out, 1)
        assign.compile(out, x)
    new_tensor(device, 0).add_(2)
    device.synchronize()


def run(seed, mode="auto"):
    def in_mode(step):
        with nk.ordering(mode):
            step()

    device, rng = nk.device(), random.Random(seed)
    streams = [device.default_stream, *(device.stream() for _ in range(3))]
    threads = [ThreadPoolExecutor(1) for _ in range(4)]
    with nk.Pool(device) as pool:
        load_code(device)
        main, side = Program(seed, streams, pool), Program(-seed - 1, streams, pool)
        try:
            beside = threads[3].submit(lambda: [in_mode(side.step) for _ in range(15)])
            for _ in range(50):
                threads[rng.randrange(3)].submit(in_mode, main.step).result(PATIENCE)
            beside.result(PATIENCE)
        finally:
            main.release()
            side.release()
            for thread in threads:
                thread.shutdown()
        main.check(seed)
        side.check(seed)


def run_noting_the_seed(seed):
    try:
        run(seed)
    except Exception as error:
        error.add_note(f"to repeat it: python tests/programs.py 1 --first {seed}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("-j", "--processes", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.count)
    with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as workers:
        list(workers.map(run_noting_the_seed, seeds, chunksize=25))
    print(f"{len(seeds):,} programs on {nk.device().name} gave NumPy's result")


if __name__ == "__main__":
    main()
