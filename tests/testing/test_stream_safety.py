import numpy as np
import pytest
from support import assign, increase

import nkcore as nk
from nkcore.testing import assert_stream_safe


def wrong_stream(name=r"result"):
    return pytest.raises(AssertionError, match=f"wrong stream.*{name}")


def two_steps(x, amount, stream, stray=None):
    out = nk.empty_like(x, stream=stream)
    assign.forall(x.size, stream=stray or stream)(out, x)
    if stray:
        stream.wait(stray)
    increase.forall(x.size, stream=stream)(out, amount)
    return {"out": out}


@pytest.mark.parametrize("values", [np.arange(8.0), np.arange(8), np.zeros(8, "i8")], ids=repr)
def test_a_step_on_the_wrong_stream_is_found(values, second):
    x = nk.to_device(values)[::-1]
    assert_stream_safe(two_steps, x, 1)
    with wrong_stream(r"result\['out'\]"):
        assert_stream_safe(lambda *args, stream: two_steps(*args, stream, second), x, 1)
    assert nk.compare(x, values[::-1])


def test_inputs_that_are_written_count_as_results():
    x = nk.full(8, 3)
    assert_stream_safe(lambda x, stream: increase[1, 8, stream](x, 1), x)
    assert nk.compare(x, 4)
    with wrong_stream(r"inputs\[0\]"):
        assert_stream_safe(lambda x, stream: increase[1, 8](x, 1), x)


def test_a_host_synchronize_is_reported_as_that():
    with pytest.raises(AssertionError, match="synchronizes the host"):
        assert_stream_safe(lambda x, stream: stream.synchronize(), nk.zeros(8), timeout=0.1)


def test_an_error_behind_the_latch_leaves_the_inputs_as_they_were(device):
    def fails_the_second_time(x, stream):
        if stream is not device.default_stream:
            raise KeyError("its own error")

    x = nk.full(8, 3.0)
    with pytest.raises(KeyError, match="its own"):
        assert_stream_safe(fails_the_second_time, x)
    assert nk.compare(x, 3)
    with pytest.raises(ValueError, match="device array"):
        assert_stream_safe(fails_the_second_time, np.zeros(8))


def in_steps(on_stream, stray_step):
    def function(x, stream):
        for step in range(3):
            with on_stream(stream.device.default_stream if step == stray_step else stream):
                x = x * 2 + 1
        return x

    return function


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_each_stray_step_of_another_library_is_found(library, device):
    module = __import__(library)
    if library == "cupy":
        x, on_stream = module.arange(1000, dtype="f4"), nk.Stream.to_cupy
    else:
        x = module.arange(1000.0, device=device.name)

        def on_stream(stream):
            return module.cuda.stream(stream.to_torch())

    for stray_step in range(3):
        assert_stream_safe(in_steps(on_stream, None), x)
        with wrong_stream():
            assert_stream_safe(in_steps(on_stream, stray_step), x)

    def total(x, stream):
        with on_stream(stream):
            return float(x.sum())

    with pytest.raises(AssertionError, match="synchronizes the host"):
        assert_stream_safe(total, x, timeout=0.2)
