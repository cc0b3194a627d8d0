"""Running out of memory, finding who holds it, and getting it back."""

import dataclasses
import gc
import json
import logging
import sys
import types
from unittest import mock

import numpy as np
import pytest
from internals import (
    backend_of,
    heap_of,
)
from support import run_script

import nkcore as nk
from nkcore._backends import host_memory
from nkcore._base import cgroups

MiB = 1 << 20

cache = {}


def holders(ptr):
    return [block.holders for block in nk.memory_report().blocks if block.ptr == ptr]


def test_the_report_forces_no_collection_behind_a_latch(first, monkeypatch):
    monkeypatch.setattr("nkcore._memory.holders._MOST_OBJECTS", 50_000)
    with nk.Latch(first):
        monkeypatch.setattr(gc, "collect", collect := mock.Mock())
        nk.memory_report()
        collect.assert_not_called()
    nk.memory_report()
    collect.assert_called_once_with()


def test_the_report_names_variables_through_views_and_containers(pool):
    frames = nk.empty(16 * MiB, "u1", memory=pool)
    made_at, ptr = f"{__file__}:{sys._getframe().f_lineno - 1}", frames.ptr
    model = types.SimpleNamespace(layers=[frames[1:]])
    cache["key"] = (frames.buffer,)
    report = nk.memory_report()
    (block,) = (block for block in report.blocks if block.ptr == ptr)
    names = [name.split("`")[1] for name in block.holders]
    assert (names[0], sorted(names[1:])) == ("frames", ["model", f"{__name__}.cache"])
    assert (block.nbytes, block.state, block.made_at) == (16 * MiB, "live", made_at)
    assert f"16.0 MiB live on {pool.device.name}, made at {made_at}, held by `fr" in str(report)
    usage = {(usage.device, usage.kind): usage for usage in report.pools}
    assert usage[pool.device.name, "device"].live >= 16 * MiB
    assert json.loads(json.dumps(dataclasses.asdict(report)))["blocks"]
    del frames, model, cache["key"]
    assert pool.stats().live == 0  # Looking at the variables did not keep them.


@pytest.mark.parametrize("export", [np.asarray, nk.Array.to_torch], ids=["numpy", "torch"])
def test_the_report_names_another_librarys_view(device, export):
    ours = nk.zeros(8, memory=device.pinned_memory)
    theirs, ptr = export(ours)[2:], ours.ptr
    del ours
    ((holder,),) = holders(ptr)
    assert holder.startswith("`theirs` in test_")
    del theirs


def test_the_report_shows_pending_and_raw_blocks(pool, first, second):
    raw, a = pool.allocate(8, first), nk.zeros(8, memory=pool)
    ptr = a.ptr
    with nk.Latch(first, timeout=60), nk.Latch(second, timeout=60):
        found = [nk.compare(a, 0, stream=stream) for stream in (first, second)]
        del a
        assert holders(ptr) == [("queued work",)]
    assert holders(raw) == [("a caller of Pool.allocate",)]
    pool.deallocate(raw, 8, first)
    assert all(found)
    assert holders(ptr) == holders(raw) == []


@pytest.mark.tooling
def test_ipythons_tracebacks_and_outputs_are_named_and_reclaimed(tmp_path):
    printed = run_script(
        """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in [
            "import nkcore as nk\\ndef fail():\\n    big = nk.empty(1 << 30, 'u1')\\n    1 / 0",
            *["fail()"] * 5,
            "nk.empty(1000, 'u1')",
            "kept = nk.empty(10, 'u1')",
            "print('=====', nk.memory_report())",
            "nk.reclaim(); print('=====', len(nk.memory_report().blocks))",
            "print('=====', nk.reclaim(history=True) >> 30, *nk.memory_report().blocks)",
            "print('=====', len(Out)); 5",
            "print('=====', _, Out[12])",
        ]:
            shell.run_cell(cell, store_history=True)
        """,
        IPYTHONDIR=str(tmp_path),
    )
    _, report, gentle, thorough, _, outputs = printed.split("===== ")
    assert "made at In[1], line 3, held by the traceback of the last ZeroDivisionError\n" in report
    assert "held by Out[7]\n" in report
    assert "history=True" in report
    assert gentle == "3\n"
    assert thorough == f"1 10 B live on {nk.device().name}, held by `kept`\n"
    assert outputs == "5 5\n"


def test_reclaim_collects_garbage_and_waits_for_its_work(pool, first):
    cycle = [nk.zeros(32 * MiB, "u1", memory=pool, stream=first)]
    cycle.append(cycle)
    del cycle
    assert nk.reclaim() >= 32 * MiB
    assert pool.stats().reserved == 0


def test_out_of_memory_names_the_largest_holder(device):
    with nk.Pool("cpu") as pool:
        frames = nk.empty(1 << 30, "u1", memory=pool)
        with pytest.raises(nk.OutOfMemoryError) as raised:
            nk.empty(host_memory.total_memory(), "u1", memory=pool)
        frames.close()
    assert raised.match(r"is in use on the host \(nkcore 1\.\d GiB\)")
    assert raised.match(rf"1\.0 GiB, made at {__file__}:\d+, held by `frames` in test_out_of")


def test_the_cpu_device_refuses_what_other_programs_have_taken(monkeypatch):
    monkeypatch.setattr(host_memory, "_available", lambda: 64 * MiB)
    with pytest.raises(nk.OutOfMemoryError):
        nk.empty(1 << 30, "u1", memory=nk.Pool("cpu"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("memory.stat", "anon {}\nshmem 0\n"),
        ("memory/memory.stat", "total_rss {}\ntotal_shmem 0\n"),
    ],
)
def test_the_cpu_device_refuses_what_its_container_has_taken(monkeypatch, tmp_path, name, text):
    pool, limit = nk.Pool("cpu"), host_memory.total_memory() // 2
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(text.format(limit - 64 * MiB))
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_groups", host_memory._groups.__wrapped__)
    monkeypatch.setattr(host_memory, "total_memory", lambda: limit)
    with pytest.raises(nk.OutOfMemoryError):
        nk.empty(128 * MiB, "u1", memory=pool)
    (tmp_path / name).write_text(text.format(0))
    assert nk.empty(128 * MiB, "u1", memory=pool).nbytes


def test_one_pools_cache_makes_way_for_another(monkeypatch):
    nk.reclaim()
    with nk.Pool("cpu:0") as idle, nk.Pool("cpu:1") as needy:
        nk.empty(64 * MiB, "u1", memory=idle)
        monkeypatch.setattr(
            host_memory, "_free_beside", lambda untouched: 96 * MiB - heap_of(idle).reserved
        )
        assert nk.empty(64 * MiB, "u1", memory=needy).nbytes == 64 * MiB
        assert idle.stats().reserved == 0


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("library", ["CuPy", "PyTorch"])
def test_another_librarys_cache_makes_way(device, library):
    import cupy
    import torch

    nk.reclaim()
    free = backend_of(device).free_memory("device")
    if library == "CuPy":
        cupy.empty(free * 7 // 10, "u1")
    else:
        torch.empty(free * 7 // 10, dtype=torch.uint8, device=device.name)
    assert {use.name: use for use in nk.memory_report().libraries}[library].cached > free // 2
    assert nk.empty(free // 2, "u1").nbytes == free // 2
    assert nk.reclaim() >= free // 2


@pytest.mark.gpu
def test_cupy_and_pytorch_are_reported_and_reclaimed(device, pool, first, monkeypatch):
    import cupy
    import torch

    ours = nk.zeros(8, memory=pool)
    array, tensor, ptr = ours.to_cupy()[1:], ours.to_torch()[1:], ours.ptr
    del ours
    assert sorted(name.split("`")[1] for name in holders(ptr)[0]) == ["array", "tensor"]
    del array, tensor
    monkeypatch.setattr("nkcore._memory.holders._MOST_OBJECTS", 50_000)  # To end within the latch.
    cupy.empty(64 * MiB, "u1"), torch.empty(64 * MiB, dtype=torch.uint8, device=device.name)
    with nk.Latch(first), pytest.raises(nk.OutOfMemoryError, match=r"CuPy .*PyTorch "):
        nk.empty(2 * backend_of(device).total_memory, "u1")  # Emptying them would block here.
    assert nk.reclaim() >= 128 * MiB


def test_allocations_and_frees_are_logged(pool, first, caplog):
    with caplog.at_level(logging.DEBUG, "nkcore.memory"):
        unused = nk.empty(8, "u1", memory=pool)
        ptr, line = unused.ptr, sys._getframe().f_lineno - 1
        unused.close()
        used = nk.zeros(100, "u1", memory=nk.memory.Tracked(pool), stream=first)
        assert nk.compare(used, 0)
        used.close()
        pool.trim()
    ours = [record for record in caplog.records if record.ptr == ptr]
    assert [(record.action, record.nbytes) for record in ours] == [
        ("reserve", 2 * MiB),
        ("allocate", 8),
        ("free", 8),
        ("allocate", 100),
        ("free", 100),
        ("release", 2 * MiB),
    ]
    assert ours[2].getMessage() == (
        f"free 8 bytes of device memory at {ptr:#x} on {pool.device.name}, "
        f"made at {__file__}:{line}"
    )
