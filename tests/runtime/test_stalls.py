"""One stream, thread or shortage must not stop the rest, and nothing may grow without bound."""

import gc
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from internals import backend_of, heap_of, state_of
from numba import cuda
from peer import Peer, share_sevens
from support import PATIENCE, eventually, in_use, increase, run_script

import nkcore as nk
from nkcore._sharing import transport


@nk.kernel
def spin_until(flag):
    for _ in range(200_000):  # 20 s at the least
        if cuda.atomic.add(flag, 0, 0):
            break
        cuda.nanosleep(100_000)


@pytest.mark.gpu
def test_a_full_queue_stops_only_the_thread_that_fills_it(device, first, second):
    flag, a, b = nk.zeros(1, "i4", memory=device.pinned_memory), nk.zeros(4), nk.zeros(4)
    words = np.asarray(flag)
    increase[1, 4, second](b, 1), b.to_numpy()
    start = state_of(first).position
    spin_until[1, 1, first](flag)

    def flood():
        for _ in range(3000):
            increase[1, 4, first](a, 1)

    with ThreadPoolExecutor(1) as other:
        flooding = other.submit(flood)
        try:
            eventually(lambda: state_of(first).position > start + 700)
            for turn in range(2, 200):
                increase[1, 4, second](b, 1)
                assert b.to_numpy()[0] == turn
            assert not flooding.done()
            assert not first.is_done
        finally:
            words[0] = 1
        flooding.result(PATIENCE)
    assert nk.compare(a, 3000)


@pytest.mark.parametrize("step", ["send", "poll", "receive"])
def test_a_collectors_callback_can_attach_during_an_attach(monkeypatch, step):
    names, found = [f"{which}-{os.getpid()}" for which in ("outer", "inner")], []
    real = getattr(transport, step)

    def collecting(*arguments, **keywords):
        if sys._getframe(1).f_globals["__name__"].endswith("peers") and is_attaching():
            monkeypatch.undo()
            found.append(nk.attach(names[1], timeout=PATIENCE))
        return real(*arguments, **keywords)

    def is_attaching():
        frame = sys._getframe()
        while frame and frame.f_code is not nk.attach.__code__:
            frame = frame.f_back
        return frame is not None

    with Peer() as owner:
        for name in names:
            owner(share_sevens, name)
        monkeypatch.setattr(transport, step, collecting)
        found.append(nk.attach(names[0], timeout=PATIENCE))
        assert [one[0].item() for one in found] == [7, 7]


def test_dropping_arrays_at_the_descriptor_limit_helps_the_next_call():
    printed = run_script(
        """
        import contextlib, os, resource, nkcore as nk
        memory = nk.device().pinned_memory if nk.device().kind == "cuda" else nk.device().memory
        nk.zeros(1).synchronize(), nk.Channel.pair()
        limit = len(os.listdir("/proc/self/fd")) + 40
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        calls = nk.Channel.pair, lambda: nk.empty(9, memory=nk.Pool(kind="pinned"))
        for call in calls:
            arrays, files = [nk.empty(2 << 20, "u1", memory=memory) for _ in range(20)], []
            with contextlib.suppress(OSError):
                while True:
                    files.append(open(os.devnull))
            try:
                call()
            except nk.Error as error:
                print("ulimit -n" in str(error))
            del arrays
            call()
            for file in files:
                file.close()
    """,
        NKCORE_PRETEND="",
    )
    assert printed.split() == ["True", "True"]


def calls_in(function):
    """Work is counted in calls, which no machine's speed affects."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_closed_pools_with_a_live_array_cost_nothing_later():
    def make():
        return nk.empty(8, memory=nk.Pool())

    make()
    alone = min(calls_in(make) for _ in range(3))
    kept = [make() for _ in range(100)]
    assert min(calls_in(make) for _ in range(3)) < alone + 100
    pool = nk.Pool()
    kept = nk.zeros(8, memory=pool)
    heap = heap_of(pool)
    pool.close()
    assert heap.reserved
    del kept
    eventually(lambda: not heap.reserved)


@pytest.mark.parametrize("why", ["on loan", "in use"])
def test_pending_arrays_cost_nothing_later(pool, first, second, why):
    from multiprocessing.reduction import ForkingPickler

    a = nk.zeros(4)
    a.to_torch()
    alone = min(calls_in(a.to_torch) for _ in range(3))
    arrays, handles = [nk.zeros(4, memory=pool) for _ in range(200)], []
    with nk.Latch(first), nk.Latch(second):
        for one in arrays:
            if why == "on loan":
                handles.append(ForkingPickler.dumps(one))
            else:
                one.record_stream(first), one.record_stream(second)
        del arrays, one
        assert pool.stats().pending
        assert min(calls_in(pool.stats) for _ in range(3)) < alone + 200
    assert min(calls_in(a.to_torch) for _ in range(3)) < alone + 100
    for handle in handles:
        ForkingPickler.loads(handle)
    eventually(lambda: not in_use(pool))


def test_an_array_that_passes_through_many_streams_takes_linear_memory(device):
    def peak(count):
        a, streams = nk.zeros(8), [device.stream() for _ in range(count)]
        tracemalloc.start()
        for stream in streams:
            nk.fill(a, 1, stream=stream)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        device.synchronize()
        return found

    assert peak(800) < 8 * peak(200)


def test_a_dropped_kernel_is_unloaded_once_its_launches_are_done(device, first):
    a, names = nk.zeros(4), backend_of(device).kernel_names
    for _ in range(20):
        nk.kernel(increase.py_func)[1, 4, first](a, 1)
        gc.collect()
    first.synchronize()
    before = len(names)
    for _ in range(20):
        nk.kernel(increase.py_func)[1, 4, first](a, 1)
        gc.collect(), first.synchronize()
    assert len(names) <= before + 1
    assert nk.compare(a, 40)


def test_a_first_wait_needs_no_descriptor():
    script = """
        import contextlib, os, resource
        import nkcore as nk

        a, side = nk.full(1024, 1.0), nk.device().stream()
        nk.device().synchronize()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with contextlib.suppress(OSError):
            while True:
                os.dup(1)
        a.synchronize()
        nk.fill(a, 2, stream=side)
        side.synchronize()
        print("done")
    """
    assert run_script(script) == "done\n"
