"""Queues work on a stream, in order with every other use of the memory that it touches."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from nkcore._base import Deadline
from nkcore._memory.allocation import (
    Allocation,
    AllocationRef,
    ForeignAllocation,
    Span,
    VersionCounter,
)
from nkcore._memory.view import View
from nkcore._ordering import foreign_graphs, strict
from nkcore._runtime import blockers, libraries, loading, modes, observers, process
from nkcore._runtime.blockers import Blocker
from nkcore._runtime.history import NO_ACCESS, History, LastAccess
from nkcore._runtime.modes import AUTO, OFF, STRICT, setting, slow_path
from nkcore._runtime.stream_state import ForeignAccess, StreamState
from nkcore._runtime.timeline import Positions
from nkcore._runtime.work import NO_WORK, Work

_FOREIGN_ACCESSES_KEPT = 4096

_Access = tuple[View, AllocationRef, bool]  # and whether it writes


def try_repeat(
    stream: StreamState,
    reads: Sequence[Any],
    writes: Sequence[Any],
    mode: str | None = None,
    library_streams: Collection[StreamState] = (),
) -> int:
    """The rule for a repeated access: if each is the same as the stream's last, it needs no wait.

    It is then given the stream's next position, which is returned, and the caller queues the work
    before it lets go of the lock. Zero means that nothing was done, and `enqueue` must decide.
    Each access is a `View` or a `ForeignAccess`. Only `enqueue` serves every `mode`, and gives it.
    """
    if blockers.listed if mode else slow_path or setting():
        return 0
    if stream.captured_handle is not None and stream.captured_handle():
        return 0
    if stream.position >= stream.full_at and not stream.find_room():
        return 0
    for view in reads:
        if view.last.may_read is not stream:
            return 0
    for view in writes:
        last = view.last
        if last.may_write is not stream and not (last is NO_ACCESS and _take_fresh(stream, view)):
            return 0
    if library_streams:
        if any(other.captured_handle and other.captured_handle() for other in library_streams):
            return 0
        for other in library_streams:
            stream.wait_for(other, other.advance())
    position = stream.position = stream.position + 1
    if mode is STRICT:
        position = strict.stamp(stream, position)
    for view in reads:
        view.last.read = position
    for view in writes:
        (last := view.last).wrote = position
        if last.on_write is not None:
            last.on_write()
    return position


def _take_fresh(stream: StreamState, view: View) -> bool:
    """Give the stream memory that nothing has used yet, if its last user needs no wait there."""
    ref, layout = view.ref, view.layout
    if ref is None or ref.source is not None or not layout.size:
        return False
    allocation = ref.allocation
    if allocation.history is not None or allocation.context is not stream.context:
        return False
    if (ready := allocation.ready_after) is not None and ready[0] is not stream:
        return False
    if allocation.peer_work or stream.backend.failure is not None:
        return False
    view.last = last = LastAccess()
    allocation.history = History(view.ptr + layout.low, view.ptr + layout.high, {stream: last})
    last.may_read = last.may_write = stream
    if view.ref is None:  # Another thread has just closed it.
        view.last = NO_ACCESS
    return view.last is last


def enqueue(stream: StreamState, reads: Sequence[View], writes: Sequence[View], work: Work) -> int:
    """Returns the work's position. Empty views are checked, and otherwise left out."""
    mode = AUTO
    if slow_path or setting():
        process.check_not_forked()
        mode = modes.ordering_now()
        if capture := modes.capture_now():
            capture.add(stream, reads, writes, work)
            return 0
        if observers.active and work is not NO_WORK:
            work = observers.wrap(stream, work)
    with process.lock:
        if position := try_repeat(stream, reads, writes, mode):
            stream.full_at -= work.operations - 1
            work.issue(stream)
            return position
    views = *reads, *writes
    if captured := foreign_graphs.stream_to_join(stream, views):
        foreign_graphs.join(captured, reads, writes, work)
        return stream.position
    prepare(stream, views, work.operations)
    with process.lock:
        position = _enqueue_in_order(stream, reads, writes, work, mode)
    if stream.backend.is_host and mode is not OFF and any(map(_is_under_tensor, views)):
        _finish_for_torch(stream, position)
    if stream.keeps_much:
        stream.release_kept(may_wait=not blockers.listed)
    elif process.discarded and not blockers.listed:
        process.finish_outside_lock()
    return position


def _is_under_tensor(view: View) -> bool:
    if (ref := view.ref) is None or (ref.source is None and not ref.allocation.tensors):
        return False
    with process.lock:
        is_given = bool(ref.allocation.counters_over(*view.span()))
    return is_given or (ref.source is not None and ref.source.is_tensor)


def _finish_for_torch(stream: StreamState, position: int) -> None:
    """On the CPU device PyTorch has no stream that could wait, so the call does."""
    with process.lock:
        is_held = blockers.listed and blockers.is_blocked(stream, position)
    if not is_held:
        stream.synchronize(position, Deadline())


def claim(stream: StreamState, reads: Sequence[View], writes: Sequence[View]) -> None:
    """For a call of several steps, which strict ordering must refuse before the first."""
    if modes.ordering_now() is STRICT:
        enqueue(stream, reads, writes, NO_WORK)


def prepare(stream: StreamState, views: Iterable[View], operations: int) -> None:
    """The steps that can block, taken before the lock is."""
    for view in views:
        if view.allocation().peer_work:
            loading.load_builtins(stream.context)
    if blockers.listed:
        blockers.admit(stream, operations)
    if stream.position >= stream.full_at and not blockers.is_blocked(stream, stream.position):
        stream.wait_for_room()


def _enqueue_in_order(
    stream: StreamState, reads: Sequence[View], writes: Sequence[View], work: Work, mode: str
) -> int:
    accesses = [
        (view, ref, write)
        for write, views in ((False, reads), (True, writes))
        for view in views
        if (ref := view.open_ref()) and view.layout.size
    ]
    stream.context.check()
    stream.thread = threading.get_ident()
    process.drain()
    foreign: dict[StreamState, None] = {}
    for _, ref, _ in accesses:
        if mode is not OFF and (ref.source is not None or ref.allocation.exports):
            foreign.update(dict.fromkeys(foreign_streams(ref)))
    foreign.pop(stream, None)
    if mode is STRICT:
        for view, _, write in accesses:
            strict.check(stream, view, write, foreign)
    for view, ref, write in accesses:
        for timeline, position in conflicts(view, ref.allocation, write).items():
            # Order that a message brought is the peer's doing, and has no explicit form.
            if timeline is not stream and (mode is not OFF or type(timeline) is not StreamState):
                stream.wait_for(timeline, position)
        if ref.allocation.ready_after is not None:  # The block's last user may still be running.
            stream.wait_internally(*ref.allocation.ready_after)
    for other in foreign:
        stream.wait_for(other, other.advance())
    _spread_peer_work(stream, accesses)
    for _, ref, _ in accesses:
        if (history := ref.allocation.history) is not None and history.is_crowded:
            for other in (*stream.context.streams.values(), stream):
                other.is_done(other.position)

    # Noted before it is queued: after Ctrl-C in between, the records err on the safe side.
    position = stream.advance()
    noted = strict.stamp(stream, position) if mode is STRICT else position
    for access in accesses:
        _note(access, stream, noted, is_ordered=mode is not OFF)
    stream.full_at -= work.operations - 1
    work.issue(stream)
    if blockers.listed:
        blockers.count(stream, work.operations)
    for other in foreign:
        other.wait_for(stream, position)
    return position


def _note(access: _Access, stream: StreamState, position: int, is_ordered: bool) -> None:
    view, ref, write = access
    allocation, source, history = ref.allocation, ref.source, ref.allocation.open_history()
    last = (history.record if is_ordered else history.note)(*view.span(), stream, position, write)
    if source is not None:
        kept = stream.keep(source.owner, view.layout.nbytes, source.key)
    if write and (source is not None or allocation.tensors):
        view.note_write()
    exports = allocation.exports
    if last is None or allocation.peer_work or allocation.in_graphs:
        return
    if (exports and exports.keys() != {stream}) or (allocation.tensors and stream.backend.is_host):
        return
    # Nothing but the history stands in the way of repeating this access.
    last.may_read = stream
    if write:
        last.may_write = stream
        counters = allocation.counters_over(*view.span()) if allocation.tensors else []
        last.on_write = functools.partial(_call_all, counters) if counters else None
    if source is None:
        view.last = last
        if view.ref is None:  # Another thread has just closed it.
            view.last = NO_ACCESS
    else:
        known = stream.foreign_accesses
        if len(known) >= _FOREIGN_ACCESSES_KEPT:
            known.clear()
        known[view.ptr, view.layout.low, view.layout.high] = ForeignAccess(last, kept)


def _call_all(counters: list[VersionCounter]) -> None:
    for counter in counters:
        counter()


def foreign_streams(ref: AllocationRef) -> list[StreamState]:
    """The streams on which other libraries may be using the memory, unseen."""
    streams = list(ref.allocation.exports or ())
    if ref.source is not None and (stream := ref.source.stream()) is not None:
        streams.append(stream)
    if ref.allocation.in_graphs:
        streams += libraries.current_streams(ref.allocation.context)
    return [stream for stream in streams if not stream.is_retired]


def conflicts(view: View, allocation: Allocation, write: bool) -> Positions:
    """The program's own accesses that this one must come after, finished or not."""
    if allocation.history is None or not view.layout.size:
        return {}
    return allocation.history.conflicts(*view.span(), write, finished=True)


def unfinished(view: View, write: bool) -> Positions:
    """All that an access to the view must still wait for. The caller holds the lock."""
    ref = view.open_ref()
    if not view.layout.size:
        return {}
    needs = ref.allocation.unfinished(*view.span(), write)
    return needs | {stream: stream.advance() for stream in foreign_streams(ref)}


def _spread_peer_work(stream: StreamState, accesses: list[_Access]) -> None:
    """Whatever is written depends on all the peers' work that the inputs depend on."""
    found: set[Blocker] = set()
    if blockers.listed:
        found.update(one for one in blockers.ahead_of([stream.dependencies]) if one.taints_stream)
    for _, ref, _ in accesses:
        if (allocation := ref.allocation).peer_work:
            allocation.forget_settled()
            found |= allocation.peer_work
    for _, ref, write in accesses if found else ():
        if write:
            ref.allocation.add_peer_work(found)


def note_unseen(allocation: Allocation, span: Span, stream: StreamState, write: bool) -> None:
    """Count whatever is on the stream so far as an access. The caller holds the lock."""
    _note_at(allocation, span, stream, strict.Excused(stream.advance()), write)


def declare(view: View, stream: StreamState) -> None:
    """Like `note_unseen`, for the program's own work, which strict ordering holds it to."""
    position = stream.advance()
    noted = strict.stamp(stream, position) if modes.ordering_now() is STRICT else position
    _note_at(view.allocation(), view.span(), stream, noted, not view.readonly)


def _note_at(
    allocation: Allocation, span: Span, stream: StreamState, position: int, write: bool
) -> None:
    if span[0] < span[1]:
        allocation.open_history().note(*span, stream, position, write)
        if isinstance(allocation, ForeignAllocation):
            stream.keep(allocation.owner, allocation.nbytes)


def hide_setup(view: View, stream: StreamState) -> None:
    """Make our own work on a temporary, so far all on this stream, a wait of the allocator's."""
    with process.lock:
        allocation = view.allocation()
        allocation.open_history().revoke_repeats()
        allocation.history, allocation.ready_after = History(), (stream, stream.position)
