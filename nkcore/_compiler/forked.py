"""Runs compilations side by side, in forked children.

Numba compiles under one lock, and a fresh interpreter would spend as long importing it as it saves.
A child never calls the driver. If it fails in any way, its work is left for the caller to do.
"""

import contextlib
import gc
import os
import pickle
import select
import signal
import time
import warnings
from collections.abc import Callable, Mapping

from nkcore._backends import Binary

# Only a child that needs a lock which another thread held at the fork takes this long.
PATIENCE_SECONDS = 30.0


def compile_all(jobs: Mapping[str, Callable[[], Binary]]) -> dict[str, Binary]:
    """The results of those jobs that succeeded."""
    children: dict[str, tuple[int, int]] = {}
    results = {}
    try:
        with contextlib.suppress(OSError, RuntimeError):  # No memory or processes left, or exiting.
            for name, job in jobs.items():
                children[name] = _start(job)
        end = time.monotonic() + PATIENCE_SECONDS
        for name, (_, pipe) in children.items():
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                results[name] = pickle.loads(_read(pipe, end))
    finally:
        for pid, pipe in children.values():
            os.close(pipe)
            # The program may reap children itself, and the number may then be another process's.
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
    return results


def _start(job: Callable[[], Binary]) -> tuple[int, int]:
    from numba.core.compiler_lock import global_compiler_lock

    reading, writing = os.pipe()
    try:
        with global_compiler_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork")  # about threads; see PATIENCE_SECONDS
            pid = _fork_without_handlers()
        if not pid:
            try:
                gc.disable()  # The parent's garbage may hold handles that are not ours to free.
                os.close(reading)  # Or, should the parent die, a full pipe would block for good.
                with open(writing, "wb") as pipe:
                    pickle.dump(job(), pipe)
            finally:
                os._exit(0)
    except BaseException:
        os.close(reading)
        raise
    finally:
        os.close(writing)
    return pid, reading


def _fork_without_handlers() -> int:
    """A signal to the process group must not run the program's handlers in each child too."""
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        if not (pid := os.fork()):
            for number in handled:
                signal.signal(number, signal.SIG_DFL)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _read(pipe: int, end: float) -> bytes:
    poller, data = select.poll(), b""
    poller.register(pipe)
    while poller.poll(1000 * max(0.0, end - time.monotonic())) and (more := os.read(pipe, 1 << 20)):
        data += more
    return data
