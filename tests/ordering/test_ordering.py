import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, assert_same_bytes, assert_waiting, assign, increase

import nkcore as nk
from nkcore._ordering import strict


@pytest.fixture
def x():
    array = nk.full(100, 1, "int64")
    assign.compile(array, array)
    increase.compile(array, 1)
    array.synchronize()
    return array


def read(array, stream):
    out = nk.empty_like(array, stream=stream)
    assign.forall(array.size, stream=stream)(out, array)
    return out


def test_a_read_waits_for_a_write(x, first, second):
    with nk.Latch(first):
        nk.fill(x[99:], 2, stream=first)
        seen = read(x, second)
        assert_waiting(second)
    assert seen[-1].item() == 2


def test_a_write_waits_for_a_read(x, first, second):
    with nk.Latch(first):
        seen = read(x[:1], first)
        nk.fill(x, 2, stream=second)
        assert_waiting(second)
    assert seen.item() == 1


def test_a_write_waits_for_a_write(x, first, second):
    with nk.Latch(first):
        nk.fill(x, 2, stream=first)
        nk.fill(x[::-7], 3, stream=second)
        assert_waiting(second)
    assert x[-1].item() == 3


def test_readers_do_not_wait_for_readers(x, first, second):
    with nk.Latch(first):
        read(x, first)
        assert nk.compare(read(x, second), 1, stream=second)
        assert x.to_numpy().sum() == 100
        assert_waiting(x)


def test_disjoint_views_do_not_wait_for_each_other(x, first, second):
    with nk.Latch(first):
        nk.fill(x[:50], 2, stream=first)
        nk.fill(x[50:], 3, stream=second)
        x[50:].synchronize(timeout=PATIENCE)
        assert_waiting(x[49])


def test_a_wait_does_not_take_in_a_later_latch(x, first, second):
    nk.fill(x, 2, stream=first)
    with nk.Latch(first):
        assert nk.compare(x, 2, stream=second)


def test_a_wait_does_not_take_in_a_later_wait(x, device, first, second):
    third = device.stream()
    with nk.Latch(third):
        nk.fill(x, 2, stream=first)
        first.wait(third)
        assert nk.compare(x, 2, stream=second)


@pytest.mark.parametrize("intruder", ["read", "write", "part"])
def test_repeated_launches_notice_another_stream(x, first, second, intruder):
    for _ in range(3):
        increase[1, 100, first](x, 1)
    with nk.Latch(second):
        if intruder == "read":
            seen = read(x, second)
        else:
            nk.fill(x if intruder == "write" else x[40:60], 0, stream=second)
        increase[1, 100, first](x, 1)
        assert_waiting(first)
    assert x[50].item() == (5 if intruder == "read" else 1)
    assert intruder != "read" or nk.compare(seen, 4)


def test_repeated_launches_are_still_recorded(x, first, second):
    big = nk.zeros(1 << 22, "int64")
    for _ in range(50):
        increase.forall(big.size, stream=first)(big, 1)
        if _ == 2:
            first.synchronize()
    assert nk.compare(big[-1], 50, stream=second)


def test_a_declared_use_is_waited_for(x, first, second):
    with nk.Latch(first):
        x.record_stream(first)
        nk.fill(x, 2, stream=second)
        assert_waiting(second)


def test_two_imports_of_one_memory_are_ordered():
    cpu, host = nk.device("cpu"), np.zeros(10)
    first, second = cpu.stream(), cpu.stream()
    with nk.Latch(first):
        nk.fill(nk.asarray(host), 1, stream=first)
        found = nk.compare(nk.asarray(host[5:]), 1, stream=second)
        assert_waiting(found)
    assert found


def run_random_program(seed, device, memory):
    """Streams, views, drops and latches give the result of doing the same in order in NumPy."""
    rng = random.Random(seed)
    streams = [device.stream() for _ in range(4)]
    expected = [np.zeros(4096, "int64") for _ in range(3)]
    ours = [nk.zeros(4096, "int64", memory=memory) for _ in expected]
    cuts = [slice(None), slice(0, 2048), slice(2048, None), slice(1024, 3072)]
    views = {}
    with contextlib.ExitStack() as latches:
        for step in range(80):
            stream, i, j = rng.choice(streams), rng.randrange(3), rng.randrange(3)
            cut = rng.randrange(4)
            # Views are used again, so that their repeats are too.
            target = views.setdefault((i, cut), ours[i][cuts[cut]])
            match rng.choice(["fill", "add", "add", "add", "copy", "renew", "latch", "release"]):
                case "fill":
                    nk.fill(target, step, stream=stream)
                    expected[i][cuts[cut]] = step
                case "add":
                    for _ in range(2):
                        increase.forall(target.size, stream=stream)(target, step)
                        expected[i][cuts[cut]] += step
                case "copy":
                    source = cuts[cut and rng.randrange(1, 4)]
                    nk.copy(target, ours[j][source], stream=stream)
                    expected[i][cuts[cut]] = expected[j][source].copy()
                case "renew":
                    fresh = nk.empty(4096, "int64", memory=memory, stream=rng.choice(streams))
                    assign.forall(4096, stream=stream)(fresh, ours[j])
                    ours[i], expected[i] = fresh, expected[j].copy()
                    views = {key: view for key, view in views.items() if key[0] != i}
                case "latch":
                    latches.enter_context(nk.Latch(stream, timeout=PATIENCE))
                case "release":
                    latches.close()
    for array, values in zip(ours, expected, strict=True):
        assert_same_bytes(array, values)


@pytest.mark.usefixtures("x")
def test_random_programs(device, pool):
    for seed in range(60):
        run_random_program(seed, device, pool)


@pytest.mark.usefixtures("x")
def test_random_programs_on_several_threads(device, pool):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: run_random_program(seed, device, pool), range(100, 124)))
    device.synchronize()
    assert pool.stats().live == pool.stats().pending == 0


def test_threads_share_one_array(x, device):
    def work(_):
        stream = device.stream()
        for _ in range(200):
            increase[1, 100, stream](x, 1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert nk.compare(x, 801)


def test_work_keeps_its_order_if_its_array_closes_before_the_use_is_noted(first, monkeypatch):
    a = nk.full(100, 1, stream=first)
    other_view = a[:]
    with nk.Latch(first):
        # Strict ordering asks for a stamp between the check and the note.
        monkeypatch.setattr(strict, "stamp", lambda _, position: a.close() or position)
        with nk.ordering("strict"):
            nk.fill(a, 2, stream=first)
        assert_waiting(other_view)
    monkeypatch.undo()
    assert nk.compare(other_view, 2)
