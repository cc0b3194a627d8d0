"""`NKCORE_CHECKED=races` and `pytest --nk-races`."""

import asyncio

import numpy as np
import pytest
from numba import cuda
from support import python

import nkcore as nk
from nkcore._device import state_of
from nkcore._runtime import faults


def scatter(out, where):
    i = cuda.grid(1)
    out[where[i]] = i + 1


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setenv("NKCORE_CHECKED", "races")
    return nk.kernel(scatter)


@pytest.fixture
def arrays():
    return nk.zeros(8, "i4"), nk.to_device(np.arange(8))


def test_a_finding_is_an_error_at_the_next_wait_and_the_kernel_still_runs(checked, arrays):
    out, where = arrays
    for _ in range(3):
        checked[1, 8](out, where)
    assert nk.compare(out, np.arange(1, 9))
    nk.fill(where[7:], 2)
    checked[1, 8](out, where)
    nk.fill(where[7:], 7)  # The launch is judged by what it was given.
    with pytest.raises(nk.KernelError, match=r"race: out\[2\]") as caught:
        out.synchronize()
    assert (caught.value.line, caught.value.thread) == (
        scatter.__code__.co_firstlineno + 2,
        (7, 0, 0),
    )
    out.synchronize()


def test_behind_a_latch_in_a_graph_and_in_an_await(checked, arrays, first):
    out, where = arrays
    bound = checked[1, 8, first].bind(out, where)
    with nk.capture(first) as graph:
        bound()
    graph.launch()
    first.synchronize()
    for launch in bound, graph.launch:
        with nk.Latch(first):
            nk.fill(where, 0, stream=first)
            launch()
        with pytest.raises(nk.KernelError, match="race"):
            first.synchronize()

    async def main():
        bound()
        await out

    with pytest.raises(nk.KernelError, match="race"):
        asyncio.run(main())


def test_a_comparison_and_a_host_array_raise_it_too(checked, arrays):
    out, where = arrays
    checked[1, 8](out, np.zeros(8, int))
    with pytest.raises(nk.KernelError, match="race"):
        bool(nk.compare(out[1:], 0))
    with pytest.raises(nk.KernelError, match="race"):
        checked[1, 8](np.zeros(8, "i4"), np.zeros(8, int))
    with pytest.raises(nk.KernelError, match="out of range"):
        checked[1, 8](np.zeros(4, "i4"), where)


def test_copies_go_at_a_wait_and_in_a_loop_that_never_waits(checked, arrays, first, monkeypatch):
    checked.compile(*arrays)
    with nk.Latch(first):
        checked[1, 8, first](*arrays)
    first.synchronize()
    assert state_of(first) not in faults.watched
    monkeypatch.setattr(faults, "_MOST_UNEXAMINED", 0)
    for _ in range(20):
        checked[1, 8, first](*arrays)
        assert state_of(first) not in faults.watched


def test_pytest_fails_the_test_that_made_the_launch_and_an_exit_warns(tmp_path):
    (script := tmp_path / "test_user.py").write_text(
        "import nkcore as nk\n"
        "from inspection.test_every_launch import scatter\n"
        "kernel = nk.kernel(scatter)\n"
        "def test_racy(): kernel[1, 8](nk.zeros(8, 'i4'), nk.zeros(8, 'i8'))\n"
        "def test_clean(): kernel[1, 1](nk.zeros(8, 'i4'), nk.zeros(8, 'i8'))\n"
        "if __name__ == '__main__': test_racy()\n"
    )
    given = "-p", "pytest_nkcore", "--nk-races", "--rootdir", tmp_path, "-c", "/dev/null", script
    ran = python("-m", "pytest", *given, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 failed, 1 passed" in ran.stdout
    assert "::test_racy" in ran.stdout
    stderr = python(script, NKCORE_CHECKED="races").stderr
    assert "never raised" in stderr
    assert "race: out[0]" in stderr
