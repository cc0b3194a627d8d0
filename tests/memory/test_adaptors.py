import sys

import numpy as np
import peer as there
import pytest
from numba import cuda
from resources import Counting, Malloc
from support import PATIENCE, any_thread_warns, eventually

import nkcore as nk
from nkcore.memory import Failing, Guarded, Limited, OverrunError, Tracked


def next_line():
    return sys._getframe(1).f_lineno + 1


def beyond(array, offset, nbytes):
    """What a kernel with a wrong index would reach."""
    return nk.Buffer.from_pointer(array.ptr + offset, nbytes, device=array.device)


def test_limited_counts_what_is_not_yet_freed(pool, first, second):
    memory = Limited(pool, "1KiB")
    kept = nk.zeros(1000, "u1", memory=memory)
    with pytest.raises(nk.OutOfMemoryError, match=r"25 B: 1000 B .* limit of 1\.0 KiB"):
        nk.empty(25, "u1", memory=memory)
    assert (memory.in_use, memory.limit) == (1000, 1024)
    found = [nk.compare(kept, 0, stream=stream) for stream in (first, second)]
    del kept
    assert nk.empty(1024, "u1", memory=memory).nbytes == 1024
    assert all(found)
    assert memory.in_use == 0


def test_failing_fails_and_those_round_it_lose_nothing(pool):
    memory = Tracked(Limited(Guarded(Failing(pool, after=2)), "1MiB"))
    kept = [nk.empty(8, "u1", memory=memory) for _ in range(2)]
    for _ in range(2):
        with pytest.raises(nk.OutOfMemoryError, match="fail after 2"):
            nk.empty(8, "u1", memory=memory)
    assert memory.in_use == memory.upstream.in_use == 16
    kept.clear()
    assert pool.stats().live == memory.in_use == memory.upstream.in_use == 0


def test_tracked_names_the_line_from_under_other_resources(pool):
    tracked = Tracked(pool)
    line = next_line()
    a = nk.zeros(100, "u1", memory=Limited(Counting(tracked), 100))
    (only,) = tracked.allocations
    assert (only.ptr, only.nbytes, only.filename, only.line) == (a.ptr, 100, __file__, line)
    a.close()
    assert (tracked.allocations, tracked.in_use, tracked.peak) == ([], 0, 100)


@pytest.mark.parametrize("adaptor", [Tracked, Guarded, lambda up: Limited(up, 1 << 20)])
def test_a_wrong_free_is_refused_and_changes_nothing(pool, first, adaptor):
    memory = adaptor(pool)
    ptr = memory.allocate(100, first)
    for wrong in ((ptr + 256, 100), (ptr, 1000)):
        with pytest.raises(ValueError, match="not a live"):
            memory.deallocate(*wrong, first)
    memory.deallocate(ptr, 100, first)
    assert pool.stats().live == 0


def test_wrong_arguments_are_refused(pool):
    for call in (lambda: Tracked(None), lambda: Failing(pool, 1.5), lambda: Limited(pool, None)):
        with pytest.raises(TypeError):
            call()
    for call in (lambda: Failing(pool, -1), lambda: Limited(pool, "much")):
        with pytest.raises(ValueError, match=r"negative|size"):
            call()


def test_guarded_poisons_fresh_and_freed_memory(pool, device):
    a = nk.empty(100, "f4", memory=Guarded(pool))
    assert a.ptr % 256 == 0
    assert np.isnan(a.to_numpy()).all()
    dangling = beyond(a, 0, 400)
    a.close()
    device.synchronize()
    assert nk.compare(dangling, 0xDD)


@nk.kernel
def forgets_its_bound(out):
    out[cuda.grid(1)] = 1


def test_guarded_names_the_allocation_that_a_kernel_overran(pool, first):
    memory = Guarded(pool)
    innocent = nk.zeros(30, "i4", memory=memory)
    memory.check()
    line = next_line()
    a = nk.empty(30, "i4", memory=memory)
    forgets_its_bound[1, 32, first](a)
    damage = f"120 bytes at {a.ptr:#x}, made at {__file__}:{line}.* 8 bytes past its end.* 120$"
    with pytest.raises(OverrunError, match=damage) as raised:
        memory.check()
    assert f"{innocent.ptr:#x}" not in str(raised.value)
    with any_thread_warns(nk.CleanupWarning, match=damage), nk.Latch(first):
        nk.fill(a, 0, stream=first)
        a.close()  # This must not wait for the inspection.
    with pytest.raises(OverrunError, match=damage):
        memory.check()
    memory.check()


def test_guarded_finds_an_underrun_of_host_memory():
    a = nk.Buffer(10, memory=Guarded(Malloc()))
    np.asarray(beyond(a, -3, 2))[:] = 0
    with pytest.warns(nk.CleanupWarning, match="2 bytes before its start, from offset -3"):
        a.close()


def test_adaptors_work_in_strict_ordering_and_as_the_default(pool, device, first, monkeypatch):
    memory = Guarded(Tracked(pool))
    monkeypatch.setattr(device, "memory", memory)
    with nk.ordering("strict"):
        a = nk.empty(100, "i4")
        nk.fill(a, 1, stream=first)
        assert len(memory.upstream.allocations) == 1
        a.close()
        memory.check()


def test_guarded_stays_out_of_a_graph(pool, first):
    memory = Guarded(pool)
    with nk.capture(first) as graph:
        a = nk.empty(2, "i4", memory=memory, stream=first)
        nk.empty(2, memory=memory, stream=first).close()
        nk.fill(a[0], 1, stream=first)
    a[1] = 2
    graph.launch()
    assert a.to_numpy().tolist() == [1, 2]
    memory.check()


@nk.kernel(checked=True)
def reads_too_far(x):
    x[0] = x[x.size]


def test_guarded_leaves_a_kernels_error_to_the_user(pool, first):
    a = nk.zeros(2, memory=Guarded(pool), stream=first)
    reads_too_far[1, 1, first](a)
    a.close()
    eventually(lambda: not nk.memory._guarded._with_unread)
    with pytest.raises(nk.KernelError):
        first.synchronize()


def test_an_array_from_a_stack_of_adaptors_is_shared_and_reported_as_lent(pool):
    memory = Tracked(Guarded(Limited(Failing(pool, 1), "1MiB")))
    a = nk.zeros(4, "i4", memory=memory)
    with there.Peer() as peer:
        peer(there.fill_after, a, None, 5).synchronize(timeout=PATIENCE)
        assert nk.compare(a, 5)
        peer(there.keep, a)
        ptr = a.ptr
        del a
        (block,) = (block for block in nk.memory_report().blocks if block.ptr == ptr)
        assert (block.state, block.lent) == ("pending", True)
        assert "another process" in str(block)
        assert "received from another process, held by `peer.kept`" in str(peer(nk.memory_report))
    eventually(lambda: not memory.allocations)
    memory.upstream.check()
