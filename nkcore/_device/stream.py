"""Streams and events."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, NoReturn, Self

from nkcore._backends.cuda import driver
from nkcore._base import Closing, Deadline, Displayed, closed
from nkcore._device.core import Device, context_of
from nkcore._runtime import blockers, loading, modes, process
from nkcore._runtime.blockers import Blocker
from nkcore._runtime.context import LAST_DEFAULT_HANDLE, Context, opened
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import CapturedEvent, RecordedEvent, Timeline
from nkcore._runtime.waits import Wait


class Point(NamedTuple):
    """Where an event lies, and the other processes' unfinished work that lies before it."""

    timeline: Timeline
    position: int
    peer_work: list[Blocker]


class Event(Closing):
    """One point in one stream, made by `Stream.record`. It is never recorded again."""

    def __init__(self, context: Context, point: Point, timed: RecordedEvent | None = None) -> None:
        self._context, self._timed = context, timed
        self._point: Point | None = point

    @property
    def device(self) -> Device:
        device: Device = self._context.owner
        return device

    @property
    def is_done(self) -> bool:
        with process.lock:
            return self._as_wait().poll()

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work recorded before this event has finished.

        A timeout or Ctrl-C abandons the wait, not the work, and you may wait again.

        Raises:
            TimeoutError: The work was not done within `timeout` seconds.
            PeerError: It depended on a process that died first.
        """
        self._as_wait().block(Deadline(timeout))

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Cancelling abandons only the wait."""
        return self._as_wait().suspend(self)

    def _as_wait(self) -> Wait:
        timeline, position, peer_work = point_of(self)
        return Wait({timeline: position}, peer_work)

    def elapsed_since(self, start: Event) -> float:
        """Seconds from `start` to this event, after waiting for both."""
        if not isinstance(start, Event):
            raise TypeError(f"expected an Event, not {type(start).__name__}")
        point_of(start), point_of(self)
        first, last = start._timed, self._timed
        if first is None or last is None:
            raise ValueError("both events must come from record(timing=True) in this process")
        same_device("the start event", start.device, "the end event", self.device)
        start.synchronize()
        self.synchronize()
        return self._context.backend.elapsed(first.handle, last.handle)

    @property
    def closed(self) -> bool:
        return self._point is None

    def close(self) -> None:
        """Waits that are already queued stay valid."""
        self._point = self._timed = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event cannot be pickled or copied; send it through multiprocessing")

    def __repr__(self) -> str:
        return f"<nkcore.Event on {self._context.name}{', closed' * self.closed}>"


class Stream(Closing, Displayed):
    """A queue of work on one device. Get one from `Device.stream()` or `Stream.borrow()`."""

    _state: StreamState | None = None

    def __init__(self, state: StreamState, name: str | None = None) -> None:
        if not isinstance(state, StreamState):
            raise TypeError("get a Stream from device.stream() or Stream.borrow(obj)")
        self._context, self._name = state.context, name
        with process.lock:
            state.users += 1
            if name is not None:
                state.label = f"stream {name!r}"
            self._releases = [functools.partial(state.context.release_stream, state)]
            self._state = state

    @staticmethod
    def borrow(obj: Any) -> Stream:
        """Wrap any object with `__cuda_stream__`, and keep it alive."""
        if isinstance(obj, Stream):
            return Stream(state_of(obj), obj.name)
        handle = _handle_of(obj)
        return Stream(_context_of_stream(obj, handle).stream_for(handle, obj))

    @property
    def device(self) -> Device:
        device: Device = self._context.owner
        return device

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def handle(self) -> int:
        """The `CUstream`, on a GPU."""
        state = state_of(self)
        state.expose()
        return state.handle

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if self._context.backend.is_host:
            raise AttributeError("a stream of the CPU device is not a CUDA stream")
        return lambda: (0, self.handle)

    def record(self, timing: bool = False) -> Event:
        """An event after all the work queued so far. `timing=True` allows `elapsed_since`."""
        modes.refuse_in_capture("recording an event")
        stream = state_of(self)
        if blockers.listed:
            blockers.admit(stream)
        with process.lock:
            if stream is not stream.context.default_stream and stream.is_capturing():
                return Event(stream.context, Point(CapturedEvent(stream), 1, []))
            position = stream.advance()
            event = stream.record(bool(timing))
            blockers.count(stream)
            point = Point(stream, position, _peer_work(stream))
            return Event(stream.context, point, event if timing else None)

    def wait(self, event_or_stream: Event | Stream | Any) -> None:
        """Order later work on this stream after an event, or after a stream's work so far.

        The host does not block.
        """
        modes.refuse_in_capture("a wait between streams")
        stream = state_of(self)
        if isinstance(event_or_stream, Event):
            event = event_or_stream
        else:
            event = Stream.borrow(event_or_stream).record()
        timeline, position, peer_work = point_of(event)
        if event._context.kind != self._context.kind:
            raise ValueError(
                f"a stream on {self._context.name} cannot wait for work on {event.device.name}; "
                "synchronize that first"
            )
        for blocker in peer_work:
            blocker.check()
            loading.load_builtins(self._context)
        if blockers.listed:
            blockers.admit(stream)
        with process.lock:
            stream.wait_for(timeline, position)
            for blocker in peer_work:
                blocker.taints_stream = True
                stream.wait_for(blocker.timeline, blocker.position)
            blockers.count(stream)

    @property
    def is_done(self) -> bool:
        with process.lock:
            stream = state_of(self)
            if is_idle := stream.is_idle():
                stream.observe(stream.advance())
            return is_idle

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work queued so far, by any library, has finished.

        A timeout or Ctrl-C abandons the wait, not the work, and you may wait again.

        Raises:
            TimeoutError: The work was not done within `timeout` seconds.
            PeerError: It depended on a process that died first.
        """
        deadline = Deadline(timeout)
        self._as_wait().block(deadline)

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Cancelling abandons only the wait."""
        return self._as_wait().suspend(self)

    def _as_wait(self) -> Wait:
        stream = state_of(self)
        with process.lock:
            return Wait({stream: stream.advance()}, _peer_work(stream))

    def to_cupy(self) -> Any:
        """The same stream as a `cupy.cuda.Stream`."""
        handle = self._gpu_handle("CuPy")
        import cupy

        with cupy.cuda.Device(self._context.index):
            if handle <= LAST_DEFAULT_HANDLE:
                return cupy.cuda.Stream.null
            if hasattr(cupy.cuda.Stream, "from_external"):
                return cupy.cuda.Stream.from_external(Stream.borrow(self))
            stream = cupy.cuda.ExternalStream(handle, self._context.index)  # CuPy 13
        stream._nkcore_stream = Stream.borrow(self)
        return stream

    def to_torch(self) -> Any:
        """The same stream as a `torch.cuda.Stream`."""
        handle = self._gpu_handle("PyTorch")
        import torch

        if handle <= LAST_DEFAULT_HANDLE:
            return torch.cuda.default_stream(self._context.index)
        stream = torch.cuda.ExternalStream(handle, device=self._context.index)
        stream._nkcore_stream = Stream.borrow(self)
        return stream

    def to_numba(self) -> Any:
        """The same stream for a plain `@cuda.jit` launch, which takes only Numba's own."""
        handle = self._gpu_handle("Numba")
        from numba import cuda

        with cuda.gpus[self._context.index]:
            if handle <= LAST_DEFAULT_HANDLE:
                return cuda.legacy_default_stream()
            stream = cuda.external_stream(handle)
        stream._nkcore_stream = Stream.borrow(self)
        return stream

    def _gpu_handle(self, library: str) -> int:
        if self._context.backend.is_host:
            raise TypeError(f"{library} has no streams on {self._context.name}")
        return self.handle

    @property
    def closed(self) -> bool:
        return self._state is None

    def close(self) -> None:
        """Queued work still runs. Closing a device's default stream does nothing."""
        if self is not self.device.default_stream:
            self.__del__()

    def __del__(self, _drop: Any = process.dropped.append) -> None:
        if self._state is not None:
            self._state = None
            try:
                _drop(self._releases.pop())
            except IndexError:  # Another thread closed it at the same moment.
                return

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled or copied; send an event from .record()")

    def __repr__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        return f"<nkcore.Stream{name} on {self._context.name}{', closed' * self.closed}>"


def point_of(event: Event) -> Point:
    event._context.check()
    if (point := event._point) is None:
        raise closed("Event")
    return point


def state_of(stream: Stream) -> StreamState:
    stream._context.check()
    if (state := stream._state) is None:
        raise closed("Stream")
    return state


def _peer_work(stream: StreamState) -> list[Blocker]:
    if not blockers.listed:
        return []
    blockers.prune()
    return [one for one in blockers.ahead_of([stream.dependencies]) if not one.is_latch]


def same_device(first: str, one: Device, second: str, other: Device) -> None:
    if one is not other:
        raise ValueError(
            f"{first} is on {one.name} but {second} is on {other.name}; move data between "
            "devices with nk.to_device or nk.copy"
        )


def as_stream(stream: Any) -> Stream | None:
    """Read a `stream=` argument. `None` and `0` give `None`: the device is yet to be chosen."""
    if stream is None or type(stream) is Stream:
        return stream
    if type(stream) is int and stream == 0:
        return None
    return Stream.borrow(stream)


def _handle_of(obj: Any) -> int:
    protocol = getattr(obj, "__cuda_stream__", None)
    if protocol is None:
        # Before CuPy 14 and PyTorch 2.10.
        for module, attribute in (
            ("cupy.cuda.stream", "ptr"),
            ("torch.cuda.streams", "cuda_stream"),
        ):
            if any(kind.__module__ == module for kind in type(obj).__mro__) and hasattr(
                obj, attribute
            ):
                return int(getattr(obj, attribute))
        raise TypeError(f"expected a Stream or an object with __cuda_stream__, not {obj!r}")
    match protocol() if callable(protocol) else protocol:
        case (0, int(handle)) if 0 <= handle < 1 << 64:
            return handle
        case answer:
            raise ValueError(f"__cuda_stream__ must give (0, handle), not {answer!r}")


def _context_of_stream(obj: Any, handle: int) -> Context:
    # The default stream's handle is the same on every GPU, so ask CuPy and PyTorch first.
    index = getattr(obj, "device_id", getattr(obj, "device_index", None))
    if isinstance(index, int) and index >= 0:
        return context_of(f"cuda:{index}")
    gpus = [known for known in list(opened.values()) if not known.backend.is_host]
    if handle <= LAST_DEFAULT_HANDLE:
        return gpus[0] if gpus else context_of("cuda")
    for gpu in gpus:
        if handle in gpu.streams or gpu.backend.owns_stream(handle):
            return gpu
    for index in range(max(driver.gpu_count(), 1)):
        if (gpu := context_of(f"cuda:{index}")).backend.owns_stream(handle):
            return gpu
    raise ValueError(f"{obj!r} is not a stream of any GPU's primary context")
