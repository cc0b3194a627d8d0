"""One set's backlog and its queue of waiters.

An event is never handed to a waiter. It stays in the backlog until the waiter whose turn it is
comes and takes it, in the same step that returns it to the caller. So a waiter that is cancelled,
times out or loses its loop has nothing to lose, and nothing overtakes anything.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
import time
from collections import deque
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from nkcore._base import SLICE, DeviceError, as_seconds, closed
from nkcore._base.interrupts import checkpoint
from nkcore.system._record import OVERFLOW, EventRecord

if TYPE_CHECKING:
    import asyncio

BACKLOG_LIMIT = 16_384
_ROOM_FOR_ERRORS = 16  # beyond the limit

Entry = EventRecord | DeviceError


class _Waiter:
    """A thread that blocks."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = math.inf if timeout is None else as_seconds(timeout)
        self.end = time.monotonic() + self.timeout
        self.thread = threading.get_ident()
        self._bell = threading.Lock()

    def arm(self) -> None:
        self._bell.acquire(blocking=False)

    def sleep(self) -> None:
        self._bell.acquire(timeout=max(0.0, min(SLICE, self.end - time.monotonic())))

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been rung already.
            self._bell.release()


class _Task(_Waiter):
    """A task that is suspended."""

    future: asyncio.Future[None]

    def __init__(self, timeout: float | None, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(timeout)
        self.loop = loop
        self.is_collected = self._is_armed = False

    def arm(self) -> None:
        self.future, self._is_armed = self.loop.create_future(), True

    def wake(self) -> None:
        if self._is_armed:
            self._is_armed = False
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.loop.call_soon_threadsafe(_resolve, self.future)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Mailbox:
    def __init__(self, name: str, ignored: Collection[str] = ()) -> None:
        self.is_closed = False  # A finalizer may set it without the lock: then nobody is waiting.
        self._name, self._ignored = name, ignored
        self._pid = os.getpid()
        # Re-entrant, because a signal handler or the collector may call `close` inside it.
        self._lock = threading.RLock()
        self._backlog: deque[Entry] = deque()
        self._waiters: dict[_Waiter, None] = {}  # in order of arrival
        self._blocked_threads: set[int] = set()
        self._last_word: str | None = None  # why nothing more will come

    def deliver(self, entries: Iterable[Entry], last_word: str | None = None) -> None:
        """Also call it regularly with nothing: no one tells us when a loop stops or closes."""
        with self._lock:
            for entry in entries:
                self._keep(entry)
            self._last_word = last_word
            self._wake_first()

    def _keep(self, entry: Entry) -> None:
        backlog = self._backlog
        last = backlog[-1] if backlog else None
        if isinstance(entry, DeviceError):
            if isinstance(last, DeviceError) and last.args == entry.args:
                return  # A lasting failure is met at every poll.
            room = BACKLOG_LIMIT + _ROOM_FOR_ERRORS
        elif entry.kind in self._ignored:
            return
        else:
            room = BACKLOG_LIMIT
        if len(backlog) < room:
            backlog.append(entry)
        elif isinstance(last, EventRecord) and last.kind == OVERFLOW:
            backlog[-1] = dataclasses.replace(last, data=last.data + 1)
        else:
            backlog.append(EventRecord(OVERFLOW, 1, time.time()))

    def wait(self, timeout: float | None) -> EventRecord:
        waiter = _Waiter(timeout)
        self._check_process()
        try:
            while (event := self._try(waiter)) is None:
                checkpoint()
                waiter.sleep()
        except BaseException:
            self._leave(waiter)
            raise
        return event

    async def wait_async(self, timeout: float | None) -> EventRecord:
        import asyncio

        task = _Task(timeout, asyncio.get_running_loop())
        self._check_process()
        timer = None
        try:
            while (event := self._try(task)) is None:
                if task.end < math.inf:
                    timer = task.loop.call_later(task.end - time.monotonic(), _resolve, task.future)
                await task.future
                if timer is not None:
                    timer.cancel()
        except GeneratorExit:
            task.is_collected = True  # The collector may have struck inside the lock.
            raise
        except BaseException:
            if timer is not None:
                timer.cancel()
            self._leave(task)
            raise
        return event

    def take(self, limit: float) -> list[EventRecord]:
        self._check_process()
        with self._lock:
            self._check_open()
            events: list[EventRecord] = []
            if self._first() is None:  # Otherwise they were here first.
                while self._has_news() and len(events) < limit:
                    if events and not (self._backlog and isinstance(self._backlog[0], EventRecord)):
                        break  # The error keeps for the next call.
                    events.append(self._pop())
            return events

    def close(self) -> None:
        self.is_closed = True
        if self._pid == os.getpid():
            with self._lock:
                for waiter in self._waiters:
                    waiter.wake()

    def _try(self, waiter: _Waiter) -> EventRecord | None:
        """Take the waiter's event, or keep its place and make it ready to sleep."""
        with self._lock:
            self._check_open()
            self._waiters[waiter] = None
            if not isinstance(waiter, _Task):
                self._blocked_threads.add(waiter.thread)
            if self._has_news() and self._first() is waiter:
                event = self._pop()
                self._remove(waiter)
                return event
            if time.monotonic() >= waiter.end:
                if self._last_word is not None:
                    raise DeviceError(self._last_word)
                raise TimeoutError(f"no event came within {waiter.timeout:g} s")
            waiter.arm()
            self._check_open()  # A `close` from inside the lock found it not yet armed.
            return None

    def _leave(self, waiter: _Waiter) -> None:
        with self._lock:
            self._remove(waiter)

    def _remove(self, waiter: _Waiter) -> None:
        self._waiters.pop(waiter, None)
        if not isinstance(waiter, _Task):
            self._blocked_threads.discard(waiter.thread)
        self._wake_first()

    def _has_news(self) -> bool:
        return bool(self._backlog) or self._last_word is not None

    def _pop(self) -> EventRecord:
        if not self._backlog:
            raise DeviceError(self._last_word)
        entry = self._backlog.popleft()
        if isinstance(entry, DeviceError):
            raise DeviceError(*entry.args)  # Other sets may hold the same one.
        return entry

    def _first(self) -> _Waiter | None:
        """The earliest waiter that is able to come. A task whose loop is paused keeps its place."""
        first, gone = None, []
        for waiter in self._waiters:
            if isinstance(waiter, _Task):
                if waiter.is_collected or waiter.loop.is_closed():
                    gone.append(waiter)
                    continue
                if not waiter.loop.is_running() or waiter.thread in self._blocked_threads:
                    continue
            first = waiter
            break
        for waiter in gone:
            del self._waiters[waiter]
        return first

    def _wake_first(self) -> None:
        if (first := self._first()) is not None and self._has_news():
            first.wake()

    def _check_open(self) -> None:
        if self.is_closed:
            raise closed(self._name)

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise DeviceError(
                f"this {self._name} was opened before the process forked; open one in the child"
            )
