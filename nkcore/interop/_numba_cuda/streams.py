"""Streams that block the default stream and are blocked by it, and events that can be reused."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from nkcore._device import Device, Event, Stream, context_of, point_of, state_of
from nkcore._memory.callers import warn_caller
from nkcore.interop._numba_cuda import selection
from nkcore.interop._numba_cuda.errors import invalid, not_served, translating

_LEGACY, _PER_THREAD = 1, 2  # CUDA's handles for them
_MANY_STREAMS = 32

_by_handle: weakref.WeakValueDictionary[int, NumbaStream] = weakref.WeakValueDictionary()
_per_thread = threading.local()

_PATIENCE = 5.0  # seconds
_STUCK = (
    "this call is waiting for a stream's callback to return. Under nkcore nothing can be queued "
    "behind a callback, so it must not wait for this thread."
)
_in_callback: set[threading.Thread] = set()


class Handle(ctypes.c_void_p):
    """Programs read it as `handle.value` and as `int(handle)`."""

    def __int__(self) -> int:
        return self.value or 0


class NumbaStream:
    """An external stream, which the driver orders if it is a blocking one."""

    external = True

    def __init__(self, inner: Stream) -> None:
        self.inner = inner
        self.callback: threading.Thread | None = None  # the last, which waits for the others

    def ready(self) -> Stream:
        """Call before queueing any work. It gives the stream, ordered as CUDA would have it."""
        self.finish_callbacks()
        return self.inner

    def finish_callbacks(self) -> None:
        if (callback := self.callback) is not None:
            while callback.is_alive():
                running = set(_in_callback)
                callback.join(_PATIENCE)
                if running & _in_callback:
                    warn_caller(_STUCK)
                    break
            callback.join()
            if self.callback is callback:
                self.callback = None

    @translating
    def synchronize(self) -> None:
        self.ready().synchronize()

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator[NumbaStream]:
        yield self
        self.synchronize()

    @translating
    def add_callback(self, callback: Callable[[Any, int, Any], object], arg: Any = None) -> None:
        """Later work must come after it, so the host waits for it before it queues any."""
        earlier, self.callback = self.callback, None
        event = self.ready().record()

        def run() -> None:
            if earlier is not None:
                earlier.join()
            status = 0
            try:
                translating(event.synchronize)()
            except Exception as error:
                status = getattr(error, "code", 999)
                warnings.warn(f"work before a stream callback failed: {error}", stacklevel=1)
            _in_callback.add(thread)
            try:
                callback(self, status, arg)
            except Exception as error:
                warnings.warn(f"Exception in stream callback: {error}", stacklevel=1)
            finally:
                _in_callback.remove(thread)

        thread = threading.Thread(target=run, name="stream callback")
        thread.start()
        self.callback = thread

    @translating
    def async_done(self) -> asyncio.Future[NumbaStream]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[NumbaStream] = loop.create_future()

        def resolve(status: int) -> None:
            if not future.done() and status:
                future.set_exception(Exception(f"Stream error {status}"))
            elif not future.done():
                future.set_result(self)

        self.add_callback(lambda _, status, __: loop.call_soon_threadsafe(resolve, status))
        return future

    def __int__(self) -> int:
        _by_handle.setdefault(handle := self.inner.handle, self)
        return handle

    @property
    def handle(self) -> Handle:
        return Handle(int(self))

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        return self.inner.__cuda_stream__

    def __repr__(self) -> str:
        return f"<{'External ' * self.external}CUDA stream {int(self)}>"


class DefaultStream(NumbaStream):
    external = False

    def __init__(self, device: Device) -> None:
        super().__init__(device.default_stream)
        self.busy: set[NumbaStream] = set()  # The blocking ones with work since this one's last.
        self._end: Event | None = None

    def end(self) -> Event:
        """Recorded once for its work so far: on a GPU a later one would wait for the busy ones."""
        end = self._end
        if end is None or point_of(end).position < state_of(self.inner).position:
            self._end = end = self.inner.record()
        return end

    def ready(self) -> Stream:
        if self.busy:
            for other in list(self.busy):
                self.busy.discard(other)
                other.finish_callbacks()
                self.inner.wait(other.inner)
        if self.callback is not None:
            self.finish_callbacks()
        return self.inner

    def __int__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<Default CUDA stream>"


class _BlockingStream(NumbaStream):
    external = False

    def __init__(self, device: Device) -> None:
        if (gpu := selection.select(device)) is None:
            super().__init__(device.stream())
        else:  # The driver then also orders the work that other libraries put on it.
            from cuda.core import StreamOptions

            made = gpu.create_stream(options=StreamOptions(nonblocking=False))
            super().__init__(Stream.borrow(made))
        self._default = default = default_of(device)
        if len(default.busy) > _MANY_STREAMS:  # Or they would pile up while it stays unused.
            default.ready()

    def ready(self) -> Stream:
        if self not in (default := self._default).busy:
            default.finish_callbacks()
            self.inner.wait(default.end())
            default.busy.add(self)
        return super().ready()


class _ExternalStream(NumbaStream):
    """As in numba-cuda, the driver sees the handle only at its first use. A bad one would crash."""

    def __init__(self, handle: int) -> None:
        self._handle, self.callback = handle, None

    @functools.cached_property
    def inner(self) -> Stream:  # type: ignore[override]
        if selection.current().kind != "cuda":
            raise not_served(f"cuda.external_stream({self._handle:#x}) on the CPU device")
        return Stream.borrow(SimpleNamespace(__cuda_stream__=lambda: (0, self._handle)))

    def __int__(self) -> int:
        return self._handle


class _ReturnedStream(NumbaStream):
    """One of ours that has come back by its handle."""

    def __init__(self, original: NumbaStream) -> None:
        self.inner, self._original = original.inner, original

    def ready(self) -> Stream:
        return self._original.ready()

    def add_callback(self, callback: Callable[[Any, int, Any], object], arg: Any = None) -> None:
        self._original.add_callback(lambda _, status, __: callback(self, status, arg))


@functools.cache
def default_of(device: Device) -> DefaultStream:
    return DefaultStream(device)


def given_or_default(stream: Any, device: Device | None = None) -> NumbaStream:
    """Reads a `stream` argument."""
    if isinstance(stream, NumbaStream):
        return stream
    if not stream:
        return default_of(device or selection.current())
    if not (isinstance(stream, Stream) or hasattr(stream, "__cuda_stream__")):
        raise TypeError(f"Expected a Stream object or 0, got {type(stream).__name__}")
    borrowed = Stream.borrow(stream)
    is_default = borrowed.handle == borrowed.device.default_stream.handle
    return default_of(borrowed.device) if is_default else NumbaStream(borrowed)


@translating
def stream() -> NumbaStream:
    return _BlockingStream(selection.current())


def default_stream() -> NumbaStream:
    return default_of(selection.current())


def per_thread_default_stream() -> NumbaStream:
    streams, name = vars(_per_thread), selection.current().name
    made: NumbaStream = streams.get(name) or streams.setdefault(name, stream())
    return made


@translating
def external_stream(ptr: int) -> NumbaStream:
    if not isinstance(ptr, int):
        raise TypeError("ptr for external stream must be an int")
    if ptr in (0, _LEGACY):
        return default_stream()
    if ptr == _PER_THREAD and selection.current().kind != "cuda":
        return per_thread_default_stream()
    known = _by_handle.setdefault(ptr, _ExternalStream(ptr))
    return known if known.external else _ReturnedStream(known)


@translating
def synchronize_device(device: Device) -> None:
    default_of(device).ready()
    for each in list(_by_handle.values()):
        each.finish_callbacks()
    device.synchronize()
    if device.kind == "cuda":  # Other libraries' streams too.
        context_of(device).backend.synchronize()


def synchronize() -> None:
    synchronize_device(selection.current())


class NumbaEvent:
    """Until it is recorded, it counts as complete."""

    def __init__(self, timing: bool = True) -> None:
        self._timing = bool(timing)
        self._last: Event | None = None

    @translating
    def record(self, stream: Any = 0) -> None:
        self._last = given_or_default(stream).ready().record(self._timing)

    @translating
    def query(self) -> bool:
        return self._last is None or self._last.is_done

    @translating
    def synchronize(self) -> None:
        if self._last is not None:
            self._last.synchronize()

    @translating
    def wait(self, stream: Any = 0) -> None:
        if self._last is not None:
            given_or_default(stream).ready().wait(self._last)

    @translating
    def elapsed_time(self, evtend: NumbaEvent) -> float:
        """In milliseconds."""
        if self._last is None or evtend._last is None or not (self._timing and evtend._timing):
            raise invalid("both events must have been recorded, with timing")
        return 1000 * evtend._last.elapsed_since(self._last)


def event_elapsed_time(evtstart: NumbaEvent, evtend: NumbaEvent) -> float:
    return evtstart.elapsed_time(evtend)
