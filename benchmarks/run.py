"""Prints the tables of docs/performance.md, and exits with 1 if a goal is missed."""

from importlib import metadata

import cpu_kernels
import handoff
import memory
import on_cpu
import tracking
import waiting

import nkcore as nk


def main() -> int:
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    peers = ("numpy", "numba", "numba-cuda", "cupy-cuda12x", "cupy-cuda13x", "torch")
    print(", ".join(f"{name} {installed[name]}" for name in peers if name in installed))
    missed = waiting.run()  # First, while the card is still idle.
    if nk.device().kind == "cuda":
        import launching
        import on_gpu
        import sweep

        missed += on_gpu.run(nk.device()) + launching.run(nk.device())
        sweep.run(nk.device())
        missed += cpu_kernels.on_gpu(nk.device())
    else:
        print("No GPU is in use, so only the CPU device is measured.")
    missed += handoff.run(nk.device()) + tracking.run(nk.device()) + memory.run(nk.device())
    missed += on_cpu.run(nk.device("cpu")) + cpu_kernels.on_cpu(nk.device("cpu"))
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
