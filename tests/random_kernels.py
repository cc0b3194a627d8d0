"""Random kernels give plain Python's results, with the optimiser and without.

    python tests/random_kernels.py 2000 -j 16

The count is of random bodies, several of which share one compiled kernel. A seed always gives the
same kernel and arguments. They run on `nk.device()`, and `--ptx` also compiles them for a GPU.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
from numba import cuda
from random_source import LARGE, MOST_THREADS, TOTALS, Writer

import nkcore as nk
from nkcore._kernel import specializations

# The kernels take turns at these. Each is also run with no options and the optimiser off.
OPTIONS = [{}, {"promotion": "numpy"}, {"specialize": True}]
BODIES = 4  # in a kernel
SHAPES = 0, 0, 1  # of a kernel's launches: the second differs only in addresses and values
REGION = 2048  # elements, enough for any one array


class Place(NamedTuple):
    """Where an array lies in the one buffer that holds them all."""

    offset: int
    rows: int
    pitch: int
    columns: slice

    def within(self, buffer):
        block = buffer[self.offset : self.offset + self.rows * self.pitch]
        return block.reshape(self.rows, self.pitch)[:, self.columns]


class Case:
    """A launch, and arguments of varied alignment, strides, extents and overlap."""

    def __init__(self, shapes, rng, dtype, is_strided):
        """`shapes` draws the sizes and strides, and `rng` all else."""
        self.grid = shapes.choice([(1, 1), (1, 1), (2, 4), (3, 5), (1, 2), (3, MOST_THREADS)])
        rows, sizes = self.grid[0] * self.grid[1], [*range(1, 17), 3, 4, 17, 20]

        def place(region, rows, is_strided):
            width, step = shapes.choice(sizes), shapes.choice([1, 2, -1, -3]) if is_strided else 1
            offset = region * REGION + rng.choice([0, 0, 0, 1, 2, 3])
            if not is_strided:
                return Place(offset, rows, width, slice(None))
            first = rng.randrange(3) + (width * -step if step < 0 else 0)
            return Place(offset, rows, 64, slice(first, first + width * step, step))

        out, other = (place(region, rows, is_strided[0]) for region in (0, 1))
        other = other if shapes.random() < 0.5 else out._replace(offset=other.offset)
        x, overlap = place(2, 1, is_strided[1]), rng.random()
        if overlap < 0.5 and rows == 1:  # A thread that is alone cannot race.
            other = other._replace(offset=rng.choice([other.offset, rng.randrange(4)]))
            x = x._replace(offset=rng.randrange(4))
        elif overlap < 0.5:
            other = other._replace(offset=out.offset) if other.pitch == out.pitch else out
        self.places = out, other, x
        self.buffer = np.random.default_rng(rng.getrandbits(32)).integers(-9, 9, 3 * REGION, dtype)
        self.numbers = rng.choice([-3, -2, -1, 1, 2, 3]), rng.randint(-5, 7), rng.choice(LARGE)

    def arguments(self, upload):
        """The arrays that hold all results, and the kernel's arguments."""
        buffer, totals = upload(self.buffer), upload(np.zeros(TOTALS, np.int64))
        out, other, x = (place.within(buffer) for place in self.places)
        return (buffer, totals), (out, other, x[0], totals, *self.numbers)

    def __str__(self):
        return f"launch {self.grid}, {self.buffer.dtype}, {self.places}, numbers {self.numbers}"


def _wrapped(bits, value):
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


class _Array:
    """Gives Python's integers, and truncates what is stored."""

    def __init__(self, array):
        self.array, self.size, self.shape = array, array.size, array.shape

    def __getitem__(self, index):
        return int(self.array[index])

    def __setitem__(self, index, value):
        self.array[index] = _wrapped(8 * self.array.itemsize, value)


def _add(array, index, value):
    before = array[index]
    array[index] = before + value
    return before


_NUMPY = SimpleNamespace(
    int32=functools.partial(_wrapped, 32),
    int64=functools.partial(_wrapped, 64),
    uint64=lambda value: value % (1 << 64),
)


def as_python(source, case):
    """Each thread is a generator that yields at its barriers."""
    results, arguments = case.arguments(np.array)
    arguments = [_Array(each) if isinstance(each, np.ndarray) else each for each in arguments]
    for barrier in ("cuda.syncthreads()", "cuda.syncwarp()"):
        source = source.replace(barrier, "yield")
    code, (blocks, threads) = compile(source + "    yield", "<kernel>", "exec"), case.grid

    def thread(block, lane, tile):
        stand_in = SimpleNamespace(
            grid=lambda _: block * threads + lane,
            gridsize=lambda _: blocks * threads,
            threadIdx=SimpleNamespace(x=lane),
            blockIdx=SimpleNamespace(x=block),
            blockDim=SimpleNamespace(x=threads),
            shared=SimpleNamespace(array=lambda *_: tile),
            atomic=SimpleNamespace(add=_add),
            threadfence=lambda: None,
        )
        exec(code, names := {"cuda": stand_in, "np": _NUMPY})
        return names["kernel"](*arguments)

    for block in range(blocks):
        tile = [0] * threads
        list(zip(*(thread(block, lane, tile) for lane in range(threads)), strict=True))
    return np.concatenate(results)


def compiled(source, optimize, options):
    exec(source, names := {"__name__": "generated", "cuda": cuda, "np": np})
    with mock.patch.dict(os.environ, NKCORE_OPTIMIZE=str(int(optimize))):
        return nk.kernel(names["kernel"], cache=False, **options)


# These arrays are small, and are to get the code that large ones get on a GPU.
@mock.patch.multiple(specializations, LARGE_BITS=0, ONLY_ON_REQUEST=())
def on_device(kernel, case):
    results, arguments = case.arguments(nk.to_device)
    kernel[case.grid](*arguments)
    return np.concatenate([array.to_numpy() for array in results])


def generate(seed):
    """A kernel's source, and its launches. Their arguments mostly have the same types."""
    rng = random.Random(f"arguments {seed}")
    dtype, is_strided = rng.choice(["int64", "int32"]), [rng.random() < 0.4 for _ in range(2)]
    cases = [Case(random.Random(f"{seed} {n}"), rng, dtype, is_strided) for n in SHAPES]
    return Writer(seed, dtype).source(BODIES), cases


def check(seed, ptx=False):
    """What is wrong with this seed's kernel, or `None`."""
    (source, cases), options = generate(seed), OPTIONS[seed % len(OPTIONS)]
    ways = {"off": compiled(source, False, {}), f"on, {options}": compiled(source, True, options)}
    for case in cases:
        expected = as_python(source, case)
        for way, kernel in ways.items():
            try:
                if ptx and case is cases[0]:
                    with mock.patch.object(specializations, "LARGE_BITS", 0):
                        kernel.ptx(*case.arguments(nk.to_device)[1])
                wrong = np.flatnonzero(on_device(kernel, case) != expected)
                problem = f"differs from Python at {wrong[:8]}" if wrong.size else None
            except Exception as error:
                problem = repr(error)
            if problem:
                return (
                    f"With the optimiser {way}: {problem}\n{case}\n{source}"
                    f"To repeat it: python tests/random_kernels.py 1 --first {seed}"
                )
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int)
    parser.add_argument("-j", "--processes", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ptx", action="store_true")
    given = parser.parse_args()
    seeds, failed = range(given.first, given.first - (-given.count // BODIES)), 0
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(given.processes, context) as workers:
        for problem in filter(None, workers.map(check, seeds, itertools.repeat(given.ptx))):
            failed += 1
            print(problem, flush=True)
    print(
        f"{len(seeds) * BODIES:,} bodies in {len(seeds):,} kernels on {nk.device().name}: "
        f"{failed} kernels failed"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
