import copy
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
from internals import events_on
from numba import cuda
from support import PATIENCE, assert_waiting, eventually, increase, python, run_script

import nkcore as nk


def test_there_is_one_object_for_each_device(device):
    assert (
        nk.device(device.name) is nk.device(device) is pickle.loads(pickle.dumps(device)) is device
    )
    assert nk.device("cpu") is nk.device("cpu:0") is nk.devices()[-1] is not nk.device("cpu:1")
    assert device.name == f"{device.kind}:{device.index}"
    assert device.sm_count >= 1
    assert device.default_stream.device is device


def test_asking_for_a_missing_gpu_fails():
    result = python(
        "-c", "import nkcore; nkcore.empty(1)", NKCORE_DEVICE="cuda", CUDA_VISIBLE_DEVICES=""
    )
    assert "DeviceError: there is no cuda:0" in result.stderr


def test_a_gpu_without_a_toolchain_is_an_error_and_not_the_cpu():
    printed = run_script(
        """
        import sys
        import nkcore as nk
        from nkcore._backends.cuda import driver
        driver.gpu_count = lambda: 1
        sys.modules["numba_cuda"] = None
        try:
            nk.device()
        except nk.DeviceError as error:
            print(error)
        """,
        NKCORE_DEVICE="",
    )
    assert "pip install 'cuda-bindings>=" in printed


@pytest.mark.parametrize("by_event", [True, False])
def test_a_stream_stays_behind_what_it_waits_for(first, second, by_event):
    with nk.Latch(first):
        second.wait(first.record() if by_event else first)
        assert_waiting(second)
    second.synchronize(timeout=PATIENCE)
    assert second.is_done


def test_an_event_is_one_point(first, second):
    before = first.record()
    with nk.Latch(first):
        after = first.record()
        second.wait(before)
        second.synchronize(timeout=PATIENCE)
        assert before.is_done
        assert_waiting(after)
    after.synchronize()


def test_the_device_waits_for_every_stream_even_a_closed_one(device, first):
    with nk.Latch(first):
        a = nk.full(4, 1, stream=first)
        first.close()
        with pytest.raises(TimeoutError):
            device.synchronize(timeout=0.05)
        device.stream().synchronize(timeout=PATIENCE)
    device.synchronize()
    assert a.is_done
    with pytest.raises(nk.ClosedError):
        nk.fill(a, 0, stream=first)


def test_streams_are_reused(device):
    assert len({device.stream(priority=-1).handle for _ in range(200)}) <= 2


def test_timing_events_measure_the_time_between_them(first):
    start = first.record(timing=True)
    nk.Latch(first, timeout=0.05)
    end = first.record(timing=True)
    assert 0.045 <= end.elapsed_since(start) < PATIENCE
    with pytest.raises(ValueError, match="timing=True"):
        first.record().elapsed_since(start)
    end.close()
    with pytest.raises(nk.ClosedError):
        end.synchronize()


def test_timeouts(device, first):
    a = nk.zeros(1, stream=first)
    waitables = first, first.record(), a, nk.compare(a, 0), device
    for waitable in waitables:
        with pytest.raises(ValueError, match="timeout"):
            waitable.synchronize(timeout=-1)
        with pytest.raises(TypeError, match="timeout"):
            waitable.synchronize(timeout="1")
    device.synchronize()
    for waitable in waitables:
        waitable.synchronize(timeout=0)


@pytest.mark.parametrize("wait", ["stream", "device", "to_numpy", "comparison"])
def test_ctrl_c_interrupts_a_wait(device, first, wait):
    with nk.Latch(first, timeout=PATIENCE) as latch:
        a = nk.full(8, 3, stream=first)
        call = {
            "stream": first.synchronize,
            "device": device.synchronize,
            "to_numpy": a.to_numpy,
            "comparison": nk.compare(a, 3).__bool__,
        }[wait]
        interrupt = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            call()
        assert latch.is_held
    assert nk.compare(a, 3)


def test_a_long_wait_leaves_the_core_idle(first):
    with nk.Latch(first):
        start = time.thread_time()
        with pytest.raises(TimeoutError):
            first.synchronize(timeout=1)
        assert time.thread_time() - start < 0.5


def test_a_latch_holds_work_back(first):
    a = nk.zeros(4, "i4", memory=first.device.pinned_memory)
    seen = np.asarray(a)
    latch = nk.Latch(first)
    nk.fill(a, 1, stream=first)
    assert_waiting(a)
    assert (latch.is_held, latch.timed_out, seen.sum()) == (True, False, 0)
    latch.release()
    latch.release()
    a.synchronize()
    assert (latch.is_held, latch.timed_out, seen.sum()) == (False, False, 4)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy])
def test_a_latch_cannot_be_pickled_or_copied(first, duplicate):
    with nk.Latch(first) as latch, pytest.raises(TypeError, match="a Latch cannot be pickled"):
        duplicate(latch)


def test_a_latch_that_times_out_lets_the_work_run_and_says_why(first):
    with (
        pytest.raises(nk.LatchError, match="host synchronize"),
        nk.Latch(first, timeout=0.01) as latch,
    ):
        a = nk.full(4, 1, stream=first)
        assert nk.compare(a, 1)
        assert (latch.is_held, latch.timed_out) == (False, True)


def test_the_timeout_counts_from_when_the_stream_gets_there(first):
    with nk.Latch(first):
        inner = nk.Latch(first, timeout=0.001)
        assert_waiting(first)
        assert inner.is_held
    eventually(lambda: inner.timed_out)


@pytest.mark.parametrize("timeout", [None, -1, float("inf"), float("nan")])
def test_a_latch_needs_a_finite_timeout(first, timeout):
    with pytest.raises(ValueError, match="timeout"):
        nk.Latch(first, timeout=timeout)


def test_nothing_is_loaded_behind_a_latch(first, second):
    @nk.kernel
    def mark(x):
        x[cuda.grid(1)] = 1

    a = nk.zeros(1)
    with nk.Latch(first), pytest.raises(nk.LatchError, match=r"mark\.compile"):
        mark[1, 1, second](a)
    mark.compile(a)
    with nk.Latch(first):
        mark[1, 1, second](a)
        assert a.item() == 1


@pytest.mark.parametrize("operation", ["kernel", "fill", "record"])
def test_the_thousandth_operation_behind_a_latch_is_refused(first, operation):
    a = nk.zeros(1, "i8", stream=first)
    increase[1, 1, first](a, 0)
    queue = {
        "kernel": lambda: increase[1, 1, first](a, 1),
        "fill": lambda: nk.fill(a, 999, stream=first),
        "record": first.record,
    }[operation]
    with nk.Latch(first):
        for _ in range(999):
            queue()
        with pytest.raises(nk.LatchError, match="1,000"):
            queue()
    assert a.item() == (0 if operation == "record" else 999)
    queue()


@pytest.mark.parametrize("operation", ["compare", "copy", "upload", "wait"])
def test_no_kind_of_operation_fills_the_queue_unnoticed(first, second, operation):
    a, b = nk.zeros(4), nk.zeros(4)
    queue = {
        "compare": lambda: nk.compare(a, b, stream=first),
        "copy": lambda: nk.copy(a, b, stream=first),
        "upload": lambda: nk.copy(a, np.ones(4), stream=first),
        "wait": lambda: (nk.fill(a, 1, stream=first), nk.fill(a, 2, stream=second)),
    }[operation]
    with nk.Latch(first) as latch:
        with pytest.raises(nk.LatchError, match="1,000"):
            for _ in range(1000):
                queue()
        assert latch.is_held


def test_a_written_host_array_is_refused_behind_a_latch(first, second):
    host, a = np.zeros(4), nk.zeros(4)
    increase[1, 4](host, 1.0)
    with nk.Latch(first):
        nk.fill(a, 5, stream=first)
        for call in (
            lambda: increase[1, 4, first](host, 1.0),
            lambda: nk.fill(host, 2, stream=first),
            lambda: nk.copy(host, a, stream=second),
        ):
            with pytest.raises(nk.LatchError, match="host array"):
                call()
        increase[1, 4, second](host, 1.0)
    assert host.tolist() == [2] * 4


def test_a_first_latch_leaves_every_builtin_usable_and_exit_releases_it():
    printed = run_script(
        """
        import nkcore as nk
        device = nk.device()
        latch = nk.Latch(device.stream(), timeout=200)
        a = nk.full((5, 7), 2, "bfloat16")
        print(nk.compare(a.T.copy(), 2).equal)
        nk.fill_pattern(a)
        print(nk.verify_pattern(a).equal, latch.is_held)
        """
    )
    assert printed.split() == ["True"] * 3


def test_a_forked_child_is_told_to_use_spawn():
    printed = run_script(
        """
        import os, sys, warnings
        import nkcore as nk
        from support import increase
        warnings.simplefilter("ignore", DeprecationWarning)
        a = nk.full(100, 1.0)
        increase[1, 100](a, 1.0)
        increase[1, 100](a, 1.0)
        if os.fork() == 0:
            launch = lambda: increase[1, 100](a, 1.0)
            for use in (a.to_numpy, launch, lambda: nk.empty(1), nk.device):
                try:
                    use()
                except nk.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            a.close()
            sys.exit(0)
        print(os.wait()[1] == 0, nk.compare(a, 3).equal)
        """
    )
    assert printed.split() == ["True"] * 6


def test_polling_does_not_flood_a_held_stream(first):
    with nk.Latch(first):
        for _ in range(3000):
            with pytest.raises(TimeoutError):
                first.synchronize(timeout=0)
        assert events_on(first) <= 20
    first.synchronize(timeout=PATIENCE)
