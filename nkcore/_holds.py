"""Streams held by a latch or by another process, and the driver calls that block behind them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NoReturn

from nkcore import _runtime
from nkcore._backends import Binary, Function
from nkcore._deadline import Deadline
from nkcore._errors import LatchError
from nkcore._lane import Clock, Lane, Timeline

if TYPE_CHECKING:
    from nkcore._device import Device

# The driver's launch queue takes 1,021 operations, and then blocks where Ctrl-C cannot reach.
QUEUE_LIMIT = 1000


class Hold:
    """Work behind `position` on `timeline` cannot start until somebody else acts."""

    is_latch = False
    taints_stream = False  # Everything written behind it is wrong if it fails.

    def __init__(self, device: Device, timeline: Timeline, position: int) -> None:
        self.device, self.timeline, self.position = device, timeline, position
        self.queued: dict[Lane, int] = {}

    def is_active(self) -> bool:
        raise NotImplementedError

    def is_settled(self) -> bool:
        """Whether it ended well, so that nothing needs to remember it."""
        return not self.is_active()

    def is_spent(self) -> bool:
        """Whether it can leave `holds`."""
        return self.is_settled()

    def check(self) -> None:
        """Raise if the work that it stood for never happened."""

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.timeline, 0) >= self.position


# While this is not empty, every launch takes the path that checks it.
holds: list[Hold] = []
release_listeners: list[Callable[[], None]] = []  # They take no lock.


def prune() -> None:
    holds[:] = [hold for hold in holds if not hold.is_spent()]


def active(device: Device | None = None) -> list[Hold]:
    with _runtime.lock:
        prune()
        return [hold for hold in holds if hold.is_active() and device in (None, hold.device)]


def ahead_of(clocks: Iterable[Clock]) -> list[Hold]:
    return [hold for clock in clocks for hold in holds if hold.precedes(clock)]


def is_held(timeline: Timeline, position: int) -> bool:
    return any(hold.is_active() for hold in ahead_of([timeline.clock_at(position)]))


def admit(lane: Lane, operations: int = 1, may_wait: bool = True) -> None:
    """Refuse, or wait interruptibly, where the lane's queue is full. Call without the lock."""
    for hold in active():
        if hold.queued.get(lane, 0) + operations < QUEUE_LIMIT:
            continue
        if hold.is_latch or not may_wait:
            raise LatchError(
                f"this would be operation {QUEUE_LIMIT:,} behind a latch, where the driver's queue "
                "fills and blocks; release the latch, or queue less behind it"
            )
        hold.timeline.wait(hold.position, Deadline())


def count(lane: Lane, operations: int = 1) -> None:
    for hold in ahead_of([lane.clock]):
        hold.queued[lane] = hold.queued.get(lane, 0) + operations


def load(
    device: Device, name: str, compile_binary: Callable[[], Binary]
) -> tuple[Binary, Function]:
    """Load code at a moment when no stream is held, since the driver would wait for all of them."""
    if any(hold.is_latch for hold in active(device)):
        _refuse_load(name)
    binary = compile_binary()
    while True:
        with _runtime.lock:
            blocking = active(device)
            if not blocking:
                function = device._backend.load(binary)
                device._backend.kernel_names[function.handle] = name
                return binary, function
        if any(hold.is_latch for hold in blocking):
            _refuse_load(name)
        blocking[0].timeline.wait(blocking[0].position, Deadline())


def _refuse_load(name: str) -> NoReturn:
    raise LatchError(
        f"kernel {name} is not loaded for these argument types, and loading would block until "
        f"the latch is released; call {name}.compile(...) with the same arguments first"
    )


class _Forked(Hold):
    """Sends a forked child's launches down the path that tells it to use spawn."""

    def __init__(self) -> None:
        pass

    def is_active(self) -> bool:
        _runtime.check_not_forked()
        return False


os.register_at_fork(after_in_child=lambda: holds.insert(0, _Forked()) if _runtime.forked else None)
_runtime.collectors.append(prune)
