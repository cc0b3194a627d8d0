"""The moments at which modules of any package are called back, in the order that they come.

Within one phase callbacks run in the order of their names, so the order of imports never matters.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import TypeVar

Chore = Callable[[], object]
_C = TypeVar("_C", bound=Chore)


class Phase(list[Chore]):
    def add(self, callback: _C) -> _C:
        self[:] = sorted([*self, callback], key=attrgetter("__module__", "__qualname__"))
        return callback

    def run(self) -> None:
        for callback in self:
            callback()


# A sweep, under the lock. Each phase may give the next one more to do.
TAKE_BACK = Phase()  # what other libraries and processes have let go of
POLL = Phase()  # ask what has finished
FREE = Phase()  # allocations, into their pools
TRIM = Phase()  # slabs, back to the system
MEASURE = Phase()
SWEEP = TAKE_BACK, POLL, FREE, TRIM, MEASURE

TICK = Phase()  # by the service thread, after its sweep and outside the lock
SHORT_OF_MEMORY = Phase()  # under the lock: let go of blocks that were kept only for speed
SHORT_OF_DESCRIPTORS = Phase()  # likewise of idle slabs, each of which holds one
LATCH_RELEASED = Phase()  # these take no lock

EXIT_UNBLOCK = Phase()  # before child processes are joined
EXIT_FINISH = Phase()  # after queues have sent what they held
EXIT_DISCONNECT = Phase()
