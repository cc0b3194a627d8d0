"""The ordering rule: work waits for the accesses on other timelines that conflict with its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from nkcore._base import native
from nkcore._memory.allocation import UNUSED, Allocation, Span
from nkcore._ordering import strict
from nkcore._runtime import libraries, process
from nkcore._runtime.history import SHORT, History
from nkcore._runtime.modes import OFF, STRICT, is_only_strict, setting, slow_path
from nkcore._runtime.process import lock
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Positions, Timeline

Access = tuple[Allocation, Span, bool]  # and whether it writes

_POLL_EVERY = 251


def _queue(
    stream: StreamState,
    accesses: tuple[Access, ...],
    issue: Callable[[Any], int | None],
    argument: object,
    others: Collection[StreamState] = (),
    mode: str | None = None,
) -> int:
    """Wait, note the accesses and call `issue(argument)`. Returns the work's position.

    `others` are streams on which other libraries may be using the memory, and are ordered both
    ways. Without a `mode` this serves the usual case alone: zero then means that nothing was done,
    and `submit.enqueue` must prepare the way.
    """
    is_strict = mode is STRICT
    if mode is None and (
        ((slow_path or setting()) and not (is_strict := is_only_strict()))
        or (stream.captured_handle and stream.captured_handle())
    ):
        return 0
    with lock:
        if stream.position >= stream.full_at and mode is None and not stream.find_room():
            return 0
        is_contested = others
        for allocation, _, _ in accesses:
            if (history := allocation.history).owner is not stream and not (
                history is UNUSED and take_unused(allocation, stream)
            ):
                is_contested = True  # type: ignore[assignment]
        if is_contested:
            if is_strict and mode is None:  # `enqueue` must look for a missing wait.
                return 0
            if (found := _wait(stream, accesses, others, mode)) is None:
                return 0
            others = found
        position = noted = stream.position = stream.position + 1
        if is_strict:
            noted = strict.stamp(stream, position)
        crowded = None
        for allocation, span, write in accesses:
            history = allocation.history
            log = history.logs[write]
            log[span] = noted
            if len(log) > history.limit:
                crowded = history
            if write and allocation.tensors:
                allocation.count_write(span)
        if status := issue(argument):
            stream.backend.launch_failed(status)
        if others:
            for other in others:
                other.wait_for(stream, position)
        if crowded is not None:
            _tidy(crowded)
    return position


def _launch_failed(stream: StreamState, status: int) -> None:
    stream.backend.launch_failed(status)


def _load(*arguments: Any) -> int:
    """Python's own loops would be a fifth of a launch, so rule.ll takes the plainest calls."""
    global queue
    slots = {
        StreamState: ("position", "full_at", "captured_handle"),
        Allocation: ("history", "tensors"),
        History: ("owner", "logs", "limit"),
    }
    offsets = {name: native.slot_offset(kind, name) for kind in slots for name in slots[kind]}
    symbols = native.load_with_objects(Path(__file__).with_name("rule.ll"), short=SHORT, **offsets)
    state = _queue, _launch_failed, slow_path, setting, lock.acquire, lock.release, take_unused
    queue = native.builtin(symbols["nk_queue"], (*state, "position"), variadic=True)
    return int(queue(*arguments))


queue: Callable[..., int] = _load  # As `_queue`. Call it as `rule.queue`, since it is replaced.


def take_unused(allocation: Allocation, stream: StreamState) -> bool:
    """Give the stream memory that nothing has used yet, if its last user needs no wait there."""
    if allocation.history is not UNUSED or allocation.context is not stream.context:
        return False
    if (ready := allocation.ready_after) is not None and ready[0] is not stream:
        return False
    if stream.backend.failure is not None or not allocation.refs:
        return False
    allocation.history = History(stream)
    return True


def _wait(
    stream: StreamState,
    accesses: Sequence[Access],
    library_streams: Collection[StreamState],
    mode: str | None,
) -> Collection[StreamState] | None:
    """Returns the streams that must wait for the work in turn. Every history is then turned."""
    context = stream.context
    if stream.backend.failure is not None:
        context.check()
    if process.dropped:
        process.drain()
    others, contested = [*library_streams], []
    waits: Positions = {}
    for allocation, span, write in accesses:
        if (history := allocation.history).owner is stream:
            continue
        is_odd = allocation.context is not context or not allocation.refs or allocation.peer_work
        if mode is None and (is_odd or (allocation.tensors and stream.backend.is_host)):
            return None
        if allocation.exports and mode is not OFF:
            others += unseen_users(allocation)
        needs = history.conflicts(span[0], span[1], write, True, stream)
        contested.append((allocation, span, write, needs, history.is_taking_turns(stream)))
        for timeline in needs:
            if needs[timeline] > waits.get(timeline, 0):
                waits[timeline] = needs[timeline]
    if others:
        others = [one for one in dict.fromkeys(others) if one is not stream]
        if mode is None and any(one.captured_handle and one.captured_handle() for one in others):
            return None
    stream.thread = threading.get_ident()
    for timeline in waits:
        # Order that a message brought is the peer's doing, and has no explicit form.
        if mode is not OFF or type(timeline) is not StreamState:
            stream.wait_for(timeline, waits[timeline])
    for other in others:
        stream.wait_for(other, other.advance())
    for allocation, _, _, _, _ in contested:
        if ready := allocation.ready_after:  # The block's last user may still be running.
            stream.wait_internally(*ready)
            if ready[1] <= ready[0].done:
                allocation.ready_after = None
    stream.contested += 1
    for allocation, span, write, needs, is_taking_turns in contested:
        if (history := allocation.history) is UNUSED:
            history = allocation.open_history()
        if not stream.contested % _POLL_EVERY:  # What has long finished must not slow it for good.
            _tidy(history)
        if mode is OFF:
            history.turn_to(stream)
            continue
        history.follow(span, stream, write, needs)
        if not is_taking_turns and _may_own(stream, allocation) and history.can_own(stream, needs):
            history.owner = stream
    return others


def _may_own(stream: StreamState, allocation: Allocation) -> bool:
    """Whether the history alone decides. Whatever changes that also takes the owner away."""
    if (
        allocation.in_graphs
        or allocation.peer_work
        or (allocation.tensors and stream.backend.is_host)
    ):
        return False
    return not allocation.exports or allocation.exports.keys() == {stream}


def _tidy(history: History[Timeline]) -> None:
    for timeline in history.timelines():
        if isinstance(timeline, StreamState) and timeline.backend.failure is None:
            timeline.is_done(history.latest(timeline))
    history.tidy()


def unseen_users(allocation: Allocation) -> list[StreamState]:
    """The streams on which the libraries that were given the memory may be using it."""
    streams = [stream for stream in allocation.exports or () if not stream.is_retired]
    if allocation.in_graphs:
        streams += libraries.current_streams(allocation.context)
    return streams
