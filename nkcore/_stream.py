"""Streams and events."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any, NoReturn, Self

from nkcore import _builtins, _holds, _modes, _runtime
from nkcore._backends.cuda import driver
from nkcore._closing import Closing
from nkcore._deadline import Deadline
from nkcore._device import LAST_DEFAULT_HANDLE, Device, device, opened
from nkcore._errors import closed
from nkcore._holds import Hold
from nkcore._lane import Lane, Mark, Timeline
from nkcore._pending import Pending


class Event(Closing):
    """One point in one stream, made by `Stream.record`. It is never recorded again."""

    def __init__(
        self,
        device: Device,
        timeline: Timeline,
        position: int,
        suspects: list[Hold],
        timing_mark: Mark | None = None,
    ) -> None:
        self._device = device
        self._timeline: Timeline | None = timeline
        self._position = position
        self._suspects = suspects
        self._timing_mark = timing_mark

    @property
    def device(self) -> Device:
        return self._device

    def _open_timeline(self) -> Timeline:
        self._device._check()
        if (timeline := self._timeline) is None:
            raise closed("Event")
        return timeline

    @property
    def is_done(self) -> bool:
        with _runtime.lock:
            return self._pending().poll()

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work recorded before this event has finished.

        A timeout or Ctrl-C abandons the wait, not the work, and you may wait again.

        Raises:
            TimeoutError: The work was not done within `timeout` seconds.
            PeerError: It depended on a process that died first.
        """
        self._pending().block(Deadline(timeout))

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Cancelling abandons only the wait."""
        return self._pending().suspend(self)

    def _pending(self) -> Pending:
        return Pending({self._open_timeline(): self._position}, self._suspects)

    def elapsed_since(self, start: Event) -> float:
        """Seconds from `start` to this event, after waiting for both."""
        if not isinstance(start, Event):
            raise TypeError(f"expected an Event, not {type(start).__name__}")
        start._open_timeline(), self._open_timeline()
        first, last = start._timing_mark, self._timing_mark
        if first is None or last is None:
            raise ValueError("both events must come from record(timing=True) in this process")
        same_device("the start event", start.device, "the end event", self.device)
        start.synchronize()
        self.synchronize()
        return self._device._backend.elapsed(first.event, last.event)

    @property
    def closed(self) -> bool:
        return self._timeline is None

    def close(self) -> None:
        """Waits that are already queued stay valid."""
        self._timeline = self._timing_mark = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event cannot be pickled or copied; send it through multiprocessing")

    def __repr__(self) -> str:
        return f"<nkcore.Event on {self._device.name}{', closed' * self.closed}>"


class Stream(Closing):
    """A queue of work on one device. Get one from `Device.stream()` or `Stream.borrow()`."""

    _lane: Lane | None = None

    def __init__(self, lane: Lane, name: str | None = None) -> None:
        if not isinstance(lane, Lane):
            raise TypeError("get a Stream from device.stream() or Stream.borrow(obj)")
        self._device = lane.device
        self._name = name
        with _runtime.lock:
            lane.users += 1
            if name is not None:
                lane.label = f"stream {name!r}"
            self._releases = [functools.partial(lane.device._release_lane, lane)]
            self._lane = lane

    @staticmethod
    def borrow(obj: Any) -> Stream:
        """Wrap any object with `__cuda_stream__`, and keep it alive."""
        if isinstance(obj, Stream):
            return Stream(obj._open_lane(), obj.name)
        handle = _handle_of(obj)
        return Stream(_device_of_stream(obj, handle)._lane_for(handle, obj))

    @property
    def device(self) -> Device:
        return self._device

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def handle(self) -> int:
        """The `CUstream`, on a GPU."""
        return self._open_lane().handle

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if self._device._backend.is_host:
            raise AttributeError("a stream of the CPU device is not a CUDA stream")
        return lambda: (0, self.handle)

    def _open_lane(self) -> Lane:
        self._device._check()
        if (lane := self._lane) is None:
            raise closed("Stream")
        return lane

    def record(self, timing: bool = False) -> Event:
        """An event after all the work queued so far. `timing=True` allows `elapsed_since`."""
        _modes.refuse_in_capture("recording an event")
        lane = self._open_lane()
        if _holds.holds:
            _holds.admit(lane)
        with _runtime.lock:
            position = lane.advance()
            mark = lane.mark(bool(timing))
            _holds.count(lane)
            return Event(lane.device, lane, position, _suspects(lane), mark if timing else None)

    def wait(self, event_or_stream: Event | Stream | Any) -> None:
        """Order later work on this stream after an event, or after a stream's work so far.

        The host does not block.
        """
        _modes.refuse_in_capture("a wait between streams")
        lane = self._open_lane()
        if isinstance(event_or_stream, Event):
            event = event_or_stream
        else:
            event = Stream.borrow(event_or_stream).record()
        timeline = event._open_timeline()
        if event.device.kind != self._device.kind:
            raise ValueError(
                f"a stream on {self._device.name} cannot wait for work on {event.device.name}; "
                "synchronize that first"
            )
        for hold in event._suspects:
            hold.check()
            _builtins.load_all(self._device)
        if _holds.holds:
            _holds.admit(lane)
        with _runtime.lock:
            lane.follow(timeline, event._position)
            for hold in event._suspects:
                hold.taints_stream = True
                lane.follow(hold.timeline, hold.position)
            _holds.count(lane)

    @property
    def is_done(self) -> bool:
        with _runtime.lock:
            lane = self._open_lane()
            if is_idle := lane.is_idle():
                lane.observe(lane.advance())
            return is_idle

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work queued so far, by any library, has finished.

        A timeout or Ctrl-C abandons the wait, not the work, and you may wait again.

        Raises:
            TimeoutError: The work was not done within `timeout` seconds.
            PeerError: It depended on a process that died first.
        """
        deadline = Deadline(timeout)
        self._pending().block(deadline)

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Cancelling abandons only the wait."""
        return self._pending().suspend(self)

    def _pending(self) -> Pending:
        lane = self._open_lane()
        with _runtime.lock:
            return Pending({lane: lane.advance()}, _suspects(lane))

    def to_cupy(self) -> Any:
        """The same stream as a `cupy.cuda.Stream`."""
        handle = self._gpu_handle("CuPy")
        import cupy

        with cupy.cuda.Device(self._device.index):
            if handle <= LAST_DEFAULT_HANDLE:
                return cupy.cuda.Stream.null
            return cupy.cuda.Stream.from_external(Stream.borrow(self))

    def to_torch(self) -> Any:
        """The same stream as a `torch.cuda.Stream`."""
        handle = self._gpu_handle("PyTorch")
        import torch

        if handle <= LAST_DEFAULT_HANDLE:
            return torch.cuda.default_stream(self._device.index)
        stream = torch.cuda.ExternalStream(handle, device=self._device.index)
        stream._nkcore_stream = Stream.borrow(self)
        return stream

    def to_numba(self) -> Any:
        """The same stream for a plain `@cuda.jit` launch, which takes only Numba's own."""
        handle = self._gpu_handle("Numba")
        from numba import cuda

        with cuda.gpus[self._device.index]:
            if handle <= LAST_DEFAULT_HANDLE:
                return cuda.legacy_default_stream()
            stream = cuda.external_stream(handle)
        stream._nkcore_stream = Stream.borrow(self)
        return stream

    def _gpu_handle(self, library: str) -> int:
        if self._device._backend.is_host:
            raise TypeError(f"{library} has no streams on {self._device.name}")
        return self.handle

    @property
    def closed(self) -> bool:
        return self._lane is None

    def close(self) -> None:
        """Queued work still runs. Closing a device's default stream does nothing."""
        if self is not self._device._default_stream:
            self.__del__()

    def __del__(self, _drop: Any = _runtime.dropped.append) -> None:
        if self._lane is not None:
            self._lane = None
            try:
                _drop(self._releases.pop())
            except IndexError:  # Another thread closed it at the same moment.
                return

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled or copied; send an event from .record()")

    def __repr__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        return f"<nkcore.Stream{name} on {self._device.name}{', closed' * self.closed}>"

    def _repr_html_(self) -> str | None:
        from nkcore._notebook import objects

        return objects.stream(self)


def _suspects(lane: Lane) -> list[Hold]:
    if not _holds.holds:
        return []
    _holds.prune()
    return [hold for hold in _holds.ahead_of([lane.clock]) if not hold.is_latch]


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
        raise TypeError(f"expected a Stream or an object with __cuda_stream__, not {obj!r}")
    match protocol() if callable(protocol) else protocol:
        case (0, int(handle)) if 0 <= handle < 1 << 64:
            return handle
        case answer:
            raise ValueError(f"__cuda_stream__ must give (0, handle), not {answer!r}")


def _device_of_stream(obj: Any, handle: int) -> Device:
    # The default stream's handle is the same on every GPU, so ask CuPy and PyTorch first.
    index = getattr(obj, "device_id", getattr(obj, "device_index", None))
    if isinstance(index, int) and index >= 0:
        return device(f"cuda:{index}")
    gpus = [known for known in list(opened.values()) if not known._backend.is_host]
    if handle <= LAST_DEFAULT_HANDLE:
        return gpus[0] if gpus else device("cuda")
    for gpu in gpus:
        if handle in gpu._lanes or gpu._backend.owns_stream(handle):
            return gpu
    for index in range(max(driver.gpu_count(), 1)):
        if (gpu := device(f"cuda:{index}"))._backend.owns_stream(handle):
            return gpu
    raise ValueError(f"{obj!r} is not a stream of any GPU's primary context")
