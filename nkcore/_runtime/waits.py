"""What a wait is for. Blocking and awaiting both start from this, so they mean the same."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from nkcore._base import Deadline
from nkcore._runtime import blockers, faults, modes, process, rescue
from nkcore._runtime.timeline import Positions

_Result = TypeVar("_Result")


class Wait:
    """Positions that must be reached, and the peers' work that may turn out to have failed."""

    __slots__ = ("_ahead", "_known", "_needs", "_peer_work")

    def __init__(
        self,
        needs: Positions,
        peer_work: Iterable[blockers.Blocker],
        known: Positions | None = None,
    ) -> None:
        """`known` is the part of `needs` that the program can count on, if that is not all."""
        self._needs, self._peer_work = needs, peer_work
        self._known = needs if known is None else known
        self._ahead = faults.Ahead(self._known) if faults.watched or faults.output else None

    def poll(self) -> bool:
        """This raises nothing that a wait would. The caller holds the lock."""
        if not all(timeline.is_done(position) for timeline, position in self._needs.items()):
            return False
        self._observe()
        return True

    def block(self, deadline: Deadline) -> None:
        modes.refuse_in_capture("waiting for the device")
        try:
            for timeline, position in self._needs.items():
                timeline.synchronize(position, deadline)
        except KeyboardInterrupt as interrupt:
            for error in rescue.stop_endless(self._ahead.launches)[:1] if self._ahead else ():
                interrupt.add_note(str(error))
            raise
        if process.discarded or process.deferred:
            process.finish_outside_lock()
        self._check()

    def suspend(self, result: _Result) -> Generator[Any, None, _Result]:
        """The body of an `__await__` that gives `result`."""
        from nkcore._runtime import awaiting  # It imports asyncio, which most programs never need.

        modes.refuse_in_capture("waiting for the device")
        yield from awaiting.reach(self._needs).__await__()
        # A destructor could block behind a latch that only this loop would release.
        if not blockers.listed:
            process.finish_outside_lock()
        self._check()
        return result

    def _observe(self) -> None:
        for timeline, position in self._known.items():
            timeline.observe(position)

    def _check(self) -> None:
        if self._known:
            with process.lock:
                self._observe()
        for blocker in self._peer_work:
            blocker.check()
        if self._ahead is not None:
            self._ahead.check()
