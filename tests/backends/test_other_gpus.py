"""The paths of GPUs that are not at hand, forced on the one that is."""

import shutil
import subprocess
import sys
import warnings

import pytest
from internals import backend_of
from support import ROOT, run_script

import nkcore as nk

pytestmark = pytest.mark.gpu

EVERYDAY = """
import numpy as np, nkcore as nk
from multiprocessing.reduction import ForkingPickler
device = nk.device()
values = np.arange(5_000_000)
a, pinned = nk.to_device(values), nk.to_device(values, memory=device.pinned_memory)
with nk.Latch(stream := device.stream()):
    found = nk.compare(a, pinned, stream=stream)
    assert not found.is_done
assert found and np.array_equal(a.to_numpy(), np.asarray(pinned))

def send(array):
    try:
        return nk.spawn(lambda x: x[7].item(), array).result(60)
    except (TypeError, nk.Error) as error:
        return error
"""


def pretending(what, source):
    return run_script(EVERYDAY + source, NKCORE_PRETEND=what).splitlines()


def test_under_wsl2_all_but_sharing_pinned_memory_works():
    device, pinned = pretending("wsl2", "print(send(a)); print(send(pinned))")
    assert device == "7"
    assert "WSL2" in pinned


def test_a_gpu_that_wrongly_claims_to_share_works_alone():
    (refusal,) = pretending("wsl2,no-sharing", "print(send(a)); assert nk.reclaim() >= 0")
    assert "can be shared" in refusal


def test_without_64_bit_waits_only_finished_work_is_sent():
    source = """
with nk.Latch(stream):
    nk.fill(a, 3, stream=stream)
    print(send(a))
a.synchronize()
print(send(a))
"""
    refusal, value = pretending("no-64-bit-waits", source)
    assert "64-bit" in refusal
    assert value == "3"


def test_a_displays_watchdog_bounds_the_default_latch():
    source = """
try:
    with nk.Latch(stream):
        stream.synchronize(8)
except nk.LatchError as error:
    print(error)
"""
    (message,) = pretending("watchdog", source)
    assert "after 1.5 s" in message
    assert "watchdog" in message


def test_the_driver_decides_whether_there_is_memory(device, pool, monkeypatch):
    monkeypatch.setattr(backend_of(device), "free_memory", lambda kind: 0)
    assert nk.compare(nk.full(1 << 22, 1, memory=pool), 1)


def test_errors_that_end_the_context_are_known_as_such():
    printed = run_script("""
        import nkcore as nk
        from internals import backend_of
        backend = backend_of(nk.device())
        for status in (1, 810, 911):
            backend.failure = None
            try:
                backend.fail("a call", status)
            except nk.DeviceError:
                print(backend.failure is not None)
    """)
    assert printed.split() == ["False", "True", "True"]


def test_streams_from_before_the_stream_protocol_work(monkeypatch, first):
    import cupy
    import torch

    olds = [
        type("Stream", (), {"__module__": module, name: first.handle})()
        for module, name in (("cupy.cuda.stream", "ptr"), ("torch.cuda.streams", "cuda_stream"))
    ]
    assert [nk.Stream.borrow(old).handle for old in olds] == [first.handle] * 2
    assert torch.cuda.Stream.__module__ == "torch.cuda.streams"
    assert cupy.cuda.Stream.__module__ == "cupy.cuda.stream"
    monkeypatch.setattr(
        cupy.cuda, "Stream", type("Stream", (), {})
    )  # CuPy 13's has no from_external
    with warnings.catch_warnings(action="ignore"), first.to_cupy() as stream:
        assert stream.ptr == first.handle


RACE = """
import nkcore as nk
from numba import cuda, float32

@nk.kernel(lineinfo=True)
def neighbours(out):
    part = cuda.shared.array(256, float32)
    part[cuda.threadIdx.x] = 1
    out[cuda.threadIdx.x] = part[255 - cuda.threadIdx.x]

neighbours[1, 256](out := nk.zeros(256, "f4"))
out.to_numpy()
"""


def test_compute_sanitizer_reports_a_kernels_race(tmp_path):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("it comes with the CUDA toolkit")
    (script := tmp_path / "race.py").write_text(f"import sys; sys.path.insert(0, '{ROOT}')\n{RACE}")
    options = "--report-api-errors", "no", "--tool", "racecheck"
    command = [sanitizer, *options, sys.executable, script]
    said = subprocess.run(command, capture_output=True, text=True, timeout=240).stdout
    assert "Race reported" in said
