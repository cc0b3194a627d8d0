"""Where nkcore reads another project's frames, it knows this version, and says if it does not."""

import gc
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import in_use, python

import nkcore as nk
from nkcore import _sharing
from nkcore._base import internals

LOOPS = [(module, name) for module, names in _sharing._UNATTENDED.items() for name in names]


@pytest.mark.parametrize(("module", "function"), LOOPS)
def test_this_python_has_the_loops_that_pickle_unattended(module, function):
    __import__(module)
    assert internals.has_function(module, function)
    assert not internals.has_function(module, f"{function}_renamed")
    assert not internals.has_function(module, function, "renamed")


def test_a_function_that_a_tool_has_wrapped_is_not_reported(monkeypatch):
    monkeypatch.setattr("multiprocessing.pool.worker", lambda *arguments: None)
    assert internals.has_function("multiprocessing.pool", "worker")


def test_a_changed_python_is_reported_once_and_no_message_is_lost():
    script = """if True:
        from multiprocessing import get_context, process, queues

        code = process.BaseProcess._bootstrap.__code__
        names = tuple(name.replace("exitcode", "status") for name in code.co_varnames)
        process.BaseProcess._bootstrap.__code__ = code.replace(co_varnames=names)
        queues.Queue._feed.__code__ = queues.Queue._feed.__code__.replace(co_qualname="pump")

        import nkcore as nk

        queue = get_context("spawn").Queue()
        for _ in range(2):
            queue.put(nk.zeros(3))
            assert queue.get(timeout=60).size == 3
    """
    result = python("-W", "error::RuntimeWarning", "-c", script)
    assert result.returncode == 0, result.stderr
    exiting, feeding = result.stderr.splitlines()
    assert "does not know this Python's multiprocessing.process.BaseProcess._bootstrap" in exiting
    assert "does not know this Python's multiprocessing.queues.Queue._feed" in feeding


@pytest.fixture
def numbas_launch(monkeypatch):
    """numba-cuda's own launch, with a function in the place of the driver."""
    from numba.cuda import dispatcher
    from numba.cuda.typing.typeof import typeof

    def launch(make_array, in_driver):
        kernel = object.__new__(dispatcher._Kernel)
        function = SimpleNamespace(kernel=None)
        vars(kernel).update(
            _codelibrary=SimpleNamespace(get_cufunc=lambda: function),
            signature=SimpleNamespace(args=[typeof(make_array()), typeof(1.0), typeof(1.0)]),
            extensions=[],
            debug=False,
            cooperative=False,
        )
        monkeypatch.setattr(dispatcher, "LaunchConfig", lambda **sizes: None)
        monkeypatch.setattr(dispatcher, "launch", lambda *arguments: in_driver())
        # One by one, so that only its export holds the array by the time of the launch.
        arguments = (make() for make in (make_array, float, float))
        kernel.launch(arguments, 1, 1, SimpleNamespace(handle=-1))

    return launch


def test_an_export_to_numba_lasts_until_its_kernel_is_queued(numbas_launch):
    def look():
        gc.collect()
        seen.append(in_use(pool))

    seen = []
    with nk.Pool("cpu") as pool:
        numbas_launch(lambda: nk.empty(256, "u1", memory=pool), look)
        look()
    assert seen == [256, 0]


def test_a_changed_numba_is_refused(numbas_launch, monkeypatch):
    from numba.cuda import args, dispatcher

    kernel, hint = dispatcher._Kernel, args.Out
    for function in (kernel.launch, kernel._prepare_args, hint.to_device):
        code = function.__code__
        names = tuple(name.replace("retr", "afterwards") for name in code.co_varnames)
        monkeypatch.setattr(function, "__code__", code.replace(co_varnames=names))
    with pytest.raises(nk.DeviceError, match=r"wrap the kernel in nk\.kernel"):
        numbas_launch(lambda: nk.empty(1, device="cpu"), pytest.fail)
    assert np.from_dlpack(nk.zeros(1, device="cpu")) == 0


def test_without_the_gil_no_other_threads_frames_are_read(monkeypatch):
    def hold(theirs):
        meeting.wait()
        meeting.wait()

    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    meeting, ours = threading.Barrier(2), nk.empty(1)
    thread = threading.Thread(target=hold, args=(ours,))
    thread.start()
    meeting.wait()
    (block,) = [block for block in nk.memory_report().blocks if block.ptr == ours.ptr]
    meeting.wait()
    thread.join()
    assert any("`ours`" in name for name in block.holders)
    assert not any("`theirs`" in name for name in block.holders)
