"""Upload buffers. They are called directly, because the CPU device's memory seldom needs them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from internals import (
    backend_of,
    staging_in_use,
    state_of,
    view_of,
    watch_staging,
)
from support import PATIENCE, assert_waiting, eventually

import nkcore as nk
from nkcore._ops import small_upload
from nkcore._runtime import process


def send(dst, number, stream):
    small_upload.send(view_of(dst), np.full(dst.shape, number, dst.dtype), state_of(stream))


def assert_numbered(rows):
    assert [number for number, row in enumerate(rows) if not nk.compare(row, number)] == []


@pytest.mark.parametrize("are_new", [False, True])
@pytest.mark.parametrize("size", [1, 1000, small_upload.LIMIT])
def test_no_byte_is_used_again_while_a_latch_holds_its_upload(first, size, are_new):
    rows = [nk.empty(size, "u1") for _ in range(130)] if are_new else nk.empty((130, size), "u1")
    with nk.Latch(first):
        for number, row in enumerate(rows):
            send(row, number, first)
        assert_waiting(rows[-1])
    assert_numbered(rows)


def test_new_arrays_keep_their_values_and_the_host_stays_near(device, first, second):
    busy, rows = nk.empty(1 << 28, "u1"), [nk.empty(small_upload.LIMIT, "u1") for _ in range(250)]
    nk.reclaim()
    growth = watch_staging(device)
    for _ in range(100 if device.kind == "cuda" else 5):
        nk.fill_pattern(busy, stream=first)
    for number, row in enumerate(rows):
        send(row, number, first)
    assert_numbered([rows[-1 - n].copy(stream=second) for n in range(len(rows))][::-1])
    assert growth() <= 60 << 20


def test_an_upload_that_is_refused_spoils_none_that_are_queued(first):
    rows, gone = nk.empty((20, 1000), "u1"), nk.empty(1000, "u1")
    gone.close()
    with nk.Latch(first):
        for number, row in enumerate(rows):
            send(row, number, first)
            with pytest.raises(nk.ClosedError):
                small_upload.send(view_of(gone), np.zeros(1000, "u1"), state_of(first))
    assert_numbered(rows)


def test_a_dropped_buffer_waits_for_its_last_upload(first):
    arrays = [nk.empty(100, "u1", stream=first) for _ in range(3)]
    state = state_of(first)
    with process.lock:  # Or the service thread might drop the buffer first.
        process.sweep()
        for number, array in enumerate(arrays):
            send(array, number, first)
        view = small_upload._idle[state][-1].chunk.view
        view.allocation().history.gather(view.span(), True, None, uses := {})
        assert uses == {state: state.position}


def test_uploads_reach_the_latchs_limit_before_the_drivers(first, monkeypatch):
    a, backend, streams = nk.empty(60_000, "u1"), backend_of(first.device), []
    record = backend.record
    with nk.Latch(first, timeout=PATIENCE), pytest.raises(nk.LatchError, match="1,000"):
        monkeypatch.setattr(backend, "record", lambda e, s: record(e, s) or streams.append(s))
        for _ in range(1000):
            send(a, 1, first)
    assert streams.count(first.handle) <= 20


def test_uploads_do_not_wait_behind_a_latch_that_nkcore_cannot_see(first, second):
    rows, backend = nk.empty((150, small_upload.LIMIT), "u1"), backend_of(first.device)
    with nk.Latch(first) as latch:
        event = backend.create_event(False)
        backend.record(event, first.handle)
        backend.wait_on_stream(event, second.handle)
        for number, row in enumerate(rows):
            send(row, number, second)
        assert latch.is_held
    assert_numbered(rows)


def test_one_upload_on_each_of_many_streams_pins_little(device):
    rows, streams = nk.empty((32, 1 << 16), "u1"), [device.stream() for _ in range(32)]
    nk.reclaim()
    growth = watch_staging(device)
    for number, (row, stream) in enumerate(zip(rows, streams, strict=True)):
        send(row, number, stream)
    assert growth() <= 24 << 20
    assert_numbered(rows)


def test_threads_that_upload_on_one_stream_do_not_mix(first):
    rows = [nk.empty(1 + number * 37 % 5000, "i4") for number in range(1500)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: send(rows[number], number, first), range(len(rows))))
    assert_numbered(rows)


def test_only_the_default_stream_keeps_its_buffer_and_reclaiming_frees_that(device, first):
    a = nk.empty(100_000, "u1")
    nk.reclaim()
    before = staging_in_use(device)
    send(a, 1, device.default_stream)
    send(a, 2, first)
    eventually(lambda: list(small_upload._idle) == [state_of(device.default_stream)])
    assert staging_in_use(device) > before
    nk.reclaim()
    assert staging_in_use(device) <= before
