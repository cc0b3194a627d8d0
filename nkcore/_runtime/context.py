"""One device's state: its back end, streams, spare events and loaded built-in kernels."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nkcore._backends import Backend, Function
from nkcore._base import DeviceError
from nkcore._runtime import blockers, faults, hooks, libraries, modes, process
from nkcore._runtime.history import History, scanner
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline
from nkcore._runtime.whole_context import WholeContext

if TYPE_CHECKING:
    from nkcore._runtime.loading import BuiltinCompiler

# CUDA's names for the default stream. The per-thread one (2) is ordered both ways with it.
LAST_DEFAULT_HANDLE = 2
_FEW_MORTAL = 16
_SET_ASIDE = 32  # Strict ordering keeps this many dropped streams apart from new ones.


class Context:
    # Higher packages set these and know their types. They are here to save hot paths a hop.
    owner: Any  # the `Device`
    memory: Any  # its default resources
    pinned_memory: Any
    scratch: Any  # Heaps for our own needs, which stay out of the user's statistics and limits.
    staging: Any

    def __init__(self, backend: Backend, compiler: BuiltinCompiler) -> None:
        self.backend, self.compiler = backend, compiler
        self.kind, self.index = backend.kind, backend.index
        self.name = f"{backend.kind}:{backend.index}"
        self.spare_events: tuple[deque[Any], deque[Any]] = deque(), deque()  # plain, timing
        self.default_stream = StreamState(self, backend.default_stream, None)
        self.streams = weakref.WeakValueDictionary[int, StreamState]()  # all others, by handle
        self.own_streams: list[StreamState] = []
        self._unused: list[StreamState] = []
        self._mortal: list[StreamState] = []  # Other libraries' streams that we keep alive.
        self._retire_at = _FEW_MORTAL
        self.libraries: tuple[Any, Any] = None, None  # PyTorch and CuPy, once they are watched
        self.current_stream_of: list[Callable[[int], Any]] = []  # for each of them
        self.ask_libraries = None if backend.is_host else libraries.capture_probe(self)
        self.builtins: dict[str, Function] = {}
        # Other libraries' arrays can overlap in any way, so they share one history.
        self.foreign_history: History[Timeline] = History()
        scanner()

    @functools.cached_property
    def everything(self) -> WholeContext:
        return WholeContext(self)

    def check(self) -> None:
        if self.backend.failure is not None:
            raise DeviceError(self.backend.failure)

    def take_event(self, timing: bool) -> Any:
        """The caller holds the lock, and puts it back among the spares."""
        spares = self.spare_events[timing]
        return spares.pop() if spares else self.backend.create_event(timing)

    def take_stream(self, priority: int) -> StreamState:
        """Streams are reused and never destroyed, so a handle that we gave out cannot dangle."""
        process.drain()
        self._unused = [stream for stream in self._unused if not stream.users]
        for stream in self._spare_streams(priority):
            is_over = stream.order.is_over(stream.position)
            if stream.is_done(stream.advance()) and not _has_failure(stream):
                if is_over:
                    stream.observe(stream.position)
                self._unused.remove(stream)
                stream.forget_name()
                return stream
        stream = StreamState(self, self.backend.create_stream(priority), priority)
        self.own_streams.append(stream)
        self.streams[stream.handle] = stream
        return stream

    def _spare_streams(self, priority: int) -> list[StreamState]:
        """Best first. A reused stream comes after its old work, which could hide a race."""
        newest = [stream for stream in reversed(self._unused) if stream.priority == priority]
        if modes.ordering_now() is not modes.STRICT:
            return newest
        return [one for one in newest if one.order.is_over(one.position)] + newest[_SET_ASIDE:]

    def release_stream(self, stream: StreamState) -> None:
        stream.users -= 1
        if not stream.users and stream.priority is not None and stream not in self._unused:
            self._unused.append(stream)

    def stream_for(self, handle: int, owner: object = None) -> StreamState:
        """Any stream on this device. `owner` keeps another library's stream alive."""
        # The CPU device's default stream has an address for its handle.
        if handle <= LAST_DEFAULT_HANDLE or handle == self.default_stream.handle:
            return self.default_stream
        stream = self.streams.get(handle)
        if stream is not None and (owner is None or stream.owner is owner):
            return stream
        with process.lock:
            stream = self.streams.get(handle)
            if stream is None:
                stream = self.streams[handle] = StreamState(self, handle, None)
                stream.expose()
            if owner is not None and stream.owner is None and stream.priority is None:
                stream.owner = owner
                if libraries.dies_with(owner):
                    self._mortal.append(stream)
                    if len(self._mortal) > self._retire_at:
                        self.retire_streams()
            return stream

    def retire_streams(self) -> None:
        for stream in list(self._mortal):
            if stream.try_retire():
                self._mortal.remove(stream)
                del self.streams[stream.handle]
        self._retire_at = _FEW_MORTAL + 2 * len(self._mortal)


def _has_failure(stream: StreamState) -> bool:
    """Whether a wait on this idle stream would raise, for a kernel or for a peer."""
    is_cut_off = any(not one.is_spent() for one in blockers.ahead_of([stream.dependencies]))
    return is_cut_off or faults.lies_behind_one(stream)


opened: dict[str, Context] = {}


def watch_libraries() -> None:
    for context in list(opened.values()):
        libraries.watch(context)


libraries.on_arrival(watch_libraries)


@hooks.POLL.add
def _tend_streams() -> None:
    for context in list(opened.values()):
        if context.backend.failure is None:
            context.retire_streams()
            libraries.watch(context)
