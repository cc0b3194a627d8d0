import asyncio
import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peer as there
import pytest
from internals import (
    events_on,
    state_of,
)
from peer import Peer
from support import PATIENCE, ROOT, eventually, run_script

import nkcore as nk
from nkcore._runtime import awaiting

SUBJECTS = {
    "stream": lambda array, stream: stream,
    "event": lambda array, stream: stream.record(),
    "timing event": lambda array, stream: stream.record(timing=True),
    "array": lambda array, stream: array,
    "buffer": lambda array, stream: array.buffer,
    "comparison": lambda array, stream: nk.compare(array, 1, stream=stream),
}


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 4 * PATIENCE))


async def reach(awaitable):
    return await awaitable


async def suspended(*awaitables):
    """Tasks that have all begun to wait."""
    tasks = [asyncio.create_task(reach(awaitable)) for awaitable in awaitables]
    await asyncio.sleep(0)
    assert not any(task.done() for task in tasks)
    return tasks


async def assert_waiting(awaitable):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05):
            await awaitable


def hold(stream):
    return nk.Latch(stream, timeout=PATIENCE)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("nkcore-await")]


@pytest.mark.parametrize("subject", SUBJECTS)
def test_an_await_ends_with_the_work_and_a_timeout_abandons_only_the_wait(first, subject):
    async def main():
        array = nk.zeros(100, "i4", stream=first)
        with hold(first):
            nk.fill(array, 1, stream=first)
            awaitable = SUBJECTS[subject](array, first)
            await assert_waiting(awaitable)
            (task,) = await suspended(awaitable)
        assert await task is awaitable
        assert awaitable.is_done
        assert await awaitable is awaitable
        assert await nk.compare(array, 1)

    run(main())


def test_an_awaited_comparison_has_its_result():
    async def main():
        assert await nk.compare(nk.zeros(0), 1)
        return await nk.compare(nk.to_device([1, 2, 1]), 1)

    comparison = run(main())
    assert (bool(comparison), comparison.first_index) == (False, (1,))


def test_an_array_waits_for_its_readers_on_every_stream(first, second):
    async def main():
        array = await nk.full(10, 1)
        with hold(second):
            with hold(first):
                copies = [array.copy(stream=stream) for stream in (first, second)]
                (task,) = await suspended(array)
            await copies[0]
            await assert_waiting(asyncio.shield(task))
        await task
        assert copies[1].is_done

    run(main())


@pytest.mark.parametrize("count", [1, 28])
def test_held_streams_do_not_delay_another(device, first, count):
    async def main():
        streams = [device.stream() for _ in range(count)]
        with hold(first) as early, contextlib.ExitStack() as latches:
            event = first.record()
            for stream in streams:
                latches.enter_context(hold(stream))
            (oldest,) = await suspended(event)
            held = await suspended(*streams)
            (newest,) = await suspended(event)
            early.release()
            await asyncio.gather(oldest, newest)
            assert not any(task.done() for task in held)
            eventually(lambda: len(our_threads()) == 1)
        await asyncio.gather(*held)

    run(main())


def test_an_earlier_point_is_not_hidden_by_a_later_await_or_latch(first):
    async def main():
        with hold(first) as one:
            early = first.record()
            (stream_so_far,) = await suspended(first)
            with hold(first):
                late, soon = await suspended(first.record(), early)
                one.release()
                await asyncio.gather(soon, stream_so_far)
                assert not late.done()
            await late

    run(main())


def test_work_that_ended_meanwhile_is_not_parked_behind_a_later_latch(first, second, monkeypatch):
    parked, file = set(), awaiting._file
    monkeypatch.setattr(
        awaiting, "_file", lambda timeline: (file(timeline), parked.update(awaiting._parked))
    )

    async def main():
        array = await nk.full(10, 1, stream=first)
        with hold(first) as one, hold(second) as other:
            array.copy(stream=first), array.copy(stream=second)
            (task,) = await suspended(array)
            other.release()
            second.synchronize()
            with hold(second):
                one.release()
                await task
                assert parked.intersection([state_of(first), state_of(second)]) == {state_of(first)}

    run(main())


def test_awaits_do_not_fill_the_queue_behind_a_latch(first):
    async def main():
        array = nk.zeros(4, stream=first)
        with hold(first) as latch:
            tasks = await suspended(*[first] * 2000)
            for _ in range(600):
                nk.fill(array, 1, stream=first)
                tasks += await suspended(first, array)
            assert events_on(first) < 20
            assert latch.is_held
        await asyncio.gather(*tasks)
        assert await nk.compare(array, 1)

    run(main())


def test_half_are_cancelled_while_another_thread_keeps_the_device_busy(first, second):
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            nk.full(100, 1, stream=second).synchronize(PATIENCE)

    async def main():
        loop, wakers = asyncio.get_running_loop(), set()

        def note_the_thread(*arguments, call=loop.call_soon_threadsafe):
            wakers.add(threading.current_thread().name)
            return call(*arguments)

        loop.call_soon_threadsafe = note_the_thread
        with hold(first):
            tasks = await suspended(*[first.record() for _ in range(100)])
            for task in tasks[::2]:
                task.cancel()
        await asyncio.wait(tasks)
        assert [task.cancelled() for task in tasks] == [True, False] * 50
        assert all(task.result().is_done for task in tasks[1::2])
        assert wakers  # and none is the driver's:
        assert wakers <= {"nkcore-await-poller", threading.current_thread().name}

    with ThreadPoolExecutor(1) as executor:
        churning = executor.submit(churn)
        try:
            run(main())
        finally:
            stop.set()
        churning.result()


def test_a_task_group_cancels_its_awaits(first):
    async def fail():
        raise KeyError

    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(reach(first))
            tasks.create_task(fail())

    with hold(first):
        with pytest.raises(ExceptionGroup) as caught:
            run(group())
        assert [type(error) for error in caught.value.exceptions] == [KeyError]
        eventually(lambda: state_of(first) not in awaiting._waiters)


def test_successive_and_concurrent_loops(first):
    all_waiting = threading.Barrier(5, timeout=PATIENCE)

    async def in_a_thread(event):
        (task,) = await suspended(event)
        all_waiting.wait()
        return await task

    with ThreadPoolExecutor(4) as executor:
        with hold(first):
            event = first.record()
            run(assert_waiting(event))
            results = [executor.submit(run, in_a_thread(event)) for _ in range(4)]
            all_waiting.wait()
        assert [result.result(PATIENCE) for result in results] == [event] * 4


def test_a_loop_closed_under_its_task_disturbs_nobody(first):
    async def main(latch):
        (task,) = await suspended(first)
        latch.release()
        await task

    with hold(first) as latch:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        orphan = weakref.ref(loop.run_until_complete(suspended(first))[0])
        loop.close()
        run(main(latch))
    eventually(lambda: (gc.collect(), orphan() is None)[1])


def test_closing_leaves_a_wait_alone_and_refuses_the_next(device):
    async def main():
        stream = device.stream()
        with hold(stream):
            subjects = [nk.zeros(4, stream=stream), stream.record(), stream]
            tasks = await suspended(*subjects)
            for subject in subjects:
                subject.close()
                with pytest.raises(nk.ClosedError):
                    await subject
        await asyncio.gather(*tasks)

    run(main())


def test_the_threads_go_when_nothing_is_awaited(first):
    with hold(first):
        run(assert_waiting(first))
        assert our_threads()
    eventually(lambda: not our_threads())


def test_another_process_can_be_awaited_and_its_death_is_an_error(first):
    async def main(peer):
        array = peer(there.sevens, True)
        await assert_waiting(array)
        (task,) = await suspended(array)
        peer(there.release)
        assert await nk.compare(await task, 7)

        array = peer(there.sevens, True)
        comparison = nk.compare(array, 7, stream=first)
        tasks = await suspended(array, comparison, first.record(), first)
        peer.kill()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [nk.PeerError] * 4

    with Peer() as peer:
        run(main(peer))


FAULT = """
    import asyncio
    import nkcore as nk

    async def main():
        stream = device.stream()
        with nk.Latch(stream, timeout=60) as latch:
            queue_work(stream)
            array = nk.zeros(4, stream=stream)
            subjects = stream, stream.record(), array, nk.compare(array, 0, stream=stream)
            waits = asyncio.gather(*subjects, return_exceptions=True)
            await asyncio.sleep(0)
            fault(latch)
            errors = await asyncio.wait_for(waits, 30)
        print(*[type(error).__name__ for error in errors], len(set(map(id, errors))))
"""


def test_a_failed_device_wakes_every_waiter():
    printed = run_script(f"""{FAULT}
    from internals import backend_of
    device = nk.device("cpu")
    queue_work = lambda stream: None
    fault = lambda latch: setattr(backend_of(device), "failure", "it broke")
    asyncio.run(main())
    """)
    assert printed == "DeviceError " * 4 + "4\n"


@pytest.mark.gpu
def test_a_trap_wakes_every_waiter():
    printed = run_script(f"""{FAULT}
    from cuda.bindings import driver
    from internals import backend_of
    from nkcore._backends import Binary

    device = nk.device()
    ptx = b".version 7.0\\n.target sm_75\\n.address_size 64\\n.visible .entry boom(){{trap;}}\\0"
    trap = backend_of(device).load(Binary(ptx, "boom")).handle
    queue_work = lambda s: driver.cuLaunchKernel(trap, 1, 1, 1, 1, 1, 1, 0, s.handle, 0, 0)
    fault = nk.Latch.release
    asyncio.run(main())
    """)
    assert printed == "DeviceError " * 4 + "4\n"


def test_importing_is_light_and_an_unfinished_await_does_not_delay_exit():
    printed = run_script("""
        import sys, threading
        import nkcore as nk
        print({"asyncio", "numba", "pynvml", "cuda.bindings"} & set(sys.modules))
        print(threading.active_count())

        import asyncio
        async def main():
            try:
                await asyncio.wait_for(stream, 0.01)
            except TimeoutError:
                print("still held")

        stream = nk.device().stream()
        latch = nk.Latch(stream, timeout=1000)
        asyncio.run(main())
    """)
    assert printed == "set()\n1\nstill held\n"


@pytest.mark.tooling
def test_a_notebook_awaits_in_its_running_loop(monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    cells = [
        "import asyncio, nkcore as nk\n"
        "stream = nk.device().stream()\n"
        "latch = nk.Latch(stream, timeout=200)\n"
        "task = asyncio.ensure_future(nk.compare(nk.full(4, 1, stream=stream), 1, stream=stream))",
        "assert not task.done()\nlatch.release()\nawait stream\nprint(await task)",
        "with nk.testing.ScriptedSource() as script, nk.system.DeviceEvents() as events:\n"
        "    asyncio.get_running_loop().call_soon(script.emit, 'xid', 79)\n"
        "    print((await events.wait_async()).data)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(notebook, timeout=4 * PATIENCE).execute()
    printed = ["".join(output.text for output in cell.outputs) for cell in notebook.cells[1:]]
    assert printed == ["all 4 elements match\n", "79\n"]
