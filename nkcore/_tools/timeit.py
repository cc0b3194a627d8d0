"""`nk.timeit`: the timed work is queued behind a latch, so the device never waits for the host."""

from __future__ import annotations

import contextlib
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat, starmap
from typing import Any

from nkcore._array.array import Array
from nkcore._array.creation import zeros
from nkcore._base import LatchError, MiB, OutOfMemoryError, parse_bytes
from nkcore._base.interrupts import call_user, checkpoint
from nkcore._device import Device, Pool, context_of, default_context
from nkcore._device.stream import Event, Stream, as_stream, state_of
from nkcore._ops.compare import compare
from nkcore._ops.copy import copy
from nkcore._ops.latch import Latch
from nkcore._runtime import blockers, libraries, modes, process
from nkcore._runtime.context import opened
from nkcore._runtime.observers import Observer, observing
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.timeline import Timeline
from nkcore._runtime.work import LatchLaunch, Work
from nkcore._tools.timing import Timing

_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 25
_SAMPLING_SECONDS = 0.25
_MOST_CALLS = 20  # in a batch
# Other libraries' launches cannot be counted, but each takes the device over a microsecond, so a
# batch this short cannot fill the driver's queue.
_BATCH_DEVICE_SECONDS = 0.0005
_BATCH_HOST_SECONDS = 0.05
_BATCH_OPERATIONS = blockers.QUEUE_LIMIT // 4  # A wait or a trace may add two events to each.
_LATCH_SECONDS = 0.3
_BEYOND_CACHES = 256 * MiB
_RUNS_LATER = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction

_one_at_a_time = threading.RLock()
_copy_bandwidths: dict[Device, float] = {}


class _StreamsInUse(Observer):
    """The streams that this thread queues work on, in the order of their first use."""

    def __init__(self, streams: Iterable[Stream] = ()) -> None:
        self._thread = threading.get_ident()
        self.streams = {state_of(stream): stream for stream in streams}
        self.operations = 0

    def wrap(self, stream: StreamState, work: Work, wrapped: Work) -> Work:
        if threading.get_ident() == self._thread and not isinstance(work, LatchLaunch):
            self.operations += 1
            if stream not in self.streams:
                self.streams[stream] = Stream(stream)
                self.join(self.streams[stream])
        return wrapped

    def waits(self, stream: StreamState, other: Timeline, position: int) -> None:
        self.operations += threading.get_ident() == self._thread

    def join(self, stream: Stream) -> None:
        pass


class _Sample(_StreamsInUse):
    """Starts all its streams from one event on each device, and takes the last to end."""

    def __init__(self, streams: list[Stream], latch_seconds: float | None) -> None:
        super().__init__(streams)
        self._latch_seconds = latch_seconds
        self._latches: list[Latch] = []
        self._starts: dict[Device, Event] = {}

    def join(self, stream: Stream) -> None:
        if (start := self._starts.get(stream.device)) is not None:
            stream.wait(start)
            return
        if self._latch_seconds is not None:
            self._latches.append(Latch(stream, timeout=self._latch_seconds))
        self._starts[stream.device] = stream.record(timing=True)

    def seconds_each(self, fn: Callable[[], object], calls: int) -> float | None:
        """`None` if the work could not be held until all of it was queued."""
        try:
            for stream in self.streams.values():
                self.join(stream)
            with observing(self):
                for _ in range(calls):
                    call_user(fn)
            ends = [stream.record(timing=True) for stream in self.streams.values()]
        except (LatchError, TimeoutError, MemoryError):
            # The latch can cause each. One that it did not comes again when nothing is held.
            if not self._latches:
                raise
            return None
        finally:
            for latch in self._latches:
                latch.release()
        seconds = max(end.elapsed_since(self._starts[end.device]) for end in ends)
        return None if any(latch.timed_out for latch in self._latches) else seconds / calls


class _WarmedUp:
    """A function that has been warmed up, and the streams that it uses."""

    def __init__(self, fn: Callable[[], object], stream: Stream | None) -> None:
        self._fn = fn
        self._named = [] if stream is None else [stream]
        self.streams = list(self._named)
        for context in list(opened.values()):  # Earlier work is no part of the first call.
            if context.backend.failure is None:
                context.owner.synchronize()
        self.first_call = self._watch_one_call()[1]
        self._host_seconds, _, self._operations = self._watch_one_call()
        self.is_held = self._operations < blockers.QUEUE_LIMIT - _MOST_CALLS

    def _watch_one_call(self) -> tuple[float, float, int]:
        usage = _StreamsInUse(self._named)
        with observing(usage):
            start = time.perf_counter()
            result = call_user(self._fn)
            returned = time.perf_counter()
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("timeit takes a plain function, and this one returns a coroutine")
        del result
        seen = list(usage.streams.values()) or [default_context().owner.default_stream]
        unseen = [] if self._named else _library_streams({stream.device for stream in seen})
        self.streams = list({state_of(s): s for s in (*seen, *unseen)}.values())
        self.drain()
        return returned - start, time.perf_counter() - start, usage.operations

    def drain(self) -> None:
        for stream in self.streams:
            stream.synchronize()
        for device in {stream.device for stream in self.streams}:
            device.synchronize()

    def device_samples(self, flush: Callable[[], None] | None = None) -> tuple[float, ...]:
        calls = 1 if flush else self._calls_in_a_batch(self._sample(1)[0])
        samples: list[float] = []
        for _ in _rounds():
            was_held = self.is_held
            seconds, calls = self._sample(calls, flush)
            samples.append(seconds)
            if was_held and not self.is_held:  # The two kinds of sample must not be mixed.
                return self.device_samples(flush)
        return tuple(samples)

    def _calls_in_a_batch(self, device_seconds: float) -> int:
        most = min(
            _BATCH_DEVICE_SECONDS / max(device_seconds, 1e-9),
            _BATCH_HOST_SECONDS / max(self._host_seconds, 1e-9),
            _BATCH_OPERATIONS / max(self._operations, 1),
            _MOST_CALLS if self.is_held else 1,
        )
        return max(1, int(most))

    def _sample(self, calls: int, flush: Callable[[], None] | None = None) -> tuple[float, int]:
        """Seconds for one call, and the size of batch that worked."""
        # One timeout may be a pause of the host's. A second, for a single call, is the function's.
        for size in (calls, 1) if self.is_held else ():
            if flush:
                flush()
            patience = _LATCH_SECONDS + 2 * size * self._host_seconds
            seconds = _Sample(self.streams, patience).seconds_each(self._fn, size)
            if seconds is not None:
                return seconds, size
            self.drain()
        self.is_held = False
        if flush:
            flush()
        seconds = _Sample(self.streams, None).seconds_each(self._fn, 1)
        assert seconds is not None
        return seconds, 1

    def host_samples(self, device_seconds: float) -> tuple[float, ...]:
        """Taken apart from the others, because a latch and an observer both slow a launch down."""
        fn, calls, samples = self._fn, self._calls_in_a_batch(device_seconds), []
        for _ in _rounds():
            start = time.perf_counter()
            call_user(deque, starmap(fn, repeat((), calls)), 0)  # No frame of ours is timed.
            samples.append((time.perf_counter() - start) / calls)
            self.drain()
        return tuple(samples)


def _rounds() -> Iterator[int]:
    end = time.monotonic() + _SAMPLING_SECONDS
    for number in range(_MOST_SAMPLES):
        if number >= _FEWEST_SAMPLES and time.monotonic() > end:
            return
        checkpoint()
        yield number


def _library_streams(devices: Iterable[Device]) -> list[Stream]:
    """Where CuPy, PyTorch and Numba queue work that nkcore does not see."""
    gpus = [context_of(device) for device in devices if device.kind == "cuda"]
    return [
        Stream(stream)
        for gpu in gpus
        for stream in (*libraries.current_streams(gpu), gpu.default_stream)
    ]


@contextlib.contextmanager
def _scratch(stream: Stream, parts: int) -> Iterator[Array]:
    """Rows that no cache can hold, from a pool that leaves nothing behind."""
    nbytes = min(_BEYOND_CACHES, state_of(stream).backend.total_memory // 32)
    with (
        Pool(stream.device) as pool,
        zeros((parts, nbytes // 4), "uint32", memory=pool, stream=stream) as rows,
    ):
        yield rows


def copy_bandwidth(device: Device) -> float | None:
    if device not in _copy_bandwidths:
        try:
            with device.stream(name="timeit") as stream, _scratch(stream, 2) as rows:
                subject = _WarmedUp(lambda: copy(rows[0], rows[1], stream=stream), stream)
                _copy_bandwidths[device] = rows.nbytes / min(subject.device_samples())
        except OutOfMemoryError:  # The user's timing is worth having without it.
            return None
    return _copy_bandwidths[device]


def _flushed_samples(subject: _WarmedUp) -> tuple[float, ...]:
    streams = {stream.device: stream for stream in subject.streams}.values()
    with contextlib.ExitStack() as stack:
        buffers = [(stack.enter_context(_scratch(stream, 1)), stream) for stream in streams]

        def flush() -> None:
            # By reading: a write would leave the timed work to clean the cache.
            for buffer, stream in buffers:
                compare(buffer, 0, stream=stream).synchronize()

        return subject.device_samples(flush)


def timeit(
    fn: Callable[[], object],
    *,
    stream: Any = None,
    nbytes: int | str | None = None,
    flush_cache: bool = False,
) -> Timing:
    """Call `fn()` many times, and measure one call on the device and on the host. This blocks.

    The device time covers every stream on which `fn` queues nkcore's work from this thread. For
    other libraries' work it covers `stream`, or by default their current streams. If `fn`
    synchronizes, the device time includes the host's, and the result says so.

    `nbytes`, the bytes that one call reads plus writes, gives a bandwidth. `flush_cache` empties
    the device's caches before each call.

    Raises:
        LatchError: A latch is held, and timing would wait for it.
    """
    if not callable(fn) or any(test(fn) for test in _RUNS_LATER):
        raise TypeError(f"timeit takes a plain function of no arguments, not {fn!r}")
    size = None if nbytes is None else parse_bytes(nbytes, "nbytes")
    chosen = as_stream(stream)
    process.check_not_forked()
    modes.refuse_in_capture("timing")
    with _one_at_a_time:
        if blockers.is_latch_held():
            raise LatchError("timeit waits for the device, so release the latch that is held first")
        if chosen is None:
            default_context()  # Opening it is no part of the first call.
        subject = _WarmedUp(fn, chosen)
        samples = _flushed_samples(subject) if flush_cache else subject.device_samples()
        return Timing(
            samples=samples,
            host_samples=subject.host_samples(min(samples)),
            first_call=subject.first_call,
            includes_host=not subject.is_held,
            flush_cache=bool(flush_cache),
            nbytes=size,
            copy_bandwidth=None if size is None else copy_bandwidth(subject.streams[0].device),
        )
