"""A test suite as a user of numba-cuda has it. test_numba_cuda.py runs it with `--nk-numba`.

On a GPU it can also be run without nkcore, which checks what it expects.
"""

import asyncio
import copy
import pickle
import threading

import numba
import numpy as np
import pytest
from numba import cuda
from numba.core.errors import TypingError
from numba.cuda import random
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv.driver import CudaAPIError
from numpy.testing import assert_array_equal

OFFSET = 1


@cuda.jit(device=True)
def plus(a, b):
    return a + b


@cuda.jit
def increase(x, amount):
    i = cuda.grid(1)
    if i < x.size:
        x[i] = plus(x[i], amount)


@cuda.jit("void(float64[:], uint8)", fastmath=True, max_registers=32, cache=True)
def declared(out, n):
    out[0] = n + OFFSET


OFFSET = 100


def test_a_kernel_with_barriers_and_a_shuffle():
    @cuda.jit
    def mirror(x):
        tile, t = cuda.shared.array(0, np.int32), cuda.threadIdx.x
        tile[t] = x[t]
        cuda.syncthreads()
        x[t] = cuda.shfl_xor_sync(0xFFFFFFFF, tile[63 - t], 1)

    x = np.arange(64, dtype=np.int32)
    mirror[1, 64, 0, x.nbytes](x)
    assert_array_equal(x, 63 - (np.arange(64) ^ 1))


def test_a_signature_casts_numbers_and_keeps_the_globals_of_its_definition():
    out = np.zeros(4)
    declared[1, 1](out[::2], 258)
    assert out.tolist() == [3, 0, 0, 0]


def test_launches():
    x = cuda.to_device(np.zeros(5))
    increase.forall(5)(x, 1.0)
    increase.forall(0)(x, 1.0)
    increase[[1], (8, 1)](x, 1.0)
    pickle.loads(pickle.dumps(increase))[1, 8](x, 1.0)
    assert x.copy_to_host().tolist() == [3] * 5
    assert (increase[2, 8].griddim, increase[2, 8].blockdim) == ((2, 1, 1), (8, 1, 1))
    kept, changed = np.zeros(2), np.zeros(2)
    increase[1, 8](cuda.In(kept), 1.0)
    increase[1, 8](cuda.InOut(changed), 1.0)
    assert (kept.tolist(), changed.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("order", "CF")
def test_device_arrays(order):
    host = np.arange(24.0).reshape(4, 6).copy(order)
    x = cuda.to_device(host)
    for made in (x, cuda.device_array_like(host), cuda.device_array((4, 6), order=order)):
        assert (made.shape, made.strides, made.dtype) == (host.shape, host.strides, host.dtype)
        assert made.is_f_contiguous() == (order == "F")
    assert x.copy_to_host().strides == host.strides
    assert_array_equal(x.ravel(order).copy_to_host(), host.ravel(order))
    assert_array_equal(x.reshape(6, 4, order=order).copy_to_host(), host.reshape(6, 4, order=order))
    assert (x[1, 2], type(x[-1, -1])) == (8, np.float64)
    x[1, 2], x[3] = host[1, 2], host[3] = -1, 7
    x[:, 0] = host[:, 0] = np.arange(4.0)
    assert_array_equal(copy.copy(x), host)
    (other := cuda.device_array_like(x)).copy_to_device(x)
    assert_array_equal(other.copy_to_host(np.empty_like(host)), host)
    with pytest.raises(TypeError, match="incompatible dtype"):
        x.copy_to_device(host.astype("f4"))
    with pytest.raises(IndexError):
        x[4, 0]


def test_views_share_memory():
    x = cuda.to_device(np.zeros(6))
    for number, part in enumerate(x.split(2)):
        increase[1, 2](part, float(number))
    x.view(np.int64)[0] = np.float64(9).view(np.int64)
    assert x.reshape(2, 3).T.copy_to_host().tolist() == [[9, 1], [0, 2], [1, 2]]


def test_records():
    host = np.zeros(2, np.dtype([("id", "i4"), ("at", "f4")], align=True))
    x = cuda.to_device(host)
    x[1]["at"] = 2.5
    assert (x[1]["at"], x.copy_to_host().tolist()) == (2.5, [(0, 0), (0, 2.5)])


@pytest.mark.parametrize("make", [cuda.mapped_array, cuda.managed_array])
def test_memory_that_kernels_use_in_place(make):
    assert make((2, 3), order="F").strides == (8, 16)
    (x := make(6))[:] = 1
    increase[1, 8](x, 2.0)
    cuda.synchronize()
    assert x.tolist() == [3] * 6


def test_mapping_a_host_array():
    host = np.ones(4)
    with cuda.mapped(host) as x:
        increase[1, 4](x, 1.0)
        cuda.synchronize()
        assert host.tolist() == [2] * 4


def test_a_round_trip_through_pinned_memory():
    assert cuda.pinned_array((2, 3), order="F").strides == (8, 16)
    stream, host = cuda.stream(), cuda.pinned_array(5)
    host[:] = 1
    with stream.auto_synchronize():
        x = cuda.to_device(host, stream)
        increase[1, 8, stream](x, 1.0)
        x.copy_to_host(host, stream)
    assert host.tolist() == [2] * 5


def test_the_array_interface():
    class Foreign:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    stream = cuda.stream()
    x = cuda.to_device(np.zeros(4), stream)
    assert cuda.is_cuda_array(Foreign(x))
    assert cuda.as_cuda_array(Foreign(x)).stream.external
    assert cuda.to_device(np.zeros(4)).__cuda_array_interface__["stream"] is None
    increase[1, 1](Foreign(cuda.device_array(0)), 1.0)
    increase[1, 4](Foreign(x), 1.0)
    increase[1, 4](cuda.as_cuda_array(Foreign(x))[2:], 1.0)
    assert x.bind().copy_to_host().tolist() == [1, 1, 2, 2]
    with pytest.raises(TypeError, match="cuda array interface"):
        cuda.as_cuda_array(np.zeros(1))


def test_events_and_external_streams():
    own, x = cuda.stream(), cuda.to_device(np.zeros(3))
    stream, start, end = cuda.external_stream(int(own)), cuda.event(), cuda.event()
    start.record(stream)
    increase[1, 3, stream](x, 1.0)
    end.record(stream)
    end.synchronize()
    assert end.query()
    assert 0 <= cuda.event_elapsed_time(start, end) < 60_000
    assert x[2] == 1
    assert int(cuda.external_stream(0x1234)) == 0x1234  # It is never used.


def test_callbacks_and_await():
    stream, seen, called = cuda.stream(), [], threading.Event()
    stream.add_callback(lambda *given: (seen.append(given), called.set()), "mine")
    assert called.wait(60)
    assert seen == [(stream, 0, "mine")]

    async def wait():
        return await stream.async_done()

    assert asyncio.run(wait()) is stream


def test_devices():
    assert cuda.is_available()
    gpu = cuda.select_device(0)
    with cuda.gpus[0]:
        assert cuda.get_current_device().id == gpu.id == 0
    assert (gpu.WARP_SIZE, gpu.MAX_THREADS_PER_BLOCK) == (32, 1024)
    assert gpu.compute_capability >= (7, 5)
    assert min(gpu.ASYNC_ENGINE_COUNT, gpu.CLOCK_RATE, gpu.L2_CACHE_SIZE, gpu.PCI_BUS_ID + 1) > 0
    free, total = cuda.current_context().get_memory_info()
    assert 0 < free <= total
    with pytest.raises(IndexError):
        cuda.select_device(len(cuda.gpus))


def test_random_numbers():
    @cuda.jit
    def draw(out, states):
        out[cuda.grid(1)] = random.xoroshiro128p_next(states, cuda.grid(1))

    states, out = random.create_xoroshiro128p_states(3, seed=1), np.zeros(3, np.uint64)
    before = states.copy_to_host()
    draw[1, 3](out, states)
    assert before["s0"][0] == 0x910A2DEC89025CC1  # SplitMix64's first number for that seed
    assert len(set(out)) == 3
    assert_array_equal(out, before["s0"] + before["s1"])


def test_reduce():
    assert cuda.reduce(lambda a, b: a + b)(np.arange(100.0), init=5) == 4955


def test_vectorize():
    @numba.vectorize(["f8(f8, f8)"], target="cuda")
    def scaled(a, b):
        return 2 * a + b

    x = np.arange(5.0)
    assert_array_equal(scaled(x, 1.0), 2 * x + 1)
    assert_array_equal(scaled(cuda.to_device(x), cuda.to_device(x)).copy_to_host(), 3 * x)


def test_guvectorize():
    @numba.guvectorize(["void(f8[:], f8[:])"], "(n)->()", target="cuda")
    def ends(row, out):
        out[0] = row[0] + row[-1]

    assert ends(np.arange(6.0).reshape(2, 3)).tolist() == [2, 8]


def test_the_errors_that_programs_catch():
    @cuda.jit
    def untyped(x):
        x[0] = x.no_such_thing

    @cuda.jit(debug=True, opt=False)
    def divide(x):
        if x[0] < 0:
            raise ValueError("negative")
        x[0] = 1 / x[0]

    with pytest.raises(TypingError, match="no_such_thing"):
        untyped[1, 1](np.zeros(1))
    with pytest.raises(ValueError, match="negative"):
        divide[1, 1](-np.ones(1))
    with pytest.raises(ZeroDivisionError):
        divide[1, 1](np.zeros(1))
    with pytest.raises(ValueError, match="launch configuration"):
        increase(np.zeros(1), 1.0)
    with pytest.raises(CudaAPIError, match="OUT_OF_MEMORY"):
        cuda.device_array(1 << 45)


def test_an_exception_of_the_programs_own():
    class Refused(Exception):
        pass

    @cuda.jit(debug=True, opt=False)
    def refuse():
        raise Refused("no")

    with pytest.raises(Refused, match="no"):
        refuse[1, 1]()


def test_a_signature_keeps_the_arrays_in_a_tuple():
    tables = (np.ones(2),)

    @cuda.jit("void(float64[:])")
    def look_up(out):
        out[0] = tables[0][0]

    tables[0][0] = 2
    look_up[1, 1]((x := cuda.to_device(np.zeros(4)))[::2])
    assert x[0] == 1


def test_pointers_as_parameters():
    @cuda.jit("void(CPointer(int32), CPointer(int32), uint8)")
    def add(out, x, n):
        if cuda.grid(1) < n:
            out[cuda.grid(1)] += x[cuda.grid(1)]

    x, out = cuda.to_device(np.arange(4, dtype="i4")), cuda.to_device(np.ones(4, "i4"))
    add[1, 8](out[1:].__cuda_array_interface__["data"][0], int(x.gpu_data.device_pointer), 259)
    add[1, 8](0, 0, 0)
    assert out.copy_to_host().tolist() == [1, 1, 2, 3]


def test_the_drivers_copies_count_bytes():
    x, y, host = cuda.to_device(np.zeros(4, "u2")), cuda.mapped_array(4, "u2"), np.zeros(4, "u2")
    assert (driver.is_device_memory(x), driver.device_memory_size(x)) == (True, 8)
    driver.device_memset(y, 1, 8)
    cuda.synchronize()
    driver.device_to_device(x[1:], y, 4)
    driver.host_to_device(x, np.array([7, 8], "u2"), 2)
    driver.device_to_host(host, x.gpu_data, 6)
    assert host.tolist() == [7, 257, 257, 0]


def test_each_host_array_has_its_own_copy_and_the_last_goes_back_last():
    @cuda.jit
    def shift(first, second, is_first_written):
        source, target = (second, first) if is_first_written else (first, second)
        for i in range(1, 4):
            target[i] = source[i - 1]

    @cuda.jit
    def clear_first(first, second):
        first[0] = second[0] - second[0]

    shift[1, 1](x := np.arange(4.0), x, False)
    assert x.tolist() == [0, 0, 1, 2]
    shift[1, 1](x, x, True)
    clear_first[1, 1](x[2:], x)
    assert x.tolist() == [0, 0, 1, 2]
