"""Timeouts, and waits cut into slices so that Ctrl-C gets through."""

import math
import numbers
import os
import time
from collections.abc import Callable

from nkcore._base.interrupts import checkpoint

SLICE = 0.05
_SELFISH, _SPIN = 0.00005, 0.001
_LONGEST_NAP = 0.002


def as_seconds(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real) or isinstance(timeout, bool):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout}")
    return float(timeout)


class Deadline:
    """One time limit, shared by all the waits of a call."""

    __slots__ = ("_end", "_start", "_timeout")

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = math.inf if timeout is None else as_seconds(timeout)
        self._start = time.monotonic()
        self._end = self._start + self._timeout

    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def block(self, wait: Callable[[float], bool]) -> None:
        """Call `wait(seconds)`, which sleeps until it is woken, until it returns true."""
        while not wait(max(0.0, min(SLICE, self._end - time.monotonic()))):
            self._check(time.monotonic())

    def poll(self, is_done: Callable[[], bool]) -> None:
        """Spin briefly, then nap for a sixteenth of the time waited so far."""
        while not is_done():
            now = time.monotonic()
            self._check(now)
            waited = now - self._start
            if waited > _SPIN:
                time.sleep(min(waited / 16, _LONGEST_NAP))
            elif waited > _SELFISH:
                os.sched_yield()  # What it waits for may need this core.

    def _check(self, now: float) -> None:
        checkpoint()
        if now >= self._end:
            raise TimeoutError(
                f"the work was not done within {self._timeout:g} s; it is still queued, "
                "and you may wait again"
            )
