"""Loads workers.ll together with the code that gives it work, and starts native threads."""

import ctypes
import os
import platform
from pathlib import Path

from nkcore._base import cgroups, native
from nkcore._base.errors import DeviceError

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "loongarch64": 98, "ppc64le": 221}

_pthread_create = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(
    ("pthread_create", native.libc)
)


def core_count() -> int:
    return cgroups.cores_allowed(len(os.sched_getaffinity(0)))


def load(
    path: Path, threads: int, *, shares: int, copy_block: int, looks: int = 0, **constants: int
) -> dict[str, int]:
    """The workers are the thread that has a job, and up to `threads - 1` of `nk_helper_thread`.

    A job is cut into `shares` for each thread. At its end, that first thread `looks` so many times
    whether the helpers are done, and then sleeps.
    """
    if platform.machine() not in _SYS_FUTEX:
        raise DeviceError(f"nkcore runs on {', '.join(_SYS_FUTEX)}, not on this machine")
    return native.load_source(
        Path(__file__).with_name("workers.ll"),
        path,
        SYS_FUTEX=_SYS_FUTEX[platform.machine()],
        SHARES=threads * shares,
        CORES=threads,
        HELPERS=threads - 1,
        COPY_BLOCK=copy_block,
        LOOKS=looks,
        **constants,
    )


def start_thread(function: int, argument: int = 0) -> int:
    """Zero, or the number of the error."""
    thread = ctypes.c_ulong()
    return int(_pthread_create(ctypes.addressof(thread), None, function, argument))
