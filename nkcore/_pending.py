"""What a wait is for. Blocking and awaiting both start from this, so they mean the same."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from nkcore import _faults, _holds, _modes, _runtime
from nkcore._deadline import Deadline
from nkcore._lane import Clock

_Result = TypeVar("_Result")


class Pending:
    """Positions that must be reached, and the holds that may turn out to have failed."""

    __slots__ = ("_ahead", "_known", "_needs", "_suspects")

    def __init__(
        self, needs: Clock, suspects: Iterable[_holds.Hold], known: Clock | None = None
    ) -> None:
        """`known` is the part of `needs` that the program can count on, if that is not all."""
        self._needs, self._suspects = needs, suspects
        self._known = needs if known is None else known
        self._ahead = _faults.Ahead(self._known) if _faults.watched or _faults.output else None

    def poll(self) -> bool:
        """This raises nothing that a wait would. The caller holds the lock."""
        if not all(timeline.is_done(position) for timeline, position in self._needs.items()):
            return False
        self._observe()
        return True

    def block(self, deadline: Deadline) -> None:
        _modes.refuse_in_capture("waiting for the device")
        for timeline, position in self._needs.items():
            timeline.wait(position, deadline)
        if _runtime.discarded or _runtime.deferred:
            _runtime.finish_outside_lock()
        self._check()

    def suspend(self, result: _Result) -> Generator[Any, None, _Result]:
        """The body of an `__await__` that gives `result`."""
        from nkcore import _awaiting  # It imports asyncio, which most programs never need.

        _modes.refuse_in_capture("waiting for the device")
        yield from _awaiting.reach(self._needs).__await__()
        # A destructor could block behind a latch that only this loop would release.
        if not _holds.holds:
            _runtime.finish_outside_lock()
        self._check()
        return result

    def _observe(self) -> None:
        for timeline, position in self._known.items():
            timeline.observe(position)

    def _check(self) -> None:
        if self._known:
            with _runtime.lock:
                self._observe()
        for hold in self._suspects:
            hold.check()
        if self._ahead is not None:
            self._ahead.check()
