"""Who last read and wrote which bytes. A pure model: it knows only positions on timelines."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from nkcore._base import closed


class Progress(Protocol):
    done: int  # Work up to this position is known to have finished.
    is_retired: bool

    def can_forget(self, position: int) -> bool: ...


class Stamp(int):
    """A position that knows the file, line and stream name of the call that took it."""

    call: tuple[str, int, str]


T = TypeVar("T", bound=Progress)

_FEW, _SMALL = 8, 64
_LONG = 4096  # Beyond this, inserting into the lists begins to show.


class LastAccess:
    """One timeline's latest read and write of one segment.

    While `may_read` or `may_write` names a timeline, another such access by it of exactly this
    segment needs no wait, and is recorded just by storing its position here. If another library
    has the memory too, `on_write` tells it.
    """

    __slots__ = ("may_read", "may_write", "on_write", "read", "wrote")

    def __init__(self, read: int = 0, wrote: int = 0) -> None:
        self.read, self.wrote = read, wrote
        self.may_read: object = None
        self.may_write: object = None
        self.on_write: Callable[[], object] | None = None


Segment = dict[T, LastAccess]


class _NoAccess(LastAccess):
    """Refuses the work whose position would be lost, when another thread has just closed a view."""

    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        raise closed("Array")


NO_ACCESS = LastAccess()
NO_ACCESS.__class__ = _NoAccess


class History(Generic[T]):
    """Segment `i` covers the addresses from `_starts[i]` up to the next start."""

    __slots__ = ("_compact_at", "_segments", "_starts")

    def __init__(self, low: int = 0, high: int = 0, first: Segment[T] | None = None) -> None:
        """Empty, or with its first access."""
        self._starts = [0, low, high] if first else [0]
        self._segments: list[Segment[T]] = [{}, first, {}] if first else [{}]
        self._compact_at = _SMALL

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def is_crowded(self) -> bool:
        """Whether the next access will tidy a long history, which needs to know what is done."""
        return len(self._starts) > self._compact_at > _LONG

    def conflicts(self, low: int, high: int, write: bool, finished: bool = False) -> dict[T, int]:
        """The unfinished positions that a read or a write of `low:high` must come after.

        With `finished`, also the finished ones that have not been tidied away.
        """
        needs: dict[T, int] = {}
        first, end = bisect_right(self._starts, low) - 1, bisect_left(self._starts, high)
        for segment in self._segments[first:end]:
            for timeline, last in segment.items():
                position = last.read if write and last.read > last.wrote else last.wrote
                if (finished or position > timeline.done) and position > needs.get(timeline, 0):
                    needs[timeline] = position
        return needs

    def sole_access(self) -> tuple[T, LastAccess] | None:
        """For a history that knows of one timeline and one range alone."""
        if len(self._segments) == 3:
            before, segment, after = self._segments
            if len(segment) == 1 and not (before or after):
                (only,) = segment.items()
                return only
        return None

    def accesses(self, low: int, high: int, write: bool) -> Iterator[tuple[int, int, T, int, bool]]:
        """Each remembered conflict: its bytes, timeline and position, and whether it wrote."""
        first, end = bisect_right(self._starts, low) - 1, bisect_left(self._starts, high)
        for index in range(first, end):
            span = (
                max(low, self._starts[index]),
                self._starts[index + 1] if index + 1 < end else high,
            )
            for timeline, last in self._segments[index].items():
                if write and last.read > last.wrote:
                    yield *span, timeline, last.read, False
                if last.wrote:
                    yield *span, timeline, last.wrote, True

    def record(
        self, low: int, high: int, timeline: T, position: int, write: bool
    ) -> LastAccess | None:
        """Note an access that was ordered after its conflicts.

        Returns the `LastAccess` for repeating it, if one segment covers exactly this range.
        """
        if len(self._starts) > self._compact_at:
            self._compact()
        first, end = self._split(low), self._split(high)
        if write:
            last = self._segments[first].pop(timeline, None) if end == first + 1 else None
            for segment in self._segments[first:end]:
                _revoke(segment)
            last = last or LastAccess()
            last.wrote = position
            self._segments[first:end] = [{timeline: last}]
            del self._starts[first + 1 : end]
            return last
        self._add(first, end, timeline, position, write=False)
        if end > first + 1:
            end = self._tidy(first, end)
        return self._segments[first][timeline] if end == first + 1 else None

    def note(self, low: int, high: int, timeline: T, position: int, write: bool) -> None:
        """Add an access without assuming that it came after the others."""
        if len(self._starts) > self._compact_at:
            self._compact()
        self._add(self._split(low), self._split(high), timeline, position, write)

    def _add(self, first: int, end: int, timeline: T, position: int, write: bool) -> None:
        for segment in self._segments[first:end]:
            if len(segment) > _FEW:
                for retired in [other for other in segment if other.is_retired]:
                    del segment[retired]
            for other, last in segment.items():
                if other is not timeline:
                    last.may_write = None
                    if write:
                        last.may_read = None
            last = segment.get(timeline) or segment.setdefault(timeline, LastAccess())
            if write:
                last.wrote = max(last.wrote, position)
            else:
                last.read = max(last.read, position)

    def revoke_repeats(self) -> None:
        for segment in self._segments:
            _revoke(segment)

    def _split(self, address: int) -> int:
        index = bisect_left(self._starts, address)
        if index == len(self._starts) or self._starts[index] != address:
            # Both halves get new records: the old ones stood for the whole segment.
            whole = self._segments[index - 1]
            self._segments[index - 1 : index] = _renewed(whole), _renewed(whole)
            self._starts.insert(index, address)
        return index

    def _compact(self) -> None:
        self._tidy(0, len(self._starts))
        self._compact_at = max(_SMALL, 2 * len(self._starts))

    def _tidy(self, first: int, end: int) -> int:
        """Forget finished work and join equal neighbours; return the range's new end."""
        starts: list[int] = []
        segments: list[Segment[T]] = []
        previous = None
        for start, segment in zip(self._starts[first:end], self._segments[first:end], strict=True):
            _revoke(segment)
            state = {}
            for timeline, last in segment.items():
                read = 0 if timeline.can_forget(last.read) else last.read
                wrote = 0 if timeline.can_forget(last.wrote) else last.wrote
                if read or wrote:
                    state[timeline] = read, wrote
            if state != previous:
                starts.append(start)
                segments.append({timeline: LastAccess(*at) for timeline, at in state.items()})
            previous = state
        self._starts[first:end] = starts
        self._segments[first:end] = segments
        return first + len(starts)


def _revoke(segment: Segment[T]) -> None:
    for last in segment.values():
        last.may_read = last.may_write = None


def _renewed(segment: Segment[T]) -> Segment[T]:
    if not segment:
        return {}
    _revoke(segment)
    return {timeline: LastAccess(last.read, last.wrote) for timeline, last in segment.items()}
