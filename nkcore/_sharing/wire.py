"""One end of a connection that carries messages of any size, in packets.

Packets are atomic, so a send that is abandoned halfway leaves nothing to resynchronise: the next
message's first packet replaces it.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time

from nkcore._base import Deadline, Error, KiB, PeerError, closed, format_bytes
from nkcore._runtime import process
from nkcore._sharing import transport

# A packet starts with the format's name and version, and its own kind.
_WHOLE, _FIRST, _MIDDLE, _LAST, _GOODBYE = (b"nk1" + bytes([kind]) for kind in b"WFMLG")
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_HAS_ROOM = select.POLLOUT | transport.HUNG_UP
_HEAD = len(_WHOLE)
_BODY = 32 * KiB
_TOO_LONG = _HEAD + _BODY + 1
_BUFFER = 96 * KiB  # Below the system's limit, so that room can be made for a goodbye.
_SPIN_SECONDS = 0.0003 if len(os.sched_getaffinity(0)) > 1 else 0  # Waking up costs 20 µs or more.


class Wire:
    def __init__(self, connection: socket.socket, limit: int) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.connection, self.limit = connection, limit
        self.is_shut = False
        self.may_have_sent = (
            False  # Whether the latest message may have left, though `send` raised.
        )
        self.sending = threading.Lock()  # for a whole message
        self._receiving = threading.Lock()  # never held while waiting
        self._parting = threading.Lock()  # from before `is_shut` is set until the goodbye has left
        self._parts: list[bytes] = []
        self._ending: Exception | None = None
        self._hang_up = select.poll()  # Only the thread that is sending uses it.
        self._hang_up.register(connection, transport.HUNG_UP)

    @property
    def has_ended(self) -> bool:
        """Whether everything that the other end will ever send has been received."""
        return self._ending is not None

    def has_hung_up(self) -> bool:
        """Whether the other end has closed or died. What it sent may still be waiting here."""
        return bool(self._poll(0, transport.HUNG_UP))

    def _poll(self, seconds: float, events: int) -> int:
        fd = self.connection.fileno()
        return select.POLLHUP if fd < 0 else transport.poll(fd, seconds, events)

    def check_can_send(self) -> None:
        """The caller holds `sending`."""
        if self.is_shut:
            raise closed("Channel")
        if self._hang_up.poll(0):
            raise PeerError("the other end of this channel is closed, or its process has died")

    def send(self, data: bytes, deadline: Deadline) -> None:
        """The caller holds `sending`."""
        self.may_have_sent = False
        if len(data) <= _BODY:
            self._send_packet(_WHOLE + data, deadline, is_last=True)
            return
        starts = range(0, len(data), _BODY)
        for start in starts:
            head = _FIRST if not start else _LAST if start == starts[-1] else _MIDDLE
            self._send_packet(head + data[start : start + _BODY], deadline, head == _LAST)

    def _send_packet(self, packet: bytes, deadline: Deadline, is_last: bool) -> None:
        while True:
            if self.is_shut or self._hang_up.poll(0):
                self.check_can_send()
            try:
                self.may_have_sent = is_last
                self.connection.send(packet, _NO_SIGNAL)
            except BlockingIOError:
                self.may_have_sent = False
                deadline.block(lambda s: bool(self.is_shut or self._poll(s, _HAS_ROOM)))
            except ConnectionError:
                self.may_have_sent = False
                self.check_can_send()
                raise PeerError("the other end of this channel has gone") from None
            else:
                return

    def receive(self, deadline: Deadline) -> bytes:
        if (data := self.try_receive()) is not None:
            return data
        spin_until = time.perf_counter() + min(_SPIN_SECONDS, deadline.remaining())
        while (data := self.try_receive()) is None:
            if time.perf_counter() < spin_until:
                os.sched_yield()  # The sender may be waiting for this very core.
            else:
                process.collect()  # Give back what was dropped, since the sender may need it.
                deadline.block(lambda s: bool(self.is_shut or self._poll(s, select.POLLIN)))
        return data

    def try_receive(self) -> bytes | None:
        """Raises `EOFError` after a goodbye, and `PeerError` after any other end."""
        with self._receiving:
            while not self.is_shut and self._ending is None:
                try:
                    # One empty read is no sure end; see `transport.receive`.
                    packet = self.connection.recv(_TOO_LONG) or self.connection.recv(_TOO_LONG)
                except BlockingIOError:
                    return None
                except ConnectionResetError:  # It left something unread; its own words follow.
                    continue
                if packet.startswith(_WHOLE) and len(packet) <= _HEAD + _BODY:
                    self._parts.clear()
                    return packet[_HEAD:]
                if (data := self._assemble(packet)) is not None:
                    return data
        if self.is_shut or self._ending is None:
            raise closed("Channel")
        raise type(self._ending)(*self._ending.args)

    def _assemble(self, packet: bytes) -> bytes | None:
        head = packet[:_HEAD]
        if head == _FIRST:
            self._parts.clear()
        elif not (self._parts and head in (_MIDDLE, _LAST)):
            self._ending = _ending_of(packet)
            return None
        self._parts.append(packet[_HEAD:])
        if (len(self._parts) - 1) * _BODY >= self.limit:
            self._ending = PeerError(f"the peer sent more than {format_bytes(self.limit)} at once")
        elif head == _LAST:
            parts, self._parts = self._parts, []
            return b"".join(parts)
        return None

    def shut(self, is_clean: bool) -> None:
        """Tell the other end that this one is finished. It never waits, for finalizers' sake."""
        if not self._parting.acquire(blocking=False):  # Another thread is telling it, or has.
            self.is_shut = True
            return
        try:
            self.is_shut = True
            with contextlib.suppress(OSError):
                if is_clean:
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _BUFFER)
                    self.connection.send(_GOODBYE, _NO_SIGNAL)
            with contextlib.suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)
        finally:
            self._parting.release()

    def try_close(self) -> bool:
        """Give up the descriptor, unless another thread is using it this moment."""
        with contextlib.ExitStack() as held:
            for lock in (self.sending, self._receiving, self._parting):
                if not lock.acquire(blocking=False):
                    return False
                held.callback(lock.release)
            self.connection.close()
        return True


def _ending_of(packet: bytes) -> Error | EOFError:
    if packet == _GOODBYE:
        return EOFError("the other end closed this channel")
    if not packet:
        return PeerError("the other end of this channel died or failed without closing it")
    return PeerError(
        f"the other end sent {packet[:_HEAD]!r}, which does not start a message of this format; "
        "run one nkcore release on both sides"
    )
