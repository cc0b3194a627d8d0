"""Who last read and wrote which bytes. A pure model: it knows only positions on timelines.

An access is noted by one store in its timeline's log, whatever bytes it covers. Logs are looked
through only when another timeline or the host asks, and are sorted only if that happens often.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Generic

from nkcore._base import native
from nkcore._runtime.segments import Segments, Span, T

Logs = tuple[dict[Span, int], dict[Span, int]]  # the positions of reads, and of writes

_FEW = 8
SHORT, _LONG = 256, 4096
_SCANS_PER_SORT = 16  # Sorting an entry costs about as much as this many looks at it.


@functools.cache
def scanner() -> Callable[..., int]:
    """A device loads it as it opens, because a wait or a finalizer must not need a file."""
    symbols = native.load_with_objects(Path(__file__).with_name("history.ll"), few=_FEW)
    return native.builtin(symbols["nk_scan"], variadic=True)


class Stamp(int):
    """A position that knows the file, line and stream name of the call that took it."""

    call: tuple[str, int, str]


class History(Generic[T]):
    """`owner` comes after every other timeline's accesses, so it needs no wait for any bytes.

    `logs` are the owner's, or those of the timeline that was last turned to. Call `tidy` when one
    is longer than `limit`.
    """

    __slots__ = ("_all", "_scans", "_sorted", "limit", "logs", "owner")

    def __init__(self, owner: T | None = None) -> None:
        self.owner, self.limit, self._scans = owner, SHORT, 0
        self.logs: Logs = {}, {}
        self._all: dict[T, Logs] = {} if owner is None else {owner: self.logs}
        self._sorted: Segments[T] | None = None

    def __len__(self) -> int:
        logged = sum(len(reads) + len(writes) for reads, writes in self._all.values())
        return logged + len(self._sorted or ())

    def conflicts(self, low: int, high: int, write: bool) -> dict[T, int]:
        """The unfinished positions that a read or a write of `low:high` must come after."""
        needs: dict[T, int] = {}
        self.gather((low, high), write, None, needs)
        return needs and {timeline: at for timeline, at in needs.items() if at > timeline.done}

    def gather(self, span: Span, write: bool, asker: T | None, needs: dict[T, int]) -> None:
        """Add to `needs` every conflict but the asker's, also finished ones not yet tidied away."""
        if self._all and (long_logs := scanner()(self._all, span, write, asker, needs)):
            self._scans += long_logs
            if self._scans > _SCANS_PER_SORT:
                self._sort()
        if self._sorted is not None:
            for _, _, timeline, position, _ in self._sorted.accesses(*span, write):
                if timeline is not asker and position > needs.get(timeline, 0):
                    needs[timeline] = position

    def accesses(self, low: int, high: int, write: bool) -> Iterator[tuple[int, int, T, int, bool]]:
        """Each remembered conflict: its bytes, timeline and position, and whether it wrote."""
        for timeline, logs in self._all.items():
            for wrote in (False, True) if write else (True,):
                for (start, end), position in logs[wrote].items():
                    if start < high and low < end:
                        yield max(low, start), min(high, end), timeline, position, wrote
        if self._sorted is not None:
            yield from self._sorted.accesses(low, high, write)

    def latest(self, timeline: T) -> int:
        latest = 0 if self._sorted is None else self._sorted.latest.get(timeline, 0)
        for log in self._all.get(timeline, ()):
            for position in log.values():
                if position > latest:
                    latest = position
        return latest

    def timelines(self) -> set[T]:
        return {*self._all, *(self._sorted.latest if self._sorted else ())}

    def turn_to(self, timeline: T) -> None:
        if timeline is not self.owner:
            self.owner = None
        if (logs := self._all.get(timeline)) is None:
            if len(self._all) > self.limit // 32:
                self.tidy()
            logs = self._all[timeline] = {}, {}
        self.logs = logs

    def note(self, low: int, high: int, timeline: T, position: int, write: bool) -> None:
        """Add an access without assuming that it came after the others."""
        self.turn_to(timeline)
        log = self.logs[write]
        log[low, high] = max(log.get((low, high), 0), position)
        if len(log) > self.limit:
            self.tidy()

    def follow(self, span: Span, timeline: T, write: bool, waited: Mapping[T, int]) -> bool:
        """Turn to a timeline for an access that has waited for its conflicts.

        Returns whether another was the last to use it, in which case `can_own` is seldom worth it.
        """
        if (logs := self._all.get(timeline)) is None:
            is_turned = bool(self._all)
            self.turn_to(timeline)
        elif is_turned := logs is not self.logs:
            self.owner, self.logs = None, logs
        if write:
            for other in waited:
                if theirs := self._all.get(other):  # This write stands for their accesses there.
                    theirs[0].pop(span, None)
                    theirs[1].pop(span, None)
        return is_turned

    def can_own(self, timeline: T, waited: Mapping[T, int]) -> bool:
        """Whether, after these waits, it comes after every other timeline's accesses."""
        is_stale = False
        for other in self.timelines() - {timeline}:
            if (latest := self.latest(other)) > waited.get(other, 0):
                if not (other.can_forget(latest) or other.is_retired):
                    return False
                is_stale = True
        if is_stale:  # Or strict ordering would later miss the wait that is now left out.
            self.tidy(thorough=True)
        return True

    def tidy(self, thorough: bool = False) -> None:
        """Forget finished work."""
        for timeline, logs in list(self._all.items()):
            can_forget = timeline.can_forget
            for log in logs:
                for span in [s for s, at in log.items() if can_forget(at) or timeline.is_retired]:
                    del log[span]
            if not any(logs) and logs is not self.logs:
                del self._all[timeline]
        if max(map(len, self.logs)) > _LONG:
            self._move_to_sorted()
        if (rest := self._sorted) is not None and (thorough or rest.is_worth_tidying()):
            rest.tidy()
            self._sorted = rest if rest.latest else None
        self.limit = max(SHORT, 2 * max(map(len, self.logs)), 64 * len(self._all))

    def _sort(self) -> None:
        self._scans = 0
        self.tidy()
        self._move_to_sorted()

    def _move_to_sorted(self) -> None:
        for timeline, logs in self._all.items():
            for write, log in enumerate(logs):
                if len(log) > _FEW:
                    self._sorted = self._sorted or Segments()
                    for span, position in log.items():
                        self._sorted.add(span, timeline, position, bool(write))
                    log.clear()
