"""Random programs on four streams, against NumPy: `python tests/programs.py COUNT`.

Three threads take turns at one program's steps, so its order is defined. Another runs a program of
its own on the same streams and pool meanwhile.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import PATIENCE, increase

import nkcore as nk

SIDE = 12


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

    def step(self):
        rng, stream = self.rng, self.rng.choice(self.streams)
        shape, value = (rng.randint(1, SIDE), rng.randint(1, SIDE)), rng.randint(1, 1000)
        action = rng.choice("ffcccckkkvvnnudlrw") if self.arrays else "n"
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
        else:
            self.touch(action, stream, shape, value)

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


def run(seed, mode="auto"):
    def in_mode(step):
        with nk.ordering(mode):
            step()

    device, rng = nk.device(), random.Random(seed)
    streams = [device.default_stream, *(device.stream() for _ in range(3))]
    threads = [ThreadPoolExecutor(1) for _ in range(4)]
    with nk.Pool(device) as pool:
        sample = nk.empty(4, "i8")
        for kind in (sample, sample[::2]):
            increase.compile(kind, 1)
        main, side = Program(seed, streams, pool), Program(-seed - 1, streams, pool)
        try:
            beside = threads[3].submit(lambda: [in_mode(side.step) for _ in range(15)])
            for _ in range(40):
                threads[rng.randrange(3)].submit(in_mode, main.step).result(PATIENCE)
            beside.result(PATIENCE)
        finally:
            main.release()
            side.release()
            for thread in threads:
                thread.shutdown()
        main.check(seed)
        side.check(seed)


if __name__ == "__main__":
    for number in range(int(sys.argv[1])):
        run(number)
    print(f"{number + 1:,} programs on {nk.device().name} gave NumPy's result")
