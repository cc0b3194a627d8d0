import asyncio
import os
import signal
from concurrent.futures import Future

import peer as there
import pytest
from support import PATIENCE, assert_waiting, eventually, in_use, run_script

import nkcore as nk
from nkcore._sharing import transport

LONG = 4 * PATIENCE


def test_a_result_comes_back_from_a_fresh_process():
    future = nk.spawn(lambda x, fn: (os.getpid(), nk.full(2, x + fn)), 3, fn=4)
    assert isinstance(future, Future)
    assert not future.cancel()
    pid, sevens = future.result(LONG)
    assert pid == future.pid != os.getpid()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert nk.compare(sevens, 7)


def test_the_order_of_work_on_the_arguments_comes_back(first):
    a = nk.zeros(100, "i4")
    with nk.Latch(first, timeout=LONG):
        nk.fill(a, 1, stream=first)
        assert_waiting(nk.spawn(there.fill_after, a[1:], first.record(), 2).result(LONG))
    assert a[:3].to_numpy().tolist() == [1, 2, 2]


def test_the_order_comes_back_for_an_argument_that_was_closed(first):
    def fill_and_close(array, event):
        with array:
            there.fill_after(array, event, 2)

    a = nk.zeros(100, "i4")
    with nk.Latch(first, timeout=LONG):
        nk.spawn(fill_and_close, a, first.record()).result(LONG)
        assert_waiting(a)
    assert nk.compare(a, 2)


def test_a_crash_shows_though_a_forked_grandchild_lives(tmp_path):
    def fork_and_crash():
        if not (pid := os.fork()):
            signal.pause()
        (tmp_path / "pid").write_text(str(pid))
        os._exit(9)

    try:
        with pytest.raises(nk.PeerError, match="status 9"):
            nk.spawn(fork_and_crash).result(PATIENCE)
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


@pytest.mark.parametrize("kind", [KeyError, asyncio.CancelledError])
def test_an_exception_brings_its_traceback(kind):
    def fail_over_there():
        raise kind("absent")

    error = nk.spawn(fail_over_there).exception(LONG)
    assert (type(error), error.args) == (kind, ("absent",))
    assert "in fail_over_there" in str(error.__cause__)


def test_what_cannot_travel_becomes_an_error():
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    def fail():
        raise Awkward("a", "b")

    futures = nk.spawn(fail), nk.spawn(lambda: (n for n in ()))
    with pytest.raises(RuntimeError, match="Awkward: ab"):
        futures[0].result(LONG)
    with pytest.raises(TypeError, match="generator"):
        futures[1].result(LONG)
    for call in ((7,), (print, (n for n in ()))):
        with pytest.raises(TypeError):
            nk.spawn(*call)


def test_a_crash_and_a_kill_are_peer_errors(pool):
    crashing = nk.spawn(lambda a: os._exit(9), nk.zeros(4, memory=pool))
    stalling = nk.spawn(lambda a: signal.pause(), nk.zeros(4, memory=pool))
    stalling.kill()
    with pytest.raises(nk.PeerError, match="status 9"):
        crashing.result(LONG)
    with pytest.raises(nk.PeerError, match="signal 9"):
        stalling.result(LONG)
    eventually(lambda: not in_use(pool))


def test_a_channel_end_moves_to_the_child():
    ours, theirs = nk.Channel.pair()
    future = nk.spawn(lambda end: sum(end), theirs)
    assert theirs.closed
    with ours:
        for number in range(5):
            ours.send(number)
    assert future.result(LONG) == 10


def test_an_exception_there_is_not_a_clean_end_of_its_channels():
    ours, theirs = nk.Channel.pair()
    future = nk.spawn(lambda end: 1 / 0, theirs)
    with ours, pytest.raises(nk.PeerError):
        ours.recv(LONG)
    assert type(future.exception(LONG)) is ZeroDivisionError


def test_kernels_from_a_main_with_no_file_go_by_value():
    printed = run_script(
        """
        import nkcore as nk
        from numba import cuda

        FACTOR = 3

        @cuda.jit(device=True)
        def scaled(value):
            return FACTOR * value

        @nk.kernel(fastmath=True)
        def scale(x):
            x[cuda.grid(1)] = scaled(x[cuda.grid(1)])

        def work(x):
            scale[1, x.size](x)

        x = nk.full(2, 5)
        nk.spawn(work, x).result()
        print(x.to_numpy().tolist())
        """
    )
    assert printed == "[15, 15]\n"


def test_a_child_does_not_outlive_a_killed_parent():
    printed = run_script(
        """
        import os, signal, nkcore as nk
        ours, theirs = nk.Channel.pair()
        future = nk.spawn(lambda end: (end.send(os.getpid()), signal.pause()), theirs)
        print(ours.recv(), flush=True)
        os._exit(0)
        """
    )
    eventually(lambda: not transport.is_running(int(printed)))


@pytest.mark.gpu
def test_a_gpu_fault_stays_in_the_child():
    def fault():
        import cupy

        stream = nk.device().stream()
        nk.zeros(1, stream=stream).synchronize()
        with stream.to_cupy():
            cupy.RawKernel('extern "C" __global__ void f() { __trap(); }', "f")((1,), (1,), ())

    with pytest.raises(nk.DeviceError, match="restart"):
        nk.spawn(fault).result(LONG)
    assert nk.compare(nk.full(4, 1), 1)
