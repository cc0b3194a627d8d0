"""The directory of sockets, and the names in it.

A name is a listening socket, or a link to the socket of the process that answers for it. Nothing is
added or taken over without the directory's lock. An entry with no socket behind it is a dead
process's, and anybody may remove it.
"""

import contextlib
import fcntl
import hashlib
import os
import socket
import stat
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from nkcore._base import Deadline, PeerError
from nkcore._base.interrupts import checkpoint

PROCESS, ARRAY, CHANNEL = ".process", ".array", ".channel"
LONGEST_NAME = 200  # bytes
_LONGEST_IN_AN_ADDRESS = 64
_LONGEST_ADDRESS = 107
_DESCRIPTORS = "/proc/self/fd"
_BACKLOG = 1024
_LOCK_SECONDS = 10
_LOOK_SECONDS = 0.01

_T = TypeVar("_T")
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def find() -> Path:
    """Where the sockets are. Only this user can enter it."""
    chosen = os.environ.get("NKCORE_SOCKET_DIR")
    path: Path | str = chosen or "a temporary directory"
    try:
        # Only a link that the user chose is followed: anybody can plant one in /tmp.
        folder = os.path.realpath(chosen) if chosen else tempfile.gettempdir()
        path = Path(folder, "" if chosen else f"nkcore-{os.geteuid()}").absolute()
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


def entry(name: str, suffix: str) -> Path:
    if not isinstance(name, str):
        raise TypeError(f"a name must be text, not {type(name).__name__}")
    encoded = name.encode()
    if not 0 < len(encoded) <= LONGEST_NAME:
        raise ValueError(f"a name has 1 to {LONGEST_NAME} bytes, and this has {len(encoded):,}")
    if "/" in name or "\0" in name or name in (".", ".."):
        raise ValueError(f"a name is not a path, and has no slash or NUL in it: {name!r}")
    if len(encoded) > _LONGEST_IN_AN_ADDRESS or not name.isascii():
        name = hashlib.sha256(encoded).hexdigest() + "#"
    return find() / (name + suffix)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A path that is too long for a socket's address is reached through a descriptor."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
    elif os.path.isdir(_DESCRIPTORS):
        with _opened(path.parent) as fd:
            yield f"{_DESCRIPTORS}/{fd}/{path.name}"
    else:
        raise PeerError(
            f"{path} is too long for a socket's address, and there is no /proc; set "
            "NKCORE_SOCKET_DIR to a shorter directory"
        )


def look_until(deadline: Deadline, look: Callable[[], _T | None]) -> _T | None:
    """The first answer that is not `None`, or `None` if there is none in time."""
    while (found := look()) is None and (left := deadline.remaining()):
        checkpoint()
        time.sleep(min(left, _LOOK_SECONDS))
    return found


@contextlib.contextmanager
def _locked(folder: Path, seconds: float) -> Iterator[None]:
    with _opened(folder) as fd:

        def take() -> bool | None:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return None

        if not look_until(Deadline(seconds), take):
            raise PeerError(f"another process keeps {folder} locked; is it stopped?")
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A forked child may have a copy of the descriptor.


def _is_alive(path: Path) -> bool:
    if path.is_symlink():
        path = locate(os.readlink(path))
    # A socket of the wrong type is refused with its own error, and the listener sees nothing.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            with _short(path) as address:
                probe.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        except PeerError:
            raise
        except OSError:
            return True
    return True


def _remove_the_dead(folder: Path) -> None:
    for path in folder.iterdir():
        if path.suffix in (PROCESS, ARRAY, CHANNEL) and not _is_alive(path):
            path.unlink(missing_ok=True)


def tidy(folder: Path) -> None:
    with contextlib.suppress(OSError), _locked(folder, 0.1):
        _remove_the_dead(folder)


@contextlib.contextmanager
def _taking(path: Path) -> Iterator[None]:
    with _locked(path.parent, _LOCK_SECONDS):
        if path.suffix == PROCESS:
            _remove_the_dead(path.parent)
        elif _is_alive(path):
            raise FileExistsError(path)
        path.unlink(missing_ok=True)
        yield


def link(path: Path, address: str) -> None:
    """Raises `FileExistsError` if a live process has the name, as `listen` does."""
    with _taking(path):
        path.symlink_to(address)


def listen(path: Path) -> socket.socket:
    with contextlib.ExitStack() as undo, _taking(path), _short(path) as address:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        _listeners.add(listener)
        listener.bind(address)
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        undo.pop_all()
    return listener


def in_use(name: str) -> ValueError:
    return ValueError(f"the name {name!r} is in use; close it there, or choose another")


def locate(address: str) -> Path:
    """A process's socket. Another container may have the same directory at another path."""
    path = Path(address)
    return path if os.path.lexists(path) else find() / path.name


def connect(path: Path) -> socket.socket | None:
    """A non-blocking connection, or `None` if no process listens there."""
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


def _close_listeners() -> None:
    """A forked child's copies would keep its dead parent's names taken."""
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)
