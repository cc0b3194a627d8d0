"""Accesses sorted by address, for a history that has too many to look through. A pure model."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar


class Progress(Protocol):
    done: int  # Work up to this position is known to have finished.
    is_retired: bool

    def can_forget(self, position: int) -> bool: ...


T = TypeVar("T", bound=Progress)
Span = tuple[int, int]


class Segments(Generic[T]):
    """Segment `i` reaches from `_starts[i]` to the next, and has each timeline's read and write."""

    __slots__ = ("_limit", "_segments", "_starts", "latest")

    def __init__(self) -> None:
        self._starts = [0]
        self._segments: list[dict[T, tuple[int, int]]] = [{}]
        self.latest: dict[T, int] = {}
        self._limit = 0

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, span: Span, timeline: T, position: int, write: bool) -> None:
        for segment in self._segments[self._split(span[0]) : self._split(span[1])]:
            read, wrote = segment.get(timeline, (0, 0))
            later = max(wrote if write else read, position)
            segment[timeline] = (read, later) if write else (later, wrote)
        self.latest[timeline] = max(self.latest.get(timeline, 0), position)

    def accesses(self, low: int, high: int, write: bool) -> Iterator[tuple[int, int, T, int, bool]]:
        first, end = bisect_right(self._starts, low) - 1, bisect_left(self._starts, high)
        for index in range(first, end):
            start = max(low, self._starts[index])
            stop = self._starts[index + 1] if index + 1 < end else high
            for timeline, (read, wrote) in self._segments[index].items():
                if write and read > wrote:
                    yield start, stop, timeline, read, False
                if wrote:
                    yield start, stop, timeline, wrote, True

    def _split(self, address: int) -> int:
        index = bisect_left(self._starts, address)
        if index == len(self._starts) or self._starts[index] != address:
            self._segments.insert(index, self._segments[index - 1].copy())
            self._starts.insert(index, address)
        return index

    def is_worth_tidying(self) -> bool:
        is_over = all(timeline.can_forget(at) for timeline, at in self.latest.items())
        return is_over or len(self._starts) + len(self.latest) > self._limit

    def tidy(self) -> None:
        """Forget finished work, and join equal neighbours."""
        starts: list[int] = []
        segments: list[dict[T, tuple[int, int]]] = []
        latest: dict[T, int] = {}
        for start, segment in zip(self._starts, self._segments, strict=True):
            kept = {}
            for timeline, (read, wrote) in segment.items():
                read = 0 if timeline.can_forget(read) else read
                wrote = 0 if timeline.can_forget(wrote) else wrote
                if (read or wrote) and not timeline.is_retired:
                    kept[timeline] = read, wrote
                    latest[timeline] = max(latest.get(timeline, 0), read, wrote)
            if not segments or kept != segments[-1]:
                starts.append(start)
                segments.append(kept)
        self._starts, self._segments, self.latest = starts, segments, latest
        self._limit = 2 * (len(starts) + len(latest))
