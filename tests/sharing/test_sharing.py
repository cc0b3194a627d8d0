import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import peer as there
import pytest
from internals import (
    backend_of,
    heap_of,
    lock,
)
from peer import Peer
from support import PATIENCE, assert_waiting, eventually, in_use

import nkcore as nk

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="module")
def peer():
    with Peer() as shared:
        yield shared


def test_views_and_neighbours_arrive_as_they_are(peer):
    view, one, two = nk.to_device(np.arange(100))[10:20:3], nk.full(2, 1), nk.full(2, 2)
    assert peer(there.values, view, one, two) == [[10, 13, 16, 19], [1, 1], [2, 2]]


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_memory_is_shared_and_not_copied(peer, kind):
    with nk.Pool(kind=kind) as pool:
        a = nk.zeros((3, 4), "bfloat16", memory=pool)
        peer(there.fill_after, a.T[::-2], None, 5).synchronize(timeout=PATIENCE)
        assert a[0].to_numpy().tolist() == [0, 5, 0, 5]
        peer(there.fill_after, a.buffer, None, 0).synchronize(timeout=PATIENCE)
        assert nk.compare(a, 0)


@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_scalar_shapes(peer, shape):
    a = nk.full(shape, 2, "f2")
    back = peer(there.echo, a)
    assert (back.shape, back.dtype, back.ptr, back.device) == (shape, "f2", a.ptr, a.device)
    assert peer(there.values, a, nk.zeros(4)[2:2]) == [a.to_numpy().tolist(), []]


def test_read_only_travels(peer):
    with pytest.raises(ValueError, match="read-only"):
        peer(there.fill_after, nk.zeros(4).as_readonly(), None, 1)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fresh_child_queues_work_while_the_latch_is_held(first, method):
    a = nk.zeros(1000, "i4")
    with Peer(method) as child:
        with nk.Latch(first, timeout=4 * PATIENCE):
            nk.fill(a, 1, stream=first)
            answer = child(there.fill_after, a, first.record(), 2)
            assert_waiting(answer)
        answer.synchronize(timeout=PATIENCE)
        assert nk.compare(a, 2)
        child.exit()


def test_an_array_carries_its_order_there_and_back(peer, first):
    a = nk.zeros(1000, "i4")
    with nk.Latch(first, timeout=4 * PATIENCE):
        nk.fill(a, 1, stream=first)
        peer(there.keep, a)
        answer = peer(there.fill_after, a[:10], None, 2)
        assert_waiting(answer)
        back = peer(there.take)
    assert back.ptr == a.ptr
    assert back[9:11].to_numpy().tolist() == [2, 1]


def test_sending_does_not_take_in_a_later_latch(peer, first):
    with nk.Latch(first, timeout=4 * PATIENCE) as earlier:
        a, event = nk.full(4, 1, stream=first), first.record()
        with nk.Latch(first, timeout=4 * PATIENCE):
            answer = peer(there.fill_after, a, event, 2)
            earlier.release()
            answer.synchronize(timeout=PATIENCE)


def test_a_block_that_a_peer_holds_is_not_reused(peer, pool):
    a = nk.full(100, 1, memory=pool)
    ptr = a.ptr
    peer(there.keep, a)
    del a
    assert (pool.stats().live, pool.stats().pending) == (0, 1024)
    assert nk.full(100, 2, memory=pool).ptr != ptr
    assert peer(there.kept_values) == [[1] * 100]
    peer(there.drop)
    eventually(lambda: not in_use(pool))


def test_a_block_waits_for_a_peers_queued_work(peer, pool):
    peer(there.copy_behind_a_latch, nk.full(100, 1, memory=pool))
    peer(there.echo, None)
    nk.full(100, 2, memory=pool).synchronize()
    assert pool.stats().pending == 1024
    peer(there.release)
    assert peer(there.kept_values) == [[1] * 100]
    eventually(lambda: not in_use(pool))


def test_a_killed_holders_lease_comes_back(pool):
    with Peer() as child:
        child(there.keep, nk.zeros(100, memory=pool))
        assert in_use(pool)
    eventually(lambda: not in_use(pool))


def test_opened_memory_outlives_its_owner():
    with Peer() as child:
        a = child(there.sevens)
        a.synchronize(timeout=PATIENCE)
    assert nk.compare(a, 7)


def test_a_handle_whose_sender_was_killed_first_raises():
    with Peer() as child:
        child.start(there.sevens)
        assert child.connection.poll(4 * PATIENCE)
        child.kill()
        with pytest.raises(nk.PeerError, match="exited"):
            child.result()


def test_a_normal_exit_waits_for_its_handles_to_be_opened():
    with Peer() as child:
        child.start(there.sevens)
        child.connection.send(None)
        assert child.connection.poll(4 * PATIENCE)
        child.process.join(0.2)
        assert child.process.is_alive()
        a = child.result()
        child.process.join(PATIENCE)
        assert child.process.exitcode == 0
    assert nk.compare(a, 7)


def test_a_normal_exit_waits_for_work_on_shared_memory():
    a = nk.zeros(1 << 24, "u1")
    with Peer() as child:
        child(there.count_up, a, 50)
        child.exit()
    assert nk.compare(a, 50)


def pass_on_and_exit(a, peer):
    """The peer gets the array from a third process, which then exits."""
    with Peer() as middle:
        middle(there.keep, a)
        middle.start(there.take)
        assert middle.connection.poll(PATIENCE)
        peer(there.keep_reply, middle.connection.recv_bytes())
        middle.exit()


def test_the_owner_sees_a_write_by_a_process_that_it_never_sent_to(peer):
    a = nk.zeros(4, "i4")
    pass_on_and_exit(a, peer)
    peer(there.fill_kept_and_synchronize, 3)
    assert nk.compare(a, 3)


def test_a_forwarded_handle_opens_after_the_middle_was_killed(peer):
    a = nk.full(4, 1)
    a.synchronize()
    with Peer() as middle:
        middle(there.keep, a)
        middle.start(there.take)
        assert middle.connection.poll(PATIENCE)
        message = middle.connection.recv_bytes()
    peer(there.keep_reply, message)
    assert peer(there.kept_values) == [[1] * 4]


@pytest.mark.parametrize("where", ["here", "there"])
def test_threads_open_and_close_one_handle(peer, pool, where):
    a = nk.full(4, 1, memory=pool)
    message = bytes(ForkingPickler.dumps(a))
    opener = peer if where == "there" else lambda function, *arguments: function(*arguments)
    assert opener(there.open_on_four_threads, message) == 4 * 50 * 4
    del a
    eventually(lambda: not in_use(pool))


def test_closing_never_waits_for_a_holder_or_takes_its_memory(peer):
    with nk.Pool() as pool, nk.full(100, 1, memory=pool) as a:
        peer(there.keep, a)
        a.synchronize()
    nk.full(100, 2).synchronize()
    assert peer(there.kept_values) == [[1] * 100]
    peer(there.drop)
    eventually(lambda: not heap_of(pool).reserved)


def test_an_argument_comes_back_from_a_child_that_never_opened_it(pool):
    process = SPAWN.Process(target=there.values, args=(there.Fatal(), nk.zeros(9, memory=pool)))
    process.start()
    process.join(4 * PATIENCE)
    assert process.exitcode == 3
    eventually(lambda: not in_use(pool))


def test_a_receiver_that_cannot_see_the_gpu_names_it(pool):
    rebuild, (handle,) = ForkingPickler._extra_reducers[nk.Array](nk.zeros(4, memory=pool))
    with pytest.raises(nk.DeviceError, match="GPU-1234"):
        rebuild(handle | {"device": "GPU-1234"})
    eventually(lambda: not in_use(pool))


def test_gpus_are_matched_by_uuid_and_not_by_number(monkeypatch):
    from nkcore._device import core

    monkeypatch.setattr(core.driver, "gpu_count", lambda: 2)
    monkeypatch.setattr(core.driver, "gpu_uuid", ["GPU-b", "GPU-a"].__getitem__)
    monkeypatch.setattr(core, "device", str)
    assert [core.by_uuid(uuid) for uuid in ("GPU-a", "GPU-b")] == ["cuda:1", "cuda:0"]


def test_a_death_frees_the_streams_that_wait_for_it(first):
    with Peer() as child:
        a = child(there.sevens, True)
        derived = a.copy(stream=first)
        assert_waiting(derived)
    for read in (derived.to_numpy, a.to_numpy, nk.compare(a, 7).__bool__):
        with pytest.raises(nk.PeerError, match="cannot be trusted"):
            read()
    assert nk.compare(nk.full(4, 1, stream=first), 1, stream=first)


def test_a_death_frees_streams_while_a_call_that_waits_for_them_has_the_lock(first):
    with Peer() as child:
        a = child(there.sevens, True)
        assert_waiting(a.copy(stream=first))
        with lock:
            child.kill()
            eventually(lambda: backend_of(first.device).is_idle(first.handle))
    with pytest.raises(nk.PeerError, match="cannot be trusted"):
        first.synchronize(PATIENCE)


def test_a_new_stream_does_not_inherit_a_dropped_ones_dead_peer(device):
    with device.stream() as stream:
        with Peer() as child:
            derived = child(there.sevens, True).copy(stream=stream)
        eventually(lambda: stream.is_done)
    device.stream().synchronize()
    with pytest.raises(nk.PeerError):
        derived.synchronize()


def test_a_lease_outlives_the_process_that_passed_it_on(peer, pool):
    a = nk.full(4, 1, memory=pool)
    pass_on_and_exit(a, peer)
    del a
    nk.full(4, 2, memory=pool).synchronize()
    assert peer(there.kept_values) == [[1] * 4]
    peer(there.drop)
    eventually(lambda: not in_use(pool))


@pytest.fixture
def with_semaphores():
    """If left in a cycle, they may be collected inside the resource tracker, which then warns."""
    yield
    gc.collect()


def test_process_arguments_and_queues(with_semaphores):
    queue = SPAWN.Queue()
    process = SPAWN.Process(target=there.put_values, args=(nk.to_device([1, 2, 3]), queue))
    process.start()
    assert queue.get(timeout=4 * PATIENCE).to_numpy().tolist() == [3, 2, 1]
    process.join(PATIENCE)
    assert process.exitcode == 0


def test_pools_and_executors(with_semaphores):
    with ProcessPoolExecutor(1, SPAWN) as executor:
        made = executor.submit(there.sevens).result(4 * PATIENCE)
    with SPAWN.Pool(1) as workers:
        assert workers.apply(there.values, (made,)) == [[7] * 10]
        with pytest.raises(TypeError, match=r"\.copy\(\)"):
            workers.apply(there.values, (nk.asarray(np.zeros(1)),))


def test_results_outlive_a_pool_that_kills_its_workers(with_semaphores):
    with SPAWN.Pool(1) as workers:
        made = workers.apply(there.counted_up, (50,))
    assert nk.compare(made, 50)
    with SPAWN.Pool(1) as workers:
        assert_waiting(workers.apply(there.sevens, (True,)))  # It did not wait for its latch.


def test_a_failure_in_a_queues_feeder_does_not_lose_the_message(with_semaphores):
    queue, closed = SPAWN.Queue(), nk.zeros(1)
    closed.close()
    queue.put(("note", nk.asarray(np.zeros(1)), closed))
    note, foreign, closed = queue.get(timeout=PATIENCE)
    assert note == "note"
    with pytest.raises(TypeError, match="does not follow its source"):
        foreign.to_numpy()
    with pytest.raises(nk.ClosedError):
        nk.fill(closed, 0)


def test_a_handle_opens_where_it_was_made_until_it_is_stale(pool):
    a = nk.full(4, 1, memory=pool)
    message, ptr = bytes(ForkingPickler.dumps(a)), a.ptr
    del a
    aliases = [pickle.loads(message) for _ in range(3)]
    assert {alias.ptr for alias in aliases} == {ptr}
    aliases[0].synchronize()
    del aliases
    assert not in_use(pool)
    with pytest.raises(nk.PeerError, match="stale"):
        pickle.loads(message)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 99},
        {"offset": 1 << 20},
        {"layout": ("f8", (5,), (8,))},
        {"order": [("x", -1, 1)]},
        {"layout": ("f8",)},
        {"type": "stream"},
        {"type": "buffer", "layout": ("u1", (1 << 30,), (0,))},
    ],
    ids=str,
)
def test_a_malformed_handle_is_refused(pool, change):
    rebuild, (handle,) = ForkingPickler._extra_reducers[nk.Array](nk.zeros(4, memory=pool))
    with pytest.raises(nk.PeerError):
        rebuild(handle | change)
    eventually(lambda: not in_use(pool))
