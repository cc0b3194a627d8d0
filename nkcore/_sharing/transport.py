"""Unix sockets between one user's processes: small JSON messages, with descriptors attached."""

import contextlib
import errno
import json
import os
import select
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nkcore._base import PeerError

HUNG_UP = select.POLLRDHUP | select.POLLHUP | select.POLLERR
SHORTAGES = errno.EMFILE, errno.ENFILE
TOO_MANY_FILES = "too many open files; close some, or raise the limit with `ulimit -n`"
MAX_MESSAGE = 1 << 16
_CREDENTIALS = struct.Struct("@iII")  # pid, uid, gid

Message = dict[str, Any]


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"@{len(fds)}i", *fds))]
    connection.sendmsg([json.dumps(message).encode()], rights if fds else [], socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, max_fds: int = 0) -> tuple[Message, list[int]]:
    """Raises `EOFError` at the end, and `ValueError` for anything but a whole message."""
    space = socket.CMSG_SPACE(4 * max_fds) if max_fds else 0
    # Linux looks for a packet and then for a hang-up, so both may come between the two looks.
    # Only an end that is seen twice has nothing before it.
    for _ in range(2):
        data, rights, flags, _ = connection.recvmsg(MAX_MESSAGE, space, socket.MSG_CMSG_CLOEXEC)
        if data or rights:
            break
    fds = [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("@i", packed)]
    try:
        if not data:
            raise EOFError
        if flags & socket.MSG_TRUNC or not isinstance(message := json.loads(data), dict):
            raise ValueError("not a message")
    except BaseException:
        close_all(fds)
        raise
    if flags & socket.MSG_CTRUNC:
        message["truncated"] = True
    return message, fds


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class Shortage(PeerError):
    """There were no descriptors left. The same call may work later."""


class explained:
    """Turns the system's errors into `PeerError`."""

    __slots__ = ("_what",)

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, PeerError):
            if error.errno in SHORTAGES:
                raise Shortage(f"cannot {self._what}: {TOO_MANY_FILES}") from None
            raise PeerError(f"cannot {self._what}: {error}") from None


def peer_pid(connection: socket.socket) -> int:
    """Raises `PeerError` if the process at the other end is another user's."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    if uid != os.geteuid():
        raise PeerError(f"the other process belongs to user {uid}, not to {os.geteuid()}")
    return int(pid)


class Process:
    """The process at the other end of a connection.

    A closed socket does not show that it has gone: its kernels may still be running. Nor does an
    open one show that it lives: a forked child may hold that.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.pid = peer_pid(connection)
        self._connection = connection
        self._pidfd: int | None = None
        self._started = _start_time(self.pid)
        with contextlib.suppress(OSError, AttributeError):  # Old kernels and sandboxes have none.
            self._pidfd = os.pidfd_open(self.pid)

    def descriptors(self) -> set[int | None]:
        return {self._connection.fileno(), self._pidfd}

    def has_exited(self) -> bool:
        if self._pidfd is not None:
            return bool(poll(self._pidfd, 0))
        if self._started is not None:
            return _start_time(self.pid) != self._started
        # It is in another container, or was gone already; the socket is all there is to go by.
        return bool(poll(self._connection.fileno(), 0) & select.POLLHUP)

    def close(self) -> None:
        self._connection.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None


def poll(fd: int, seconds: float, events: int = select.POLLIN) -> int:
    poller = select.poll()
    poller.register(fd, events)
    ready = poller.poll(seconds * 1000)
    return ready[0][1] if ready else 0


def is_running(pid: int) -> bool:
    try:
        return _start_time(pid) is not None
    except OSError:  # At the descriptor limit; assume so.
        return True


def _start_time(pid: int) -> str | None:
    """What tells a live process from a later one with its number; `None` if it is not live."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    threads, started = fields[16], fields[18]
    return None if state in "ZX" and int(threads) <= 1 else started
