"""What a wait is for. Blocking and awaiting both start from this, so they mean the same."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from nkcore import _holds, _runtime
from nkcore._deadline import Deadline
from nkcore._lane import Clock

_Result = TypeVar("_Result")


class Pending:
    """Positions that must be reached, and the holds that may turn out to have failed."""

    __slots__ = ("_needs", "_suspects")

    def __init__(self, needs: Clock, suspects: Iterable[_holds.Hold]) -> None:
        self._needs, self._suspects = needs, suspects

    def block(self, deadline: Deadline) -> None:
        for timeline, position in self._needs.items():
            timeline.wait(position, deadline)
        _runtime.finish_outside_lock()
        self._check()

    def suspend(self, result: _Result) -> Generator[Any, None, _Result]:
        """The body of an `__await__` that gives `result`."""
        from nkcore import _awaiting  # It imports asyncio, which most programs never need.

        yield from _awaiting.reach(self._needs).__await__()
        # A destructor could block behind a latch that only this loop would release.
        if not _holds.holds:
            _runtime.finish_outside_lock()
        self._check()
        return result

    def _check(self) -> None:
        for hold in self._suspects:
            hold.check()
