"""Users' kernels beside the same in CUDA C++ and under numba-cuda, and compile times."""

import functools
import os
import statistics
import time
from collections import defaultdict
from typing import Any
from unittest import mock

import cupy
import numpy as np
from codegen_problems import CUDA_SOURCE, Problem, problems
from kernels_under_test import axpy
from measure import Table, Work, device_seconds, require
from numba import cuda

import nkcore as nk

SIDE = 8192
DEFAULT = "default options"
# Each with the most time that it may take over C++'s, as a geometric mean.
OPTIONS = {
    DEFAULT: ({}, 1.35),
    'promotion="numpy"': ({"promotion": "numpy"}, 1.1),
    "and specialize=True": ({"promotion": "numpy", "specialize": True}, 0.95),
}

Pairs = dict[str, list[tuple[float, float]]]  # nkcore's seconds and the peer's, for each kernel


def for_numba_cuda(array: Any) -> Any:
    """With no stream, which a launch might wait for. Everything here is on the default one."""
    return cuda.from_cuda_array_interface(array.__cuda_array_interface__ | {"stream": None}, array)


class Trial:
    """A problem on the GPU. Every result is checked against C++'s."""

    def __init__(self, problem: Problem, device: nk.Device) -> None:
        self.problem, self.device, self.name = problem, device, problem.function.__name__
        self.result = cupy.zeros(problem.result, problem.dtype)
        inputs = [a if isinstance(a, float) else cupy.asarray(a) for a in problem.inputs]
        self.arguments = [self.result, *inputs]

        single = [np.float32(a) if isinstance(a, float) else a for a in self.arguments]
        raw = cupy.RawKernel(CUDA_SOURCE, self.name)
        work = functools.partial(raw, *problem.launch, (*single, *map(np.int32, problem.sizes)))
        self.in_cpp = self._run(work)
        self.expected = self.result.copy()
        self.largest = float(abs(self.expected).max())
        require(self.largest > 0, f"{self.name} in C++")

    def _run(self, work: Work) -> float:
        """Leaves the result of one launch, by the path that was timed."""
        seconds = device_seconds(self.device, work, calls=3)
        self.result.fill(0)
        work()
        self.device.synchronize()
        return seconds

    def _checked(self, who: str, work: Work) -> float:
        seconds, tolerance = self._run(work), 5e-4 if self.problem.dtype == "float32" else 0
        error = float(abs(self.result - self.expected).max())
        require(error <= tolerance * self.largest, f"{self.name}, {who}: off by {error}")
        return seconds

    def under_numba_cuda(self) -> float:
        arguments = [a if isinstance(a, float) else for_numba_cuda(a) for a in self.arguments]
        launch = cuda.jit(self.problem.function)[self.problem.launch]
        return self._checked("numba-cuda", functools.partial(launch, *arguments))

    def first_launch(self, optimize: bool = True, **options: Any) -> tuple[Work, float]:
        """With the time that it took, which is nearly all compiling."""
        with mock.patch.dict(os.environ, NKCORE_OPTIMIZE=str(int(optimize))):
            kernel = nk.kernel(self.problem.function, cache=False, **options)
        work = functools.partial(kernel[self.problem.launch], *self.arguments)
        self.device.synchronize()
        start = time.perf_counter()
        work()
        return work, time.perf_counter() - start

    def measure(self, table: Table, pairs: Pairs) -> None:
        # numba-cuda goes first, and so pays for what the compiler sets up once for a function.
        theirs = None
        with table.surviving(f"{self.name}, numba-cuda"):
            theirs = self.under_numba_cuda()
        for label, (options, _) in OPTIONS.items():
            with table.surviving(name := f"{self.name}, {label}"):
                work, compiling = self.first_launch(**options)
                seconds = self._checked(label, work)
                pairs[label].append((seconds, self.in_cpp))
                table.time(name, seconds, "C++", self.in_cpp, None)
                if label == DEFAULT:
                    pairs["compiling"].append((compiling, self.first_launch(optimize=False)[1]))
                if label == DEFAULT and theirs is not None:
                    table.time(name, seconds, "numba-cuda", theirs, 1.0)


def _summary(table: Table, name: str, pairs: list[Any], peer: str, most: float) -> None:
    with table.surviving(name):
        ours, theirs = map(statistics.geometric_mean, zip(*pairs, strict=True))
        table.time(f"geometric mean of {len(pairs)}: {name}", ours, peer, theirs, 1 / most)


def run(device: nk.Device) -> int:
    table = Table(f"Users' kernels on {device.model}")
    pairs: Pairs = defaultdict(list)
    # Loads the compiler off the clock. On NumPy 2.5, numba-cuda needs that as well.
    sample = cupy.zeros(1, "float32")
    nk.kernel(axpy, cache=False)[1, 1](sample, sample.copy(), 1.0)
    for problem in problems(SIDE, device.sm_count):
        with table.surviving(problem.function.__name__):
            Trial(problem, device).measure(table, pairs)
    for label, (_, most) in OPTIONS.items():
        _summary(table, label, pairs[label], "C++", most)
    _summary(table, "compiling", pairs["compiling"], "the optimiser off", 1.3)
    cupy.get_default_memory_pool().free_all_blocks()
    return table.missed
