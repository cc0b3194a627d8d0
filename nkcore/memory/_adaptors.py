"""The adaptors that only count. None holds its lock while it calls upstream."""

import threading
from dataclasses import dataclass
from typing import Any, NoReturn

from nkcore._base import OutOfMemoryError, as_int, format_bytes, parse_bytes
from nkcore._device import Device, MemoryResource, check_resource
from nkcore._memory import releases
from nkcore._memory.callers import CallSite, caller
from nkcore._memory.pool import as_size


class Adaptor:
    def __init__(self, upstream: MemoryResource) -> None:
        check_resource(upstream, "upstream")
        self._upstream = upstream
        self._lock = threading.RLock()  # The collector may close a buffer while it is held.

    @property
    def upstream(self) -> MemoryResource:
        return self._upstream

    @property
    def device(self) -> Device | None:
        return self._upstream.device

    @property
    def kind(self) -> str:
        return self._upstream.kind

    def __reduce__(self) -> NoReturn:
        raise TypeError("a memory resource cannot be pickled or copied; send its arrays instead")

    def __repr__(self) -> str:
        return f"<nkcore.memory.{type(self).__name__} over {self._upstream!r}>"


def requester() -> CallSite:
    """The line that asked for memory, however many resources lie between it and here."""
    return releases.inside_resource.site or caller()


def not_live(ptr: Any, nbytes: Any) -> ValueError:
    return ValueError(
        f"{nbytes} bytes at {as_int(ptr, 'ptr'):#x} are not a live allocation of this resource"
    )


class Limited(Adaptor):
    """Raises `OutOfMemoryError` where the bytes asked for and not yet freed would pass `limit`."""

    def __init__(self, upstream: MemoryResource, limit: int | str) -> None:
        super().__init__(upstream)
        self._limit = parse_bytes(limit, "limit")
        self._in_use = 0

    @property
    def limit(self) -> int:
        return self._limit

    @property
    def in_use(self) -> int:
        releases.settle()
        return self._in_use

    def allocate(self, nbytes: int, stream: Any) -> int:
        nbytes = as_size(nbytes)
        with self._lock:
            if self._in_use + nbytes > self._limit:
                raise OutOfMemoryError(
                    f"cannot allocate {format_bytes(nbytes)}: {format_bytes(self._in_use)} is in "
                    f"use under a limit of {format_bytes(self._limit)}"
                )
            self._in_use += nbytes
        try:
            return self._upstream.allocate(nbytes, stream)
        except BaseException:
            with self._lock:
                self._in_use -= nbytes
            raise

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        if as_size(nbytes) > self._in_use:
            raise not_live(ptr, nbytes)
        self._upstream.deallocate(ptr, nbytes, stream)
        with self._lock:
            self._in_use -= nbytes


@dataclass(frozen=True, kw_only=True)
class TrackedAllocation:
    ptr: int
    nbytes: int
    filename: str
    line: int

    def __str__(self) -> str:
        site = CallSite(self.filename, self.line)
        return f"{format_bytes(self.nbytes)} at {self.ptr:#x}, made at {site}"


class Tracked(Adaptor):
    """Remembers each allocation that is not yet freed, with the line that made it."""

    def __init__(self, upstream: MemoryResource) -> None:
        super().__init__(upstream)
        self._live: dict[int, TrackedAllocation] = {}
        self._in_use = self._peak = 0

    @property
    def allocations(self) -> list[TrackedAllocation]:
        """Oldest first. Each has `ptr`, `nbytes`, `filename` and `line`."""
        releases.settle()
        with self._lock:
            return list(self._live.values())

    @property
    def in_use(self) -> int:
        releases.settle()
        return self._in_use

    @property
    def peak(self) -> int:
        return self._peak

    def allocate(self, nbytes: int, stream: Any) -> int:
        nbytes, (filename, line) = as_size(nbytes), requester()
        ptr = self._upstream.allocate(nbytes, stream)
        self._add(TrackedAllocation(ptr=ptr, nbytes=nbytes, filename=filename, line=line))
        return ptr

    def _add(self, allocation: TrackedAllocation) -> None:
        with self._lock:
            self._live[allocation.ptr] = allocation
            self._in_use += allocation.nbytes
            self._peak = max(self._peak, self._in_use)

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        with self._lock:  # First, because upstream may hand the address to another thread at once.
            allocation = self._live.get(ptr)
            if allocation is None or allocation.nbytes != nbytes:
                raise not_live(ptr, nbytes)
            del self._live[ptr]
            self._in_use -= nbytes
        try:
            self._upstream.deallocate(ptr, nbytes, stream)
        except BaseException:
            self._add(allocation)
            raise


class Failing(Adaptor):
    """Grants `after` allocations, and raises `OutOfMemoryError` for every later one."""

    def __init__(self, upstream: MemoryResource, after: int) -> None:
        super().__init__(upstream)
        self._after = self._left = as_int(after, "after")
        if self._after < 0:
            raise ValueError(f"after cannot be negative, but is {after}")

    def allocate(self, nbytes: int, stream: Any) -> int:
        nbytes = as_size(nbytes)
        with self._lock:
            if not self._left:
                raise OutOfMemoryError(
                    f"cannot allocate {format_bytes(nbytes)}: this resource is set to fail after "
                    f"{self._after} allocations"
                )
            self._left -= 1
        try:
            return self._upstream.allocate(nbytes, stream)
        except BaseException:
            with self._lock:
                self._left += 1
            raise

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        self._upstream.deallocate(ptr, nbytes, stream)
