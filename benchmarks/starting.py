"""Fresh processes, from their start to their exit."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Table, require

import nkcore as nk

ROUNDS = 3


def seconds(way: str, device: nk.Device, cache: str) -> float:
    settings = {"NKCORE_DEVICE": device.name, "NKCORE_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
    job = [sys.executable, Path(__file__).with_name("first_job.py"), way, str(random.random())]
    start = time.perf_counter()
    require(not subprocess.run(job, env=os.environ | settings).returncode, f"first job, {way}")
    return time.perf_counter() - start


def run(device: nk.Device, table: Table) -> None:
    with tempfile.TemporaryDirectory() as cache:
        seconds("numba-cuda", device, cache)
        caches = [cache, *(tempfile.mkdtemp(dir=cache) for _ in range(ROUNDS - 1))]
        cold = statistics.median(seconds("latch", device, empty) for empty in caches)
        rounds = [
            [seconds(way, device, cache) for way in ("nkcore", "numba-cuda")] for _ in range(ROUNDS)
        ]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    name = "fresh process: fill, kernel, compare"
    table.time(f"{name}; warm cache", ours, "numba-cuda, `cache=True`", peer, 1)
    table.time(f"{name}; empty cache, with a latch", cold, "the limit", 5, 1)
