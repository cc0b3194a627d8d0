"""`nk.autotune`: how good its winner is, how long it takes, and what a tuned call costs the host.

The peers compile one choice at a time, so they get a sample of each space, and their times are
scaled. Run this file itself to give them all of it, which takes minutes.
"""

import functools
import inspect
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from kernels_under_test import axpy
from measure import Table, Work, device_seconds, require, side_by_side
from tuning_kernels import Problem, problems

import nkcore as nk

SIDE = 1024
STEP = 9  # for 4 more of 32; it is odd, so that every name varies
FINALISTS, REPEATS = 4, 5


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Subject:
    def __init__(self, problem: Problem, device: nk.Device, step: int) -> None:
        self.problem, self.device, self.step = problem, device, step
        self.name = problem.kernel.__name__
        where = device.name if device.kind == "cuda" else "cpu"
        inputs = [torch.randn(problem.shape, device=where) for _ in range(problem.inputs)]
        self.expected = problem.in_torch(*inputs)
        self.tensors = [torch.zeros_like(inputs[0]), *inputs]
        self.arrays = [nk.to_device(tensor, device=device) for tensor in self.tensors]
        rows = itertools.product(*problem.space.values())
        self.choices = [dict(zip(problem.space, row, strict=True)) for row in rows]

    def launch(self, kernel: nk.Kernel, choice: dict[str, int]) -> Work:
        names = inspect.signature(self.problem.launch).parameters
        sizes = self.problem.launch(*map(choice.get, names))
        return functools.partial(kernel[sizes], *self.arrays, **choice)

    def check(self, out: Any, who: str) -> None:
        require(nk.compare(out, self.expected, atol=2e-3), f"{self.name}, {who}")

    def tune(self) -> tuple[Any, float]:
        problem = self.problem
        tuned = nk.autotune(problem.kernel, problem.space, launch=problem.launch, atol=1e-4)
        self.device.synchronize()
        seconds = _seconds(lambda: (tuned(*self.arrays), self.device.synchronize()))
        self.check(self.arrays[0], "tuned")
        return tuned.tune(*self.arrays), seconds

    def exhaustive(self, winner: dict[str, int]) -> tuple[float, float, dict[str, int]]:
        """The winner's time, and the best time and choice, from long runs of launches in a row.

        The rejected choices run too, or a tuner that left only one could not lose.
        """
        works = [self.launch(nk.kernel(self.problem.kernel), choice) for choice in self.choices]
        timed, ours = functools.partial(device_seconds, self.device), self.choices.index(winner)
        finalists = {ours, *sorted(range(len(works)), key=lambda n: timed(works[n]))[:FINALISTS]}
        rounds = [{n: timed(works[n], calls=20) for n in finalists} for _ in range(REPEATS)]
        medians = {n: statistics.median(one[n] for one in rounds) for n in finalists}
        best = min(finalists, key=medians.__getitem__)
        return medians[ours], medians[best], self.choices[best]

    def scaled(self, try_all: Callable[[list[Any]], object], choices: list[Any]) -> float:
        """What is done once for a kernel falls to the first two, and is not scaled."""
        if self.step == 1:
            return _seconds(lambda: try_all(choices))
        first, sample = _seconds(lambda: try_all(choices[:2])), choices[2 :: self.step]
        return first + _seconds(lambda: try_all(sample)) * len(choices[2:]) / len(sample)

    def one_by_one(self) -> float:
        """As by hand: each is compiled and timed, and nothing is checked."""
        kernel = nk.kernel(self.problem.kernel, cache=False)
        return self.scaled(
            lambda some: [nk.timeit(self.launch(kernel, one)) for one in some], self.choices
        )

    def in_triton(self) -> float:
        import triton.testing
        import tuning_triton

        # Its driver module is built off the clock, as nkcore's compiler is loaded.
        triton.testing.do_bench(self.tensors[0].zero_)
        seconds = self.scaled(
            lambda some: tuning_triton.tune_and_launch(self.name, some, *self.tensors),
            tuning_triton.configs(self.name),
        )
        self.check(self.tensors[0], "Triton")
        return seconds

    def measure(self, table: Table) -> None:
        result, seconds = self.tune()
        name, scaled = f"{self.name}, {len(self.choices)} choices", ", scaled" * (self.step > 1)
        with table.surviving(f"{name}: all are right and fit"):
            require(not result.trials[-1].rejected, repr(result))
        with table.surviving(label := f"{name}: the winner, {result.best}"):
            winner, best, choice = self.exhaustive(result.best)
            table.time(label, winner, f"the best of a long timing, {choice}", best, 1 / 1.03)
        with table.surviving(label := f"{name}: tuning"):
            table.time(label, seconds, f"one by one{scaled}", self.one_by_one(), 3)
        if self.device.kind == "cuda":
            with table.surviving(f"{label}, Triton"):
                table.time(label, seconds, f"Triton's tuner{scaled}", self.in_triton(), None)


def host_cost(table: Table, device: nk.Device, library: str, y: Any, x: Any) -> None:
    kernel, threads = nk.kernel(axpy), 256
    tuned = nk.autotune(
        kernel,
        {"threads": [128, 256]},
        launch=lambda x, threads: (-(-x.shape[0] // threads), threads),
    )
    nk.fill(x, 1)
    tuned.tune(y, x, 1.0)
    made = kernel[4, threads]
    ours, plain, prepared = side_by_side(
        device,
        lambda: tuned(y, x, 1.0),
        lambda: kernel[-(-x.shape[0] // threads), threads](y, x, 1.0),
        lambda: made(y, x, 1.0),
    )
    name = f"a tuned call on the host, {library}"
    nk.fill(y, 0)
    tuned(y, x, 1.0)
    require(nk.compare(y, 1), name)
    table.time(name, ours, "the plain launch", plain, plain / (plain + 1e-6))
    table.time(name, ours, "a launch whose sizes are ready", prepared, None)


def run(device: nk.Device, step: int = STEP, side: int = SIDE) -> int:
    table = Table(f"Tuning on {device.model}, with {len(os.sched_getaffinity(0))} cores")
    arrays = [nk.zeros(1024, "float32", device=device) for _ in range(2)]
    # The compiler and the built-in kernels, which a timing by hand needs too, load off the clock.
    nk.timeit(functools.partial(nk.kernel(axpy, cache=False)[4, 256], *arrays, 1.0))
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, NKCORE_CACHE_DIR=empty, TRITON_CACHE_DIR=f"{empty}/triton"),
    ):
        with table.surviving("a tuned call on nkcore's arrays"):
            host_cost(table, device, "nkcore's arrays", *arrays)
        if device.kind == "cuda":
            with table.surviving("a tuned call on tensors"):
                host_cost(table, device, "tensors", *(torch.zeros(1024).cuda() for _ in range(2)))
        for problem in problems(side):
            with table.surviving(problem.kernel.__name__):
                Subject(problem, device, step).measure(table)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(bool(run(nk.device(), step=1)))
