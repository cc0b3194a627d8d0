"""The sending side: signals for pending work, and leases on the memory that peers hold.

An allocation is lent once for each handle that nobody has opened (a ticket) and once for each
lease, and is not reused until that count is zero.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import selectors
import socket
import threading
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field

from nkcore import _holds, _runtime
from nkcore._backends import Slab, host_memory
from nkcore._deadline import SLICE, Deadline
from nkcore._errors import DeviceError, Error, OutOfMemoryError, PeerError
from nkcore._lane import Lane
from nkcore._memory.allocation import Allocation, slabs
from nkcore._sharing import counters, transport
from nkcore._sharing.counters import Page
from nkcore._sharing.transport import Message

EXIT_WAIT_SECONDS = 10

MemoryId = tuple[str, int]  # the address of the process that made it, and its number there

# Everything that has an id: our own allocations once they are sent, and those we have received.
known_memory: weakref.WeakValueDictionary[MemoryId, Allocation] = weakref.WeakValueDictionary()
known_pages: weakref.WeakValueDictionary[str, Page] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class _Client:
    process: transport.Process
    leases: Counter[Allocation] = field(default_factory=Counter)


class Lender:
    def __init__(self) -> None:
        folder = transport.directory()
        transport.remove_dead_sockets(folder)
        self._path = folder / f"{os.getpid()}-{secrets.token_hex(8)}.process"
        self.address = str(self._path)
        slab = host_memory.create("pinned", counters.PAGE_BYTES)
        if slab is None:
            raise OutOfMemoryError("the host has no memory left for sharing")
        self._page = known_pages[self.address] = Page(slab)
        self._numbers = itertools.count(1)
        self._tickets: dict[int, tuple[Allocation | None, list[Page]]] = {}
        self._slots: dict[Lane, int] = {}
        self.lanes: dict[int, Lane] = {}
        self._signalled: dict[Lane, int] = {}
        self._clients: dict[socket.socket, _Client] = {}
        self._selector = selectors.DefaultSelector()
        self._listener = transport.listen(self._path)
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="nkcore-sharing", daemon=True).start()
        _runtime.last_exit_steps.append(self._finish)

    def signal(self, lane: Lane, position: int, exact: bool) -> tuple[int, int]:
        """Have a counter tell when the lane gets to `position`; return its slot and that value.

        Unless `exact`, it may take in later work, though never a later latch or wait.
        """
        is_ours = lane.priority is not None or lane is lane.device._default_lane
        if not is_ours or position <= lane.gate or (exact and position != lane.position):
            relay = lane.device.stream()
            relay._open_lane().follow(lane, position)
            lane = relay._open_lane()
        if lane not in self._slots:
            if len(self._slots) + 1 == counters.WORDS:
                raise PeerError(f"work pending on more than {len(self._slots)} streams was sent")
            self._slots[lane] = len(self._slots) + 1
            self.lanes[self._slots[lane]] = lane
        slot = self._slots[lane]
        value = self._signalled[lane] = lane.advance()
        lane.backend.write_counter(lane.handle, self._page.address(slot, lane.device), value)
        _holds.count(lane)
        return slot, value

    def identify(self, allocation: Allocation) -> MemoryId:
        if allocation.shared_as is None:
            slab = _slab_of(allocation)
            slab.on_release = self._announce_release
            allocation.shared_as = self.address, next(self._numbers)
            known_memory[allocation.shared_as] = allocation
        return allocation.shared_as

    def _announce_release(self) -> None:
        self._page.words[counters.SLAB_EPOCH] += 1

    def issue_ticket(self, allocation: Allocation | None, pages: list[Page]) -> int:
        if allocation is not None:
            allocation.lent += 1
        number = next(self._numbers)
        self._tickets[number] = allocation, pages
        return number

    def redeem(self, ticket: int) -> None:
        allocation, _ = self._tickets.pop(ticket, (None, None))
        if allocation is not None:
            allocation.lent -= 1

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
        try:
            connection, _ = self._listener.accept()
        except OSError:  # At the descriptor limit the client stays queued; do not spin on it.
            time.sleep(SLICE)
            return
        try:
            self._clients[connection] = _Client(transport.Process(connection))
        except OSError:
            connection.close()
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _answer(self, connection: socket.socket) -> bool:
        """Handle one message; return whether there may be more."""
        client = self._clients[connection]
        try:
            request, _ = transport.receive(connection)
            with _runtime.lock:
                self._handle(connection, client, request)
        except BlockingIOError:
            return False
        except (OSError, EOFError, ValueError, TypeError, KeyError, RecursionError):
            # Its leases last as long as its process does.
            self._selector.unregister(connection)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            if not client.leases:
                self._clients.pop(connection).process.close()
            return False
        return True

    def _handle(self, connection: socket.socket, client: _Client, request: Message) -> None:
        if "request" in request:
            try:
                reply, fds = self._open(client, request)
            except Error as error:
                reply, fds = {"error": str(error)}, []
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                transport.send(connection, reply | {"request": request["request"]}, fds)
        if "release" in request:
            allocation = known_memory.get(tuple(request["release"]))
            if allocation is not None and client.leases[allocation]:
                client.leases[allocation] -= 1
                allocation.lent -= 1
                if not client.leases[allocation]:
                    del client.leases[allocation]
        if "redeem" in request:
            self.redeem(request["redeem"])

    def _open(self, client: _Client, request: Message) -> tuple[Message, list[int]]:
        pages = {name: page for name in request["pages"] if (page := known_pages.get(name))}
        reply: Message = {"pages": list(pages)}
        fds = [page.slab.fd for page in pages.values()]
        if request["memory"] is not None:
            allocation = known_memory.get(tuple(request["memory"]))
            if allocation is None or allocation.is_freed:
                raise PeerError(STALE)
            slab = _slab_of(allocation)
            fds.append(slab.fd)
            place = slab.key, slab.nbytes, allocation.ptr - slab.ptr, allocation.nbytes
            reply |= {"kind": allocation.kind, "device": allocation.device.uuid, "place": place}
            allocation.lent += 1
            client.leases[allocation] += 1
        return reply, [fd for fd in fds if fd is not None]

    def _look_for_the_dead(self) -> None:
        for connection, client in list(self._clients.items()):
            try:
                if not client.process.has_exited():
                    continue
            except OSError:  # At the descriptor limit; look again later.
                continue
            while connection in self._selector.get_map() and self._answer(connection):
                pass  # Its last words may redeem tickets.
            if connection in self._clients:
                if connection in self._selector.get_map():
                    self._selector.unregister(connection)
                self._clients.pop(connection).process.close()
            with _runtime.lock:
                for allocation, count in client.leases.items():
                    allocation.lent -= count
        with _runtime.lock:
            self._check_signals()

    def _check_signals(self) -> None:
        """After a fault our streams will never write their counters, so break them."""
        for lane, value in list(self._signalled.items()):
            slot = self._slots[lane]
            try:
                if self._page.words[slot] >= value or lane.is_done(value):
                    del self._signalled[lane]
            except DeviceError:
                self._page.words[slot] |= counters.BROKEN
                del self._signalled[lane]

    def _finish(self) -> None:
        def is_delivered() -> bool:
            with _runtime.lock:
                self._check_signals()
                return not self._tickets and not self._signalled

        try:
            with contextlib.suppress(TimeoutError):
                Deadline(EXIT_WAIT_SECONDS).poll(is_delivered)
        finally:
            self._path.unlink(missing_ok=True)


STALE = "this handle is stale: it was opened before, and its memory has since been freed"


def _slab_of(allocation: Allocation) -> Slab:
    slab = slabs.covering(allocation.ptr, allocation.ptr + allocation.nbytes)
    if (
        allocation.is_foreign
        or slab is None
        or allocation.device._backend.export_slab(slab) is None
    ):
        raise TypeError(
            "only memory from an nkcore Pool can be shared; send a .copy(), but note that a copy "
            "does not follow its source"
        )
    return slab


current: Lender | None = None


def lender() -> Lender:
    """This process's lender, started on first use. The caller holds the lock."""
    global current
    if current is None:
        try:
            current = Lender()
        except PeerError:
            raise
        except OSError as error:
            raise PeerError(f"cannot start sharing: {transport.describe(error)}") from None
    return current
