"""Event sets, driven by the scripted source."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import pickle
import queue
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from internals import (
    native_sets_of,
    waiters_on,
)
from support import PATIENCE, any_thread_warns, eventually, run_script

import nkcore as nk
from nkcore.system import DeviceEvents, EventRecord, SystemEvents, _mailbox, _poller
from nkcore.testing import ScriptedSource

ONE, TWO = "GPU-one", "GPU-two"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.delenv("NKCORE_DEVICE", raising=False)
    with ScriptedSource(ONE, TWO, kinds=["xid", "clock"]) as source:
        yield source


@pytest.fixture
def events(script):
    with DeviceEvents() as opened:
        yield opened


@pytest.fixture
def threads():
    with ThreadPoolExecutor(50) as executor:
        yield executor


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def data(records):
    return [record.data for record in records]


def emit(script, *codes):
    for code in codes:
        script.emit("xid", code)


async def queued(events, timeout=None):
    task = asyncio.create_task(events.wait_async(timeout))
    await asyncio.sleep(0)
    return task


def blocked(threads, events):
    """A thread that has taken its place in the queue."""
    ahead = len(waiters_on(events))
    future = threads.submit(events.wait, PATIENCE)
    eventually(lambda: len(waiters_on(events)) > ahead)
    return future


def pollers():
    return [thread for thread in threading.enumerate() if thread.name == "nkcore-nvml"]


def test_an_event_is_a_frozen_record(script, events):
    before = time.time()
    script.emit("xid", 79, gpu_instance_id=1, compute_instance_id=0)
    event = events.wait(0)
    assert event == EventRecord("xid", 79, event.time, "00000000:01:00.0", ONE, 1, 0)
    assert before <= event.time <= time.time()
    assert pickle.loads(pickle.dumps(event)) == event
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.data = 0


def test_each_set_gets_its_own_gpu_and_kinds_from_when_it_opened(script, events, monkeypatch):
    script.emit("clock", 1, device=TWO)
    monkeypatch.setenv("NKCORE_DEVICE", "cuda:1")
    with DeviceEvents(TWO, "clock") as clocks, DeviceEvents() as everything:
        assert (clocks.kinds, everything.kinds) == (("clock",), ("xid", "clock"))
        script.emit("xid", 2, device="cuda:1")
        script.emit("clock", 3, device=TWO)
        script.emit("clock", 4)
        assert [data(s.take()) for s in (clocks, everything, events)] == [[3], [2, 3], [4]]


def test_a_device_is_matched_by_uuid_and_not_by_number(device):
    with ScriptedSource(ONE, device) as script, DeviceEvents(device) as events:
        script.emit("xid", 1, device=ONE)
        script.emit("xid", 2, device=device)
        assert [(e.data, e.device_uuid) for e in events.take()] == [(2, device.uuid)]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: DeviceEvents(kinds="pstate"), ValueError, "'pstate'.*are xid, clock$"),
        (lambda: DeviceEvents(kinds=["xid", "xdi"]), ValueError, "'xdi'.*are xid, clock$"),
        (lambda: DeviceEvents(kinds=[]), ValueError, "are xid, clock$"),
        (lambda: DeviceEvents(kinds=8), TypeError, "are xid, clock$"),
        (lambda: SystemEvents("xid"), ValueError, "are unbind, bind$"),
        (lambda: DeviceEvents("GPU-three"), nk.DeviceError, "GPU-one, GPU-two"),
        (lambda: DeviceEvents("cuda:2"), nk.DeviceError, "no cuda:2"),
        (lambda: DeviceEvents("cpu"), nk.DeviceError, "CPU device has no"),
        (lambda: DeviceEvents("gpu"), ValueError, "does not name"),
        (lambda: DeviceEvents(0), TypeError, "UUID"),
        (lambda: ScriptedSource("one"), ValueError, "UUID"),
        (lambda: ScriptedSource().emit("xdi"), ValueError, "xid"),
        (lambda: ScriptedSource().lose(ONE), ValueError, "has no GPU-one"),
    ],
)
def test_bad_arguments(script, call, error, text):
    with pytest.raises(error, match=text):
        call()
    assert not native_sets_of(script)


@pytest.mark.parametrize(("bad", "error"), [(-1, ValueError), ("1", TypeError), (True, TypeError)])
def test_bad_timeouts_and_limits_take_nothing(script, events, bad, error):
    emit(script, 1)
    for call in (events.wait, events.take, lambda timeout: run(events.wait_async(timeout))):
        with pytest.raises(error):
            call(bad)
    assert data(events.take()) == [1]


def test_take_and_iteration(script, events):
    async def rest():
        seen = []
        async for event in events:
            seen.append(event)
            if event.data == 6:
                asyncio.get_running_loop().call_soon(events.close)
        return seen

    assert events.take() == []
    emit(script, *range(1, 7))
    assert (events.take(0), data(events.take(2)), next(iter(events)).data) == ([], [1, 2], 3)
    assert data(run(rest())) == [4, 5, 6]
    for start in (iter, aiter):
        with pytest.raises(nk.ClosedError):
            start(events)


def test_threads_and_tasks_are_served_in_order_of_arrival(script, events, threads):
    async def main():
        waits = []
        for _ in range(5):
            waits += [await queued(events), asyncio.wrap_future(blocked(threads, events))]
        emit(script, *range(12))
        assert events.take() == []
        return await asyncio.gather(*waits)

    assert data(run(main())) == list(range(10))
    assert data(events.take()) == [10, 11]


@pytest.mark.parametrize("turns", range(3))
def test_cancelling_as_the_event_arrives_passes_it_on(script, events, turns):
    async def main():
        one, two = await queued(events), await queued(events)
        emit(script, 1, 2)
        for _ in range(turns):
            await asyncio.sleep(0)
        served = [] if one.cancel() else [one.result()]
        return [*served, await two]

    assert data(run(main()) + events.take()) == [1, 2]


def test_timing_out_as_the_event_arrives_leaves_it(script, events):
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                asyncio.get_running_loop().call_soon(emit, script, 1)
                await events.wait_async()

    run(main())
    assert data(events.take()) == [1]


@pytest.mark.parametrize("closes", ["before", "after", "never"])
def test_a_loop_that_stops_or_closes_takes_nothing_with_it(script, events, threads, closes):
    async def main():
        task = await queued(events)
        behind = blocked(threads, events)
        if closes == "after":  # Its wake-up is queued in the loop's last turn, and never runs.
            asyncio.current_task().add_done_callback(lambda _: emit(script, 1))
        return task, behind

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)
        task, behind = loop.run_until_complete(main())
        if closes != "never":
            loop.close()
            del task
            gc.collect()
        if closes != "after":
            emit(script, 1)
        assert behind.result(PATIENCE).data == 1
        if closes == "never":
            emit(script, 2)
            assert loop.run_until_complete(task).data == 2


def test_blocking_inside_a_loop_does_not_queue_behind_that_loop(script, events):
    async def main():
        task = await queued(events)
        emit(script, 1, 2)
        return [events.wait(PATIENCE), await task]

    assert data(run(main())) == [1, 2]


def test_ten_thousand_events_under_random_cancellation(script, events, threads):
    rng, seen, cancelled = random.Random(5), [], 0
    allowed = queue.SimpleQueue()  # Paces the events, so that every few meet a cancellation.

    async def read():
        with contextlib.suppress(TimeoutError):
            seen.append(await events.wait_async(rng.choice([None, None, 0, 0.0002])))

    async def main():
        nonlocal cancelled
        codes, tasks = iter(range(10_000)), []
        while len(seen) < 10_000:
            tasks = [task for task in tasks if not task.done()]
            tasks += [asyncio.create_task(read()) for _ in range(8 - len(tasks))]
            allowed.put(list(itertools.islice(codes, rng.randrange(5))))
            await asyncio.sleep(rng.choice([0] * 9 + [0.0001]))
            if waiting := [task for task in tasks if not task.done()]:
                cancelled += rng.choice([waiting[0], rng.choice(waiting)]).cancel()

    emitting = threads.submit(lambda: [emit(script, *codes) for codes in iter(allowed.get, None)])
    try:
        asyncio.run(asyncio.wait_for(main(), 4 * PATIENCE))
    finally:
        allowed.put(None)
    emitting.result(PATIENCE)
    assert data(seen + events.take()) == list(range(10_000))
    assert cancelled > 1000


def test_threads_and_loops_share_events_without_loss(script, events, threads):
    def read(wait):
        seen = []
        with contextlib.suppress(nk.ClosedError):
            while not seen or seen[-1] >= 0:
                with contextlib.suppress(TimeoutError):
                    seen.append(wait(0.001).data)
        return seen[:-1]

    waits = [events.wait, lambda timeout: asyncio.run(events.wait_async(timeout))] * 2
    readers = [threads.submit(read, wait) for wait in waits]
    emit(script, *range(500), *[-1] * 4)
    shares = [reader.result(PATIENCE) for reader in readers]
    assert all(share == sorted(share) for share in shares)
    assert sorted(code for share in shares for code in share) == list(range(500))


def test_an_error_outlives_a_cancelled_waiter_and_is_raised_once_in_its_place(script, events):
    async def main():
        task = await queued(events)
        script.fail("interrupted")
        task.cancel()

    run(main())
    emit(script, 1)
    script.fail("again")
    script.fail("again")
    emit(script, 2)
    with pytest.raises(nk.DeviceError, match="interrupted"):
        events.wait(0)
    assert data(events.take()) == [1]
    with pytest.raises(nk.DeviceError, match="again"):
        events.take()
    assert data(events.take()) == [2]


def test_a_lost_gpu_is_an_error_for_good_after_its_last_event(script, events, threads):
    waits = [blocked(threads, events) for _ in range(3)]
    with DeviceEvents(TWO) as healthy:
        emit(script, 79)
        script.lose()
        script.emit("xid", 1, device=TWO)
        assert data(healthy.take()) == [1]
    assert waits[0].result(PATIENCE).data == 79
    later = [lambda: events.wait(0), lambda: run(events.wait_async(0)), events.take, DeviceEvents]
    for call in (waits[1].result, waits[2].result, *later):
        with pytest.raises(nk.DeviceError, match="GPU-one is lost") as caught:
            call()
        assert caught.type is nk.DeviceError


def test_an_unread_backlog_is_bounded_and_says_what_it_dropped(script, events, monkeypatch):
    monkeypatch.setattr(_mailbox, "BACKLOG_LIMIT", 4)
    emit(script, *range(10))
    script.fail()
    assert [(e.kind, e.data) for e in events.take()[3:]] == [("xid", 3), ("overflow", 6)]
    emit(script, 10)
    with pytest.raises(nk.DeviceError, match="scripted"):
        events.wait(0)
    assert data(events.take()) == [10]


def test_a_hundred_sets_time_out_on_one_thread_and_never_early(script, threads):
    def blocking(events):
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            events.wait(0.12)
        return time.monotonic() - start

    async def suspending(events):
        start = time.monotonic()
        with pytest.raises(TimeoutError):
            await events.wait_async(0.12)
        return time.monotonic() - start

    async def main(sets):
        asyncio.get_running_loop().run_in_executor = None
        waits = [asyncio.wrap_future(threads.submit(blocking, events)) for events in sets[:50]]
        return await asyncio.gather(*waits, *map(suspending, sets[50:]))

    with contextlib.ExitStack() as stack:
        assert min(run(main([stack.enter_context(DeviceEvents()) for _ in range(100)]))) >= 0.12
        eventually(lambda: len(pollers()) == 1)
    eventually(lambda: not pollers())
    assert not native_sets_of(script)


def test_a_stuck_native_call_delays_no_waiter_and_the_set_is_freed_after_it(script, threads):
    events, calls = DeviceEvents(), []
    inside, may_return = threading.Event(), threading.Event()

    def read():
        inside.set()
        may_return.wait(PATIENCE)
        calls.append("read")
        return []

    async def main():
        with pytest.raises(TimeoutError):
            await events.wait_async(0.01)
        waits = await queued(events), asyncio.wrap_future(blocked(threads, events))
        events.close()
        events.close()
        return await asyncio.gather(*waits, return_exceptions=True)

    (native,) = native_sets_of(script)
    native.read, native.free = read, lambda: calls.append("free")
    assert inside.wait(PATIENCE)
    assert [type(error) for error in run(main())] == [nk.ClosedError] * 2
    assert not calls
    may_return.set()
    eventually(lambda: not pollers())
    assert calls == ["read", "free"]
    for call in (events.wait, events.take, events.__enter__):
        with pytest.raises(nk.ClosedError):
            call()


def test_a_signal_handler_may_close_a_set_in_the_middle_of_a_wait(events, monkeypatch):
    def arm_after_closing(task, arm=_mailbox._Task.arm):
        events.close()
        arm(task)

    monkeypatch.setattr(_mailbox._Task, "arm", arm_after_closing)
    with pytest.raises(nk.ClosedError):
        run(events.wait_async())


def test_an_idle_set_is_not_read_in_a_spin(script, events):
    reads, start = [], time.monotonic()
    native_sets_of(script)[0].read = lambda: reads.append(None) or []
    with pytest.raises(TimeoutError):
        events.wait(0.1)
    assert len(reads) <= (time.monotonic() - start) / _poller._INTERVAL + 3


def test_a_dropped_set_is_freed_and_a_failure_to_free_warns(script):
    events = DeviceEvents()
    native_sets_of(script)[0].free = lambda: 1 / 0
    with any_thread_warns(nk.CleanupWarning, match="NVML event set"):
        del events
        eventually(lambda: not pollers())


def test_system_sets_share_one_registration_and_each_sees_every_event(script):
    with SystemEvents() as one, SystemEvents("bind") as binds:
        with SystemEvents() as two:
            assert len(native_sets_of(script)) == 1
            script.emit("unbind", device=TWO)
            assert two.wait(0).pci_bus_id == "00000000:02:00.0"
        script.emit("bind")
        kinds = [[event.kind for event in events.take()] for events in (one, binds)]
        assert kinds == [["unbind", "bind"], ["bind"]]
    eventually(lambda: not native_sets_of(script))


def test_ctrl_c_gives_up_the_place_in_the_queue(script, events, threads):
    def interrupt():
        eventually(lambda: waiters_on(events))
        signal.raise_signal(signal.SIGINT)

    threads.submit(interrupt)
    with pytest.raises(KeyboardInterrupt):
        events.wait(PATIENCE)
    emit(script, 1)
    assert data(events.take()) == [1]


def test_an_open_set_does_not_delay_exit_and_a_forked_child_opens_its_own():
    printed = run_script(
        """
        import os
        import nkcore as nk

        with nk.testing.ScriptedSource() as script:
            inherited = nk.system.SystemEvents()
            if not os.fork():
                try:
                    inherited.wait()
                except nk.DeviceError as error:
                    print("forked" in str(error))
                inherited.close()
                own = nk.system.SystemEvents()
                script.emit("bind")
                print(own.wait(0).kind)
            else:
                print(os.wait()[1])
        """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert printed == "True\nbind\n0\n"
