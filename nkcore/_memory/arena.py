"""Best fit with split and merge over slabs. A pure model: it never calls a device."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any

from nkcore._backends import Slab

_new = object.__new__


class Block:
    """Part of a slab. Until `stream` is done with `position`, only that stream may use it again."""

    __slots__ = ("after", "before", "is_free", "position", "ptr", "size", "slab", "stream")

    def __init__(self, slab: Slab) -> None:
        self.slab, self.ptr, self.size = slab, slab.ptr, slab.nbytes
        self.stream: Any = None
        self.position = 0
        self.before: Block | None = None
        self.after: Block | None = None
        self.is_free = False


class Arena:
    def __init__(self) -> None:
        # Sorted (size, ptr, block) for each stream; the idle blocks are under None.
        self._listed: dict[Any, list[tuple[int, int, Block]]] = {}
        # The block that was last freed or split off. It is mostly the next to change, so it is
        # listed only when another takes its place.
        self._loose: Block | None = None
        self.nbytes = 0

    def _list_all(self) -> dict[Any, list[tuple[int, int, Block]]]:
        self._set_loose(None)
        return self._listed

    def add_slab(self, slab: Slab) -> None:
        self.nbytes += slab.nbytes
        self.give(Block(slab))

    def take(self, size: int, stream: Any) -> Block | None:
        """The smallest block that is idle or was last used on `stream`, cut to size."""
        best, loose = None, self._loose
        if loose is not None and loose.size >= size and loose.stream in (stream, None):
            best = loose.size, loose.ptr, loose
        for key in (stream, None) if self._listed else ():
            if (entries := self._listed.get(key)) and entries[-1][0] >= size:
                fit = entries[bisect_left(entries, (size,))]
                if best is None or fit < best:
                    best = fit
        if best is None:
            return None
        self._remove(best[2])
        return self._cut(best[2], size)

    def take_joined(self, size: int, stream: Any) -> Block | None:
        """Like `take`, but from a run of idle blocks and the stream's own.

        They are not joined sooner, because idle memory would then wait for the stream.
        """
        seen: set[Block] = set()
        for _, _, block in self._list_all().get(stream, []):
            if block in seen:
                continue
            run = self._run_around(block, stream)
            seen.update(run)
            if sum(part.size for part in run) >= size:
                first, *rest = run
                self._remove(first)
                while first.size < size:
                    self._remove(rest[0])
                    self._absorb(first, self._cut(rest.pop(0), size - first.size))
                return self._cut(first, size)
        return None

    def give(self, block: Block) -> None:
        before, after = block.before, block.after
        if after is not None and after.is_free and after.stream is block.stream:
            self._remove(after)
            self._absorb(block, after)
        if before is not None and before.is_free and before.stream is block.stream:
            self._remove(before)
            self._absorb(before, block)
            block = before
        block.is_free = True
        self._set_loose(block)

    def busy(self) -> Iterator[Block]:
        """The free blocks that a stream may still be using."""
        for stream, entries in self._list_all().items():
            if stream is not None:
                yield from (block for _, _, block in entries)

    def settle(self) -> None:
        """Make idle the blocks whose last use is known to be done."""
        for block in [block for block in self.busy() if block.position <= block.stream.done]:
            self._remove(block)
            block.stream, block.position = None, 0
            self.give(block)

    def idle_slabs(self) -> list[Slab]:
        return [b.slab for size, _, b in self._list_all().get(None, []) if size == b.slab.nbytes]

    def discard_idle_slab(self, slab: Slab) -> None:
        entries = self._list_all().get(None, [])
        index = bisect_left(entries, (slab.nbytes, slab.ptr))
        if index < len(entries) and entries[index][:2] == (slab.nbytes, slab.ptr):
            self._remove(entries[index][2])
            self.nbytes -= slab.nbytes

    def _cut(self, block: Block, size: int) -> Block:
        if block.size > size:
            rest, after = _new(Block), block.after  # The constructor would take twice as long.
            rest.slab, rest.ptr, rest.size = block.slab, block.ptr + size, block.size - size
            rest.stream, rest.position, rest.is_free = block.stream, block.position, True
            rest.before, rest.after = block, after
            if after is not None:
                after.before = rest
            block.after, block.size = rest, size
            self._set_loose(rest)
        return block

    @staticmethod
    def _run_around(block: Block, stream: Any) -> list[Block]:
        while (before := block.before) and before.is_free and before.stream in (stream, None):
            block = before
        run = [block]
        while (after := run[-1].after) and after.is_free and after.stream in (stream, None):
            run.append(after)
        return run

    def _absorb(self, block: Block, after: Block) -> None:
        block.size += after.size
        block.stream = block.stream or after.stream
        if after.position > block.position:
            block.position = after.position
        block.after = after.after
        if after.after is not None:
            after.after.before = block

    def _set_loose(self, block: Block | None) -> None:
        if (old := self._loose) is not None:
            insort(self._listed.setdefault(old.stream, []), (old.size, old.ptr, old))
        self._loose = block

    def _remove(self, block: Block) -> None:
        block.is_free = False
        if block is self._loose:
            self._loose = None
            return
        entries = self._listed[block.stream]
        del entries[bisect_left(entries, (block.size, block.ptr))]
        if not entries:
            del self._listed[block.stream]
