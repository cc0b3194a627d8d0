"""Strict ordering, no ordering, and random programs in automatic ordering."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import programs
import pytest
from internals import (
    finish_unseen,
    poll_unseen,
    view_of,
)
from support import PATIENCE, assert_waiting, assign, increase, python, run_script

import nkcore as nk
from nkcore._ops.chunks import CHUNK


@pytest.fixture
def strict():
    with nk.ordering("strict"):
        yield


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_a_race_names_both_calls_even_though_the_first_has_finished(strict, first, second):
    x, out = nk.empty(100, "i4"), nk.zeros(10, "i4", stream=second)
    _, write = nk.fill(x[:50], 1, stream=first), here()
    finish_unseen(first)  # Unknown to the program.
    with pytest.raises(nk.OrderingError) as raised:
        (read := here()), assign[1, 10, second](out, x[45:55])
    message = str(raised.value)
    assert f"a write on stream 'first', at {write}\n" in message
    assert f"a read on stream 'second', at {read}\n" in message
    assert "bytes 180 to 200" in message
    assert "make stream 'second' wait for stream 'first'" in message
    assert nk.compare(out, 0, stream=second)


def test_a_repeated_launch_is_named_by_its_latest_call(strict, first, second):
    x = nk.zeros(10, "i4", stream=first)
    bound = increase[1, 10, first].bind(x, 1)
    for _ in range(3):
        increase[1, 10, first](x, 1)
    _, latest = bound(), here()
    with pytest.raises(nk.OrderingError, match=latest):
        nk.fill(x, 0, stream=second)


def test_readers_and_disjoint_views_are_no_race(strict, first, second):
    x = nk.zeros(100, "i4", stream=first)
    second.wait(first)
    copies = x.copy(stream=first), x[40:].copy(stream=second)
    nk.fill(x[:40], 1, stream=first)
    with pytest.raises(nk.OrderingError, match="a read on stream 'second'"):
        nk.fill(x[::-1][:1], 1, stream=first)
    assert [copy.to_numpy().sum() for copy in copies] == [0, 0]


def poll(waitable):
    while not waitable.is_done:
        pass


async def suspend(waitable):
    await waitable


ORDERS = {
    "stream wait": lambda x, a, b: b.wait(a),
    "event wait": lambda x, a, b: b.wait(a.record()),
    "chain": lambda x, a, b: ((c := a.device.stream()).wait(a), b.wait(c)),
    "chain through the host": lambda x, a, b: ((c := a.device.stream()).wait(a), c.synchronize()),
    "stream synchronize": lambda x, a, b: a.synchronize(),
    "event synchronize": lambda x, a, b: a.record().synchronize(),
    "array synchronize": lambda x, a, b: x.synchronize(),
    "device synchronize": lambda x, a, b: a.device.synchronize(),
    "stream is_done": lambda x, a, b: poll(a),
    "event is_done": lambda x, a, b: poll(a.record()),
    "array is_done": lambda x, a, b: poll(x),
    "comparison is_done": lambda x, a, b: poll(nk.compare(x, 1, stream=a)),
    "await": lambda x, a, b: asyncio.run(suspend(a)),
    "host read": lambda x, a, b: x.to_numpy(),
    "strided host read": lambda x, a, b: x[::2].to_numpy(),
}


@pytest.mark.parametrize("order", ORDERS)
def test_what_counts_as_order(strict, first, second, order):
    x = nk.to_device(np.ones(1 << 17), stream=first)
    with pytest.raises(nk.OrderingError):
        nk.fill(x, 2, stream=second)
    ORDERS[order](x, first, second)
    nk.fill(x, 2, stream=second)
    assert nk.compare(x, 2, stream=second)


def test_a_refused_call_of_several_steps_queues_none_of_them(strict, first, second):
    x = nk.zeros(2 * CHUNK, "u1", stream=first)
    second.wait(first)
    x[-1:].copy(stream=first)
    with pytest.raises(nk.OrderingError):
        nk.copy(x, np.ones(x.size, "u1"), stream=second)
    with pytest.raises(nk.OrderingError):
        nk.copy(x[-4:], x[-6:-2], stream=second)
    nk.fill(x[-6:], 0, stream=first)  # This would race with a step that had been queued.
    assert nk.compare(x, 0, stream=first)


def test_an_event_orders_only_what_came_before_it(strict, first, second):
    event = first.record()
    x = nk.zeros(4, stream=first)
    second.wait(event)
    event.synchronize()
    with pytest.raises(nk.OrderingError):
        x.copy(stream=second)


def test_a_race_is_remembered_among_many_views(strict, first, second):
    x = nk.empty(1000, "u1")
    for index in range(0, 1000, 2):
        nk.fill(x[index], 1, stream=first)
        poll_unseen(first)
    with pytest.raises(nk.OrderingError, match="bytes 0 to 1 "):
        nk.fill(x[:1], 2, stream=second)


@pytest.mark.parametrize("past", ["a write", "a wait"])
def test_a_new_stream_does_not_inherit_a_dropped_ones_order(strict, device, first, past):
    x = nk.empty(4)
    with device.stream() as old:
        nk.fill(x, 1, stream=old if past == "a write" else first)
        old.wait(first)
        while not poll_unseen(old):  # Unknown to the program.
            pass
    with pytest.raises(nk.OrderingError):
        x.copy(stream=device.stream())


def test_streams_that_nobody_waits_for_are_reused_in_the_end(strict, device):
    def handle():
        with device.stream(priority=-3) as stream:
            nk.zeros(1, stream=stream)
            while not poll_unseen(stream):
                pass
            return stream.handle

    assert len({handle() for _ in range(100)}) < 50


def test_a_reused_block_is_no_race(strict, first, second, pool):
    with nk.Latch(first):
        ptr = nk.full(100, 1, memory=pool, stream=first).ptr
        fresh = nk.empty(100, memory=pool, stream=first)
        assert fresh.ptr == ptr
        nk.fill(fresh, 2, stream=second)
        assert_waiting(second)
    assert nk.compare(fresh, 2, stream=second)


def test_foreign_and_received_arrays_still_get_their_waits(strict, first, second):
    ours, theirs = nk.Channel.pair()
    with nk.Latch(first), ours, theirs:
        ours.send(nk.full(4, 1, stream=first))
        copied = theirs.recv().copy(stream=second)
        assert_waiting(second)
    assert copied.to_numpy().tolist() == [1] * 4
    foreign = nk.asarray(nk.zeros(4).to_torch())
    nk.fill(foreign, 1, stream=first)
    assert nk.compare(foreign, 1, stream=second)


def test_a_call_from_outside_is_reported_without_its_line(first, second):
    x = nk.zeros(4, stream=first)
    with nk.ordering("strict"), pytest.raises(nk.OrderingError, match="outside strict"):
        x.copy(stream=second)


def test_the_mode_belongs_to_the_thread_and_nests(strict, first, second):
    x, y = nk.zeros(4, stream=first), nk.zeros(4, stream=first)
    with nk.ordering("auto"):
        x.copy(stream=second)
    z = nk.zeros(4, stream=first)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(y.copy, stream=second).result(PATIENCE)
    with pytest.raises(nk.OrderingError):
        z.copy(stream=second)
    with pytest.raises(ValueError, match="strict"):
        nk.ordering("on")


def test_the_environment_sets_the_default():
    source = "import nkcore as nk; nk.zeros(1).copy(stream=nk.device().stream())"
    assert "OrderingError" in python("-c", source, NKCORE_ORDERING="strict").stderr
    assert "NKCORE_ORDERING must be" in python("-c", source, NKCORE_ORDERING="loose").stderr


def test_a_block_overrides_the_default_before_any_device_is_open():
    source = """
        import nkcore as nk
        with nk.ordering("auto"):
            nk.zeros(1).copy(stream=nk.device().stream())
        """
    run_script(source, NKCORE_ORDERING="strict")


def test_with_ordering_off_finished_work_is_forgotten(first):
    x = nk.empty(1500, "u1")
    with nk.ordering("off"):
        for element in x:
            nk.fill(element, 1, stream=first)
            first.synchronize()
    assert len(view_of(x).allocation().history) < 300


def test_with_ordering_off_the_race_shows(first, second, pool):
    x = nk.zeros(100, "i4", memory=pool)
    x.synchronize()
    with nk.ordering("off"), nk.Latch(first):
        nk.fill(x, 1, stream=first)
        early = x.copy(stream=second)
        assert early.to_numpy().tolist() == [0] * 100
        ptr = x.ptr
        del x
        assert nk.empty(100, "i4", memory=pool, stream=second).ptr != ptr


@pytest.mark.gpu
def test_with_ordering_off_other_libraries_do_not_wait(first):
    x = nk.zeros(100, "i4")
    assert x.to_torch().sum().item() == 0
    with nk.ordering("off"), nk.Latch(first):
        nk.fill(x, 1, stream=first)
        assert x.to_torch().sum().item() == 0


@pytest.mark.parametrize("start", range(0, 300, 100))
def test_random_programs_give_numpys_sequential_result(start):
    for seed in range(start, start + 100):
        programs.run(seed)


def test_random_programs_do_race_with_ordering_off():
    def fails(seed):
        try:
            programs.run(seed, "off")
        except AssertionError:
            return True
        return False

    assert any(map(fails, range(50)))


@pytest.mark.gpu
def test_a_fault_lists_the_recent_launches():
    printed = run_script(
        """
        import cupy, nkcore as nk
        from support import increase
        x = nk.full(4, 0.0)
        for _ in range(3):
            increase[1, 4](x, 1)
        cupy.RawKernel('extern "C" __global__ void f() { __trap(); }', "f")((1,), (1,), ())
        for call in (nk.device().synchronize, lambda: nk.empty(1)):
            try:
                call()
            except nk.DeviceError as error:
                print(error)
        """,
        quiet=False,  # CuPy complains as it unloads.
    )
    for expected in ("fill, increase (3 times).", "must restart", "nk.spawn"):
        assert printed.count(expected) == 2
