"""The slot through which `nk.trace` and `nk.timeit` see work being queued.

Each hook is behind `if observers:`, and a launch does not even reach that while there are none.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from nkcore._modes import detours

if TYPE_CHECKING:
    from nkcore._lane import Lane, Timeline
    from nkcore._memory.allocation import Allocation

Issue = Callable[[], None]


class Observer:
    queue_slots = 0  # What it adds to the driver's queue for each operation.

    def around(self, lane: Lane, issue: Issue, kernel: int | None) -> Issue:
        """What to run in place of `issue`, under the lock and after the work's waits are queued.

        This call is made without the lock. `kernel` is a function's handle, if the work is one.
        """
        return issue

    def around_latch(self, lane: Lane, issue: Issue) -> Issue:
        """Likewise for a latch, but this call is made under the lock."""
        return issue

    def waits(self, lane: Lane, other: Timeline, position: int) -> None:
        """A wait was queued on the lane. The caller holds the lock."""

    def allocated(self, allocation: Allocation) -> None:
        pass


observers: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    detours.append(observer)
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
        detours.remove(observer)


def around(lane: Lane, issue: Issue, kernel: int | None, operations: int) -> tuple[Issue, int]:
    """The work as the observers want it queued, and the slots that it then takes."""
    for observer in tuple(observers):
        issue = observer.around(lane, issue, kernel)
        operations += observer.queue_slots
    return issue, operations


def issue_latch(lane: Lane, issue: Issue) -> int:
    """Queue a latch, and return the slots that it took."""
    operations = 1
    for observer in tuple(observers):
        issue = observer.around_latch(lane, issue)
        operations += observer.queue_slots
    issue()
    return operations


def note_wait(lane: Lane, other: Timeline, position: int) -> None:
    for observer in tuple(observers):
        observer.waits(lane, other, position)


def note_allocation(allocation: Allocation) -> None:
    for observer in tuple(observers):
        observer.allocated(allocation)
