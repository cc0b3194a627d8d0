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
from typing import Any
from unittest import mock

import torch
from kernels_under_test import axpy
from measure import Table, Work, device_seconds, require, side_by_side
from tuning_kernels import Problem, problems

import nkcore as nk

SIDE = 1024
SAMPLE = slice(1, None, 9)  # 4 of 32, and an odd step, so that every name varies
FINALISTS, REPEATS = 4, 5


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Subject:
    def __init__(self, problem: Problem, device: nk.Device, sample: slice) -> None:
        self.problem, self.device, self.sample = problem, device, sample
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

    def exhaustive(self, result: Any) -> tuple[float, float]:
        """The winner's time and the best, from long runs of launches with nothing between them."""
        passed = [trial.choice for trial in result.trials if not trial.rejected]
        works = [self.launch(nk.kernel(self.problem.kernel), choice) for choice in passed]
        timed = functools.partial(device_seconds, self.device)
        finalists = [works[0], *sorted(works[1:], key=timed)[:FINALISTS]]
        rounds = [[timed(work, calls=20) for work in finalists] for _ in range(REPEATS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        return medians[0], min(medians)

    def one_by_one(self) -> float:
        """As by hand: each is compiled and timed, and nothing is checked."""
        kernel, sample = nk.kernel(self.problem.kernel, cache=False), self.choices[self.sample]
        seconds = _seconds(lambda: [nk.timeit(self.launch(kernel, one)) for one in sample])
        return seconds * len(self.choices) / len(sample)

    def in_triton(self) -> float:
        import tuning_triton

        configs = tuning_triton.configs(self.name)
        tune = functools.partial(tuning_triton.tune_and_launch, self.name)
        sample = configs[self.sample]
        if sample != configs:  # What Triton does once for a kernel must not be scaled.
            first = _seconds(lambda: tune(configs[:1], *self.tensors))
            rest = _seconds(lambda: tune(sample, *self.tensors)) * (len(configs) - 1) / len(sample)
        else:
            first, rest = 0, _seconds(lambda: tune(configs, *self.tensors))
        self.check(self.tensors[0], "Triton")
        return first + rest

    def measure(self, table: Table) -> None:
        result, seconds = self.tune()
        passed, count = (
            sum(not one.rejected for one in result.trials),
            len(self.choices[self.sample]),
        )
        name = f"{self.name}, {passed} of {len(self.choices)} choices pass"
        scaled = f", scaled from {count}" * (count < len(self.choices))
        with table.surviving(label := f"{name}: the winner, {result.best}"):
            winner, best = self.exhaustive(result)
            table.time(label, winner, "the best of a long timing", best, 1 / 1.03)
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
    tuned.tune(y, x, 1.0)
    made = kernel[4, threads]
    ours, plain, prepared = side_by_side(
        device,
        lambda: tuned(y, x, 1.0),
        lambda: kernel[-(-x.shape[0] // threads), threads](y, x, 1.0),
        lambda: made(y, x, 1.0),
    )
    name = f"a tuned call on the host, {library}"
    table.time(name, ours, "the plain launch", plain, plain / (plain + 1e-6))
    table.time(name, ours, "a launch whose sizes are ready", prepared, None)


def run(device: nk.Device, sample: slice = SAMPLE, side: int = SIDE) -> int:
    table = Table(f"Tuning on {device.model}, with {len(os.sched_getaffinity(0))} cores")
    arrays = [nk.zeros(1024, "float32", device=device) for _ in range(2)]
    # The compiler and the built-in kernels, which a timing by hand needs too, load off the clock.
    nk.timeit(functools.partial(nk.kernel(axpy, cache=False)[4, 256], *arrays, 1.0))
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, NKCORE_CACHE_DIR=empty, TRITON_CACHE_DIR=f"{empty}/triton"),
    ):
        for problem in problems(side):
            with table.surviving(problem.kernel.__name__):
                Subject(problem, device, sample).measure(table)
        with table.surviving("a tuned call on nkcore's arrays"):
            host_cost(table, device, "nkcore's arrays", *arrays)
        if device.kind == "cuda":
            with table.surviving("a tuned call on tensors"):
                host_cost(table, device, "tensors", *(torch.zeros(1024).cuda() for _ in range(2)))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(bool(run(nk.device(), sample=slice(None))))
