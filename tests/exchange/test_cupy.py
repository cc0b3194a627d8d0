import weakref

import numpy as np
import pytest
from support import PATIENCE, assert_waiting, increase

import nkcore as nk

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.mark.parametrize("shape", [(0,), (3, 0), (), (3, 4)])
def test_shapes_survive_both_ways(cupy, shape):
    theirs = cupy.ones(shape, "f2")
    ours = nk.asarray(theirs)
    assert (ours.shape, ours.dtype, ours.ptr) == (shape, "f2", theirs.data.ptr)
    assert nk.compare(theirs, 1)
    for back in (ours.to_cupy(), cupy.asarray(ours.copy()), cupy.from_dlpack(ours.copy())):
        assert (back.shape, back.dtype) == (shape, "f2")
        assert (back.get() == 1).all()


@pytest.mark.parametrize("export", ["to_cupy", "asarray", "from_dlpack"])
def test_a_view_has_our_strides_and_outlives_close(cupy, pool, export):
    values = np.arange(12, dtype="u4").reshape(3, 4)
    a = nk.to_device(values, memory=pool)[:, ::-1].T
    view = a.to_cupy() if export == "to_cupy" else getattr(cupy, export)(a)
    a.close()
    nk.zeros((3, 4), "u4", memory=pool).synchronize()
    assert view.strides == (-4, 16)
    np.testing.assert_array_equal(view.get(), values[:, ::-1].T)
    del a, view
    assert pool.stats().live == 0


def test_to_cupy_orders_the_current_stream_without_blocking(cupy, first):
    a = nk.zeros(100, "i4")
    with cupy.cuda.Stream(non_blocking=True) as side:
        with nk.Latch(first):
            nk.fill(a, 7, stream=first)
            view = a.to_cupy()
            assert_waiting(nk.Stream.borrow(side))
        assert (view.get() == 7).all()


def test_an_array_is_ordered_against_the_current_stream_both_ways(cupy, device, first):
    with cupy.cuda.Stream(non_blocking=True) as side:
        theirs, current = cupy.zeros(1 << 26, "f4"), nk.Stream.borrow(side)
        for stream in (first, None) * 10:
            theirs += 1
            increase.forall(theirs.size, stream=stream)(theirs, 1.0)
        assert float(theirs.min()) == float(theirs.max()) == 40
        for held, waiting in ((current, first), (first, current)):
            with nk.Latch(held):
                nk.fill(theirs, 1, stream=first)
                assert_waiting(waiting)
        with nk.Latch(device.default_stream):
            nk.compare(theirs, 1).synchronize(timeout=PATIENCE)


def test_a_stream_that_cupy_dropped_stays_valid_for_us(cupy):
    a = nk.zeros(100, "i4")
    with cupy.cuda.Stream(non_blocking=True):
        view = cupy.from_dlpack(a)
        view += 1
    increase[1, 100](a, 1)
    assert nk.compare(a, 2)


def test_our_streams_and_pinned_memory_work_in_cupy(cupy, device, first):
    pinned = nk.zeros(8, "i4", memory=device.pinned_memory)
    with first.to_cupy():
        assert cupy.cuda.get_current_stream().ptr == first.handle
        pinned.to_cupy()[...] = 3
    assert np.asarray(pinned).tolist() == [3] * 8


def test_numba_arrays_work_through_their_interface():
    from numba import cuda

    theirs = cuda.to_device(np.zeros(8))
    increase[1, 8](theirs, 2.0)
    assert theirs.copy_to_host().tolist() == [2] * 8


def test_streams_that_were_only_waited_for_are_let_go(cupy, first):
    theirs, streams = cupy.zeros(4), []
    for _ in range(100):
        with cupy.cuda.Stream(non_blocking=True) as side:
            increase[1, 4, first](theirs, 1.0)
            streams.append(weakref.ref(side))
        first.synchronize()
    nk.reclaim()  # It finds them dropped, and marks the end of their work.
    cupy.cuda.Device().synchronize()
    nk.reclaim()
    assert sum(stream() is not None for stream in streams) <= 2
