"""What the program has ordered, as opposed to what happens to have finished. A pure model.

Order comes from waits between streams and from the host seeing work finish. Chains of waits are
followed only when strict ordering asks, so a wait costs the same however many streams came before.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from operator import itemgetter

_WAITS_KEPT = 4096
_start = itemgetter(0)


class Order:
    """One stream's part."""

    __slots__ = ("seen", "waits")

    def __init__(self) -> None:
        self.seen = 0  # The host knows that work up to this position has finished.
        # From a position here on, the work comes after a position of another stream.
        self.waits: list[tuple[int, Order, int]] = []

    def comes_after(self, other: Order, position: int) -> bool:
        """Whether work queued here from now on comes after a position of the other stream."""
        if other is self or position <= other.seen:
            return True
        reached, to_follow = {self: sys.maxsize}, [(self, 0, sys.maxsize)]
        while to_follow:
            order, low, high = to_follow.pop()
            for index in reversed(range(order._count_until(low), order._count_until(high))):
                _, earlier, at = order.waits[index]
                if earlier is other and at >= position:
                    return True
                if at > (known := reached.get(earlier, earlier.seen)):
                    reached[earlier] = at
                    to_follow.append((earlier, known, at))
        return False

    def is_over(self, position: int) -> bool:
        """Whether the host has seen the work up to here finish, and all the waits so far."""
        return position <= self.seen and not self.waits

    def wait_for(self, start: int, other: Order, position: int) -> None:
        """Work from position `start` on comes after the other stream's `position`."""
        waits = self.waits
        if position <= other.seen or (waits and waits[-1][1] is other and waits[-1][2] >= position):
            return
        waits.append((start, other, position))
        if len(waits) % _WAITS_KEPT == 0:
            # Very old work then seems to come after more than it did, so nothing is falsely blamed.
            old = sorted(waits[: _WAITS_KEPT // 2], key=itemgetter(2))
            latest = {earlier: at for _, earlier, at in old if at > earlier.seen}
            waits[: _WAITS_KEPT // 2] = [(waits[0][0], *wait) for wait in latest.items()]

    def observe(self, position: int) -> None:
        """The host has seen this position finish, and so everything that it came after."""
        if position > self.seen and not self.waits:
            self.seen = position
            return
        to_follow = [(self, position)]
        while to_follow:
            order, at = to_follow.pop()
            if at > order.seen:
                order.seen, count = at, order._count_until(at)
                to_follow += [wait[1:] for wait in order.waits[:count]]
                del order.waits[:count]

    def _count_until(self, position: int) -> int:
        return bisect_right(self.waits, position, key=_start)
