"""Times launches one at a time, each on restored copies, and gives close rivals more samples."""

import statistics
from collections.abc import Collection, Iterator, Sequence

from nkcore._base.interrupts import checkpoint
from nkcore._ops.latch import Latch
from nkcore._runtime.blockers import QUEUE_LIMIT
from nkcore._runtime.work import Work
from nkcore._tools.workspace import Workspace

_FIRST_SAMPLES = 3
# In each round, those within this factor of the best get this many more samples.
_ROUNDS = ((2.0, 3), (1.3, 6), (1.1, 12), (1.05, 24), (1.03, 48))
_ROUND_SECONDS = 0.025  # for one rival, which always gets one sample
_BATCH_SECONDS = 0.1  # Ctrl-C cannot take back what is queued.
_SHORTEST = 1e-9


class Runner:
    def __init__(self, work: Work) -> None:
        self.work, self.samples = work, list[float]()

    @property
    def seconds(self) -> float:
        return max(statistics.median(self.samples), _SHORTEST)

    def affords(self, samples: int) -> int:
        return max(1, min(samples, int(_ROUND_SECONDS / self.seconds)))


def first_look(workspace: Workspace, work: Work) -> Runner:
    runner = Runner(work)
    sample(workspace, [runner])
    sample(workspace, [runner] * (runner.affords(_FIRST_SAMPLES) - 1))
    return runner


def race(workspace: Workspace, runners: Collection[Runner]) -> None:
    """Rivals take turns, so that a change of the device's clock touches them all alike."""
    for margin, samples in _ROUNDS if len(runners) > 1 else ():
        best = min(runner.seconds for runner in runners)
        rivals = {one: one.affords(samples) for one in runners if one.seconds <= margin * best}
        turns = [one for turn in range(samples) for one, most in rivals.items() if turn < most]
        for batch in _batches(workspace, turns) if len(rivals) > 1 else ():
            checkpoint()
            sample(workspace, batch)


def _batches(workspace: Workspace, turns: Sequence[Runner]) -> Iterator[list[Runner]]:
    # A turn has two events, a launch and its copies, and ordering may add two events to each.
    most = QUEUE_LIMIT // 4 // (3 + len(workspace.outputs))
    size = max(1, min(most, int(_BATCH_SECONDS / turns[0].seconds)))
    return (list(turns[at : at + size]) for at in range(0, len(turns), size))


def sample(workspace: Workspace, turns: Sequence[Runner]) -> None:
    """Behind a latch, so that the device never waits for the host."""
    if not turns:
        return
    stream, events = workspace.stream, []
    latch = Latch(stream)
    try:
        for runner in turns:
            workspace.restore()  # A second run on its own results could go out of bounds.
            start = stream.record(timing=True)
            workspace.queue(runner.work)
            events.append((start, stream.record(timing=True)))
    finally:
        latch.release()
    stream.synchronize()
    for runner, (start, end) in zip(turns, events, strict=True):
        runner.samples.append(end.elapsed_since(start))
