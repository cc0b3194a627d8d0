"""Automatic ordering: all work is queued, and all arrays are waited for, through here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nkcore import _builtins, _faults, _holds, _modes, _observers, _runtime, _strict
from nkcore._deadline import Deadline
from nkcore._errors import LatchError
from nkcore._history import NO_USE, History, Use
from nkcore._holds import Hold, holds
from nkcore._lane import Clock, Lane, Timeline
from nkcore._memory import allocation as allocations
from nkcore._memory.allocation import Allocation, Anchor, ForeignAllocation
from nkcore._modes import AUTO, OFF, STRICT, detours, setting
from nkcore._pending import Pending
from nkcore._view import View

_FOREIGN_USES_KEPT = 4096

# A function that queues through its lane's back end, or a command and what submits it.
Work = Callable[[], None] | tuple[bytes, Callable[[bytes], int]]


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


def _conflicts(view: View, allocation: Allocation, write: bool) -> Clock:
    """The program's own accesses that this one must come after, finished or not."""
    if allocation.history is None or not view._layout.size:
        return {}
    return allocation.history.conflicts(*view._span(), write, finished=True)


def _prepare(lane: Lane, views: Iterable[View], operations: int) -> None:
    """The steps that can block, taken before the lock is."""
    for view in views:
        if view._allocation().suspects:
            _builtins.load_all(lane.device)
    if holds:
        _holds.admit(lane, operations)


def _issue(lane: Lane, work: Work) -> None:
    if not isinstance(work, tuple):
        work()
    elif status := work[1](work[0]):
        lane.backend.launch_failed(status)


def enqueue(
    lane: Lane, reads: Sequence[View], writes: Sequence[View], work: Work, operations: int = 1
) -> int:
    """Queue the work on the lane, in order with all other uses of these views.

    Returns the work's position. Empty views are checked, and otherwise left out.
    """
    mode = AUTO
    if detours or setting():
        mode = _modes.ordering_now()
        if capture := _modes.capture_now():
            capture.add(lane, reads, writes, work)
            return 0
        if _observers.observers and operations:
            kernel = int.from_bytes(work[0][:8], "little") if isinstance(work, tuple) else None
            issue = functools.partial(_issue, lane, work)
            work, operations = _observers.around(lane, issue, kernel, operations)
    with _runtime.lock:
        if not holds and _repeats(lane, reads, writes):
            position = lane.position = lane.position + 1
            noted = _strict.stamp(lane, position) if mode is STRICT else position
            for view in reads:
                view._use.read = noted
            for view in writes:
                view._use.wrote = noted
            _issue(lane, work)
            return position
    _prepare(lane, (*reads, *writes), operations)
    with _runtime.lock:
        position = _enqueue_in_order(lane, reads, writes, work, operations, mode)
    if lane.crowded:
        lane.relieve(may_wait=not holds)
    elif _runtime.discarded and not holds:
        _runtime.finish_outside_lock()
    return position


def claim(lane: Lane, reads: Sequence[View], writes: Sequence[View]) -> None:
    """For a call of several steps, which strict ordering must refuse before the first."""
    if _modes.ordering_now() is STRICT:
        enqueue(lane, reads, writes, lambda: None, 0)


def _repeats(lane: Lane, reads: Sequence[View], writes: Sequence[View]) -> bool:
    """Whether each access only repeats this lane's last one, so that no wait can be needed."""
    for view in reads:
        if view._use.may_read is not lane:
            return False
    for view in writes:
        if view._use.may_write is not lane and not take_fresh(lane, view):
            return False
    return True


def take_fresh(lane: Lane, view: View) -> bool:
    """Give the lane memory that nothing has used yet, if its last tenant needs no wait there."""
    anchor = view._anchor
    if anchor is None or anchor.source is not None or not view._layout.size:
        return False
    allocation = anchor.allocation
    if allocation.history is not None or allocation.device is not lane.device:
        return False
    if (birth := allocation.birth) is not None and birth[0] is not lane:
        return False
    if allocation.suspects or lane.backend.failure is not None:
        return False
    view._use = use = Use()
    layout = view._layout
    allocation.history = History(view._ptr + layout.low, view._ptr + layout.high, {lane: use})
    use.may_read = use.may_write = lane
    if view._anchor is None:  # Another thread has just closed it.
        view._use = NO_USE
    return view._use is use


def _enqueue_in_order(
    lane: Lane,
    reads: Sequence[View],
    writes: Sequence[View],
    work: Work,
    operations: int,
    mode: str,
) -> int:
    accesses = [
        (view, anchor, write)
        for write, views in ((False, reads), (True, writes))
        for view in views
        if (anchor := view._open_anchor()) and view._layout.size
    ]
    lane.device._check()
    if lane is not lane.device._default_lane and lane.backend.is_capturing(lane.handle):
        _issue(lane, work)  # Into another library's graph, where it does not run yet.
        return lane.position
    _runtime.drain()
    foreign: dict[Lane, None] = {}
    for _, anchor, _ in accesses:
        if mode is not OFF and (anchor.source is not None or anchor.allocation.exports):
            foreign.update(dict.fromkeys(_foreign_lanes(anchor)))
    foreign.pop(lane, None)
    if mode is STRICT:
        for view, _, write in accesses:
            _strict.check(lane, view, write, foreign)

    for view, anchor, write in accesses:
        allocation = anchor.allocation
        for timeline, position in _conflicts(view, allocation, write).items():
            # Order that a message brought is the peer's doing, and has no explicit form.
            if timeline is not lane and (mode is not OFF or type(timeline) is not Lane):
                lane.follow(timeline, position)
        if allocation.birth is not None:
            lane.follow_unseen(*allocation.birth)
    for other in foreign:
        lane.follow(other, other.advance())
    _spread_suspects(lane, accesses)
    for _, anchor, _ in accesses:
        if (history := anchor.allocation.history) is not None and history.is_crowded:
            for other in list(lane.device._lanes.values()):
                other.is_done(other.position)
            lane.is_done(lane.position)

    # Noted before it is queued: after Ctrl-C in between, the records err on the safe side.
    position = lane.advance()
    noted = _strict.stamp(lane, position) if mode is STRICT else position
    for view, anchor, write in accesses:
        _note(view, anchor, lane, noted, write, is_ordered=mode is not OFF)
    _issue(lane, work)
    if holds:
        _holds.count(lane, operations)
    for other in foreign:
        other.follow(lane, position)
    return position


def _note(
    view: View, anchor: Anchor, lane: Lane, position: int, write: bool, is_ordered: bool
) -> None:
    allocation, source, use = anchor.allocation, anchor.source, None
    if is_ordered:
        use = allocation.open_history().record(*view._span(), lane, position, write)
    else:
        allocation.open_history().note(*view._span(), lane, position, write)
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
            allocation.forget_settled()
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
    _note_at(allocation, span, lane, _strict.Excused(lane.advance()), write)


def declare(view: View, lane: Lane) -> None:
    """Like `note_unseen`, for the program's own work, which strict ordering holds it to."""
    position = lane.advance()
    noted = _strict.stamp(lane, position) if _modes.ordering_now() is STRICT else position
    _note_at(view._allocation(), view._span(), lane, noted, not view._readonly)


def _note_at(
    allocation: Allocation, span: tuple[int, int], lane: Lane, position: int, write: bool
) -> None:
    if span[0] < span[1]:
        allocation.open_history().note(*span, lane, position, write)
        if isinstance(allocation, ForeignAllocation):
            lane.keep(allocation.owner, allocation.nbytes)


def hide_setup(view: View, lane: Lane) -> None:
    """Make our own work on a temporary, so far all on this lane, a wait of the allocator's."""
    with _runtime.lock:
        allocation = view._allocation()
        allocation.open_history().revoke_shortcuts()
        allocation.history, allocation.birth = History(), (lane, lane.position)


def is_done(view: View) -> bool:
    with _runtime.lock:
        return all(timeline.is_done(at) for timeline, at in unfinished(view, True).items())


def pending(view: View, write: bool) -> Pending:
    """What the host must wait for before it may read the view, or write it."""
    with _runtime.lock:
        anchor = view._open_anchor()
        allocation = anchor.allocation
        known = _conflicts(view, allocation, write)
        if view._layout.size and (anchor.source is not None or allocation.exports):
            known.update((lane, lane.advance()) for lane in _foreign_lanes(anchor))
        if allocation.birth is None or not view._layout.size:
            return Pending(known, allocation.suspects)
        lane, position = allocation.birth
        needs = known | {lane: max(position, known.get(lane, 0))}
        return Pending(needs, allocation.suspects, known)


def wait(view: View, write: bool, timeout: float | None = None) -> None:
    """Block until the host may read the view, or write it."""
    if timeout is not None or not _is_known_done(view, write):
        deadline = Deadline(timeout)
        pending(view, write).block(deadline)


def _is_known_done(view: View, write: bool) -> bool:
    """Whether a wait would have nothing to ask, check or release. It is then noted as made."""
    anchor = view._open_anchor()
    allocation = anchor.allocation
    with _runtime.lock:
        if anchor.source is not None or allocation.exports or allocation.suspects or setting():
            return False
        if _faults.watched or _faults.output or _runtime.discarded or _runtime.deferred:
            return False
        if allocation.birth is not None and allocation.birth[1] > allocation.birth[0].done:
            return False
        for timeline, position in _conflicts(view, allocation, write).items():
            if position > timeline.done:
                return False
            timeline.observe(position)
    return True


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
        _modes.refuse_in_capture("handing an array to another library")
        _prepare(lane, [view], 1)
        with _runtime.lock:
            if (birth := self._anchor.allocation.birth) is not None:
                lane.follow_unseen(*birth)
            if _modes.ordering_now() is not OFF and not lane.backend.is_capturing(lane.handle):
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
