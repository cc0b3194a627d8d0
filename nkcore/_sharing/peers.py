"""Connections to the processes that lend to this one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
import threading
import time
from collections import deque
from typing import NamedTuple

from nkcore._backends import host_memory
from nkcore._base import SLICE, Deadline, PeerError, native
from nkcore._runtime import hooks, process
from nkcore._sharing import counters, directory, loans, transport
from nkcore._sharing.counters import Counter, Page
from nkcore._sharing.lender import known_pages
from nkcore._sharing.transport import Message

_ANSWER_SECONDS = 30
_DYING_SECONDS = 0.5  # A process closes its sockets a little before it has exited.


class Gone(PeerError):
    def __init__(self, message: str = "the process that sent this exited before it was opened"):
        super().__init__(message)


class Unanswered(PeerError):
    """The peer lives, and may answer later."""


class Patience(NamedTuple):
    """How long to wait for an answer. Even a poll gives a peer `least`, unless it is stalled."""

    deadline: Deadline
    least: float


class Peer:
    """Another process that lends. It may have exited already."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.page: Page | None = None
        self.holder: int | None = None  # our number there
        self._counters: dict[int, Counter] = {}
        # A collector's callback may ask in the middle of this thread's own question.
        self._talking = threading.RLock()
        self._answers: dict[int, tuple[Message, list[int]] | None] = {}  # that are waited for
        self._numbers = itertools.count(1)
        self._is_stalled = False  # It has yet to answer a request that timed out.
        self._notes: deque[Message] = deque()
        self._process: transport.Process | None = None
        self._connection: socket.socket | None = None
        self._connect()

    def _connect(self) -> bool:
        process.spare_descriptors()
        if (connection := directory.connect(directory.locate(self.address))) is None:
            return False
        try:
            remote = transport.Process(connection)
        except OSError:
            connection.close()
            raise
        if self._process is not None:
            self._process.close()
        self._process, self._connection = remote, connection
        return True

    @property
    def is_gone(self) -> bool:
        return self._process is None

    def counter(self, slot: int) -> Counter:
        """The caller holds the lock."""
        if slot not in self._counters:
            self._counters[slot] = Counter(self.address, slot, self.page)
        if self._process is None:
            self._counters[slot].abandon()
        return self._counters[slot]

    def map_page(self, sender: Peer | None, patience: Patience | None) -> None:
        """The sender has it too, should this process be gone. Without it, counters are broken."""
        for source in filter(None, dict.fromkeys((self, sender))):
            with contextlib.suppress(Gone):
                _, fds = source.ask({"page": self.address}, patience)
                try:
                    with process.lock:
                        if fds and self.page is None:
                            slab = host_memory.attach("pinned", fds[0], counters.PAGE_BYTES)
                            fds.pop()
                            self.page = known_pages[self.address] = Page(slab)
                finally:
                    transport.close_all(fds)
                return

    def ask(self, request: Message, patience: Patience | None) -> tuple[Message, list[int]]:
        """The caller owns the descriptors in the answer."""
        deadline, least = patience or Patience(Deadline(_ANSWER_SECONDS), 0)
        process.spare_descriptors()
        try:
            deadline.poll(self._has_caught_up)
            deadline = Deadline(max(deadline.remaining(), least))
            deadline.block(lambda wait: self._talking.acquire(timeout=wait))
            try:
                reply, fds = self._exchange(request, deadline)
            finally:
                self._talking.release()
        except TimeoutError:
            raise Unanswered(
                f"the process at {self.address} did not answer in time; is it stopped?"
            ) from None
        self.holder = reply["holder"]
        if "error" in reply:
            raise PeerError(reply["error"])
        if reply.get("truncated"):
            self._discard(reply, fds)
            raise transport.Shortage(f"cannot open shared memory: {transport.TOO_MANY_FILES}")
        return reply, fds

    def _has_caught_up(self) -> bool:
        if self._is_stalled:
            self.catch_up()
        return not self._is_stalled or self.is_gone

    def _exchange(self, request: Message, deadline: Deadline) -> tuple[Message, list[int]]:
        if self._process is None or (self._connection is None and not self._connect()):
            raise Gone
        connection, remote, number = self._connection, self._process, next(self._numbers)
        assert connection is not None
        self._answers[number] = None
        self._notes.append(request | {"request": number})

        def answered(seconds: float) -> bool:
            self._flush()
            if self._answers[number] is None:
                if transport.poll(connection.fileno(), seconds):
                    with contextlib.suppress(BlockingIOError):
                        self._receive(connection)
                elif remote.has_exited():
                    raise EOFError
            return self._answers[number] is not None

        try:
            deadline.block(answered)
            answer = self._answers.pop(number)
        except TimeoutError:
            self._is_stalled = True
            raise
        except (EOFError, ConnectionError):
            self._disconnect()
            if directory.look_until(Deadline(_DYING_SECONDS), lambda: remote.has_exited() or None):
                raise Gone from None
            raise transport.Shortage(
                f"process {remote.pid} hung up: it is exiting, or has {transport.TOO_MANY_FILES}"
            ) from None
        finally:
            if unread := self._answers.pop(number, None):
                self._discard(*unread)
        assert answer is not None
        return answer

    def _receive(self, connection: socket.socket) -> None:
        reply, fds = transport.receive(connection, max_fds=1)
        self._is_stalled = False
        if reply.get("request") in self._answers:
            self._answers[reply["request"]] = reply, fds
        else:  # Its asker has given up.
            self._discard(reply, fds)

    def _disconnect(self) -> None:
        self._connection, self._is_stalled = None, False
        for note in list(self._notes):  # In place, because `give_back` appends without a lock.
            if "request" in note:
                self._notes.remove(note)

    def catch_up(self) -> None:
        """Give back what is lent in answers that nobody waits for any more. This never blocks."""
        if self._talking.acquire(blocking=False):
            try:
                while self._connection is not None:
                    self._receive(self._connection)
            except BlockingIOError:
                pass
            except (EOFError, OSError):
                self._disconnect()
            finally:
                self._talking.release()
        self.flush()

    def _discard(self, reply: Message, fds: list[int]) -> None:
        transport.close_all(fds)
        if reply.get("loan") is not None:
            self.give_back(reply["loan"])

    def give_back(self, loan: int) -> None:
        """End a lease of ours, or cancel a ticket. This never blocks."""
        if self.page is None:
            self._notes.append({"return": loan})
            self.flush()
        elif loan < loans.SLOTS:
            self.page.loans.states[loan] = loans.RETURNED
        else:
            self.page.loans.cancel(loan)

    def flush(self) -> None:
        if self._notes and self._talking.acquire(blocking=False):
            try:
                if self._connection is not None or (not self.is_gone and self._connect()):
                    self._flush()
            except OSError:
                self._disconnect()
            finally:
                self._talking.release()

    def _flush(self) -> None:
        while self._notes and (connection := self._connection) is not None:
            note = self._notes.popleft()
            try:
                transport.send(connection, note)
            except OSError as error:
                self._notes.appendleft(note)
                if isinstance(error, BlockingIOError):
                    return
                raise

    def notice_death(self) -> None:
        """Free the streams that wait for it. Whoever has the lock may be waiting for those."""
        if not self._talking.acquire(blocking=False):
            return
        try:
            if self._process is not None and self._process.has_exited():
                self._process.close()
                self._process = self._connection = None
        except OSError:  # At the descriptor limit; look again later.
            return
        finally:
            self._talking.release()
        if self.is_gone:
            for counter in self._counters.copy().values():
                counter.break_off()

    def bury(self) -> None:
        with process.lock:
            for counter in self._counters.values():
                counter.abandon()
            if _peers.get(self.address) is self:
                del _peers[self.address]
        with contextlib.suppress(OSError):
            directory.tidy(directory.locate(self.address).parent)

    def slab_epoch(self) -> int:
        return 0 if self.page is None else int(self.page.words[counters.SLAB_EPOCH])


def descriptors() -> set[int | None]:
    return {fd for one in _peers.values() if one._process for fd in one._process.descriptors()}


_peers: dict[str, Peer] = {}
_uncancelled: deque[tuple[str, int]] = deque()


def peer(address: str) -> Peer:
    if (known := _peers.get(address)) is not None:
        return known
    with process.lock:
        if address not in _peers:
            _peers[address] = Peer(address)
            process.start_service()
            _start_watching()
        return _peers[address]


def _watch() -> None:
    """Not the service thread's job: a destructor there may block behind a wait for a dead peer."""
    while True:
        time.sleep(SLICE)
        _notice_deaths()


def _notice_deaths() -> None:
    for known in _peers.copy().values():
        known.notice_death()


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="nkcore-peers", daemon=True).start()


def cancel(address: str, ticket: int) -> None:
    try:
        peer(address).give_back(ticket)
    except OSError as error:
        if error.errno in transport.SHORTAGES:
            _uncancelled.append((address, ticket))


@hooks.TICK.add
def _tick() -> None:
    for _ in range(len(_uncancelled)):
        cancel(*_uncancelled.popleft())
    for known in _peers.copy().values():
        known.catch_up()
        if known.is_gone:
            known.bury()


os.register_at_fork(after_in_child=_start_watching.cache_clear)
native.leak(_peers)  # Or their sockets would warn as the interpreter exits.
