"""The same scripts under `nkcore run`, and under numba-cuda or its simulator."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from measure import Table

import nkcore as nk

PROGRAMS = {"stumpy": "STUMPY's `gpu_stump`", "warprnnt_numba": "`warprnnt_numba`'s loss"}


def seconds(
    script: str, *arguments: str, device: nk.Device | None = None, **settings: str
) -> float:
    """Under nkcore if a device is given. The script checks its result, and prints its time last."""
    runner = ["-m", "nkcore", "run", "--device", device.name] if device else []
    command = [sys.executable, *runner, Path(__file__).with_name(script), *arguments]
    return float(subprocess.check_output(command, env=os.environ | settings).split()[-1])


def on_gpu(device: nk.Device) -> int:
    table = Table(f"Unchanged numba-cuda programs on {device.model}")
    rows = [("a launch in a loop", ("unchanged_script.py", "launches"), 4)]
    for package, name in PROGRAMS.items():
        if find_spec(package):
            rows.append((name, ("unchanged_programs.py", package), 1))
        else:
            print(f"| {name} | | | | | not measured; `pip install {package}` |")
    for name, script, goal in rows:
        with table.surviving(name):
            table.time(name, seconds(*script, device=device), "numba-cuda", seconds(*script), goal)
    return table.missed


def on_cpu(device: nk.Device) -> int:
    table = Table(f"An unchanged test on the CPU device: {device.model}, {device.sm_count} cores")
    name, script = "a test of a tiled matmul, 64², with its copies", ("unchanged_script.py", "test")
    with table.surviving(name):
        ours = seconds(*script, device=device, NUMBA_ENABLE_CUDASIM="1")
        table.time(
            name, ours, "Numba's simulator", seconds(*script, NUMBA_ENABLE_CUDASIM="1"), 1000
        )
    return table.missed
