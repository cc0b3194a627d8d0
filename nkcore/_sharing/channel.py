"""`nk.Channel`: the fast way to hand arrays and events to another process."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, NoReturn, Self, TypeVar

from nkcore._base import Closing, Deadline, PeerError, closed
from nkcore._runtime import process
from nkcore._sharing import directory, exiting, messages, transport
from nkcore._sharing.endpoint import Endpoint
from nkcore._sharing.peers import Patience, Unanswered

_T = TypeVar("_T")

# The first array from a slab needs an answer from its sender. Even a poll waits this long for it,
# and an event loop at first only briefly.
_ANSWER_SECONDS, _BRIEF_ANSWER_SECONDS = 1.0, 0.02


class _Awaitable(Closing):
    """Something with a socket that tasks can wait on."""

    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()

    async def _when_ready(self, connection: socket.socket, attempt: Callable[[], _T | None]) -> _T:
        import asyncio

        if (found := attempt()) is not None:
            return found
        loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.ExitStack() as undo:
            # A loop has one reader for each descriptor, so each task needs a descriptor of its own.
            with transport.explained("wait on a channel"):
                try:
                    own = undo.enter_context(connection.dup())
                except OSError:
                    attempt()  # It raises if another thread has just closed the socket.
                    raise
            loop.add_reader(own, is_ready.set)
            undo.callback(loop.remove_reader, own)
            self._wakers.add(wake := lambda: loop.call_soon_threadsafe(is_ready.set))
            undo.callback(self._wakers.discard, wake)
            while (found := attempt()) is None:
                is_ready.clear()
                await is_ready.wait()
            return found

    def _wake_tasks(self) -> None:
        for wake in list(self._wakers):
            with contextlib.suppress(RuntimeError):  # Its loop is closed.
                wake()


class Channel(_Awaitable):
    """A two-way link between processes, for picklable values with arrays and events inside.

    Get one from `pair`, `connect`, or a listener's `accept`. A loop over it ends when the other end
    is closed. If that end's process dies, or an exception leaves its `with` block, this one raises
    `PeerError` after the messages that did arrive.
    """

    _endpoint: Endpoint

    def __init__(self) -> None:
        raise TypeError("get a Channel from Channel.pair(), Channel.connect() or a listener")

    @classmethod
    def _over(cls, connection: socket.socket, is_claimed: bool = True) -> Self:
        channel = cls.__new__(cls)
        _Awaitable.__init__(channel)
        channel._endpoint = Endpoint(connection)
        channel._endpoint.is_claimed = is_claimed
        return channel

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        """Two connected ends. One that is passed to a `Process` or to `nk.spawn` moves there."""
        process.spare_descriptors()
        with transport.explained("make a channel"):
            one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls._over(one, is_claimed=False), cls._over(other, is_claimed=False)

    @staticmethod
    def listen(name: str) -> Listener:
        """Take a name that others can `connect` to. Raises `ValueError` if it is in use."""
        return Listener(name)

    @classmethod
    def connect(cls, name: str, *, timeout: float | None = 10) -> Self:
        """Raises `PeerError` if nobody listens on the name within `timeout` seconds."""
        deadline, path = Deadline(timeout), directory.entry(name, directory.CHANNEL)

        def look() -> socket.socket | None:
            with contextlib.suppress(BlockingIOError):  # Its backlog is full.
                return directory.connect(path)
            return None

        with transport.explained(f"connect to {name!r}"):
            connection = directory.look_until(deadline, look)
        if connection is None:
            raise PeerError(
                f"nobody listened on {name!r} within {timeout:g} s; call Channel.listen({name!r}) "
                f"in a process that also uses {path.parent} (NKCORE_SOCKET_DIR)"
            )
        try:
            transport.peer_pid(connection)
        except PeerError:
            connection.close()
            raise
        return cls._over(connection)

    def send(self, obj: Any, timeout: float | None = None) -> None:
        """Send a value. Its arrays are shared, in order after the work pending on them now.

        This waits only while the receiver is far behind. If it raises, nothing was sent.

        Raises:
            TimeoutError: The receiver did not make room within `timeout` seconds.
            PeerError: The other end is closed or dead.
            ValueError: The value pickles to more than 64 MiB, not counting its arrays.
        """
        deadline, endpoint = Deadline(timeout), endpoint_of(self)
        data, found = messages.pack(obj)
        try:
            endpoint.send(data, found, deadline)
        except TimeoutError:
            raise TimeoutError(
                f"the receiver did not make room within {timeout:g} s; nothing was sent"
            ) from None

    def recv(self, timeout: float | None = None) -> Any:
        """The next value. This does not wait for the work pending on its arrays.

        Raises:
            TimeoutError: Nothing arrived within `timeout` seconds.
            EOFError: The other end was closed, and all that it sent has been received.
            PeerError: The other end died, or an array in the message can no longer be opened.
        """
        deadline, endpoint = Deadline(timeout), endpoint_of(self)
        patience = Patience(deadline, _ANSWER_SECONDS)
        try:
            arrival = endpoint.receive(deadline)
        except TimeoutError:
            raise TimeoutError(f"no message arrived within {timeout:g} s") from None
        assert arrival is not None
        try:
            return endpoint.unpack(arrival, patience)
        except Unanswered as error:
            raise TimeoutError(f"{error} Its message is kept for the next receive.") from None

    async def recv_async(self) -> Any:
        """Like `recv`, but suspends the task. Cancelling loses no message."""
        import asyncio

        endpoint, seconds = endpoint_of(self), _BRIEF_ANSWER_SECONDS
        connection = endpoint.wire.connection
        while True:
            arrival = await self._when_ready(connection, lambda: endpoint.receive(None))
            with contextlib.suppress(Unanswered):
                return endpoint.unpack(arrival, Patience(Deadline(0), seconds))
            self._wake_tasks()  # Another can take the message, should this one be cancelled.
            await asyncio.sleep(_BRIEF_ANSWER_SECONDS)
            seconds = min(2 * seconds, _ANSWER_SECONDS)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except EOFError:
            if not self._endpoint.wire.has_ended:  # It came from unpickling.
                raise
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.recv_async()
        except EOFError:
            if not self._endpoint.wire.has_ended:
                raise
            raise StopAsyncIteration from None

    @property
    def closed(self) -> bool:
        self._endpoint.finish_moving()
        return self._endpoint.wire.is_shut

    def close(self) -> None:
        """This never blocks. What was sent can still be received."""
        self._endpoint.close()
        self._wake_tasks()

    def __exit__(self, kind: Any = None, error: Any = None, *rest: object) -> None:
        self._endpoint.close(is_clean=not exiting.is_failure(error))
        self._wake_tasks()

    def __del__(self, _has_failed: Any = exiting.has_target_failed) -> None:
        if (endpoint := self.__dict__.get("_endpoint")) and not endpoint.wire.is_shut:
            endpoint.close(is_clean=not _has_failed())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Channel cannot be pickled or copied; pass it to a Process or to nk.spawn, or use "
            "Channel.listen and Channel.connect"
        )

    def __repr__(self) -> str:
        return f"<nkcore.Channel{', closed' * self.closed}>"


class Listener(_Awaitable):
    """A name that other processes connect to, from `Channel.listen`."""

    _socket: socket.socket | None = None

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._path = name, directory.entry(name, directory.CHANNEL)
        with transport.explained(f"listen on {name!r}"):
            try:
                self._socket = directory.listen(self._path)
            except FileExistsError:
                raise directory.in_use(name) from None
        self._pid = os.getpid()
        process.close_at_exit(self)

    @property
    def name(self) -> str:
        return self._name

    def _open_socket(self) -> socket.socket:
        if (listening := self._socket) is None or listening.fileno() < 0:
            raise closed("listener")
        return listening

    def _try_accept(self) -> Channel | None:
        with transport.explained(f"accept on {self._name!r}"):
            try:
                connection, _ = self._open_socket().accept()
            except BlockingIOError:
                return None
            except OSError:
                self._open_socket()
                raise
        try:
            transport.peer_pid(connection)
        except PeerError:  # Another user's.
            connection.close()
            return None
        return Channel._over(connection)

    def accept(self, timeout: float | None = None) -> Channel:
        """The next connection. Raises `TimeoutError` if none comes within `timeout` seconds."""
        deadline = Deadline(timeout)
        try:
            while (channel := self._try_accept()) is None:
                deadline.block(lambda s: bool(transport.poll(self._open_socket().fileno(), s)))
        except TimeoutError:
            raise TimeoutError(f"nobody connected to {self._name!r} in {timeout:g} s") from None
        return channel

    async def accept_async(self) -> Channel:
        """Like `accept`, but suspends the task. Cancelling loses no connection."""
        return await self._when_ready(self._open_socket(), self._try_accept)

    @property
    def closed(self) -> bool:
        return self._socket is None

    def close(self) -> None:
        """Free the name. Channels that were accepted stay open."""
        if (listening := self.__dict__.pop("_socket", None)) is not None:
            if self._pid == os.getpid():
                self._path.unlink(missing_ok=True)
            listening.close()
            self._wake_tasks()

    __del__ = close

    def __reduce__(self) -> NoReturn:
        raise TypeError("a listener cannot be pickled or copied; send its .name to connect to")

    def __repr__(self) -> str:
        return f"<nkcore listener {self._name!r}{', closed' * self.closed}>"


def endpoint_of(channel: Channel) -> Endpoint:
    """Using it claims it for this process."""
    endpoint = channel._endpoint
    if not endpoint.is_claimed or endpoint.moving_to is not None:
        endpoint.claim()
    if endpoint.wire.is_shut:
        raise closed("Channel")
    return endpoint


def adopt(fd: int) -> Channel:
    os.set_inheritable(fd, False)
    return Channel._over(socket.socket(fileno=fd))


def _rebuild(duplicate: Any) -> Channel:
    return adopt(duplicate.detach())


def _reduce_for_child(channel: Channel) -> Any:
    if (popen := context.get_spawning_popen()) is None:
        channel.__reduce__()
    endpoint = endpoint_of(channel)
    endpoint.move_to(popen)
    return _rebuild, (reduction.DupFd(endpoint.wire.connection.fileno()),)


reduction.ForkingPickler.register(Channel, _reduce_for_child)
