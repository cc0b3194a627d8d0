"""Queues work on views: all that must happen before and after the ordering rule is applied."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nkcore._base import Deadline
from nkcore._memory.allocation import Allocation, AllocationRef, Span
from nkcore._memory.view import View
from nkcore._ordering import foreign_graphs, rule, strict
from nkcore._ordering.rule import Access, unseen_users
from nkcore._runtime import blockers, loading, modes, observers, process
from nkcore._runtime.blockers import Blocker
from nkcore._runtime.history import History
from nkcore._runtime.modes import AUTO, OFF, STRICT, setting, slow_path
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Positions
from nkcore._runtime.work import NO_WORK, Work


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
    found: list[Access] = []
    is_ours, write = True, False
    for views in reads, writes:
        for view in views:
            if (ref := view.ref) is None or ref.source is not None:
                ref, is_ours = view.open_ref(), False
            ptr, layout = view.ptr, view.layout
            if layout.size:
                found.append((ref.allocation, (ptr + layout.low, ptr + layout.high), write))
        write = True
    accesses = tuple(found)
    if is_ours and (position := rule.queue(stream, accesses, work.issue, stream)):
        stream.full_at -= work.operations - 1
        return position

    views = *reads, *writes
    if captured := foreign_graphs.stream_to_join(stream, views):
        foreign_graphs.join(captured, reads, writes, work)
        return stream.position
    prepare(stream, views, work.operations)
    with process.lock:
        position = _queue_with_care(stream, accesses, reads, writes, work, mode)
    if stream.backend.is_host and mode is not OFF and any(map(_is_under_tensor, views)):
        _finish_for_torch(stream, position)
    stream.release_kept(is_held=bool(blockers.listed))
    return position


def _queue_with_care(
    stream: StreamState,
    accesses: tuple[Access, ...],
    reads: Sequence[View],
    writes: Sequence[View],
    work: Work,
    mode: str,
) -> int:
    stream.context.check()
    process.drain()
    used = [
        (view, view.open_ref(), write)
        for write, views in ((False, reads), (True, writes))
        for view in views
        if view.layout.size
    ]
    others: list[StreamState] = []
    for _, ref, _ in () if mode is OFF else used:
        if ref.source is not None or ref.allocation.exports:
            others += foreign_streams(ref)
    for view, _, write in used if mode is STRICT else ():
        strict.check(stream, view, write, others)
    others = [other for other in others if other is not stream]
    try:
        position = rule.queue(stream, accesses, work.issue, stream, others, mode)
    finally:  # Part of a batch may be queued although it raised.
        for view, ref, write in used:
            if (source := ref.source) is not None:
                if mode is OFF or not source.is_safe_to_drop(ref.allocation):
                    stream.keep(source.owner, view.layout.nbytes, source.key)
                if write:
                    source.note_write()
    stream.full_at -= work.operations - 1
    _spread_peer_work(stream, accesses)
    if blockers.listed:
        blockers.count(stream, work.operations)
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


def foreign_streams(ref: AllocationRef) -> list[StreamState]:
    """The streams on which other libraries may be using the memory, unseen."""
    streams = unseen_users(ref.allocation)
    if ref.source is not None and (stream := ref.source.stream()) and not stream.is_retired:
        streams.append(stream)
    return streams


def conflicts(view: View, allocation: Allocation, write: bool) -> Positions:
    """The program's own accesses that this one must come after, finished or not."""
    needs: Positions = {}
    if view.layout.size:
        allocation.history.gather(view.span(), write, None, needs)
    return needs


def unfinished(view: View, write: bool) -> Positions:
    """All that an access to the view must still wait for. The caller holds the lock."""
    ref = view.open_ref()
    if not view.layout.size:
        return {}
    needs = ref.allocation.unfinished(*view.span(), write)
    if ref.source is not None or ref.allocation.exports:
        needs |= {stream: stream.advance() for stream in foreign_streams(ref)}
    return needs


def _spread_peer_work(stream: StreamState, accesses: tuple[Access, ...]) -> None:
    """Whatever is written depends on all the peers' work that the inputs depend on."""
    found: set[Blocker] = set()
    if blockers.listed:
        found.update(one for one in blockers.ahead_of([stream.dependencies]) if one.taints_stream)
    for allocation, _, _ in accesses:
        if allocation.peer_work:
            allocation.forget_settled()
            found |= allocation.peer_work
    for allocation, _, write in accesses if found else ():
        if write:
            allocation.add_peer_work(found)


def note_unseen(allocation: Allocation, span: Span, stream: StreamState, write: bool) -> None:
    """Count whatever is on the stream so far as an access. The caller holds the lock."""
    if span[0] < span[1]:
        allocation.open_history().note(*span, stream, strict.Excused(stream.advance()), write)


def declare(view: View, stream: StreamState) -> None:
    """Like `note_unseen`, for the program's own work, which strict ordering holds it to."""
    ref, position = view.open_ref(), stream.advance()
    noted = strict.stamp(stream, position) if modes.ordering_now() is STRICT else position
    if view.layout.size:
        ref.allocation.open_history().note(*view.span(), stream, noted, not view.readonly)
        if ref.source is not None:
            stream.keep(ref.source.owner, view.layout.nbytes)


def hide_setup(view: View, stream: StreamState) -> None:
    """Make our own work on a temporary, so far all on this stream, a wait of the allocator's."""
    with process.lock:
        allocation = view.allocation()
        allocation.history, allocation.ready_after = History(), (stream, stream.position)
