from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internals import (
    backend_of,
    state_of,
    view_of,
    watch_staging,
)
from support import (
    DTYPES,
    assert_same_bytes,
    assert_waiting,
    placements,
    random_bytes,
    run_script,
    shapes,
)

import nkcore as nk
from nkcore._base.native import host_copy
from nkcore._ops import chunks, device_copy, walks


@st.composite
def two_placements(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(shapes)
    return draw(placements(dtype, shape)), draw(placements(dtype, shape))


def forget_plans():
    device_copy._plan.cache_clear()
    walks._run.cache_clear()
    walks.along_run.cache_clear()


def numpy_copy(dst, src):
    raw = np.dtype((np.void, dst.dtype.itemsize))
    dst.view(raw)[...] = src.view(raw).copy()


def put(values, where):
    if where == "host":
        return values.copy()
    if where == "pinned":
        return nk.to_device(values, memory=nk.device().pinned_memory)
    return nk.to_device(values, device=None if where == "device" else "cpu:1")


places = st.sampled_from(["device", "device", "pinned", "host", "another device"])


@given(two_placements(), places, places)
def test_copy_between_any_layouts_and_places(pair, to, source):
    dst, src = pair
    expected, values = random_bytes(dst.nbytes, 1), random_bytes(src.nbytes, 2)
    ours = put(expected, to)
    nk.copy(dst.view(ours), src.view(put(values, source)))
    numpy_copy(dst.view(expected), src.view(values))
    assert_same_bytes(nk.asarray(ours), expected)


@given(two_placements(), st.booleans())
def test_a_gpus_tuning_copies_rightly_on_any_device(pair, overlapping):
    """The CPU device's blocks of one thread would hide a slip in the tiling."""
    (dst, src), backend = pair, backend_of(nk.device())
    expected = random_bytes(max(dst.nbytes, src.nbytes), 1)
    values = expected if overlapping else random_bytes(src.nbytes, 2)
    ours, usual = nk.to_device(expected), backend.tuning
    theirs = ours if overlapping else nk.to_device(values)
    blocks = {"threads": 64, "chunk": 256, "spread_blocks": 8, "cross_threads": 4}
    backend.tuning = replace(usual, **blocks, copy_chunk=512, launched_copy_bytes=1 << 16)
    forget_plans()
    try:
        nk.copy(dst.view(ours), src.view(theirs))
    finally:
        backend.tuning = usual
        forget_plans()
    numpy_copy(dst.view(expected), src.view(values))
    assert_same_bytes(ours, expected)


@given(two_placements())
def test_an_overlapping_copy_reads_before_it_writes(pair):
    dst, src = pair
    expected = random_bytes(max(dst.nbytes, src.nbytes), 3)
    ours = nk.to_device(expected)
    nk.copy(dst.view(ours), src.view(ours))
    numpy_copy(dst.view(expected), src.view(expected))
    assert_same_bytes(ours, expected)


def test_a_transfer_of_many_chunks_uses_bounded_staging(device):
    values = random_bytes((100 << 20) + 5, 4)
    growth = watch_staging(device)
    assert_same_bytes(nk.to_device(values), values)
    assert growth() <= 80 << 20


@pytest.mark.parametrize("nbytes", [1, 600_001, (3 << 20) + 1, (100 << 20) + 5])
def test_chunks_carry_every_byte_through_a_bounded_ring(device, first, nbytes):
    # Called directly, because the CPU device's memory seldom needs them.
    values, back, a = random_bytes(nbytes, 5), np.zeros(nbytes, "u1"), nk.zeros(nbytes + 2, "u1")
    growth = watch_staging(device)
    chunks.send(view_of(a[1:-1]), values, state_of(first))
    assert_same_bytes(a, np.pad(values, 1))
    chunks.fetch(view_of(a[1:-1]), back, state_of(first))
    assert np.array_equal(back, values)
    assert growth() <= 80 << 20


def test_a_large_transfer_works_while_the_interpreter_exits():
    script = """
        import atexit, numpy as np, nkcore as nk
        from internals import state_of, view_of
        from nkcore._ops import chunks
        a, out = nk.full(8 << 20, 7, "u1"), np.zeros(8 << 20, "u1")
        a.to_numpy()
        fetch = lambda: chunks.fetch(view_of(a), out, state_of(a.device.default_stream))
        atexit.register(lambda: print(fetch() or out.min()))
    """
    assert run_script(script) == "7\n"


@pytest.mark.parametrize("nbytes", [0, 1, host_copy.LARGE - 1, host_copy.LARGE, (5 << 20) + 3])
def test_host_copies_from_many_threads_move_exactly_their_bytes(nbytes):
    def there_and_back(seed):
        values, between = random_bytes(nbytes, seed), np.zeros(nbytes + 200, "u1")
        start = -between.ctypes.data % 64 + 64 + seed % 2
        back = np.zeros_like(between)
        host_copy.store(between.ctypes.data + start, values)
        host_copy.load(between.ctypes.data + start, back[start : start + nbytes])
        expected = np.pad(values, (start, 200 - start))
        return np.array_equal(between, expected) and np.array_equal(back, expected)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(there_and_back, range(24)))


def test_a_host_copy_refuses_a_buffer_that_it_would_spoil():
    memory = np.zeros(8, "u1")
    with pytest.raises(ValueError, match="contiguous"):
        host_copy.store(memory.ctypes.data, np.ones(8, "u1")[::-1])
    with pytest.raises(ValueError, match="read-only"):
        host_copy.load(memory.ctypes.data, np.frombuffer(bytes(8), "u1"))
    assert not memory.any()


def test_threads_that_race_to_the_first_host_copy_share_one_set_of_workers():
    script = """
        import threading, numpy as np
        from nkcore._base.native import workers
        from nkcore._base.native import host_copy
        load, loads, start = workers.load, [], threading.Barrier(4)
        workers.load = lambda *args, **options: loads.append(1) or load(*args, **options)
        def copy():
            out = np.zeros(host_copy.LARGE, "u1")
            start.wait()
            host_copy.store(out.ctypes.data, out.copy())
        threads = [threading.Thread(target=copy) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(len(loads))
    """
    assert run_script(script) == "1\n"


def test_a_large_host_copy_works_when_no_thread_can_start():
    script = """
        import errno, numpy as np
        from nkcore._base.native import workers
        from nkcore._base.native import host_copy
        workers.start_thread = lambda function: errno.EAGAIN
        out = np.zeros(8 << 20, "u1")
        host_copy.store(out.ctypes.data, np.full_like(out, 7))
        print(out.min())
    """
    assert run_script(script) == "7\n"


@pytest.mark.parametrize("dtype", ["M8[s]", "U3", "?", np.dtype("u1, f8", align=True)])
@pytest.mark.parametrize("shape", [(), (3, 5), (3, 1_500_001)])
def test_transfers_keep_every_byte_of_any_dtype(device, dtype, shape):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    values = random_bytes(nbytes, 8).view(dtype).reshape(shape)
    assert nk.to_device(values).to_numpy().tobytes() == values.tobytes()
    a, back = nk.empty(shape, dtype), np.empty(shape, dtype)
    chunks.send(view_of(a), values, state_of(device.default_stream))
    chunks.fetch(view_of(a), back, state_of(device.default_stream))
    assert back.tobytes() == values.tobytes()


def test_an_upload_of_many_chunks_may_overlap_its_source(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    values, shift = random_bytes(100 * 4096, 7), 40 * 4096
    a = nk.to_device(values, device="cpu")
    with nk.ordering("strict"):  # Otherwise an idle stream would leave the copy to NumPy.
        nk.copy(a[shift:], np.asarray(a)[:-shift])
    assert np.array_equal(np.asarray(a)[shift:], values[:-shift])


def test_the_back_end_reads_bytes_into_pinned_memory(device, first):
    a, out = nk.to_device(np.arange(50, dtype="u1")), nk.zeros(6, "u1", memory=device.pinned_memory)
    device.synchronize()
    backend_of(device).read(first.handle, out.ptr, a.ptr + 3, 5)
    assert np.asarray(out).tolist() == [3, 4, 5, 6, 7, 0]


@pytest.mark.parametrize("size", [10, 600_000])
def test_no_chunk_is_used_again_before_the_device_has_read_it(first, size):
    rows, busy = nk.empty((200, size), "u1"), nk.empty(1 << 27, "u1")
    for _ in range(5):
        nk.fill_pattern(busy, stream=first)
    for number, row in enumerate(rows):
        chunks.send(view_of(row), np.full(size, number, "u1"), state_of(first))
    assert (rows.to_numpy() == np.arange(200)[:, None]).all()


@pytest.mark.parametrize("size", [10, 200_000])
def test_new_arrays_keep_their_values_while_the_device_lags(second, size):
    busy, arrays = nk.empty(1 << 27, "u1"), []
    for number in range(250):
        if number % 50 == 49:
            nk.fill_pattern(busy)
        arrays.append(nk.to_device(np.full(size, number, "u1")))
        arrays[-1] = arrays[-1].copy(stream=second) if number % 2 else arrays[-1]
    assert all(nk.compare(array, number) for number, array in enumerate(arrays))


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(256, 512), (301, 1027), (3, 70, 130), (20_000, 5)])
def test_a_transposed_copy_of_many_tiles(dtype, shape):
    values = random_bytes(np.prod(shape) * np.dtype(dtype).itemsize, 6).view(dtype).reshape(shape)
    assert nk.to_device(values).T.copy().to_numpy().tobytes() == values.T.tobytes()


def test_a_host_source_is_read_before_the_call_returns(first):
    values, a = np.ones(5 << 20, "i4"), nk.zeros(5 << 20, "i4")
    with nk.Latch(first):
        nk.copy(a, values, stream=first)
        values[:] = 2
        assert_waiting(a)
    assert nk.compare(a, 1)


def test_copies_with_pinned_memory_are_asynchronous(device, first):
    a = nk.full(1000, 5, "i4")
    pinned, again = (nk.zeros(1000, "i4", memory=device.pinned_memory) for _ in range(2))
    with nk.Latch(first):
        nk.copy(pinned, a, stream=first)
        nk.copy(again, pinned, stream=first)
        assert_waiting(again)
    assert (np.asarray(again) == 5).all()


def test_reading_an_array_waits_for_nothing_else(first, device):
    a = nk.to_device(np.arange(12).reshape(3, 4), stream=first)
    with nk.Latch(first), nk.Latch(device.default_stream):
        assert a.T[1].to_numpy().tolist() == [1, 5, 9]


def test_small_reads_from_many_threads_do_not_mix():
    a = nk.to_device(np.arange(2000))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda i: a[i].item(), range(2000))) == list(range(2000))


def test_to_numpy_fills_out():
    out = np.zeros((4, 6), "i8")
    assert nk.to_device(np.arange(6).reshape(2, 3)).to_numpy(out[::2, ::-2]).base is out
    assert out[2].tolist() == [0, 5, 0, 4, 0, 3]


def test_mismatches_are_refused():
    a = nk.zeros(4, "f4")
    with pytest.raises(ValueError, match=r"\(5,\) into shape \(4,\)"):
        nk.copy(a, nk.zeros(5, "f4"))
    with pytest.raises(TypeError, match="float64 into float32"):
        nk.copy(a, np.zeros(4))
    with pytest.raises(ValueError, match="read-only"):
        nk.copy(np.broadcast_to(np.float32(0), 4), a)
    with pytest.raises(TypeError, match="expected an array"):
        nk.copy([0] * 4, a)


@pytest.mark.parametrize("nbytes", [16, 1 << 15, 1 << 20])
@pytest.mark.parametrize("kind", ["ordinary", "pinned", "managed"])
def test_the_source_of_an_upload_may_change_at_once(kind, nbytes):
    busy = nk.empty(1 << 26, "u1")
    if kind == "ordinary":
        source = np.empty(nbytes, "u1")
    else:
        source = np.asarray(nk.empty(nbytes, "u1", memory=nk.Pool(kind=kind)))
    for fills in (0, 20):
        source[...] = 1
        for _ in range(fills):
            nk.fill(busy, 0)
        uploaded = nk.to_device(source)
        source[...] = 2
        assert nk.compare(uploaded, 1)
