"""A GPU may start a kernel before the work ahead of it has ended. No result may show that."""

import numpy as np
import pytest
from numba import cuda

import nkcore as nk

BY_THE_DRIVER = 5 << 20  # Elements. A kernel makes smaller copies.


@nk.kernel
def stir(out, x):
    """Each block reads what other blocks have just written."""
    i = cuda.grid(1)
    out[i] = x[x.size - 1 - i] + 3 * x[(i + 4097) % x.size] + 1


def stirred(values):
    return values[::-1] + 3 * np.roll(values, -4097) + 1


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.parametrize("size", [256, 1 << 15, 1 << 19])
def test_each_step_sees_all_that_the_last_one_wrote(size, as_graph):
    expected = np.random.default_rng(size).integers(0, 1000, size, "u4")
    a, b, c = nk.to_device(expected), nk.empty(size, "u4"), nk.empty(size, "u4")
    stir.compile(b, a)

    def steps():
        for _ in range(10):
            stir.forall(size, 128)(b, a)
            stir.forall(size, 128)(c, b)
            nk.copy(a, c[::-1])

    with nk.capture() as graph:
        steps()
    with nk.Latch(None):
        for _ in range(5):
            graph.launch() if as_graph else steps()
    for _ in range(50):
        expected = stirred(stirred(expected))[::-1]
    assert np.array_equal(a.to_numpy(), expected)


@pytest.mark.parametrize("size", [1 << 13, BY_THE_DRIVER])
def test_a_kernel_waits_for_uploads_copies_and_other_streams(first, second, size):
    a, b = nk.zeros(size, "u4"), nk.zeros(size, "u4")
    values = np.random.default_rng(size).integers(0, 1000, (2, size), "u4")
    results = nk.empty_like(values)
    stir.compile(b, a)
    with nk.Latch(first), nk.Latch(second):
        for row, result in zip(values, results, strict=True):
            nk.copy(a, row, stream=first)
            stir.forall(size, 256, first)(b, a)
            nk.copy(a, b, stream=first)
            stir.forall(size, 256, first)(b, a)
            stir.forall(size, 256, second)(a, b)
            stir.forall(size, 256, first)(result, a)
    expected = [stirred(stirred(stirred(stirred(row)))) for row in values]
    assert np.array_equal(results.to_numpy(), expected)


def test_a_graph_mixes_kernels_with_the_drivers_copies():
    a, b = nk.zeros(BY_THE_DRIVER, "u4"), nk.zeros(BY_THE_DRIVER, "u4")
    stir.compile(b, a)
    with nk.capture() as graph:
        for _ in range(2):
            stir.forall(a.size)(b, a)
            nk.copy(a, b)
            stir.forall(a.size)(b, a)
            stir.forall(a.size)(a, b)
    graph.launch()
    assert nk.compare(a, (4**6 - 1) // 3)
