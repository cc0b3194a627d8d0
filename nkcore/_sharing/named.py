"""`nk.share` and `nk.attach`: arrays by name, between any of one user's processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
from typing import Any, NoReturn

from nkcore._array.array import Array, Buffer, buffer_over
from nkcore._base import Closing, Deadline, PeerError
from nkcore._memory.view import view_of
from nkcore._runtime import process
from nkcore._sharing import directory, handles, peers, server, transport

_LEAST_ANSWER_SECONDS = 2.0  # Even a poll must give the owner time to answer.


class Share(Closing):
    """A name for an array, from `nk.share`. It lasts until `close()` or exit, even if dropped."""

    def __init__(self, array: Array | Buffer, name: str) -> None:
        self._name, self._path = name, directory.entry(name, directory.ARRAY)
        view = view_of(array)
        if len(pickle.dumps(view.layout.dtype)) > transport.MAX_MESSAGE // 4:
            raise ValueError("this dtype has too many fields to share by name; use a Channel")
        with process.lock:
            lender = server.start()
            if view.layout.size:
                lender.identify(view.allocation())
        # A view of our own, because the caller may close theirs.
        self._array: Array | Buffer | None = (
            array[...] if isinstance(array, Array) else buffer_over(view, view.ptr, array.nbytes)
        )
        with transport.explained(f"share {name!r}"):
            try:
                directory.link(self._path, lender.address)
            except FileExistsError:
                raise directory.in_use(name) from None
        process.close_at_exit(self)
        server.offers[name] = self._make_handle

    @property
    def name(self) -> str:
        return self._name

    def _make_handle(self) -> tuple[bytes, int | None]:
        assert self._array is not None
        handle = handles.export(self._array)
        return pickle.dumps(handle), handle["ticket"]

    @property
    def closed(self) -> bool:
        return self._array is None

    def close(self) -> None:
        """Free the name. Arrays that were attached stay valid."""
        with process.lock:
            if self._array is None or process.forked:
                return
            self._array = None
            server.offers.pop(self._name, None)
            self._path.unlink(missing_ok=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a share cannot be pickled or copied; send its .name")

    def __repr__(self) -> str:
        return f"<nkcore share {self._name!r}{', closed' * self.closed}>"


def share(array: Array | Buffer, name: str | None = None) -> Share:
    """Let any process of this user `attach` the array, by `name` or by a fresh one.

    Raises:
        ValueError: A live process has that name.
        TypeError: The memory is not from a device or pinned `Pool`.
    """
    if not isinstance(array, (Array, Buffer)):
        raise TypeError(
            f"only an nkcore Array or Buffer can be shared, not {type(array).__name__}; "
            "share nk.asarray(x).copy(), but note that a copy does not follow its source"
        )
    view_of(array).open_ref()
    return Share(array, f"array-{secrets.token_hex(6)}" if name is None else name)


def attach(name: str, *, timeout: float | None = 10) -> Any:
    """A live view of what was shared, ordered after the work that is pending on it there now.

    Raises:
        PeerError: The name did not appear within `timeout` seconds.
    """
    deadline, path = Deadline(timeout), directory.entry(name, directory.ARRAY)
    process.check_not_forked()
    patience = peers.Patience(deadline, _LEAST_ANSWER_SECONDS)

    def look() -> Any:
        with contextlib.suppress(FileNotFoundError, peers.Gone):
            owner = peers.peer(os.readlink(path))
            if pickled := owner.ask({"name": name}, patience)[0].get("handle"):
                return handles.open_handle(pickle.loads(bytes.fromhex(pickled)), patience)
        return None

    with transport.explained(f"attach {name!r}"):
        found = directory.look_until(deadline, look)
    if found is None:
        raise PeerError(
            f"nothing was shared as {name!r} within {timeout:g} s; call nk.share(array, {name!r}) "
            f"in a process that also uses {path.parent} (NKCORE_SOCKET_DIR)"
        )
    return found
