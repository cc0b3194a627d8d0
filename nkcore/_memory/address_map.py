"""Finds which of some disjoint ranges holds an address."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar


class Range(Protocol):
    ptr: int
    nbytes: int


R = TypeVar("R", bound=Range)


class AddressMap(Generic[R]):
    def __init__(self) -> None:
        self.starts: list[int] = []
        self._ranges: dict[int, R] = {}

    def __iter__(self) -> Iterator[R]:
        return iter(self._ranges.values())

    def add(self, item: R) -> None:
        if item.ptr not in self._ranges:
            insort(self.starts, item.ptr)
        self._ranges[item.ptr] = item

    def discard(self, item: R) -> None:
        if self._ranges.get(item.ptr) is item:
            del self.starts[bisect_right(self.starts, item.ptr) - 1]
            del self._ranges[item.ptr]

    def covering(self, low: int, high: int) -> R | None:
        index = bisect_right(self.starts, low)
        item = self._ranges[self.starts[index - 1]] if index else None
        return item if item is not None and high <= item.ptr + item.nbytes else None
