"""The HTML that a notebook shows."""

import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from support import DTYPES, in_use, random_bytes

import nkcore as nk
from nkcore._memory import holders

HOSTILE = '<script>alert("&")</script>'


def page(obj):
    """Parsing it as XML also proves that it is well formed."""
    return ElementTree.fromstring(obj._repr_html_())


def text(obj):
    return " ".join(page(obj).itertext())


def cells(obj):
    return [["".join(cell.itertext()) for cell in row] for row in page(obj).iter("tr")]


def done(waitable):
    waitable.synchronize()
    return waitable


def mapped(comparison):
    return re.findall(r"\[([\d:, ]+)\]: ([\d,]+) of", text(done(comparison)))


def test_an_array_shows_the_corners_of_any_layout():
    values = np.arange(2 * 20 * 30, dtype="i4").reshape(2, 20, 30)
    a, view = done(nk.to_device(values))[::-1, :, ::-2].transpose(0, 2, 1), values[1, :, ::-2].T
    head, *rows = cells(a)
    assert head == ["", "0", "1", "2", "", "17", "18", "19"]
    assert rows[0] == ["0", *map(str, view[0, :3]), "…", *map(str, view[0, -3:])]
    assert rows[-1] == ["14", *map(str, view[-1, :3]), "…", *map(str, view[-1, -3:])]
    assert "int32 (2, 15, 20)" in text(a)
    assert cells(a[0, 0, 0]) == [[str(view[0, 0])]]
    assert cells(a[:0]) == []


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_shown(dtype):
    a = done(nk.to_device(random_bytes(3 * dtype.itemsize, 0)).view(dtype))
    assert [len(row) for row in cells(a)] == [3, 3]


@pytest.mark.parametrize("dtype", ["U1", "U2", [("letter", "U1")]], ids=str)
def test_bytes_that_are_no_value_of_the_dtype_are_shown_too(dtype):
    a = done(nk.to_device(np.array([0xD800, 0xFFFFFFFF] * 2, "u4"))).view(dtype)
    assert len(cells(a)[1]) == len(a)
    assert cells(a.view("U1")[:1])[1] == ["0x00d80000"]


def test_nothing_waits_behind_a_latch(pool, first, second, monkeypatch):
    # A whole search of what earlier tests left can outlast the latch on a busy machine.
    monkeypatch.setattr(holders, "_MOST_OBJECTS", 50_000)
    a = nk.zeros(4, "i4", memory=pool)
    with nk.Latch(first):  # Had a display waited, this would time out and raise.
        nk.fill(a, 77, stream=first)
        comparison = nk.compare(a, 77, stream=second)
        assert "has yet to write it" in text(a)
        assert "pending" in text(comparison)
        assert "held by a latch" in text(first)
        assert "held by a latch" in text(second)
        assert cells(pool)[1][0] == "256 B"
        assert "a in test_nothing_waits_behind_a_latch()" in text(nk.memory_report())
    assert "all 4 elements match" in text(done(comparison))
    assert cells(a)[1] == ["77"] * 4
    assert "idle" in text(done(first))


def test_what_is_closed_falls_back_to_text(device):
    for thing in (nk.empty(4, "i4"), device.stream(), nk.Pool(device)):
        thing.close()
        assert thing._repr_html_() is None


def test_users_text_is_escaped_and_no_page_needs_a_script_a_network_or_a_theme(device, monkeypatch):
    stream = device.stream(name=HOSTILE)
    with nk.trace() as trace:
        words = done(nk.to_device(np.array([HOSTILE], "S40"), stream=stream))
        numbers = nk.full(9, 1, stream=stream)
    monkeypatch.setitem(globals(), HOSTILE, nk.empty(1 << 26, "u1"))
    hostile = [stream, words, trace, nk.memory_report()]
    assert [thing for thing in hostile if HOSTILE not in text(thing)] == []
    for thing in (*hostile, device.memory, done(nk.compare(numbers, 2)), nk.timeit(list)):
        tags = {element.tag.rpartition("}")[2] for element in page(thing).iter()}
        assert not tags & {"script", "style", "link", "img", "image"}
        markup = thing._repr_html_()
        assert not re.search(r"href|src=|url\(| id=|black|white|#000|#fff|background:#", markup)


@pytest.mark.parametrize("on_host", [False, True])
def test_a_comparison_maps_its_mismatches(on_host):
    values = np.ones((96, 128), "f4")
    values[0, 0] = np.nan
    a, expected = nk.to_device(values), values if on_host else nk.to_device(values)
    a[10:12, 20:22] = 5
    a[95, 127] = 1.5
    a[50, 50] = 1.001
    comparison = nk.compare(a[:], expected, atol=0.01, equal_nan=True)
    assert mapped(comparison) == [("10:12, 20:22", "4"), ("94:96, 126:128", "1")]
    assert "first at (10, 20)" in text(comparison)
    assert mapped(nk.compare(a[95, ::-1], 1)) == [("0:2", "1")]


def test_integers_are_mapped_exactly():
    a = nk.to_device(np.array([2**62, 2**62 + 1]))
    assert mapped(nk.compare(a, 2**62)) == [("1:2", "1")]


def test_a_comparison_keeps_no_memory_and_draws_no_stale_map(pool):
    a = nk.zeros(100, "i4", memory=pool)
    a[40] = 1
    comparison = done(nk.compare(a, 0))
    a[41] = 1
    done(a)
    assert mapped(comparison) == []
    assert "have changed" in text(comparison)
    del a
    assert in_use(pool) == 0
    assert "no longer at hand" in text(comparison)
    assert "first at (40,)" in text(pickle.loads(pickle.dumps(comparison)))


def test_a_pattern_shows_its_first_wrong_byte():
    a = nk.empty(100, "u1")
    nk.fill_pattern(a, kind="ramp")
    a[30] = 0
    assert "first at (30,)" in text(done(nk.verify_pattern(a, kind="ramp")))


@pytest.mark.gpu
def test_other_libraries_arrays_are_mapped():
    import cupy
    import torch

    tensor, theirs = torch.zeros(5, device="cuda"), cupy.zeros(5, "f4")
    tensor[3] = 1
    comparison = nk.compare(tensor, theirs)
    torch.cuda.synchronize()
    assert mapped(comparison) == [("3:4", "1")]
