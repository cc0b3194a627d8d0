"""Automatic ordering: all work is queued, and all arrays are waited for, through here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nkcore import _builtins, _faults, _holds, _runtime
from nkcore._deadline import Deadline
from nkcore._errors import LatchError
from nkcore._history import NO_USE
from nkcore._holds import Hold, holds
from nkcore._lane import Lane, Timeline
from nkcore._memory import allocation as allocations
from nkcore._memory.allocation import Allocation, Anchor, ForeignAllocation
from nkcore._view import View

_FOREIGN_USES_KEPT = 4096


def _foreign_lanes(anchor: Anchor) -> list[Lane]:
    """The streams on which other libraries may be using the memory, unseen."""
    lanes = list(anchor.allocation.exports or ())
    if anchor.source is not None and (lane := anchor.source.lane()) is not None:
        lanes.append(lane)
    return lanes


def unfinished(view: View, write: bool) -> dict[Timeline, int]:
    """What an access to the view must come after. The caller holds the lock."""
    anchor = view._open_anchor()
    if not view._layout.size:
        return {}
    needs = anchor.allocation.unfinished(*view._span(), write)
    for lane in _foreign_lanes(anchor):
        needs[lane] = lane.advance()
    return needs


def _past_conflicts(view: View, write: bool) -> dict[Timeline, int]:
    history = view._allocation().history
    if history is None or not view._layout.size:
        return {}
    return history.conflicts(*view._span(), write, finished=True)


def launches_ahead(view: View, write: bool) -> _faults.Ahead:
    """The launches that may fail or print, among those that an access comes after."""
    with _runtime.lock:
        if not _faults.watched:
            return _faults.Ahead({})
        return _faults.Ahead(_past_conflicts(view, write) | unfinished(view, write))


def _prepare(lane: Lane, views: Iterable[View], operations: int) -> None:
    """The steps that can block, taken before the lock is."""
    for view in views:
        if view._allocation().suspects:
            _builtins.load_all(lane.device)
    if holds:
        _holds.admit(lane, operations)


def enqueue(
    lane: Lane,
    reads: Sequence[View],
    writes: Sequence[View],
    issue: Callable[[], None],
    operations: int = 1,
) -> int:
    """Call `issue` to queue work on the lane, in order with all other uses of these views.

    Returns the work's position. Empty views are checked, and otherwise left out.
    """
    _prepare(lane, (*reads, *writes), operations)
    with _runtime.lock:
        _runtime.drain()
        lane.device._check()
        accesses = [
            (view, anchor, write)
            for write, views in ((False, reads), (True, writes))
            for view in views
            if (anchor := view._open_anchor()) and view._layout.size
        ]
        foreign: dict[Lane, None] = {}
        for view, anchor, write in accesses:
            for timeline, position in anchor.allocation.unfinished(*view._span(), write).items():
                lane.follow(timeline, position)
            if _faults.watched:
                _faults.follow(lane, _past_conflicts(view, write))
            if anchor.source is not None or anchor.allocation.exports:
                foreign.update(dict.fromkeys(_foreign_lanes(anchor)))
        foreign.pop(lane, None)
        for other in foreign:
            lane.follow(other, other.advance())
        _spread_suspects(lane, accesses)

        # Noted before it is queued: after Ctrl-C in between, the records err on the safe side.
        position = lane.advance()
        for view, anchor, write in accesses:
            _note(view, anchor, lane, write)
        issue()
        if holds:
            _holds.count(lane, operations)
        for other in foreign:
            other.follow(lane, position)
    if lane.crowded:
        lane.relieve(may_wait=not holds)
    elif _runtime.discarded and not holds:
        _runtime.finish_outside_lock()
    return position


def _note(view: View, anchor: Anchor, lane: Lane, write: bool) -> None:
    allocation, source = anchor.allocation, anchor.source
    use = allocation.open_history().record(*view._span(), lane, lane.position, write)
    if source is not None:
        lane.keep(source.owner, view._layout.nbytes, source.key)
        if write:
            source.note_write()
    exports = allocation.exports
    if use is None or allocation.suspects or (exports and exports.keys() != {lane}):
        return
    # Nothing but the history stands in the way of repeating this access.
    use.may_read = lane
    if write:
        use.may_write = lane
    if source is None:
        view._use = use
        if view._anchor is None:  # Another thread has just closed it.
            view._use = NO_USE
    else:
        if len(lane.foreign_uses) >= _FOREIGN_USES_KEPT:
            lane.foreign_uses.clear()
        lane.foreign_uses[view._ptr, view._layout.low, view._layout.high] = use


def _spread_suspects(lane: Lane, accesses: list[tuple[View, Anchor, bool]]) -> None:
    """Whatever is written depends on all the peers' work that the inputs depend on."""
    suspects: set[Hold] = set()
    if holds:
        suspects.update(hold for hold in _holds.ahead_of([lane.clock]) if hold.taints_stream)
    for _, anchor, _ in accesses:
        if (allocation := anchor.allocation).suspects:
            allocation.suspects = frozenset(s for s in allocation.suspects if not s.is_settled())
            suspects |= allocation.suspects
    if suspects:
        for _, anchor, write in accesses:
            if write:
                add_suspects(anchor.allocation, suspects)


def add_suspects(allocation: Allocation, suspects: Iterable[Hold]) -> None:
    allocation.suspects = allocation.suspects.union(suspects)
    allocation.open_history().revoke_shortcuts()


def note_unseen(allocation: Allocation, span: tuple[int, int], lane: Lane, write: bool) -> None:
    """Count whatever is on the lane so far as an access. The caller holds the lock."""
    if span[0] < span[1]:
        allocation.open_history().note(*span, lane, lane.advance(), write)
        if isinstance(allocation, ForeignAllocation):
            lane.keep(allocation.owner, allocation.nbytes)


def is_done(view: View) -> bool:
    with _runtime.lock:
        return all(timeline.is_done(at) for timeline, at in unfinished(view, True).items())


def wait(view: View, write: bool, timeout: float | None = None) -> None:
    """Block until the host may read the view, or write it."""
    deadline = Deadline(timeout)
    with _runtime.lock:
        needs, suspects = unfinished(view, write), view._allocation().suspects
        ahead = launches_ahead(view, write)
    for timeline, position in needs.items():
        timeline.wait(position, deadline)
    _runtime.finish_outside_lock()
    for hold in suspects:
        hold.check()
    ahead.check()


def refuse_behind_latch(lane: Lane, reads: Iterable[View], writes: Iterable[View]) -> None:
    """For calls that must copy a result back before they return."""
    if not holds:
        return
    with _runtime.lock:
        clocks = [lane.clock]
        for write, views in ((False, reads), (True, writes)):
            for view in views:
                clocks += [
                    timeline.clock_at(at) for timeline, at in unfinished(view, write).items()
                ]
        if any(hold.is_latch and hold.is_active() for hold in _holds.ahead_of(clocks)):
            raise LatchError(
                "this call writes a host array, so it would block behind the latch that is held; "
                "release the latch first, or write to a pinned nkcore array"
            )


class Export:
    """Keeps memory alive for another library, and remembers the streams that it is used on."""

    def __init__(self, view: View) -> None:
        self._anchor: Anchor = view._open_anchor()
        self._span = view._span()
        self._lanes: list[Lane] = []
        allocation = self._anchor.allocation
        if allocation.nbytes and not allocation.is_foreign:
            with _runtime.lock:
                allocation.open_history()
                allocations.exported.add(allocation)

    def remember(self, view: View, lane: Lane) -> None:
        """Make the lane wait for the view's pending work, and later work wait for the lane."""
        _prepare(lane, [view], 1)
        with _runtime.lock:
            for timeline, position in unfinished(view, not view._readonly).items():
                lane.follow(timeline, position)
            if lane not in self._lanes:
                allocation = self._anchor.allocation
                if allocation.exports is None:
                    allocation.exports = {}
                allocation.exports[lane] = allocation.exports.get(lane, 0) + 1
                if not allocation.is_foreign:
                    allocation.open_history().revoke_shortcuts()
                if not self._lanes:
                    # In a cycle the anchor may be finalized before this is, so count another.
                    allocation.revive()
                lane.users += 1
                self._lanes.append(lane)

    def __del__(self, _drop: Any = _runtime.dropped.append, _bind: Any = functools.partial) -> None:
        if lanes := getattr(self, "_lanes", None):
            _drop(_bind(self._forget, self._anchor.allocation, self._span, lanes))

    @staticmethod
    def _forget(allocation: Allocation, span: tuple[int, int], lanes: list[Lane]) -> None:
        """The other library's queued work on each stream is now the last use there."""
        assert allocation.exports is not None
        for lane in lanes:
            note_unseen(allocation, span, lane, write=True)
            allocation.exports[lane] -= 1
            if not allocation.exports[lane]:
                del allocation.exports[lane]
            lane.device._release_lane(lane)
        allocation.drop_anchor()
