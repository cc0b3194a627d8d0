"""The ordering rule: work waits for the accesses on other timelines that conflict with its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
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


@native.loader
def load() -> Callable[..., int]:
    slots = {
        StreamState: ("position", "full_at", "captured_handle"),
        Allocation: ("history", "tensors"),
        History: ("owner", "logs", "limit"),
    }
    named = {
        "slow_path": slow_path,
        "setting": setting,
        "is_only_strict": is_only_strict,
        "acquire": lock.acquire,
        "release": lock.release,
        "find_room": StreamState.find_room,
        "unused": UNUSED,
        "take_unused": take_unused,
        "wait": _wait,
        "no_others": (),
        "strict": STRICT,
        "stamp": strict.stamp,
        "count_write": Allocation.count_write,
        "finish": _finish,
    }
    path, offsets = Path(__file__).with_name("rule.ll"), native.slot_offsets(slots)
    symbols = native.load_with_objects(path, named=named, short=SHORT, **offsets)
    return native.builtin(symbols["nk_queue"], variadic=True)


def _load_and_queue(*arguments: Any) -> int:
    """`queue(stream, accesses, issue, argument, others=(), mode=None)` gives the work's position.

    Under the lock it calls `_wait`, unless the stream owns every history. Then it notes the
    accesses, which are a tuple, and calls `issue(argument)`. The steps are in rule.ll.

    `others` are streams on which other libraries may be using the memory, and are ordered both
    ways. Without a `mode` it serves the usual case alone: zero then means that nothing was done,
    and `submit.enqueue` must prepare the way.
    """
    global queue
    return (queue := load())(*arguments)


queue: Callable[..., int] = _load_and_queue  # Call it as `rule.queue`, since it is replaced.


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
    stream: StreamState, accesses: Sequence[Access], others: Sequence[StreamState], mode: str | None
) -> Sequence[StreamState] | None:
    """Returns the streams that must wait for the work in turn. Every history is then turned."""
    context = stream.context
    if stream.backend.failure is not None:
        context.check()
    if process.dropped:
        process.drain()
    contested: list[Access] = []
    waits: Positions = {}
    for access in accesses:
        allocation, span, write = access
        if allocation.history.owner is not stream:
            if mode is None and (
                allocation.context is not context
                or not allocation.refs
                or allocation.peer_work
                or (allocation.tensors and stream.backend.is_host)
            ):
                return None
            if allocation.exports and mode is not OFF:
                others = [*others, *unseen_users(allocation)]
            allocation.history.gather(span, write, stream, waits)
            contested.append(access)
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
    for allocation, _, _ in contested:
        if ready := allocation.ready_after:  # The block's last user may still be running.
            stream.wait_internally(*ready)
            if ready[1] <= ready[0].done:
                allocation.ready_after = None
    stream.contested += 1
    turned = None
    for allocation, span, write in contested:
        if (history := allocation.history) is UNUSED:
            history = allocation.open_history()
        if not stream.contested % _POLL_EVERY:  # What has long finished must not slow it for good.
            _tidy(history)
        if mode is OFF:
            history.turn_to(stream)
        elif history.follow(span, stream, write, waits) or history is turned:
            turned = history
        elif _may_own(stream, allocation) and history.can_own(stream, waits):
            history.owner = stream
    return others


def _finish(
    stream: StreamState, accesses: Sequence[Access], others: Sequence[StreamState], status: Any
) -> None:
    """For work that failed, that other streams must wait for, or that has crowded a history."""
    if status:
        stream.backend.launch_failed(status)
    for other in others:
        other.wait_for(stream, stream.position)
    for allocation, _, write in accesses:
        if len((history := allocation.history).logs[write]) > history.limit:
            _tidy(history)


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
