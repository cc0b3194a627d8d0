"""The thread that answers peers: it hands out descriptors and leases, and notices deaths."""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nkcore._base import SLICE, Deadline, Error, PeerError
from nkcore._runtime import hooks, process
from nkcore._sharing import directory, lender, loans, transport
from nkcore._sharing.lender import Lender, known_memory, known_pages
from nkcore._sharing.transport import Message

EXIT_WAIT_SECONDS = 10

Offer = Callable[[], tuple[bytes, int | None]]  # It makes a pickled handle, and gives its ticket.
offers: dict[str, Offer] = {}  # by the name that is shared


@dataclass(eq=False)
class _Client:
    process: transport.Process
    holder: int | None = None  # Once it has a number it can hold leases, until it exits.
    tickets: list[int] = field(default_factory=list)


class _Server:
    def __init__(self) -> None:
        self._path = directory.find() / f"{os.getpid()}-{secrets.token_hex(8)}{directory.PROCESS}"
        self._clients: dict[socket.socket, _Client] = {}
        process.spare_descriptors()
        with contextlib.ExitStack() as undo:
            self._selector = undo.enter_context(selectors.DefaultSelector())
            self._spare = undo.enter_context(open(os.devnull, "rb", 0))
            self._listener = undo.enter_context(directory.listen(self._path))
            undo.callback(self._path.unlink)
            self.lender = Lender(str(self._path))
            undo.pop_all()
        self._selector.register(self._listener, selectors.EVENT_READ)
        running.append(self)
        threading.Thread(target=self._serve, name="nkcore-sharing", daemon=True).start()
        hooks.EXIT_DISCONNECT.add(self._finish)

    def descriptors(self) -> set[int | None]:
        held = {self._selector.fileno(), self._listener.fileno()}
        clients = (client.process.descriptors() for client in list(self._clients.values()))
        return {None if self._spare.closed else self._spare.fileno()}.union(held, *clients)

    def _serve(self) -> None:
        checked = 0.0
        while True:
            for key, _ in self._selector.select(SLICE):
                if key.fileobj is self._listener:
                    self._accept()
                else:
                    self._answer(key.data)
            if time.monotonic() - checked >= SLICE:
                checked = time.monotonic()
                self._look_for_the_dead()

    def _accept(self) -> None:
        process.spare_descriptors()
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:
            self._turn_away()
            return
        try:
            self._clients[connection] = _Client(transport.Process(connection))
        except OSError:
            connection.close()
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _turn_away(self) -> None:
        """At the descriptor limit, hang up on a client rather than leave it waiting."""
        self._spare.close()
        try:
            self._listener.accept()[0].close()
        except OSError:
            time.sleep(SLICE)
        with contextlib.suppress(OSError):
            self._spare = open(os.devnull, "rb", 0)  # noqa: SIM115

    def _answer(self, connection: socket.socket) -> bool:
        """Handle one message; return whether there may be more."""
        client = self._clients[connection]
        try:
            request, _ = transport.receive(connection)
        except BlockingIOError:
            return False
        except (OSError, EOFError, ValueError, RecursionError):
            return self._hang_up(connection)
        try:
            self._handle(connection, client, request)
        except Exception:  # It sends rubbish, or does not read. Others depend on this thread.
            return self._hang_up(connection)
        return True

    def _hang_up(self, connection: socket.socket) -> bool:
        self._selector.unregister(connection)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        if self._clients[connection].holder is None:
            self._clients.pop(connection).process.close()
        return False

    def _handle(self, connection: socket.socket, client: _Client, request: Message) -> None:
        if "request" not in request:
            self._take_back(client, request["return"])
            return
        with process.lock:  # Until they are sent, so that no descriptor is closed meanwhile.
            client.holder = client.holder or self.lender.new_holder()
            try:
                reply, fds = self._reply(client, client.holder, request)
            except (Error, ValueError) as error:  # The second is a refusal during a capture.
                reply, fds = {"error": str(error)}, []
            reply |= {"request": request["request"], "holder": client.holder}
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                transport.send(connection, reply, fds)

    def _take_back(self, client: _Client, loan: int) -> None:
        """For a peer that has not mapped the table."""
        if loans.is_ticket(loan):
            self.lender.table.cancel(loan)
        elif client.holder is not None:
            self.lender.table.swap(int(loan) % loans.SLOTS, client.holder, loans.RETURNED)

    def _reply(self, client: _Client, holder: int, request: Message) -> tuple[Message, list[int]]:
        if "page" in request:
            page = known_pages.get(request["page"])
            return {}, [] if page is None or page.slab.fd is None else [page.slab.fd]
        if "name" in request:
            return self._offer(client, request["name"]), []
        allocation = known_memory.get(tuple(request["memory"]))
        if allocation is None or allocation.is_freed:
            raise PeerError(lender.STALE)
        slab = lender.slab_of(allocation)
        assert slab.fd is not None
        uuid = allocation.context.backend.uuid
        reply = {"kind": allocation.kind, "device": uuid, "bytes": slab.nbytes}
        loan = self.lender.grant_lease(allocation, holder)
        return reply | {"place": lender.place_of(allocation), "loan": loan}, [slab.fd]

    def _offer(self, client: _Client, name: str) -> Message:
        if (make_handle := offers.get(name)) is None:
            return {}
        pickled, ticket = make_handle()
        client.tickets = list(filter(self.lender.table.is_unused, client.tickets))
        client.tickets += [] if ticket is None else [ticket]
        return {"handle": pickled.hex(), "loan": ticket}

    def _look_for_the_dead(self) -> None:
        for connection, client in list(self._clients.items()):
            try:
                if not client.process.has_exited():
                    continue
            except OSError:  # At the descriptor limit; look again later.
                continue
            while connection in self._selector.get_map() and self._answer(connection):
                pass  # Its last words may return tickets.
            if connection in self._clients:
                if connection in self._selector.get_map():
                    self._selector.unregister(connection)
                self._clients.pop(connection).process.close()
            if client.holder is not None:
                with process.lock:
                    for ticket in client.tickets:
                        self.lender.table.cancel(ticket)
                    self.lender.collect(client.holder)
                directory.tidy(self._path.parent)
        with process.lock:
            self.lender.check_signals()

    def _finish(self) -> None:
        try:
            wait_at_exit(self.lender.is_delivered)
        finally:
            self._path.unlink(missing_ok=True)
            directory.tidy(self._path.parent)


running: list[_Server] = []
_exit_deadline: Deadline | None = None


def wait_at_exit(is_over: Callable[[], bool]) -> None:
    """All such waits share one time limit. `is_over` is asked under the lock."""
    global _exit_deadline
    _exit_deadline = _exit_deadline or Deadline(EXIT_WAIT_SECONDS)

    def ask() -> bool:
        with process.lock:
            return is_over()

    with contextlib.suppress(TimeoutError):
        _exit_deadline.poll(ask)


def start() -> Lender:
    """This process's lender, started on first use. The caller holds the lock."""
    if lender.current is None:
        with transport.explained("start sharing"):
            lender.current = _Server().lender
    return lender.current
