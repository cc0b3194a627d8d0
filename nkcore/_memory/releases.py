"""Calls of users' `deallocate` methods, made outside the lock and outside any other resource call.

A resource may hold a lock of its own while it calls nkcore, so it must not be entered again there.
"""

import sys
import threading
from collections import deque

from nkcore._base import native
from nkcore._memory.callers import CallSite, caller
from nkcore._runtime import hooks, process


class _Inside(threading.local):
    """A `with` block round a call of a resource. `site` is where the outermost one came from."""

    depth = 0
    site: CallSite | None = None

    def __enter__(self) -> None:
        if not self.depth:
            self.site = caller()
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.site = None


inside_resource = _Inside()

_due: deque[hooks.Chore] = deque()  # Each stays until it has run, so that others wait for it.
_running = threading.Lock()


def schedule(release: hooks.Chore) -> None:
    _due.append(release)
    process.deferred.append(run)


@hooks.TICK.add
def run(*, wait: bool = False) -> bool:
    """Make the calls that are due; return whether there were any."""
    if not _due or inside_resource.depth or process.lock._is_owned():
        return False
    if process.forked or sys.is_finalizing():
        return False
    if not _running.acquire(timeout=-1 if wait else process.BRIEF_SECONDS):
        return False
    try:
        with inside_resource:
            while _due:
                try:
                    _due[0]()
                finally:
                    _due.popleft()
    finally:
        _running.release()
    return True


def settle() -> None:
    """Release all that can be released now, and wait for what another thread is releasing."""
    process.collect()
    while run(wait=True):
        process.collect()


native.leak(_due)
