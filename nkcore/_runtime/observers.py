"""How `nk.trace` and `nk.timeit` see work being queued. A launch skips this while none is on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nkcore._runtime.modes import slow_path
from nkcore._runtime.work import Work

if TYPE_CHECKING:
    from nkcore._runtime.stream_state import StreamState
    from nkcore._runtime.timeline import Timeline


class Observer:
    def wrap(self, stream: StreamState, work: Work, wrapped: Work) -> Work:
        """What to queue for `work`, which other observers have `wrapped`. No lock is held."""
        return wrapped

    def waits(self, stream: StreamState, other: Timeline, position: int) -> None:
        """A wait was queued on the stream. The caller holds the lock."""


active: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    slow_path.add(observer)
    active.append(observer)
    try:
        yield
    finally:
        active.remove(observer)
        slow_path.discard(observer)


def wrap(stream: StreamState, work: Work) -> Work:
    wrapped = work
    for observer in tuple(active):
        wrapped = observer.wrap(stream, work, wrapped)
    return wrapped
