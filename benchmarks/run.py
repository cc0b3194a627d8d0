"""Prints the tables of docs/performance.md, and exits with 1 if a goal is missed."""

import argparse
from importlib import import_module, metadata

import nkcore as nk

# Each part's function and the device that it needs, if any. Waiting wants a card that is idle.
PARTS = {
    "waiting": ("waiting.run", None),
    "builtins": ("on_gpu.run", "cuda"),
    "launching": ("launching.run", "cuda"),
    "loops": ("loops.run", "cuda"),
    "bytecodes": ("bytecodes.run", "cuda"),
    "pytorch": ("pytorch.run", "cuda"),
    "lang": ("lang.run", "cuda"),
    "handoff": ("handoff.run", "default"),
    "sweep": ("sweep.run", "cuda"),
    "gpu-kernels": ("cpu_kernels.on_gpu", "cuda"),
    "codegen": ("codegen.run", "cuda"),
    "ranges": ("ranges.run", "cuda"),
    "tuning": ("tuning.run", "cuda"),
    "gpu-unchanged": ("unchanged.on_gpu", "cuda"),
    "allocator": ("memory.run", "default"),
    "tracking": ("tracking.run", "default"),
    "cpu-builtins": ("on_cpu.run", "cpu"),
    "cpu-kernels": ("cpu_kernels.on_cpu", "cpu"),
    "cpu-unchanged": ("unchanged.on_cpu", "cpu"),
    "inspecting": ("inspecting.run", "cpu"),
}


def run_part(name: str) -> int:
    """The number of goals that it missed."""
    path, kind = PARTS[name]
    if kind == "cuda" and nk.device().kind != "cuda":
        print(f"\nNot measured, because no GPU is in use: {name}")
        return 0
    module, function = path.split(".")
    devices = [] if kind is None else [nk.device("cpu") if kind == "cpu" else nk.device()]
    return getattr(import_module(module), function)(*devices) or 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in chosen if name not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    peers = ("numpy", "numba", "numba-cuda", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton")
    print(", ".join(f"{name} {installed[name]}" for name in peers if name in installed))
    return 1 if sum(map(run_part, chosen)) else 0


if __name__ == "__main__":
    raise SystemExit(main())
