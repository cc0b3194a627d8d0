"""A wire together with the tickets that were sent down it, which may outlast its channel."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from collections import deque
from typing import Any

from nkcore._base import Deadline, MiB, PeerError, format_bytes
from nkcore._runtime import hooks, process
from nkcore._sharing import borrower, exiting, handles, lender, loans, messages, transport
from nkcore._sharing.handles import Fields
from nkcore._sharing.peers import Patience
from nkcore._sharing.starting import Starting
from nkcore._sharing.wire import Wire

MAX_MESSAGE = 64 * MiB
_UNOPENED_SHARE = 8  # Unopened messages may keep up to an eighth of a device's memory.
_SIFT_EVERY = 1024

_open: weakref.WeakSet[Endpoint] = weakref.WeakSet()
_watched: set[Endpoint] = set()  # They have tickets out, are moving, or are yet to close.


class Endpoint:
    def __init__(self, connection: socket.socket, limit: int = MAX_MESSAGE) -> None:
        self.wire = Wire(connection, limit)
        self.is_claimed = False  # Until it is used, an end of a pair may be meant for a child.
        self.moving_to: Starting | None = None  # the process that it is an argument of
        self._unopened: deque[tuple[int, object, int]] = deque()  # ticket, memory, bytes
        self._unopened_bytes = self._most_bytes = 0
        self._sift_at = _SIFT_EVERY
        self._postponed: deque[messages.Arrival] = deque()
        self._is_inherited = self._is_abandoned = False
        _open.add(self)
        process.close_at_exit(self)

    def claim(self) -> None:
        self.finish_moving()
        self.is_claimed = True
        process.start_service()  # A forked child has none yet.

    def send(self, data: bytes, found: list[Fields], deadline: Deadline) -> None:
        """If this raises, the handles are withdrawn, unless Ctrl-C came as the message left."""
        wire, may_have_gone = self.wire, False
        try:
            if len(data) > wire.limit:
                raise ValueError(
                    f"this message pickles to {format_bytes(len(data))}, and a channel carries at "
                    f"most {format_bytes(wire.limit)}; send bulk data as an nkcore Array"
                )
            if not wire.sending.acquire(blocking=False):
                deadline.block(lambda seconds: wire.sending.acquire(timeout=seconds))
            try:
                if found and self._unopened_bytes > self._most_bytes:
                    self._wait_for_room(deadline)
                try:
                    wire.send(data, deadline)
                finally:
                    may_have_gone = wire.may_have_sent
                    if found and may_have_gone:  # Afterwards, not to keep the receiver waiting.
                        self._note_unopened(found)
            finally:
                wire.sending.release()
        except BaseException:
            if not may_have_gone:  # Otherwise its tickets last as long as the wire does.
                messages.withdraw(found)
            raise

    def _note_unopened(self, found: list[Fields]) -> None:
        assert lender.current is not None
        with process.lock:
            self._forget_opened(lender.current.table)
            if len(self._unopened) > self._sift_at:
                self._sift(lender.current.table)
            for handle in found:
                if (ticket := handle["ticket"]) is not None:
                    allocation = lender.known_memory.get(handle.get("memory", ("", 0)))
                    nbytes = 0 if allocation is None else allocation.nbytes
                    self._unopened.append((ticket, handle.get("memory"), nbytes))
                    self._unopened_bytes += nbytes
                    if allocation is not None:
                        self._most_bytes = (
                            allocation.context.backend.total_memory // _UNOPENED_SHARE
                        )
            _watched.add(self)

    @property
    def _is_crowded(self) -> bool:
        if self._unopened_bytes <= self._most_bytes:
            return False
        assert lender.current is not None
        with process.lock:
            self._sift(lender.current.table)
            distinct = {memory: nbytes for _, memory, nbytes in self._unopened}
        return sum(distinct.values()) > self._most_bytes

    def _wait_for_room(self, deadline: Deadline) -> None:
        def has_room() -> bool:
            self.wire.check_can_send()
            return not self._is_crowded

        deadline.poll(has_room)

    def _forget_opened(self, table: loans.Table) -> None:
        while self._unopened and not table.is_unused(self._unopened[0][0]):
            self._unopened_bytes -= self._unopened.popleft()[2]

    def _sift(self, table: loans.Table) -> None:
        """Also forget what was opened after a message that never will be."""
        self._unopened = deque(entry for entry in self._unopened if table.is_unused(entry[0]))
        self._unopened_bytes = sum(nbytes for _, _, nbytes in self._unopened)
        self._sift_at = 2 * len(self._unopened) + _SIFT_EVERY

    def receive(self, deadline: Deadline | None) -> messages.Arrival | None:
        """Without a deadline, only what is there already."""
        borrower.give_back_finished()
        if self._postponed and not self.wire.is_shut:
            with contextlib.suppress(IndexError):  # Another thread was quicker.
                return self._postponed.popleft()
        data = self.wire.try_receive() if deadline is None else self.wire.receive(deadline)
        return None if data is None else messages.Arrival(data)

    def unpack(self, arrival: messages.Arrival, patience: Patience | None = None) -> Any:
        try:
            if arrival.handles:
                arrival.open(patience)
        except handles.PASSING as error:
            self._postponed.appendleft(arrival)
            if isinstance(error, transport.Shortage):
                raise PeerError(f"{error}. The message is kept for the next receive.") from None
            raise
        return arrival.value()

    def close(self, is_clean: bool = True) -> None:
        """Safe inside a finalizer."""
        self.finish_moving()
        if self.wire.is_shut:
            return
        if self._is_inherited and not self.is_claimed:
            self.abandon()
            return
        self.wire.shut(is_clean)
        self._postponed.clear()
        # Whether its messages will ever be opened shows only while the socket stays open.
        if self._unopened or not self.wire.try_close():
            _watched.add(self)

    def abandon(self) -> None:
        """Close this copy without a word: the end lives on in another process."""
        self.wire.is_shut = self._is_abandoned = True
        self.wire.connection.close()

    def move_to(self, popen: Any) -> None:
        self.moving_to = Starting(popen)
        _watched.add(self)

    def finish_moving(self) -> None:
        # While a copy stays open here, the other end cannot tell that the child has died.
        if (child := self.moving_to) is None:
            return
        if child.pid is not None:
            self.abandon()
            self.moving_to = None
        elif child.has_failed:
            self.moving_to = None

    def tend(self) -> None:
        self.finish_moving()
        # What was sent before this end moved can still be received.
        has_hung_up = self.wire.has_hung_up() and not self._is_abandoned
        with process.lock:
            if self._unopened and lender.current is not None:
                for ticket, _, _ in self._unopened if has_hung_up else ():
                    lender.current.table.cancel(ticket)
                self._forget_opened(lender.current.table)
            if self._unopened or self.moving_to is not None:
                return
            _watched.discard(self)
        if self.wire.is_shut and not self.wire.try_close():
            _watched.add(self)


@hooks.TICK.add
def _tend_all() -> None:
    for endpoint in list(_watched):
        endpoint.tend()


def fail_all(but: Endpoint | None = None) -> None:
    """An exception is ending this process, so no peer may take it for a clean close."""
    for endpoint in list(_open):
        if endpoint is not but:
            endpoint.close(is_clean=False)


@hooks.EXIT_UNBLOCK.add
def _fail_all_after_an_exception() -> None:
    if exiting.is_failing():
        fail_all()


def _fail_all_after_a_failed_target() -> None:
    if exiting.has_target_failed():
        fail_all()


def _note_fork(in_child: bool) -> None:
    for endpoint in list(_open):
        endpoint._is_inherited = True
        if in_child and endpoint.is_claimed:  # The copy would hide the parent's death.
            endpoint.abandon()
    if in_child:
        _watched.clear()


with contextlib.suppress(RuntimeError):  # This process is exiting already.
    threading._register_atexit(_fail_all_after_a_failed_target)  # type: ignore[attr-defined]
os.register_at_fork(
    after_in_parent=lambda: _note_fork(False), after_in_child=lambda: _note_fork(True)
)
