"""Tries the choices that have no record yet: checked, then for their outputs, then for time."""

import contextlib
import threading
from collections.abc import Iterator

from nkcore._base import Deadline, DeviceError, LatchError
from nkcore._base.interrupts import checkpoint
from nkcore._device import Pool, Stream
from nkcore._memory.callers import warn_caller
from nkcore._runtime import blockers, libraries, loading, modes, process
from nkcore._runtime.work import Work
from nkcore._tools import stopwatch
from nkcore._tools.workspace import Outputs, Workspace
from nkcore._tuning import outputs
from nkcore._tuning.candidates import Candidate, Rejection, load_all, rejecting
from nkcore._tuning.progress import progress
from nkcore._tuning.records import Record, Records
from nkcore._tuning.result import spelled
from nkcore._tuning.space import Call
from nkcore._tuning.verdicts import Verdicts, skipping

_GROUPS_KEPT = 8  # Each holds a copy of the outputs.

_one_at_a_time = threading.RLock()


def settle(call: Call, candidates: list[Candidate], records: Records) -> dict[Candidate, Record]:
    """A record for each."""
    known = records.find(candidates, call.extents)
    _reject_skipping(known, records)  # An earlier tuning may have been cut short.
    for one in Verdicts(known).blind:
        del known[one]
    if not Verdicts(known).accepted:
        known = {}  # A failure may have come from the data, so it is never final.
    # A second pass is for those whose outputs were dropped before the largest group's appeared.
    for _ in range(2):
        if pending := [one for one in candidates if one not in known] + Verdicts(known).unsure:
            with _device_to_ourselves(call), Stream(call.stream) as stream:
                while not _Pass(call, stream, records, known).run(pending):
                    pass
    if len(known) > 1 and Verdicts(known).blind:
        warn_caller(
            f"kernel {call.space.kernel.__name__} changed none of its outputs as it was tuned, so "
            "a choice that skips work may have won; call .tune(...) with outputs that do not hold "
            "the result yet"
        )
    return known


def _reject_skipping(known: dict[Candidate, Record], records: Records) -> None:
    """For good, since the choice that showed it may run again on other data, or leave the space."""
    for one, count in skipping(known).items():
        known[one].failure = f"it leaves out {count:,} elements that other choices write"
        records.keep(one, known[one])


def tune_first(call: Call, obstacle: str) -> str:
    return (
        f"kernel {call.space.kernel.__name__} is not tuned for these arguments, and cannot be "
        f"{obstacle}; call .tune(...) with the same arguments first"
    )


@contextlib.contextmanager
def _device_to_ourselves(call: Call) -> Iterator[None]:
    context = call.stream.context
    with process.lock:
        streams = call.stream, *libraries.current_streams(context), *context.streams.values()
        if modes.capture_now() or any(s.is_capturing() for s in (context.default_stream, *streams)):
            raise ValueError(tune_first(call, "while a graph is being captured"))
    Deadline().block(lambda seconds: _one_at_a_time.acquire(timeout=seconds))
    try:
        if blockers.is_latch_held(context):
            raise LatchError(tune_first(call, "while a latch is held"))
        # Earlier work must not be timed, nor its failure be taken for a choice's.
        context.owner.synchronize()
        yield
    finally:
        _one_at_a_time.release()


class _Pass:
    """The best choice so far runs again, as the measure of the new ones' outputs and times."""

    def __init__(
        self, call: Call, stream: Stream, records: Records, known: dict[Candidate, Record]
    ) -> None:
        self._call, self._stream, self._records, self._known = call, stream, records, known
        verdicts = Verdicts(known)
        self._votes, self._anchor = verdicts.votes, next(iter(verdicts.leading), None)
        self._groups: dict[str, Outputs] = {}
        self._expected: Outputs | None = None
        self._runners: dict[Candidate, stopwatch.Runner] = {}

    def run(self, pending: list[Candidate]) -> bool:
        """False if that choice fails on these arguments, so that another must take its place."""
        call, anchor = self._call, self._anchor
        candidates = [anchor, *pending] if anchor else pending
        views = call.arguments.staging.views(call.stream)
        builds = [build for one in candidates for build in (one.plain, one.checked)]
        load_all(call, builds, views)
        written = set[int]().union(*(build.written() for build in builds))
        names = (name.removeprefix("argument ") for name in call.arguments.operands)
        if any(build.variant for build in builds):
            loading.load_builtins(call.stream.context)  # No choice is to blame if this fails.
        with Pool(self._stream.device) as pool:
            arrays = dict(zip(names, views, strict=True))
            self._workspace = workspace = Workspace(self._stream, pool, arrays, written)
            self._stream.synchronize()
            if (reference := call.space.reference) and written:
                given = reference, call, workspace.outputs, self._stream, pool
                self._expected = outputs.from_reference(*given)
            with progress(f"tuning {call.space.kernel.__name__}", len(candidates)) as step:
                for candidate in candidates:
                    checkpoint()
                    if not self._try(candidate) and candidate is anchor:
                        return False
                    step()
                _reject_skipping(self._known, self._records)
                self._race()
        return True

    def _try(self, candidate: Candidate) -> bool:
        record = Record(self._call.extents, candidate.sizes[0].hex())
        try:
            with rejecting(self._call.stream.context):
                work = self._check(candidate, record)
                self._runners[candidate] = stopwatch.first_look(self._workspace, work)
        except Rejection as rejection:
            record.failure = str(rejection)
        except DeviceError as error:
            error.add_note(f"The last choice that was tried is {spelled(candidate.choice)}.")
            raise
        if record.failure is None:
            record.seconds = self._seconds(candidate)
        self._known[candidate] = record
        self._records.keep(candidate, record)
        return record.failure is None

    def _check(self, candidate: Candidate, record: Record) -> Work:
        workspace = self._workspace
        work, checked = (
            candidate.work(build, self._stream, workspace.views)
            for build in (candidate.plain, candidate.checked)
        )
        workspace.run(checked)
        workspace.run(work)
        if self._expected is None:
            self._vote(candidate, record)
        elif how := self._difference(self._expected):
            raise Rejection(f"its outputs are not the reference's: {how}")
        compared = self._expected or workspace.outputs
        held = [name for name in compared if not self._difference({name: workspace.at_start[name]})]
        # A kernel with atomics may wait for a lock or a flag, which the marks would hold for good.
        if not candidate.plain.has_atomics:
            # A failure means only that it reads its outputs too, and that the marks do not suit it.
            with contextlib.suppress(Rejection), rejecting(self._call.stream.context):
                only_floats = candidate.plain.has_while
                record.gaps = outputs.count_gaps(workspace, checked, held, only_floats)
        record.is_blind = 0 < len(held) == len(compared) and not record.gaps
        if candidate is self._anchor:
            record.is_blind &= self._known[candidate].is_blind
        return work

    def _difference(self, expected: Outputs) -> str | None:
        rtol, atol = self._call.space.rtol, self._call.space.atol
        return outputs.difference(self._workspace.outputs, expected, rtol, atol, self._stream)

    def _vote(self, candidate: Candidate, record: Record) -> None:
        by_size = sorted(self._groups, key=lambda group: -self._votes[group])
        record.group = candidate.name[:16]  # the same in processes that tune side by side
        while record.group in self._votes:  # It has founded one before, perhaps on other outputs.
            record.group += "'"
        if candidate is self._anchor:
            was = self._known[candidate]
            record.group, record.differs = was.group, was.differs
        for group in by_size:
            if not (how := self._difference(self._groups[group])):
                record.group = group
                break
            record.differs[group] = how
        else:
            for group in by_size[_GROUPS_KEPT - 1 :]:
                del self._groups[group]
            self._groups[record.group] = self._workspace.copy_outputs()
        self._votes[record.group] += candidate is not self._anchor

    def _seconds(self, candidate: Candidate) -> float:
        """On the scale of the earlier records, which may be for other sizes or another clock."""
        seconds = self._runners[candidate].seconds
        if (anchor := self._anchor) is None:
            return seconds
        return self._known[anchor].seconds * (seconds / self._runners[anchor].seconds)

    def _race(self) -> None:
        accepted = [one for one in Verdicts(self._known).accepted if one in self._runners]
        stopwatch.race(self._workspace, [self._runners[one] for one in accepted])
        for candidate in accepted:
            self._known[candidate].seconds = self._seconds(candidate)
            self._records.keep(candidate, self._known[candidate])
