"""Work that goes into a graph which another library is capturing, and runs only at its replays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nkcore._base import Deadline, LatchError, native
from nkcore._memory.allocation import Allocation, AllocationRef
from nkcore._memory.view import View
from nkcore._runtime import blockers, hooks, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Work


@dataclass
class _Loans:
    """What one graph needs for as long as it can be replayed."""

    refs: dict[Allocation, AllocationRef] = field(default_factory=dict)
    work: list[Work] = field(default_factory=list)  # A dropped kernel would be unloaded.


_graphs: dict[Callable[[], bool], _Loans] = {}  # By what tells that the graph is gone.


def stream_to_join(stream: StreamState, views: Sequence[View]) -> StreamState | None:
    """The captured stream, if work for `stream` belongs in a graph.

    While this thread's library captures, all work does, except on a stream and on arrays that are
    nkcore's alone.
    """
    context = stream.context
    if stream is not context.default_stream and stream.is_capturing():
        return stream
    ask = context.default_stream.captured_handle
    if ask is None or not (handle := ask()):
        return None
    captured = context.stream_for(handle)
    refs = [view.open_ref() for view in views]
    is_known = any(ref.source is not None or ref.allocation.exports for ref in refs)
    is_joined = (is_known or stream is context.default_stream) and captured.is_capturing()
    return captured if is_joined else None


def join(stream: StreamState, reads: Sequence[View], writes: Sequence[View], work: Work) -> None:
    """The caller does not hold the lock."""
    used = [view.allocation() for view in (*reads, *writes)]
    if any(allocation.is_internal for allocation in used):
        raise ValueError(
            "a comparison cannot join another library's graph, and nor can a copy to or from "
            "ordinary host memory; do it before or after the capture"
        )
    lend(stream, used, work)
    with process.lock:
        work.issue(stream)
    for view in writes:
        view.note_write()


def lend(stream: StreamState, used: Sequence[Allocation], work: Work | None) -> None:
    """Keep our own memory for the graph. A replay cannot wait, so the host waits for it now."""
    with process.lock:
        loans = _graphs.setdefault(stream.backend.graph_lifetime(stream.handle), _Loans())
        new = {one for one in used if one not in loans.refs and one.nbytes and not one.is_foreign}
        needs = [need for allocation in new for need in allocation.last_accesses().items()]
        ahead = blockers.ahead_of([timeline.dependencies_at(at) for timeline, at in needs])
        if any(blocker.is_latch and blocker.is_active() for blocker in ahead):
            raise LatchError(
                "work behind the latch that is held uses this array, and a replay of the graph "
                "could overtake it; release the latch before the capture"
            )
        loans.work += [work] if work else []
        for allocation in new:
            loans.refs[allocation] = AllocationRef.another(allocation)
            _count(allocation, 1)
    for timeline, position in needs:
        is_captured = isinstance(timeline, StreamState) and timeline.is_capturing()
        if not (is_captured or timeline is stream.context.everything):
            timeline.synchronize(position, Deadline())


def _count(allocation: Allocation, change: int) -> None:
    allocation.in_graphs += change
    allocation.count_export(allocation.context.default_stream, change)
    allocation.disown()


@hooks.TAKE_BACK.add
def _take_back() -> None:
    for is_gone in [is_gone for is_gone in _graphs if is_gone()]:
        for allocation in _graphs.pop(is_gone).refs:
            _count(allocation, -1)


native.leak(_graphs)
