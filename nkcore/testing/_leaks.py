"""What a test left behind: memory, descriptors and child processes."""

import contextlib
import gc
import multiprocessing
import os
import sys
from pathlib import Path

from nkcore._base import Deadline
from nkcore._memory import allocation, releases, report
from nkcore._memory.allocation import Allocation
from nkcore._runtime import process

# Queued work, a peer's goodbye and a child's exit all release things a little after a test ends.
GRACE_SECONDS = 2.0


class Census:
    """What this process holds now, to compare with later."""

    def __init__(self) -> None:
        releases.settle()
        with process.lock:
            self._allocations = set(allocation.of_users())
            self._raw = set(report.raw_blocks())
        self._descriptors, self._children = _descriptors(), _children()

    def leaks(self) -> list[str]:
        if self._is_clean():
            return []
        gc.collect()
        with contextlib.suppress(TimeoutError):
            Deadline(GRACE_SECONDS).poll(self._is_clean)
            return []
        return [*map(str, report.describe(self._new_allocations())), *self._other_leaks()]

    def _is_clean(self) -> bool:
        return not (self._new_allocations() or self._other_leaks())

    def _new_allocations(self) -> list[Allocation]:
        releases.settle()
        with process.lock:
            new = [held for held in allocation.of_users() if held not in self._allocations]
            # Dropped memory that only our own queued work holds will go back by itself.
            return [held for held in new if held.refs or held.lent]

    def _other_leaks(self) -> list[str]:
        with process.lock:
            raw = [str(block) for block in report.raw_blocks() if block not in self._raw]
        descriptors = sorted(_descriptors() - self._descriptors)
        children = [item for item in _children().items() if item[0] not in self._children]
        return [
            *raw,
            *(f"descriptor {fd}: {target}" for fd, target in descriptors),
            *(f"child process {pid}: {name}" for pid, name in children),
        ]


def _descriptors() -> set[tuple[int, str]]:
    found = set()
    with process.lock:  # So that no slab comes or goes between the two looks.
        lasting = {slab.fd for slab in allocation.slabs} | _sharing_descriptors()
        lasting |= {fd for fd, _ in _helpers()}
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - lasting:
            with contextlib.suppress(OSError):  # The listing's own is closed by now.
                found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return {(fd, target) for fd, target in found if not target.startswith("/dev/nvidia")}


def _sharing_descriptors() -> set[int | None]:
    """What nkcore keeps open for as long as this process, or a peer, lives."""
    from nkcore._sharing import lender, peers, server

    pages = {page.slab.fd for page in lender.known_pages.values()}
    return pages.union(peers.descriptors(), *(each.descriptors() for each in server.running))


def _helpers() -> list[tuple[int | None, int | None]]:
    """The descriptor and process of each helper that multiprocessing starts once and keeps."""
    found = []
    if module := sys.modules.get("multiprocessing.resource_tracker"):
        found.append((module._resource_tracker._fd, module._resource_tracker._pid))
    if module := sys.modules.get("multiprocessing.forkserver"):
        found.append((module._forkserver._forkserver_alive_fd, module._forkserver._forkserver_pid))
    return found


def _children() -> dict[int | None, str]:
    found = {child.pid: child.name for child in multiprocessing.active_children()}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # It has just gone.
            head, _, tail = path.read_text(errors="replace").rpartition(") ")
            state, parent = tail.split()[:2]
            if int(parent) == os.getpid() and state != "Z":
                found.setdefault(int(path.parent.name), head.partition("(")[2])
    helpers = {pid for _, pid in _helpers()}
    return {pid: name for pid, name in found.items() if pid not in helpers}
