"""`nk.spawn`: a call in a fresh process, which contains its crashes and GPU faults."""

from __future__ import annotations

import contextlib
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from nkcore._base import Deadline, PeerError
from nkcore._runtime import process
from nkcore._sharing import channel, messages, transport
from nkcore._sharing.endpoint import Endpoint
from nkcore._sharing.handles import Fields
from nkcore._sharing.peers import Patience

_T = TypeVar("_T")

# Unlike multiprocessing, this does not run the main script again, so that needs no guard.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from nkcore._sharing.worker import main; main()"


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process."""


class Spawned(Future[_T]):
    """A `Future` whose process can be killed. It is running from the start."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        super().__init__()
        self._process = child
        self.set_running_or_notify_cancel()

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        """End the process now. Unless it had finished, the result is a `PeerError`."""
        self._process.kill()


def spawn(fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Spawned[_T]:
    """Run `fn(*args, **kwargs)` in a fresh process, which does not outlive this one.

    Arrays and events go both ways without copying, and once the result is there, the order of the
    child's work on the arguments has come back with it. Functions and kernels from a notebook cell
    or the main script go by value. An exception comes back with the remote traceback as its cause,
    and a crash is a `PeerError`.
    """
    import cloudpickle

    if not callable(fn):
        raise TypeError(f"nk.spawn needs something to call, not {type(fn).__name__}")
    process.check_not_forked()
    process.spare_descriptors()
    moving: list[Endpoint] = []

    def move(end: channel.Channel) -> Any:
        moving.append(channel.endpoint_of(end))
        return channel.adopt, (moving[-1].wire.connection.fileno(),)

    data, found = messages.pack((fn, args, kwargs), cloudpickle.Pickler, {channel.Channel: move})
    with contextlib.ExitStack() as undo, transport.explained("start a process"):
        undo.callback(messages.withdraw, found)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        undo.enter_context(ours)
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *(end.wire.connection.fileno() for end in moving)],
                start_new_session=True,  # Ctrl-C abandons a wait, not the work.
            )
        undo.pop_all()
    for end in moving:
        end.abandon()
    endpoint = Endpoint(ours, sys.maxsize)
    endpoint.claim()
    future: Spawned[_T] = Spawned(child)
    threading.Thread(
        target=_attend, args=([future], endpoint, [data, found]), name="nkcore-spawn", daemon=True
    ).start()
    return future


def _attend(futures: list[Spawned[Any]], endpoint: Endpoint, request: list[Any]) -> None:
    """The lists are emptied, because a thread keeps its arguments until it ends."""
    child = futures[0]._process
    _settle(futures.pop(), endpoint, request.pop(0), request.pop())
    child.wait()
    endpoint.close()


def _settle(future: Spawned[Any], endpoint: Endpoint, data: bytes, found: list[Fields]) -> None:
    try:
        endpoint.send(data, found, Deadline())
        trace = endpoint.unpack(_next(endpoint))
        arrival = _next(endpoint)
    except (PeerError, EOFError):
        future.set_exception(_crash(future._process))
        return
    except Exception as error:  # This process is exiting.
        future.set_exception(error)
        return
    try:
        # Opening the arguments again merges their order.
        value, _ = endpoint.unpack(arrival, Patience(Deadline(), 0))
    except Exception as error:
        value = error.with_traceback(None)
        if trace is None:
            future.set_exception(value)
            return
        value = RuntimeError(f"{trace.splitlines()[-1]} (which could not be unpickled: {error!r})")
    if trace is None:
        future.set_result(value)
    else:
        value.__cause__ = RemoteTraceback(f"in process {future.pid}\n\n{trace}")
        future.set_exception(value)


def _next(endpoint: Endpoint) -> messages.Arrival:
    arrival = endpoint.receive(Deadline())
    assert arrival is not None
    return arrival


def _crash(child: subprocess.Popen[bytes]) -> PeerError:
    status = child.wait()
    how = f"exited with status {status}"
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return PeerError(f"process {child.pid} {how} before it had returned a result")
