"""Streams held by a latch or by another process, and the queue that fills behind them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nkcore._base import Deadline, LatchError
from nkcore._runtime import hooks, process
from nkcore._runtime.modes import slow_path
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Positions, Timeline

if TYPE_CHECKING:
    from nkcore._runtime.context import Context

# The driver's launch queue takes 1,021 operations, and then blocks where Ctrl-C cannot reach.
QUEUE_LIMIT = 1000


class Blocker:
    """Work behind `position` on `timeline` cannot start until somebody else acts."""

    is_latch = False
    taints_stream = False  # Everything written behind it is wrong if it fails.

    def __init__(self, context: Context, timeline: Timeline, position: int) -> None:
        self.context, self.timeline, self.position = context, timeline, position
        self.queued: dict[StreamState, int] = {}

    def is_active(self) -> bool:
        raise NotImplementedError

    def is_settled(self) -> bool:
        """Whether it ended well, so that nothing needs to remember it."""
        return not self.is_active()

    def is_spent(self) -> bool:
        """Whether it can leave `listed`."""
        return self.is_settled()

    def check(self) -> None:
        """Raise if the work that it stood for never happened."""


listed: list[Blocker] = []


def add(blocker: Blocker) -> None:
    """The caller holds the lock."""
    slow_path.add("blockers")
    if isinstance(blocker.timeline, StreamState):
        blocker.timeline.last_latch_at = blocker.position
    if blocker not in listed:
        listed.append(blocker)


@hooks.POLL.add
def prune() -> None:
    listed[:] = [blocker for blocker in listed if not blocker.is_spent()]
    if not listed:
        slow_path.discard("blockers")


def active(context: Context | None = None) -> list[Blocker]:
    with process.lock:
        prune()
        return [one for one in listed if one.is_active() and context in (None, one.context)]


def is_latch_held(context: Context | None = None) -> bool:
    return any(blocker.is_latch for blocker in active(context))


def ahead_of(points: Iterable[Positions]) -> list[Blocker]:
    return [one for at in points for one in listed if at.get(one.timeline, 0) >= one.position]


def is_blocked(timeline: Timeline, position: int) -> bool:
    return any(blocker.is_active() for blocker in ahead_of([timeline.dependencies_at(position)]))


def admit(stream: StreamState, operations: int = 1, may_wait: bool = True) -> None:
    """Refuse, or wait interruptibly, where the stream's queue is full. Call without the lock."""
    for blocker in active():
        if blocker.queued.get(stream, 0) + operations < QUEUE_LIMIT:
            continue
        if blocker.is_latch or not may_wait:
            raise LatchError(
                f"this would be operation {QUEUE_LIMIT:,} behind a latch, where the driver's queue "
                "fills and blocks; release the latch, or queue less behind it"
            )
        blocker.timeline.synchronize(blocker.position, Deadline())


def count(stream: StreamState, operations: int = 1) -> None:
    for blocker in ahead_of([stream.dependencies]):
        blocker.queued[stream] = blocker.queued.get(stream, 0) + operations
