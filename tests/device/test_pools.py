import gc
import pickle
import random
import threading
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import numpy as np
import pytest
from internals import (
    backend_of,
    heap_of,
)
from resources import Counting
from support import PATIENCE, assert_waiting, assign, eventually

import nkcore as nk
from nkcore._device import state_of
from nkcore._runtime import process

MiB = 1 << 20


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
def test_statistics_follow_an_array(kind):
    with nk.Pool(kind=kind) as pool:
        a = nk.zeros(1000, "u1", memory=pool)
        stats = pool.stats()
        assert (stats.live, stats.pending, stats.cached) == (1024, 0, stats.reserved - 1024)
        assert (a.ptr % 256, pool.trim()) == (0, 0)
        a.synchronize()
        del a
        assert (pool.stats().live, pool.stats().cached) == (0, stats.reserved)
        assert pool.trim() == stats.reserved
        assert (pool.stats().reserved, pool.stats().peak) == (0, stats.reserved)
        pool.reset_peak()
        assert pool.stats().peak == 0


def test_a_block_is_reused_at_once_on_its_own_stream_only(pool, first, second):
    with nk.Latch(first):
        ptr = nk.full(100, 1, memory=pool, stream=first).ptr
        assert nk.empty(100, memory=pool, stream=second).ptr != ptr
        kept = [nk.empty(100, memory=pool, stream=first) for _ in range(2)]
        assert ptr in [a.ptr for a in kept]


def test_fresh_memory_is_safe_on_any_stream(pool, first, second):
    with nk.Latch(first):
        ptr = nk.full(100, 1, memory=pool, stream=first).ptr
        a = nk.empty(100, "i8", memory=pool, stream=first)
        assert a.ptr == ptr
        nk.fill(a, 2, stream=second)
        assert_waiting(second)
    assert nk.compare(a, 2)


def test_memory_that_another_stream_reads_is_not_reused(pool, first, second):
    seen = nk.empty(95, "i8")
    assign.compile(seen, seen)
    x = nk.full(100, 1, memory=pool, stream=first)
    with nk.Latch(second):
        assign.forall(95, stream=second)(seen, x[5:])
        del x
        y = nk.full(100, 2, memory=pool, stream=first)
        first.synchronize(timeout=PATIENCE)
        assert nk.compare(y, 2, stream=first)
    assert nk.compare(seen, 1)


def test_a_block_in_use_on_two_streams_is_pending(pool, first, second):
    x = nk.zeros(256, "u1", memory=pool)
    with nk.Latch(first), nk.Latch(second):
        found = [nk.compare(x, 0, stream=stream) for stream in (first, second)]
        del x
        assert (pool.stats().live, pool.stats().pending, pool.trim()) == (0, 256, 0)
    assert all(found)
    assert pool.stats().pending == 0


def test_memory_is_freed_if_its_streams_finish_while_they_are_asked(device, pool, first, second):
    a, last = nk.empty(3, "u1", memory=pool), device.stream()
    latches = nk.Latch(first), nk.Latch(second)
    with latches[0], latches[1]:
        for at, stream in enumerate((first, second)):
            nk.fill(a[at], 1, stream=stream)
            last.wait(stream)
        nk.fill(a[2], 1, stream=last)
        is_done = state_of(last).is_done

        def finish_first(position):
            for latch in latches:
                latch.release()
            eventually(lambda: is_done(position))
            return True

        with process.lock, mock.patch.object(state_of(last), "is_done", finish_first):
            del a
            process.drain()
        assert state_of(first).done == state_of(first).position
    assert (pool.stats().live, pool.stats().pending) == (0, 0)


def test_an_array_outlives_its_pool_and_stream_and_is_freed_once(device, first):
    def make():
        resource, stream = Counting(nk.Pool(device)), device.stream()
        return nk.full(100, 1, memory=resource, stream=stream), resource.freed

    a, freed = make()
    ptr = a.ptr
    a.synchronize()
    with nk.Latch(first):
        found = nk.compare(a, 1, stream=first)
        cycle = [a]
        cycle.append(cycle)
        del a, cycle
        collector = threading.Thread(target=gc.collect)
        collector.start()
        collector.join()
        eventually(lambda: freed)
        assert nk.compare(nk.full(100, 2), 2)
    assert found
    gc.collect()
    device.synchronize()
    assert freed == [(ptr, 800, first.handle)]


def test_a_dropped_pool_gives_its_slabs_back_after_the_last_use(first):
    pool = nk.Pool()
    with nk.Latch(first):
        a = nk.full(100, 1, memory=pool, stream=first)
        pool.close()
        pool.close()
        found = nk.compare(a, 1, stream=first)
        a.close()
        assert heap_of(pool).reserved
    assert found
    eventually(lambda: not heap_of(pool).reserved)
    with pytest.raises(nk.ClosedError):
        nk.empty(1, memory=pool)


def test_cached_memory_makes_way_under_a_limit(first):
    with nk.Pool(limit="1GiB") as pool:
        dropped = nk.empty(512 * MiB, "u1", memory=pool)
        nk.fill(dropped[: 64 * MiB], 1, stream=first)
        del dropped
        assert nk.empty(768 * MiB, "u1", memory=pool).nbytes == 768 * MiB
        assert pool.stats().peak <= pool.limit == 1024 * MiB


def test_garbage_is_collected_before_giving_up():
    with nk.Pool(limit=8 * MiB) as pool:
        cycle = [nk.empty(6 * MiB, "u1", memory=pool)]
        cycle.append(cycle)
        del cycle
        assert nk.empty(6 * MiB, "u1", memory=pool).nbytes == 6 * MiB


def test_out_of_memory_gives_the_numbers_and_does_not_wait_behind_a_latch(first):
    with nk.Pool(limit="8MiB") as pool:
        with nk.Latch(first):
            nk.zeros(6 * MiB, "u1", memory=pool, stream=first)
            with pytest.raises(
                MemoryError, match=r"4\.0 MiB .* limit is 8\.0 MiB.*latch"
            ) as raised:
                nk.empty(4 * MiB, "u1", memory=pool)
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
        assert nk.empty(8 * MiB, "u1", memory=pool).nbytes == 8 * MiB


@pytest.mark.parametrize("kind", ["pinned", "managed"])
def test_trimming_does_not_block_behind_a_latch(first, kind):
    with nk.Pool(kind=kind) as pool:
        nk.empty(1, memory=pool)
        with nk.Latch(first):
            pool.trim()
        pool.trim()
        assert pool.stats().reserved == 0


def test_live_arrays_never_share_bytes(pool, device):
    rng, streams, live = random.Random(0), [device.stream() for _ in range(3)], {}
    for seed in range(600):
        if len(live) > 25 or (live and rng.random() < 0.4):
            key = rng.choice(list(live))
            assert nk.verify_pattern(live.pop(key), key, stream=rng.choice(streams))
        else:
            nbytes = int(2 ** rng.uniform(0, 22))
            live[seed] = nk.Buffer(nbytes, memory=pool, stream=rng.choice(streams))
            nk.fill_pattern(live[seed], seed, stream=rng.choice(streams))
        assert pool.stats().live == sum(-(-b.nbytes // 256) * 256 for b in live.values())
    live.clear()
    device.synchronize()
    pool.trim()
    assert pool.stats().reserved == 0


def test_the_default_resource_can_be_replaced(device, pool, monkeypatch):
    monkeypatch.setattr(device, "memory", pool)
    a = nk.empty(256, "u1")
    assert pool.stats().live == a.nbytes
    with pytest.raises(ValueError, match="pinned"):
        device.pinned_memory = pool


def test_a_pool_refuses_what_it_did_not_allocate(pool, first):
    ptr = pool.allocate(100, first)
    pool.deallocate(ptr, 100, first)
    with pytest.raises(ValueError, match="not a live block"):
        pool.deallocate(ptr, 100, first)
    with pytest.raises(ValueError, match="kind"):
        nk.Pool(kind="fast")
    with pytest.raises(ValueError, match="negative"):
        nk.Pool(limit=-1)


def test_managed_memory_is_reached_by_host_and_device_but_not_shared(first):
    with nk.Pool(kind="managed") as pool:
        a, b = nk.full(100, 3, memory=pool, stream=first), nk.empty(100, "i8", memory=pool)
        np.asarray(a)[0] = 4
        assign.forall(100, stream=first)(b, a)
        assert np.asarray(b).tolist() == [4] + [3] * 99
        assert nk.compare(b.copy(), a)
        assert "managed" in repr(a)
        with pytest.raises(TypeError, match="copy"):
            ForkingPickler.dumps(a)


def test_idle_slabs_are_traded_in_for_a_larger_one(pool):
    for megabytes in range(2, 42, 2):
        nk.empty(megabytes * MiB, "u1", memory=pool)
    assert pool.stats().peak == 40 * MiB


def test_a_large_idle_cache_goes_back_by_itself(pool, device):
    kept = nk.full(100, 1, memory=pool)
    nk.empty(backend_of(device).total_memory // 16 + 2 * MiB, "u1", memory=pool)
    eventually(lambda: pool.stats().reserved == 2 * MiB)
    assert nk.compare(kept, 1)
