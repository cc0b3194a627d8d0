"""Trays. They are called directly, because the CPU device's memory seldom needs them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_waiting, eventually

import nkcore as nk
from nkcore._ops import trays


def send(dst, number, stream):
    trays.send(dst, np.full(dst.shape, number, dst.dtype), stream._open_lane())


def assert_numbered(rows):
    assert [number for number, row in enumerate(rows) if not nk.compare(row, number)] == []


@pytest.mark.parametrize("are_new", [False, True])
@pytest.mark.parametrize("size", [1, 1000, trays.LIMIT])
def test_no_byte_is_used_again_while_a_latch_holds_its_upload(first, size, are_new):
    rows = [nk.empty(size, "u1") for _ in range(130)] if are_new else nk.empty((130, size), "u1")
    with nk.Latch(first):
        for number, row in enumerate(rows):
            send(row, number, first)
        assert_waiting(rows[-1])
    assert_numbered(rows)


def test_new_arrays_keep_their_values_and_the_host_stays_near(device, first, second):
    busy, rows = nk.empty(1 << 28, "u1"), [nk.empty(trays.LIMIT, "u1") for _ in range(250)]
    nk.reclaim()
    device._staging.reset_peak()
    before = device._staging.stats().reserved
    for _ in range(100 if device.kind == "cuda" else 5):
        nk.fill_pattern(busy, stream=first)
    for number, row in enumerate(rows):
        send(row, number, first)
    assert_numbered([rows[-1 - n].copy(stream=second) for n in range(len(rows))][::-1])
    assert device._staging.stats().peak - before <= 60 << 20


def test_an_upload_that_is_refused_spoils_none_that_are_queued(first):
    rows, gone = nk.empty((20, 1000), "u1"), nk.empty(1000, "u1")
    gone.close()
    with nk.Latch(first):
        for number, row in enumerate(rows):
            send(row, number, first)
            with pytest.raises(nk.ClosedError):
                trays.send(gone, np.zeros(1000, "u1"), first._open_lane())
    assert_numbered(rows)


def test_threads_that_upload_on_one_stream_do_not_mix(first):
    rows = [nk.empty(1 + number * 37 % 5000, "i4") for number in range(1500)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: send(rows[number], number, first), range(len(rows))))
    assert_numbered(rows)


def test_only_the_default_stream_keeps_its_tray_and_reclaiming_frees_that(device, first):
    a = nk.empty(100_000, "u1")
    nk.reclaim()
    before = device._staging.stats().live
    send(a, 1, device.default_stream)
    send(a, 2, first)
    eventually(lambda: list(trays._idle) == [device._default_lane])
    assert device._staging.stats().live > before
    nk.reclaim()
    assert device._staging.stats().live <= before
