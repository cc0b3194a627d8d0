"""What `nk.timeit` covers and leaves out. Clocks give only bounds that no slowness can break."""

import itertools
import pickle
import time

import numpy as np
import pytest
from internals import (
    is_any_observer_on,
    is_any_stream_held,
)
from support import increase

import nkcore as nk
from nkcore._backends import host_memory
from nkcore._tools import timeit


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """Small buffers, and no latch that times out because the machine is busy."""
    monkeypatch.setattr(timeit, "_BEYOND_CACHES", 1 << 20)
    monkeypatch.setattr(timeit, "_copy_bandwidths", {})
    monkeypatch.setattr(timeit, "_LATCH_SECONDS", 60)
    yield
    assert not is_any_stream_held()
    assert not is_any_observer_on()


def test_the_figures_follow_from_the_samples():
    a = nk.empty(1 << 16, "u1")
    timing = nk.timeit(lambda: nk.fill(a, 1), nbytes="64KiB")
    assert len(timing.samples) >= 5
    assert min(timing.samples) > 0
    assert (timing.device, timing.host) == pytest.approx(
        (np.median(timing.samples), np.median(timing.host_samples))
    )
    assert timing.bandwidth == 65536 / timing.device
    assert f"{timing.bandwidth / timing.copy_bandwidth:.0%} of a device copy" in repr(timing)
    assert not timing.includes_host
    assert pickle.loads(pickle.dumps(timing)) == timing
    assert nk.timeit(lambda: None).bandwidth is None


def test_the_first_call_and_the_host_time_include_what_the_host_does():
    pauses = itertools.chain([0.05], itertools.repeat(0.001))
    timing = nk.timeit(lambda: time.sleep(next(pauses)))
    assert timing.first_call >= 0.05
    assert timing.host >= 0.001


def test_no_timed_work_starts_until_the_host_has_queued_it_on_every_stream(device, first, second):
    arrays, started = [nk.zeros(4, "i4") for _ in range(3)], []

    def work():
        for array, stream in zip(arrays, (first, second, device.stream()), strict=True):
            nk.fill(array, 1, stream=stream)
            if is_any_stream_held():
                started.append(array.is_done or not _is_held(stream))

    timing = nk.timeit(work)
    assert len(started) >= 3 * len(timing.samples)
    assert not any(started)


def _is_held(stream):
    return "held by a latch" in stream._repr_html_()


def test_the_device_time_lasts_until_the_last_stream_is_done(first, second):
    a = nk.empty(4, "i4")

    def work():
        nk.fill(a, 1, stream=first)
        nk.fill(b, 1, stream=second)
        latches.append(nk.Latch(second, timeout=0.002))  # Takes the device at least this long.

    b, latches = nk.empty(4, "i4"), []
    assert min(nk.timeit(work).samples) >= 0.0019


@pytest.mark.parametrize("cause", ["synchronize", "host array", "many launches"])
def test_work_that_cannot_be_held_is_timed_with_the_host_and_says_so(cause, first, monkeypatch):
    monkeypatch.setattr(timeit, "_LATCH_SECONDS", 0.01)
    a, host = nk.empty(4, "i4"), np.zeros(4, "i4")
    work = {
        "synchronize": lambda: (nk.fill(a, 1, stream=first), first.synchronize()),
        "host array": lambda: nk.fill(host, 1, stream=first),
        "many launches": lambda: [nk.fill(a, 1, stream=first) for _ in range(1001)],
    }[cause]
    timing = nk.timeit(lambda: (time.sleep(0.001), work()))
    assert timing.includes_host
    assert "includes the host's" in repr(timing)


def test_a_wait_that_times_out_only_behind_the_latch_is_not_an_error(first):
    a = nk.empty(4, "i4")

    def work():
        nk.fill(a, 1, stream=first)
        first.synchronize(timeout=0 if is_any_stream_held() else None)

    assert nk.timeit(work).includes_host


def test_temporaries_that_fit_only_once_the_last_are_done_are_timed():
    cpu = nk.device("cpu")
    first, second = cpu.stream(), cpu.stream()

    def work():
        a = nk.zeros(host_memory.PAGE, "u1", memory=pool, stream=first)
        nk.fill(a[:1], 1, stream=second)

    with nk.Pool(cpu, limit=host_memory.PAGE) as pool:
        assert len(nk.timeit(work).samples) >= 5


def test_hundreds_of_launches_are_still_held():
    a = nk.empty(4, "i4")
    assert not nk.timeit(lambda: [nk.fill(a, 1) for _ in range(600)]).includes_host


def test_flushing_reads_a_buffer_before_each_timed_call_and_gives_it_back(first, monkeypatch):
    a, steps = nk.empty(4, "i4"), []

    def compare(buffer, *rest, **options):
        steps.append("flush")
        return nk.compare(buffer, *rest, **options)

    def work():
        nk.fill(a, 1, stream=first)
        steps.append("held" if is_any_stream_held() else "free")

    monkeypatch.setattr(timeit, "compare", compare)
    before = {block.ptr for block in nk.memory_report().blocks}
    timing = nk.timeit(work, flush_cache=True)
    pairs = list(itertools.pairwise(steps))
    assert pairs.count(("flush", "held")) == steps.count("held") >= len(timing.samples)
    assert {block.ptr for block in nk.memory_report().blocks} <= before


def test_an_error_behind_the_latch_comes_out_and_releases_it(first):
    a = nk.empty(4, "i4")

    def work():
        nk.fill(a, 7, stream=first)
        if is_any_stream_held():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nk.timeit(work)
    assert nk.compare(a, 7)


def test_a_graph_is_timed_in_strict_ordering(first):
    a = nk.zeros(4, "f4", stream=first)
    with nk.capture(first) as graph:
        increase.forall(4, stream=first)(a, 1.0)
    with nk.ordering("strict"):
        assert not nk.timeit(graph.launch, nbytes=32).includes_host
    assert a[0].item() > 5


def test_bad_calls_are_refused(first):
    async def coroutine():
        pass

    def generator():
        yield

    for fn in (3, coroutine, lambda: coroutine(), generator):
        with pytest.raises(TypeError, match="plain function"):
            nk.timeit(fn)
    with pytest.raises(ValueError, match="negative"):
        nk.timeit(list, nbytes=-1)
    with pytest.raises(TypeError, match="Stream"):
        nk.timeit(list, stream="first")
    with nk.Latch(first), pytest.raises(nk.LatchError, match="release the latch"):
        nk.timeit(list)
    with pytest.raises(ValueError, match="cannot be captured"), nk.capture(first):
        nk.timeit(list)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("named", [False, True])
def test_another_librarys_stream_is_covered(library, named):
    count = 1 << 26  # Reading and writing this takes over 20 µs even at 25 TB/s.
    if library == "cupy":
        import cupy

        side = current = cupy.cuda.Stream(non_blocking=True)
        with current:
            x = cupy.zeros(count, "f4")
    else:
        import torch

        side = torch.cuda.Stream()
        current = torch.cuda.stream(side)
        with current:
            x = torch.zeros(count, device="cuda")

    def work():
        with current if library == "cupy" else torch.cuda.stream(side):
            x.__iadd__(1)

    if named:
        timing = nk.timeit(work, stream=side)
    else:
        with current:
            timing = nk.timeit(work)
    assert not timing.includes_host
    assert min(timing.samples) > 20e-6


@pytest.mark.gpu
def test_another_librarys_synchronize_is_noticed(monkeypatch):
    import torch

    monkeypatch.setattr(timeit, "_LATCH_SECONDS", 0.01)
    x = torch.ones(8, device="cuda")
    assert nk.timeit(lambda: x.sum().item()).includes_host
