"""`cuda.cg.this_grid().sync()`"""

import re

import numpy as np
import pytest
from numba import cuda
from targets import ARCHES, binary_for

import nkcore as nk


def rotate(x, steps):
    grid, i = cuda.cg.this_grid(), cuda.grid(1)
    if i >= x.size:
        return
    for _ in range(steps):
        value = x[i - 1]
        grid.sync()
        x[i] = value
        grid.sync()


@pytest.mark.parametrize("options", [{}, {"specialize": True}, {"checked": True}])
def test_every_block_sees_each_step_of_the_others(options):
    kernel, x = nk.kernel(rotate, **options), nk.to_device(np.arange(300))
    for blocks, threads in (5, 64), (1, 512), (10, 33), (300, 1):
        kernel[blocks, threads](x, 40)
    kernel[5, 64].bind(x, 7)()
    assert nk.compare(x, np.roll(np.arange(300), 167))


@cuda.jit(device=True)
def wait_for(group):
    group.sync()


def normalize(x, sums):
    """Grid-stride loops, shared memory and a block's barriers, on both sides of the grid's."""
    own, total = cuda.shared.array(1, np.int64), 0
    own[0] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), x.shape[0], cuda.gridsize(1)):
        total += x[i, cuda.blockIdx.y]
    cuda.atomic.add(own, 0, total)
    cuda.syncthreads()
    sums[cuda.blockIdx.x, cuda.blockIdx.y] = own[0]
    wait_for(cuda.cg.this_grid())
    total = 0
    for block in range(cuda.gridDim.x):
        total += sums[block, cuda.blockIdx.y]
    for i in range(cuda.grid(1), x.shape[0], cuda.gridsize(1)):
        x[i, cuda.blockIdx.y] -= total


def test_it_works_with_other_barriers_and_through_a_helper():
    before = np.arange(3000).reshape(1000, 3)
    x = nk.to_device(before)
    nk.kernel(normalize)[(7, 3), 32](x, nk.zeros((7, 3), "int64"))
    assert nk.compare(x, before - before.sum(0))


def last_block_first(order, turn):
    cuda.cg.this_grid().sync()
    if cuda.threadIdx.x == 0:
        while cuda.atomic.add(turn, 0, 0) != cuda.gridDim.x - 1 - cuda.blockIdx.x:
            pass
        order[cuda.blockIdx.x] = cuda.atomic.add(turn, 0, 1)


@pytest.mark.parametrize("threads", [1, 32])
def test_a_block_may_poll_for_a_later_one(threads):
    order = nk.zeros(20, "int64")
    nk.kernel(last_block_first)[20, threads](order, nk.zeros(1, "int64"))
    assert nk.compare(order, np.arange(20)[::-1])


@pytest.mark.parametrize("options", [{}, {"specialize": True}])
def test_too_large_a_grid_is_refused_with_the_largest_that_fits(options):
    kernel, small = nk.kernel(rotate, **options), nk.zeros(256, "int32")
    kernel[1, 256](small, 1)  # So the next goes by way of the launcher.
    with pytest.raises(ValueError, match=r"rotate .* at most \d+ blocks of 256 threads") as caught:
        kernel[(1000, 1000), 256](small, 1)
    most = int(re.search(r"at most (\d+)", str(caught.value))[1])
    before = np.arange(most * 256, dtype=np.int32)
    x = nk.to_device(before)
    kernel[most, 256](x, 3)
    assert nk.compare(x, np.roll(before, 3))
    with pytest.raises(ValueError, match=f"at most {most} blocks"):
        kernel[most + 1, 256](x, 3)


def test_a_block_that_has_left_is_an_error_on_the_cpu_device():
    cpu = nk.device("cpu")
    nk.kernel(rotate)[3, 4](nk.zeros(8, device=cpu), 1)
    with pytest.raises(nk.KernelError, match=r"block \(2, 0, 0\).*has returned.*\n.*grid.sync"):
        cpu.synchronize()


def half_at_each(x):
    if cuda.threadIdx.x % 2:
        cuda.syncthreads()
    else:
        cuda.cg.this_grid().sync()


def test_a_block_at_two_kinds_of_barrier_is_an_error_on_the_cpu_device():
    cpu = nk.device("cpu")
    nk.kernel(half_at_each)[2, 4](nk.zeros(1, device=cpu))
    with pytest.raises(nk.KernelError, match=r"this_grid\(\).sync\(\) for thread .*syncthreads"):
        cpu.synchronize()


@pytest.mark.parametrize("arch", ARCHES)
def test_both_targets_know_that_it_is_cooperative(arch):
    x = np.zeros((2, 2), np.int64)
    for function, arguments in (rotate, (x[0], 1)), (normalize, (x, x)):
        binary = binary_for(arch, function, *arguments)
        assert binary.is_cooperative
        assert not binary.waits_on_entry  # A launch has room for one attribute.
    assert not binary_for(arch, lambda x: cuda.syncthreads(), x).is_cooperative
