"""Compares the sectors and wavefronts of `explain` with Nsight Compute's.

    python tests/nsight.py counts.csv            # on a GPU, with `ncu` on the path
    python tests/nsight.py counts.csv --again    # from that file, with no GPU

`ncu` leaves its output in the file, and beside it a report with each instruction's counts. The
status is 1 if a kernel differs although the compiler merges none of its accesses.
"""

import argparse
import csv
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from inspection.profiled_kernels import CASES

import nkcore as nk

# These are counted for each instruction. The hardware's own wavefronts vary from run to run.
SECTORS, WAVEFRONTS = "memory_l2_theoretical_sectors_global", "memory_l1_wavefronts_shared"
MODULE = "profiled_kernels"


def prepared(name, device):
    case = CASES[name]
    arguments = [nk.to_device(array, device=device) for array in case.arguments]
    return nk.kernel(case.function)[case.launch], arguments


def launch_all():
    device = nk.device("cuda")
    for name in CASES:
        launch, arguments = prepared(name, device)
        launch(*arguments)
        device.synchronize()


def profile(path):
    options = {
        "metrics": f"{SECTORS},{WAVEFRONTS}",
        "kernel-name-base": "mangled",
        "kernel-name": f"regex:{MODULE}",
        "clock-control": "none",
        "page": "raw",
        "print-kernel-base": "mangled",
        "log-file": path,
        "export": path.with_suffix(".ncu-rep"),
    }
    command = ["ncu", "--csv", "--force-overwrite", *(f"--{k}={v}" for k, v in options.items())]
    if status := subprocess.call([*command, sys.executable, __file__, path, "--launch"]):
        sys.exit(f"ncu ended with status {status}:\n{path.read_text() if path.exists() else ''}")


def measured(path):
    """Each kernel's sectors and wavefronts. The file also has messages, and a row of units."""
    text = path.read_text()
    rows = list(csv.DictReader(line for line in text.splitlines() if line.startswith('"')))
    found = {}
    for name in CASES:
        own = [row for row in rows if f"{MODULE}{len(name)}{name}" in row["Kernel Name"]]
        if len(own) != 1:
            sys.exit(f"{path} has {len(own)} launches of {name}, not one:\n{text[-2000:]}")
        found[name] = tuple(round(float(own[0][m].replace(",", ""))) for m in (SECTORS, WAVEFRONTS))
    return found


def explained(name):
    launch, arguments = prepared(name, nk.device("cpu"))
    found = launch.explain(*arguments)
    assert not found.sampled, name
    return sum(c.sectors for c in found.lines), sum(c.wavefronts for c in found.lines)


def compare(ours, theirs):
    """Prints the table, and returns the kernels that differ and must not."""
    print("| Kernel | Sectors | ncu's | Wavefronts | ncu's | Difference | The compiler |")
    print("|---|--:|--:|--:|--:|--:|---|")
    wrong, differences = [], {}
    for name, case in CASES.items():
        pairs = list(zip(ours[name], theirs[name], strict=True))
        difference = differences[name] = max(((a - b) / max(b, 1) for a, b in pairs), key=abs)
        wrong += [name] * (difference != 0 and not case.may_differ)
        counts = " | ".join(f"{count:,}" for pair in pairs for count in pair)
        verdict = f"{difference:+.1%}" + " WRONG" * (name in wrong) if difference else "none"
        print(f"| {name} | {counts} | {verdict} | {case.may_differ} |")
    merged = [name for name, case in CASES.items() if case.may_differ]
    exact, worst = len(CASES) - len(merged), max(merged, key=lambda name: abs(differences[name]))
    print(f"\n{exact - len(wrong)} of the {exact} kernels with no merged accesses are equal.")
    print(f"The largest difference elsewhere is {differences[worst]:+.1%}, in {worst}.")
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--again", action="store_true", help="read the file, and do not run ncu")
    parser.add_argument("--launch", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.launch:
        return launch_all()
    processes = min(len(os.sched_getaffinity(0)), 8)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as workers:
        ours = workers.map(explained, CASES)  # They compile while ncu runs.
        if not given.again:
            profile(given.file)
        theirs = measured(given.file)
        return bool(compare(dict(zip(CASES, ours, strict=True)), theirs))


if __name__ == "__main__":
    sys.exit(main())
