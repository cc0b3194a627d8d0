"""The host's waits for a view."""

from collections.abc import Iterable

from numpy.lib.array_utils import byte_bounds

from nkcore._base import Deadline, HostArray, LatchError
from nkcore._memory.allocation import exported
from nkcore._memory.view import View
from nkcore._ordering.submit import conflicts, foreign_streams, unfinished
from nkcore._runtime import blockers, faults, process
from nkcore._runtime.context import opened
from nkcore._runtime.modes import setting
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Positions
from nkcore._runtime.waits import Wait


def is_done(view: View) -> bool:
    with process.lock:
        return all(timeline.is_done(at) for timeline, at in unfinished(view, True).items())


def wait_of(view: View, write: bool) -> Wait:
    """What the host must wait for before it may read the view, or write it."""
    with process.lock:
        ref = view.open_ref()
        allocation = ref.allocation
        known = conflicts(view, allocation, write)
        if view.layout.size and (ref.source is not None or allocation.exports):
            known.update((stream, stream.advance()) for stream in foreign_streams(ref))
        if allocation.ready_after is None or not view.layout.size:
            return Wait(known, allocation.peer_work)
        stream, position = allocation.ready_after
        needs = known | {stream: max(position, known.get(stream, 0))}
        return Wait(needs, allocation.peer_work, known)


def synchronize(view: View, write: bool, timeout: float | None = None) -> None:
    """Block until the host may read the view, or write it."""
    if timeout is not None or not _is_known_done(view, write):
        deadline = Deadline(timeout)
        wait_of(view, write).block(deadline)


def _is_known_done(view: View, write: bool) -> bool:
    """Whether a wait would have nothing to ask, check or release. It is then noted as made."""
    ref = view.open_ref()
    allocation = ref.allocation
    with process.lock:
        if ref.source is not None or allocation.exports or allocation.peer_work or setting():
            return False
        if faults.watched or faults.output or process.discarded or process.deferred:
            return False
        if (ready := allocation.ready_after) is not None and ready[1] > ready[0].done:
            return False
        for timeline, position in conflicts(view, allocation, write).items():
            if position > timeline.done:
                return False
            timeline.observe(position)
    return True


def wait_for_aliases(array: HostArray, write: bool) -> None:
    """A host array may be memory that queued work uses under another name."""
    cpu = opened.get("cpu:0")
    if array.base is None and (cpu is None or not cpu.foreign_history.timelines()):
        return
    low, high = byte_bounds(array)
    with process.lock:
        if not array.size:
            return
        needs: Positions = {}
        if ours := exported.covering(low, high):
            needs = ours.unfinished(low, high, write)
        for context in () if ours else opened.values():
            needs |= context.foreign_history.conflicts(low, high, write)
        if not needs:
            return
        if _is_behind_latch([timeline.dependencies_at(at) for timeline, at in needs.items()]):
            raise LatchError(
                "work behind the latch that is held uses this host array's memory, so the call "
                "would block; release the latch first, or pass the nkcore array itself"
            )
    Wait(needs, ours.peer_work if ours else ()).block(Deadline())


def note_write(array: HostArray) -> None:
    """Tell autograd, if the host array is memory of ours that PyTorch has too."""
    if array.base is not None and array.size:
        span = byte_bounds(array)
        with process.lock:
            if ours := exported.covering(*span):
                ours.count_write(span)


def _is_behind_latch(points: list[Positions]) -> bool:
    return any(blocker.is_latch and blocker.is_active() for blocker in blockers.ahead_of(points))


def refuse_behind_latch(stream: StreamState, reads: Iterable[View], writes: Iterable[View]) -> None:
    """For calls that must copy a result back before they return."""
    if not blockers.listed:
        return
    with process.lock:
        needs = [unfinished(v, False) for v in reads] + [unfinished(v, True) for v in writes]
        points = [timeline.dependencies_at(at) for one in needs for timeline, at in one.items()]
        if _is_behind_latch([stream.dependencies, *points]):
            raise LatchError(
                "this call writes a host array, so it would block behind the latch that is held; "
                "release the latch first, or write to a pinned nkcore array"
            )
