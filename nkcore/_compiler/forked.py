"""Runs compilations side by side, in forked children.

Numba compiles under one lock, and a fresh interpreter would spend as long importing it as it saves.
A child never calls the driver. If it fails in any way, its work is left for the caller to do.
"""

import contextlib
import functools
import gc
import os
import pickle
import select
import signal
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from multiprocessing import connection
from typing import Any, TypeVar

from nkcore._base import SLICE
from nkcore._base.interrupts import checkpoint

T = TypeVar("T")

# Only a child that needs a lock which another thread held at the fork takes this long.
PATIENCE_SECONDS = 30.0


@contextlib.contextmanager
def running(jobs: Mapping[str, Callable[[], T]]) -> Iterator[Callable[[], dict[str, T]]]:
    """Start the jobs, and give a function that waits for the results of those that succeed."""
    children: dict[str, tuple[int, int]] = {}

    def results() -> dict[str, T]:
        found, end = {}, time.monotonic() + PATIENCE_SECONDS
        for name, (_, pipe) in children.items():
            with contextlib.suppress(EOFError, pickle.UnpicklingError):
                found[name] = pickle.loads(_read(pipe, end))
        return found

    try:
        with contextlib.suppress(OSError, RuntimeError):  # No memory or processes left, or exiting.
            for name, job in jobs.items():
                children[name] = _start(job)
        yield results
    finally:
        killed = []
        for pid, pipe in children.values():
            os.close(pipe)
            # The program may reap children itself, and the number may then be another process's.
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    killed.append(pid)
        for pid in killed:  # A large process is slow to go, so they all go at once.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def as_finished(
    jobs: Sequence[Callable[[], T]], children: int
) -> Generator[tuple[int, T], None, None]:
    """For many jobs, which a few children take in turn: the number and result of each success."""
    pairs = [connection.Pipe() for _ in range(min(children, len(jobs)))]
    numbers = iter(range(len(pairs), len(jobs)))
    ends = [end for pair in pairs for end in pair]

    def serve(own: Any, number: int) -> None:
        """It has its first job already, because forking the others takes a while."""
        for end in set(ends) - {own}:  # Or nobody would notice another's death.
            end.close()
        while True:
            _end_in_time()
            own.send((number, jobs[number]()))
            number = own.recv()

    def hand_out(to: Any) -> None:
        if (number := next(numbers, None)) is not None:
            with contextlib.suppress(OSError):
                to.send(number)
                busy.append(to)

    busy: list[Any] = [ours for ours, _ in pairs]
    servers = {str(i): functools.partial(serve, pair[1], i) for i, pair in enumerate(pairs)}
    try:
        with running(servers):
            for _, theirs in pairs:
                theirs.close()
            while busy:
                checkpoint()
                ready: list[Any] = connection.wait(busy, SLICE)
                for ours in ready:
                    busy.remove(ours)
                    try:
                        finished = ours.recv()
                    except (EOFError, OSError):
                        continue
                    hand_out(ours)
                    yield finished
    finally:
        for end in ends:
            end.close()


def _start(job: Callable[[], object]) -> tuple[int, int]:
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
                _end_in_time()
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


def _end_in_time() -> None:
    """A child that is stuck must go even if its parent was killed first."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS)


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
