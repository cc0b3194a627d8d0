"""Who last read and wrote which bytes. A pure model: it knows only positions on timelines."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from nkcore._errors import closed


class Progress(Protocol):
    done: int  # Work up to this position is known to have finished.

    def can_forget(self, position: int) -> bool: ...


class Stamp(int):
    """A position that knows the file, line and stream name of the call that took it."""

    call: tuple[str, int, str]


T = TypeVar("T", bound=Progress)

_SMALL = 64
_LONG = 4096  # Beyond this, inserting into the lists begins to show.


class Kept:
    """Another library's array, which a timeline keeps alive until `position` is done."""

    __slots__ = ("array", "owner", "position", "weight")

    def __init__(self, position: int, owner: object, weight: int) -> None:
        self.position, self.owner, self.weight = position, owner, weight
        self.array: object = None  # While this is set, raising `position` keeps it longer.


_NOTHING_KEPT = Kept(0, None, 0)


class Use:
    """One timeline's latest read and write of one segment.

    While `may_read` or `may_write` names a timeline, another such access by it of exactly this
    segment needs no wait, and is recorded just by storing its position here.
    """

    __slots__ = ("kept", "may_read", "may_write", "read", "wrote")

    def __init__(self, read: int = 0, wrote: int = 0) -> None:
        self.read, self.wrote = read, wrote
        self.may_read: object = None
        self.may_write: object = None
        self.kept = _NOTHING_KEPT


class _NoUse(Use):
    """Refuses the work whose position would be lost, when another thread has just closed a view."""

    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> None:
        raise closed("Array")


NO_USE = Use()
NO_USE.__class__ = _NoUse


class History(Generic[T]):
    """Segment `i` covers the addresses from `_starts[i]` up to the next start."""

    __slots__ = ("_compact_at", "_segments", "_starts")

    def __init__(self, low: int = 0, high: int = 0, first: dict[T, Use] | None = None) -> None:
        """Empty, or with its first access."""
        self._starts = [0, low, high] if first else [0]
        self._segments: list[dict[T, Use]] = [{}, first, {}] if first else [{}]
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
            for timeline, use in segment.items():
                position = use.read if write and use.read > use.wrote else use.wrote
                if (finished or position > timeline.done) and position > needs.get(timeline, 0):
                    needs[timeline] = position
        return needs

    def sole_use(self) -> tuple[T, Use] | None:
        """For a history that knows of one timeline and one range alone."""
        if len(self._segments) == 3:
            before, segment, after = self._segments
            if len(segment) == 1 and not (before or after):
                (only,) = segment.items()
                return only
        return None

    def uses(self, low: int, high: int, write: bool) -> Iterator[tuple[int, int, T, int, bool]]:
        """Each remembered conflict: its bytes, timeline and position, and whether it wrote."""
        first, end = bisect_right(self._starts, low) - 1, bisect_left(self._starts, high)
        for index in range(first, end):
            span = (
                max(low, self._starts[index]),
                self._starts[index + 1] if index + 1 < end else high,
            )
            for timeline, use in self._segments[index].items():
                if write and use.read > use.wrote:
                    yield *span, timeline, use.read, False
                if use.wrote:
                    yield *span, timeline, use.wrote, True

    def record(self, low: int, high: int, timeline: T, position: int, write: bool) -> Use | None:
        """Note an access that was ordered after its conflicts.

        Returns the `Use` for repeating it, if one segment covers exactly this range.
        """
        if len(self._starts) > self._compact_at:
            self._compact()
        first, end = self._split(low), self._split(high)
        if write:
            use = self._segments[first].pop(timeline, None) if end == first + 1 else None
            for segment in self._segments[first:end]:
                _revoke(segment)
            use = use or Use()
            use.wrote = position
            self._segments[first:end] = [{timeline: use}]
            del self._starts[first + 1 : end]
            return use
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
            for other, use in segment.items():
                if other is not timeline:
                    use.may_write = None
                    if write:
                        use.may_read = None
            use = segment.get(timeline) or segment.setdefault(timeline, Use())
            if write:
                use.wrote = max(use.wrote, position)
            else:
                use.read = max(use.read, position)

    def revoke_shortcuts(self) -> None:
        for segment in self._segments:
            _revoke(segment)

    def _split(self, address: int) -> int:
        index = bisect_left(self._starts, address)
        if index == len(self._starts) or self._starts[index] != address:
            # Both halves get new uses: the old ones stood for the whole segment.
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
        segments: list[dict[T, Use]] = []
        previous = None
        for start, segment in zip(self._starts[first:end], self._segments[first:end], strict=True):
            _revoke(segment)
            state = {}
            for timeline, use in segment.items():
                read = 0 if timeline.can_forget(use.read) else use.read
                wrote = 0 if timeline.can_forget(use.wrote) else use.wrote
                if read or wrote:
                    state[timeline] = read, wrote
            if state != previous:
                starts.append(start)
                segments.append({timeline: Use(*latest) for timeline, latest in state.items()})
            previous = state
        self._starts[first:end] = starts
        self._segments[first:end] = segments
        return first + len(starts)


def _revoke(segment: dict[T, Use]) -> None:
    for use in segment.values():
        use.may_read = use.may_write = None


def _renewed(segment: dict[T, Use]) -> dict[T, Use]:
    if not segment:
        return {}
    _revoke(segment)
    return {timeline: Use(use.read, use.wrote) for timeline, use in segment.items()}
