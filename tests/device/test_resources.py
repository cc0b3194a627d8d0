"""Users' resources, host memory, raw pointers and teardown."""

import ctypes
import warnings
import weakref

import numpy as np
import pytest
from internals import (
    backend_of,
)
from resources import Counting, Malloc
from support import run_script

import nkcore as nk
from nkcore.memory import Failing, Guarded, Limited, Tracked

MiB = 1 << 20


class TestPool(nk.testing.ResourceContract):
    def make_resource(self):
        return nk.Pool()


class TestPinnedPool(nk.testing.ResourceContract):
    def make_resource(self):
        return nk.Pool(kind="pinned")


class TestManagedPool(nk.testing.ResourceContract):
    def make_resource(self):
        return nk.Pool(kind="managed")


class TestEveryAdaptor(nk.testing.ResourceContract):
    def make_resource(self):
        return Tracked(Guarded(Limited(Failing(nk.Pool(), 10_000), 1 << 61)))


class TestEveryAdaptorOnTheHost(nk.testing.ResourceContract):
    def make_resource(self):
        return Limited(Failing(Guarded(Tracked(Malloc())), 10_000), "8MiB")


class Hasty(Counting):
    """It hands a freed block to any stream at once."""

    def allocate(self, nbytes, stream):
        return self.freed.pop() if self.freed else self.upstream.allocate(nbytes, stream)

    def deallocate(self, ptr, nbytes, stream):
        self.freed.append(ptr)


class Generous(Counting):
    """It hands out the same block for everything."""

    def allocate(self, nbytes, stream):
        self.freed = self.freed or [self.upstream.allocate(2 * MiB, stream)]
        return self.freed[0]

    def deallocate(self, ptr, nbytes, stream):
        pass


@pytest.mark.parametrize(
    ("wrong", "test", "complaint"),
    [
        (Hasty, "freed_memory_is_not_reused_before_its_stream_gets_there", "another stream"),
        (Generous, "live_blocks_are_aligned_and_disjoint", "overlap"),
        (Generous, "buffers_keep_their_contents", "changed"),
        (Generous, "an_impossible_size_raises_memory_error_and_spoils_nothing", "1 EiB"),
    ],
)
def test_the_contract_catches_a_wrong_resource(pool, wrong, test, complaint):
    contract = nk.testing.ResourceContract()
    contract.make_resource = lambda: wrong(pool)
    with pytest.raises(AssertionError, match=complaint):
        getattr(contract, f"test_{test}")()


def test_a_malformed_resource_is_refused(pool):
    with pytest.raises(TypeError, match="allocate, deallocate"):
        nk.empty(1, memory=object())
    host = Malloc()
    with pytest.raises(ValueError, match="cpu:1"):
        nk.Buffer(1, memory=host, device="cpu:1")
    host.device = pool.device
    with pytest.raises(ValueError, match="None and the kind 'host'"):
        nk.Buffer(1, memory=host)
    null = Counting(pool)
    null.allocate = lambda nbytes, stream: 0
    with pytest.raises(TypeError, match="address"):
        nk.Buffer(1, memory=null)
    assert nk.Buffer(0, memory=null).ptr == 0


def test_an_idle_buffer_is_freed_once_on_the_stream_that_made_it(pool, first):
    memory = Counting(pool)
    with nk.Buffer(100, memory=memory, stream=first) as buffer:
        ptr = buffer.ptr
        buffer.synchronize()
    assert memory.freed == [(ptr, 100, first.handle)]
    buffer.close()
    del buffer
    nk.reclaim()
    assert len(memory.freed) == 1


def test_reclaiming_does_not_enter_a_resource_twice():
    memory = Counting(nk.Pool(limit=8 * MiB))
    cycle = [nk.zeros(6 * MiB, "u1", memory=memory)]
    cycle.append(cycle)
    del cycle
    kept = nk.empty(6 * MiB, "u1", memory=memory)
    assert (kept.nbytes, len(memory.freed)) == (6 * MiB, 1)


def test_host_memory_never_loads_the_driver():
    printed = run_script(
        """
        import gc, sys, threading, numpy as np, nkcore as nk
        from resources import Malloc

        def use():
            with nk.Buffer(16, memory=memory) as buffer:
                np.asarray(buffer.view("i4"))[:] = 7
                print(buffer, buffer.view("i8", 1).shape, np.asarray(buffer)[4])
            del buffer
            cycle = [nk.Buffer.from_pointer(memory.allocate(8, None), 8, memory=memory)]
            cycle.append(cycle)

        memory = Malloc()
        thread = threading.Thread(target=use)
        thread.start(), thread.join(), nk.memory_report(), nk.reclaim()
        print([freed[1:] for freed in memory.freed])
        asked = nk._backends.cuda.driver.library.cache_info().misses
        print(asked, "libcuda" in open("/proc/self/maps").read(), "cuda.bindings" in sys.modules)
        """
    )
    assert printed.splitlines() == [
        "<nkcore.Buffer 16 B on cpu:0, host> (1,) 7",
        "[(16, None), (8, None)]",
        "0 False False",
    ]


def test_host_memory_is_copied_to_any_device_and_freed_after_its_last_use(device):
    memory, stream = Malloc(), nk.device("cpu").stream()
    a = nk.full(100, 5, memory=memory)
    assert nk.compare(nk.to_device(a, device=device), 5)
    with nk.Latch(stream):
        found = nk.compare(a, 5, stream=stream)
        a.close()
        nk.reclaim()
        assert memory.freed == []
    assert found
    nk.reclaim()
    assert len(memory.freed) == 1


def test_from_pointer_keeps_its_owner_until_the_last_use():
    owner, stream = (ctypes.c_uint8 * 8)(*[3] * 8), nk.device("cpu").stream()
    buffer = nk.Buffer.from_pointer(ctypes.addressof(owner), 8, owner=owner)
    is_alive = weakref.ref(owner)
    with nk.Latch(stream):
        found = nk.compare(buffer, 3, stream=stream)
        del owner, buffer
        nk.reclaim()
        assert is_alive()
    assert found
    nk.reclaim()
    assert not is_alive()


def test_from_pointer_frees_through_its_resource_unless_it_raises(pool, first):
    memory = Counting(pool)
    ptr = memory.allocate(256, first)
    for wrong in ({"device": "cpu:1"}, {"nbytes": -1}, {"nbytes": 0}, {"ptr": 0}, {"ptr": 1.5}):
        with pytest.raises((TypeError, ValueError)):
            nk.Buffer.from_pointer(**{"ptr": ptr, "nbytes": 256, "memory": memory} | wrong)
    nk.reclaim()
    assert memory.freed == []
    with nk.Buffer.from_pointer(ptr, 256, memory=memory) as buffer:
        nk.fill(buffer, 9, stream=first)
        assert nk.compare(nk.Buffer.from_pointer(ptr + 8, 8, owner=buffer), 9)
        assert nk.compare(nk.Buffer.from_pointer(ptr, 256, device=pool.device), 9)
    assert pool.stats().live == 0
    assert [freed[:2] for freed in memory.freed] == [(ptr, 256)]


@pytest.mark.gpu
def test_from_pointer_refuses_host_memory_as_a_gpus(device):
    host = np.zeros(8)
    with pytest.raises(ValueError, match="leave out device="):
        nk.Buffer.from_pointer(host.ctypes.data, 64, device=device)


class Broken(Malloc):
    def deallocate(self, ptr, nbytes, stream):
        super().deallocate(ptr, nbytes, stream)
        raise OSError("the cause")


def test_a_failing_release_warns_once_and_is_not_retried():
    memory = Broken()
    buffer = nk.Buffer(8, memory=memory)
    with pytest.warns(nk.CleanupWarning, match=f"{buffer.ptr:#x}.*the cause") as caught:
        buffer.close()
        buffer.close()
        del buffer
        nk.reclaim()
    assert len(caught) == len(memory.freed) == 1


def test_a_failing_release_does_not_raise_when_warnings_are_errors(monkeypatch):
    reported, memory = [], Broken()
    monkeypatch.setattr("sys.unraisablehook", lambda what: reported.append(what.exc_type))
    with warnings.catch_warnings(action="error"):
        buffers = [nk.Buffer(8, memory=memory) for _ in range(3)]
        del buffers
        nk.reclaim()
    assert reported == [nk.CleanupWarning] * 3


def test_a_slab_that_cannot_be_released_warns_and_is_forgotten(pool, device, monkeypatch):
    ptr, release = nk.empty(1, memory=pool).ptr, backend_of(device).release_slab

    def refuse(slab):
        release(slab)
        if slab.ptr == ptr:
            raise nk.DeviceError("the cause")

    monkeypatch.setattr(backend_of(device), "release_slab", refuse)
    with pytest.warns(nk.CleanupWarning, match=f"{ptr:#x}.*the cause") as caught:
        assert pool.trim()
        assert not pool.trim()
    assert len(caught) == 1


def test_nothing_is_printed_at_exit():
    run_script(
        """
        import nkcore as nk
        from resources import Malloc

        class Broken(Malloc):
            def deallocate(self, ptr, nbytes, stream):
                raise OSError

        class Closer:
            def __del__(self):
                self.buffer.close()

        kept, closer = nk.Buffer(8, memory=Broken()), Closer()
        closer.buffer = nk.Buffer(8, memory=Broken())
        busy = nk.zeros(1 << 20, memory=nk.memory.Guarded(nk.memory.Tracked(nk.Pool())))
        """
    )
