"""What the program has ordered, as opposed to what happens to have finished. A pure model.

Each stream has a `VectorClock`. Order comes from waits between streams and from the host seeing
work finish, and is followed along chains of both.
"""

from __future__ import annotations

from bisect import bisect_right
from operator import itemgetter

_EPOCHS_KEPT = 4096
_start = itemgetter(0)


class VectorClock:
    __slots__ = ("_epochs", "seen")

    def __init__(self) -> None:
        self.seen = 0  # The host knows that work up to this position has finished.
        # From each position on, what the work comes after.
        self._epochs: list[tuple[int, dict[VectorClock, int]]] = [(0, {})]

    def comes_after(self, other: VectorClock, position: int) -> bool:
        """Whether work queued here from now on comes after a position of the other stream."""
        return (
            other is self or position <= other.seen or position <= self._epochs[-1][1].get(other, 0)
        )

    def is_over(self, position: int) -> bool:
        """Whether the host has seen the work up to here finish, and all the waits so far."""
        return max(position, self._epochs[-1][0]) <= self.seen

    def wait_for(self, start: int, other: VectorClock, position: int) -> None:
        """Work from position `start` on comes after the other stream's `position`."""
        if self.comes_after(other, position):
            return
        latest, before = self._epochs[-1]
        after = {other: position}
        for source in (before, other._before(position)):
            for stream, at in source.items():
                if at > stream.seen and at > after.get(stream, 0):
                    after[stream] = at
        if latest == start:
            self._epochs.pop()
        elif len(self._epochs) > 1 and self._epochs[1][0] <= self.seen:
            del self._epochs[: self._epoch_of(self.seen)]
        elif len(self._epochs) == _EPOCHS_KEPT:
            # Very old work then seems to come after more than it did, so nothing is falsely blamed.
            del self._epochs[: _EPOCHS_KEPT // 2]
        self._epochs.append((start, after))

    def observe(self, position: int) -> None:
        """The host has seen this position finish, and so everything that it came after."""
        if position <= self.seen:
            return
        self.seen = position
        index = self._epoch_of(position)
        for stream, at in self._epochs[index][1].items():
            if at > stream.seen:
                stream.seen = at
        del self._epochs[:index]

    def _epoch_of(self, position: int) -> int:
        return max(0, bisect_right(self._epochs, position, key=_start) - 1)

    def _before(self, position: int) -> dict[VectorClock, int]:
        return self._epochs[self._epoch_of(position)][1]
