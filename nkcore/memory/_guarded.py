"""`Guarded`: finds overruns, and makes reads of fresh or freed memory show."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkcore._base import Deadline, Error, HostArray, Layout, warn_without_raising
from nkcore._device import MemoryResource, context_of
from nkcore._exchange.pointer import unordered
from nkcore._memory import releases
from nkcore._memory.callers import CallSite
from nkcore._memory.pool import ALIGNMENT, as_size
from nkcore._ops.device_copy import copy_views, dense, pinned_bytes
from nkcore._ops.fill import fill
from nkcore._ops.operands import StreamChoice
from nkcore._runtime import hooks, loading, modes, process
from nkcore._runtime.stream_state import StreamState
from nkcore.memory._adaptors import Adaptor, not_live, requester

_BAND = 4 * ALIGNMENT
_GUARD, _FRESH, _FREED = 0xA5, 0xFF, 0xDD  # Fresh floats are NaN, and fresh integers -1.


class OverrunError(Error):
    """`Guarded.check()` found that something wrote outside an allocation."""


@dataclass(frozen=True)
class _GuardedBlock:
    ptr: int
    nbytes: int
    site: CallSite


@dataclass(frozen=True, eq=False)
class _Inspection:
    """A copy of a block's two bands. Reading it is no user's wait, so it takes no KernelError."""

    block: _GuardedBlock
    bands: HostArray
    stream: StreamState | None = None
    position: int = 0

    @property
    def is_done(self) -> bool:
        with process.lock:
            return self.stream is None or self.stream.is_done(self.position)

    def damage(self) -> str | None:
        if self.stream is not None:
            self.stream.synchronize(self.position, Deadline())
        block, found = self.block, []
        sides = (-_BAND, "before its start"), (block.nbytes, "past its end")
        for band, (start, where) in zip(self.bands, sides, strict=True):
            if (wrong := np.flatnonzero(band != _GUARD)).size:
                found.append(f"{wrong.size} bytes {where}, from offset {start + wrong[0]}")
        if not found:
            return None
        return (
            f"the allocation of {block.nbytes} bytes at {block.ptr:#x}, made at {block.site}, was "
            f"overrun: something wrote {' and '.join(found)}"
        )


class Guarded(Adaptor):
    """Puts a guard band on both sides of each allocation, and poisons fresh and freed memory.

    Fresh bytes are `0xFF` and freed ones `0xDD`. The bands are inspected on the stream when an
    allocation is freed, without blocking, and damage gives a `CleanupWarning`. See also `check`.
    """

    def __init__(self, upstream: MemoryResource) -> None:
        super().__init__(upstream)
        if upstream.device is not None:
            loading.load_builtins(context_of(upstream.device))  # A free must not have to compile.
        self._live: dict[int, _GuardedBlock] = {}
        self._unread: list[_Inspection] = []
        self._damage: list[str] = []

    def allocate(self, nbytes: int, stream: Any) -> int:
        nbytes, site = as_size(nbytes), requester()
        start = self._upstream.allocate(nbytes + 2 * _BAND, stream)
        try:
            self._fill(start, nbytes + 2 * _BAND, _GUARD, stream)
            self._fill(start + _BAND, nbytes, _FRESH, stream)
        except BaseException:
            self._upstream.deallocate(start, nbytes + 2 * _BAND, stream)
            raise
        with self._lock:
            self._live[start + _BAND] = _GuardedBlock(start + _BAND, nbytes, site)
        return start + _BAND

    def deallocate(self, ptr: int, nbytes: int, stream: Any) -> None:
        with releases.inside_resource, self._lock:
            block = self._live.get(ptr)
            if block is None or block.nbytes != nbytes:
                raise not_live(ptr, nbytes)
            self._unread.append(self._inspect(block, stream))
            _with_unread.add(self)
            del self._live[ptr]
        self._fill(ptr, nbytes, _FREED, stream)
        self._upstream.deallocate(ptr - _BAND, nbytes + 2 * _BAND, stream)
        self._read_inspections()

    def check(self, timeout: float | None = None) -> None:
        """Wait for the device's queued work, then inspect every allocation.

        Raises:
            OverrunError: A live allocation, or one freed since the last check, was overrun.
            TimeoutError: The queued work was not done within `timeout` seconds.
        """
        with self._lock:
            blocks = list(self._live.values())  # Later ones may not have their bands yet.
        releases.settle()
        device = self.device
        if device is not None:
            device.synchronize(timeout)
        releases.settle()
        with releases.inside_resource, self._lock:  # Nothing is freed while it is being read.
            stream = None if device is None else device.stream()
            live = [self._inspect(b, stream) for b in blocks if self._live.get(b.ptr) is b]
            found = [damage for inspection in live if (damage := inspection.damage())]
            self._read_inspections(wait=True)
            found, self._damage = self._damage + found, []
        if found:
            raise OverrunError("\n".join(found))

    def _read_inspections(self, *, wait: bool = False) -> None:
        with releases.inside_resource, self._lock:
            while self._unread and (wait or self._unread[0].is_done):
                damage = self._unread[0].damage()
                del self._unread[0]
                if damage is not None:
                    self._damage.append(damage)
                    warn_without_raising(damage)
            if not self._unread:
                _with_unread.discard(self)

    def _fill(self, ptr: int, nbytes: int, byte: int, stream: Any) -> None:
        if self.device is None:
            ctypes.memset(ptr, byte, nbytes)
            return
        with modes.changed(capture=None):  # A graph must not poison its arrays at each launch.
            fill(unordered(context_of(self.device), self.kind, ptr, nbytes), byte, stream=stream)

    def _inspect(self, block: _GuardedBlock, stream: Any) -> _Inspection:
        starts = block.ptr - _BAND, block.ptr + block.nbytes
        if self.device is None:
            bands = b"".join(ctypes.string_at(start, _BAND) for start in starts)
            return _Inspection(block, np.frombuffer(bands, np.uint8).reshape(2, _BAND))
        context = context_of(self.device)
        whole = unordered(context, self.kind, starts[0], block.nbytes + 2 * _BAND)
        both = whole.part(0, Layout(whole.layout.dtype, (2, _BAND), (starts[1] - starts[0], 1)))
        state = StreamChoice(stream).choose({"the allocation": both})
        copy = pinned_bytes(context, 2 * _BAND).part(0, dense(both))
        with modes.changed(capture=None):
            return _Inspection(block, copy.host_array(), state, copy_views(copy, both, state))


_with_unread: set[Guarded] = set()


@hooks.TICK.add
def _read_finished_inspections() -> None:
    for guarded in list(_with_unread):
        guarded._read_inspections()
