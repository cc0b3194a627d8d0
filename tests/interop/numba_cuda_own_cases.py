"""More cases for `--nk-numba`: those that need a latch, and what nkcore refuses."""

import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import config, cuda
from numba.core import bytecode
from numba.core.errors import TypingError
from numba.cuda.cudadrv.driver import CudaAPIError
from numba_cuda_cases import increase, plus

import nkcore as nk
from nkcore.interop._numba_cuda import streams


def held(stream):
    return nk.Latch(stream.ready())


def recorded(stream):
    (event := cuda.event()).record(stream)
    return event


def assert_behind(stream, event):
    with pytest.raises(TimeoutError):
        stream.inner.synchronize(timeout=0.05)
    assert not event.query()


@pytest.mark.parametrize("step", [1, -1], ids=["default first", "default last"])
def test_a_stream_and_the_default_stream_wait_for_each_other(step):
    first, second = [cuda.default_stream(), cuda.stream()][::step]
    for _ in range(2):
        with held(first):
            recorded(first)
            assert_behind(second, later := recorded(second))
        later.synchronize()


def test_two_streams_wait_for_each_other_only_by_an_event():
    first, second = cuda.stream(), cuda.stream()
    with held(first):
        event = recorded(first)
        recorded(second).synchronize()
        event.wait(second)
        assert_behind(second, recorded(second))
    cuda.synchronize()
    assert event.query()


def test_a_copy_to_pinned_memory_is_only_queued():
    stream, x, host = cuda.stream(), cuda.to_device(np.ones(4)), cuda.pinned_array(4)
    x.copy_to_host(host)
    host[:] = 0
    with held(stream):
        x.copy_to_host(host, stream)
        assert host.tolist() == [0] * 4
    stream.synchronize()
    assert host.tolist() == [1] * 4


@cuda.jit
def take(out, x):
    out[0] = x[0]


@pytest.mark.parametrize(
    "call",
    [lambda out: out.copy_to_device(np.ones(1)), lambda out: take[1, 1](out, np.ones(1))],
    ids=["copy", "launch"],
)
def test_a_call_that_blocks_in_numba_cuda_waits_for_a_copy_to_pinned_memory(call):
    stream, x, host = cuda.stream(), cuda.to_device(np.ones(4)), cuda.pinned_array(4)
    call(out := cuda.device_array(1))
    x.copy_to_host(host)
    host[:] = 0
    with ThreadPoolExecutor(1) as thread, held(stream):
        x.copy_to_host(host, stream)
        seen = thread.submit(lambda: (call(out), host.tolist())[1])
        with pytest.raises(TimeoutError):
            seen.result(timeout=0.1)
    assert seen.result() == [1] * 4


def test_its_arrays_are_nkcores():
    x = cuda.to_device(np.zeros(3))
    increase[1, 3](x, 2.0)
    assert nk.asarray(x).device is nk.device()
    assert nk.asarray(x).to_numpy().tolist() == [2] * 3


def test_too_large_a_block_is_the_drivers_error():
    with pytest.raises(CudaAPIError, match="INVALID_VALUE") as caught:
        increase[1, 2048](np.zeros(1), 1.0)
    assert not hasattr(cuda, "core") or "CUDAError" in str(type(caught.value).mro())


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("get_ipc_handle", lambda: cuda.device_array(1).get_ipc_handle()),
        ("open_ipc_array", lambda: cuda.open_ipc_array(b"", 1, "f8")),
        ("set_memory_manager", lambda: cuda.set_memory_manager(None)),
        ("Context.memalloc", lambda: cuda.current_context().memalloc(8)),
        ("device_extents", lambda: cuda.cudadrv.driver.device_extents(None)),
        ("inspect_llvm", lambda: increase.inspect_llvm()),
        (r"void\*", lambda: cuda.jit("void(voidptr)")(lambda p: None)),
    ],
)
def test_what_is_not_served_is_named(name, use):
    with pytest.raises(NotImplementedError, match=f"nkcore does not serve .*{name}"):
        use()


def test_a_device_function_can_be_read_as_compile_ptx_reads_it():
    assert bytecode.get_function_object(plus) is plus.py_func
    assert plus.__code__ is plus.py_func.__code__


@pytest.mark.parametrize("value", [7, np.arange(100.0)], ids=["number", "row"])
def test_a_broadcast_value_is_not_spread_on_the_host(value):
    x = cuda.device_array((500, 100))
    x[:] = -value  # This compiles.
    with held(cuda.default_stream()):
        tracemalloc.start()
        x.setitem(..., value, cuda.default_stream())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes
    assert (x.copy_to_host() == value).all()


def test_the_setting_for_debug_builds_counts(monkeypatch):
    monkeypatch.setattr(getattr(cuda, "config", config), "CUDA_DEBUGINFO_DEFAULT", 1)

    @cuda.jit(opt=False)
    def refuse():
        raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        refuse[1, 1]()


def test_a_pointer_to_memory_of_unknown_size_is_refused():
    with pytest.raises((NotImplementedError, ValueError), match="memory"):
        cuda.jit("void(CPointer(int32))")(lambda p: None)[1, 1](np.zeros(1).ctypes.data)


def test_a_managed_array_as_a_global_is_never_read_as_a_constant():
    (table := cuda.managed_array(1))[0] = 1

    def look_up(out):
        out[0] = table[0]

    kernel, out = cuda.jit(look_up), np.zeros(1)
    if nk.device().kind == "cpu":
        with pytest.raises(TypingError, match="a device array as a global"):
            kernel[1, 1](out)
    else:
        kernel[1, 1](out)
        table[0] = 2
        kernel[1, 1](out)
        assert out[0] == 2


def test_a_helper_that_would_keep_an_old_global_is_warned_of():
    @cuda.jit(device=True)
    def scaled(x):
        return factor * x

    def launch_another():
        @cuda.jit
        def scale(x):
            x[0] = scaled(x[0])

        scale[1, 1](x := np.ones(1))
        return x[0]

    factor = 2
    with warnings.catch_warnings(action="error"):
        assert launch_another() == launch_another() == 2
    factor = 3
    with pytest.warns(Warning, match="a global of scaled has changed"):
        assert launch_another() == 3


def test_a_call_that_a_callback_holds_up_says_so(monkeypatch):
    monkeypatch.setattr(streams, "_PATIENCE", 0)
    stream, told, messages = cuda.stream(), threading.Event(), []
    stream.add_callback(lambda *_: told.wait())
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: (messages.append(str(message)), told.set())
        cuda.to_device(np.ones(1), stream=stream)
    assert "must not wait for this thread" in messages[0]
