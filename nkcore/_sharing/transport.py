"""Unix sockets between one user's processes: small JSON messages, with descriptors attached."""

import contextlib
import errno
import json
import os
import select
import socket
import stat
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nkcore._errors import PeerError

MAX_MESSAGE = 1 << 16
MAX_DESCRIPTORS = 200
_CREDENTIALS = struct.Struct("@iII")  # pid, uid, gid
_BACKLOG = 1024

Message = dict[str, Any]


def directory() -> Path:
    """Where the sockets are. Only this user can enter it."""
    chosen = os.environ.get("NKCORE_SOCKET_DIR")
    path = Path(chosen or Path(tempfile.gettempdir(), f"nkcore-{os.geteuid()}")).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = path.lstat()
    except OSError as error:
        raise PeerError(f"cannot use {path} for sharing: {error}; set NKCORE_SOCKET_DIR") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PeerError(
            f"{path} must be a directory that only you can enter; run `chmod 700 {path}`, or set "
            "NKCORE_SOCKET_DIR"
        )
    return path


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's address holds 107 bytes, so reach its directory through a descriptor."""
    fd = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{path.name}"
    finally:
        os.close(fd)


def listen(path: Path) -> socket.socket:
    # It gets its name only once it listens, or another process could take it for a dead one's.
    unready = path.with_suffix(".new")
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        with _short(unready) as address:
            listener.bind(address)
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        unready.rename(path)
        undo.pop_all()
    return listener


def connect(path: Path) -> socket.socket | None:
    """A non-blocking connection, or `None` if no process listens there any more."""
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.setblocking(False)
        try:
            with _short(path) as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        undo.pop_all()
    return connection


def remove_dead_sockets(folder: Path) -> None:
    for path in folder.glob("*.process"):
        with contextlib.suppress(OSError):
            if (connection := connect(path)) is None:
                path.unlink()
            else:
                connection.close()


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"@{len(fds)}i", *fds))]
    connection.sendmsg([json.dumps(message).encode()], rights if fds else [], socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, max_fds: int = 0) -> tuple[Message, list[int]]:
    """Raises `EOFError` at the end, and `ValueError` for anything but a whole message."""
    space = socket.CMSG_SPACE(4 * max_fds) if max_fds else 0
    data, rights, flags, _ = connection.recvmsg(MAX_MESSAGE, space, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("@i", packed)]
    try:
        if not data:
            raise EOFError
        if flags & socket.MSG_TRUNC or not isinstance(message := json.loads(data), dict):
            raise ValueError("not a message")
    except BaseException:
        close_all(fds)
        raise
    return message, fds


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def describe(error: OSError) -> str:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "too many open files; close some, or raise the limit with `ulimit -n`"
    return str(error)


class Process:
    """The process at the other end of a connection.

    A closed socket does not show that it has gone: its kernels may still be running. Nor does an
    open one show that it lives: a forked child may hold that.
    """

    def __init__(self, connection: socket.socket) -> None:
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid, uid, _ = _CREDENTIALS.unpack(raw)
        if uid != os.geteuid():
            raise PeerError(f"the other process belongs to user {uid}, not to {os.geteuid()}")
        self._connection = connection
        self._pidfd: int | None = None
        self._started = _start_time(self.pid)
        with contextlib.suppress(OSError, AttributeError):  # Old kernels and sandboxes have none.
            self._pidfd = os.pidfd_open(self.pid)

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


def poll(fd: int, seconds: float) -> int:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return next((events for _, events in poller.poll(seconds * 1000)), 0)


def _start_time(pid: int) -> str | None:
    """What tells a live process from a later one with its number; `None` if it is not live."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    threads, started = fields[16], fields[18]
    return None if state in "ZX" and int(threads) <= 1 else started
