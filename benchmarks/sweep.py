"""Bandwidth at every size, beside CuPy and PyTorch, as a file for `plot_sweep.py` to draw."""

import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
from measure import ROUNDS, Work, require, wall_seconds
from plot_sweep import size_name

import nkcore as nk

SIZES = [1024 * 4**power for power in range(13)]  # 1 KiB to 16 GiB
LARGEST_TRANSFER = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 6
RESULTS = Path(__file__).parent.parent / "build" / "sweep.json"

Contest = dict[str, Work]


def _seen_by_cupy(a: nk.Array) -> Any:
    """By address, because an export would make nkcore's calls order against the peers'."""
    memory = cupy.cuda.UnownedMemory(a.ptr, a.nbytes, a)
    return cupy.ndarray(a.shape, a.dtype, cupy.cuda.MemoryPointer(memory, 0))


def _contests(a: nk.Array, b: nk.Array) -> dict[str, tuple[int, Contest]]:
    """For each operation, the bytes that it moves and each library's way to do it."""
    ca, cb = _seen_by_cupy(a), _seen_by_cupy(b)
    ta, tb = torch.as_tensor(ca, device="cuda").uniform_(), torch.as_tensor(cb, device="cuda")
    value = float(np.float32(np.random.default_rng().random()))
    nk.fill(b, value)
    require(tb.min() == value == tb.max(), "fill")
    nk.copy(b, a)
    require(torch.equal(ta, tb), "copy")

    def contest(ours: Work, with_torch: Work, with_cupy: Work) -> Contest:
        return {"nkcore": ours, "PyTorch": with_torch, "CuPy": with_cupy}

    contests = {
        "compare, result read": (
            2 * a.nbytes,
            contest(
                lambda: require(nk.compare(a, b), "compare"),
                lambda: require(torch.equal(ta, tb), "torch.equal"),
                lambda: require(cupy.array_equal(ca, cb), "cupy.array_equal"),
            ),
        ),
        "fill": (
            a.nbytes,
            contest(lambda: nk.fill(b, value), lambda: tb.fill_(value), lambda: cb.fill(value)),
        ),
        "copy": (
            2 * a.nbytes,
            contest(lambda: nk.copy(b, a), lambda: tb.copy_(ta), lambda: cupy.copyto(cb, ca)),
        ),
    }
    if a.nbytes <= LARGEST_TRANSFER:
        values = a.to_numpy()
        require(torch.equal(nk.to_device(values).to_torch(), ta), "transfers")
        tensor = torch.from_numpy(values)
        uploads = contest(lambda: nk.to_device(values), tensor.cuda, lambda: cupy.asarray(values))
        contests["to_device"] = a.nbytes, uploads
        contests["to_numpy"] = a.nbytes, contest(a.to_numpy, ta.cpu, ca.get)
    return contests


def _seconds(device: nk.Device, contest: Contest) -> dict[str, float]:
    """Each library's time for a call, until the device has finished, in alternating rounds."""
    once = {}
    for library, work in contest.items():
        once[library] = wall_seconds(device, work, 1)
        if once[library] > 0.2:  # The card may have no room for three libraries' copies.
            _empty_caches(device)
    if max(once.values()) > 0.5:
        return once
    calls = dict.fromkeys(contest, 1)
    for library, work in contest.items():
        while (seconds := _run_seconds(work, calls[library])) < 0.004:
            calls[library] = int(calls[library] * 0.005 / seconds) + 1
    rounds = [
        [_run_seconds(work, calls[library]) / calls[library] for library, work in contest.items()]
        for _ in range(3 if max(once.values()) > 0.02 else ROUNDS)
    ]
    return dict(zip(contest, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _run_seconds(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _empty_caches(device: nk.Device) -> None:
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    device.memory.trim()


def run(device: nk.Device) -> None:
    _empty_caches(device)
    sizes = [size for size in SIZES if 4.2 * size < torch.cuda.mem_get_info()[0]]
    rates: dict[str, dict[str, list[tuple[int, float]]]] = {}
    with nk.Pool(device) as pool:
        a, b = (nk.empty(sizes[-1] // 4, "float32", memory=pool) for _ in range(2))
        for size in sizes:
            for name, (moved, contest) in _contests(a[: size // 4], b[: size // 4]).items():
                for library, seconds in _seconds(device, contest).items():
                    points = rates.setdefault(name, {}).setdefault(library, [])
                    points.append((size, moved / seconds))
            _empty_caches(device)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({"model": device.model, "bytes_per_second": rates}))
    _print_ratios(rates, sizes)
    print(f"\nTo draw it: python benchmarks/plot_sweep.py {RESULTS}")


def _print_ratios(rates: dict[str, dict[str, list[tuple[int, float]]]], sizes: list[int]) -> None:
    print("\nnkcore's rate over the faster of PyTorch's and CuPy's\n")
    print(f"| | {' | '.join(rates)} |\n|--:|{'--:|' * len(rates)}")
    for row, size in enumerate(sizes):
        cells = []
        for lines in rates.values():
            ours, *peers = (points[row][1] if row < len(points) else 0 for points in lines.values())
            cells.append(f"{ours / max(peers):.2f}" if ours else "")
        print(f"| {size_name(size)} | {' | '.join(cells)} |")
