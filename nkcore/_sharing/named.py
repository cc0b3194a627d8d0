"""`nk.share` and `nk.attach`: arrays by name, between any of one user's processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
from typing import Any, NoReturn

from nkcore._array.array import Array, Buffer, buffer_over
from nkcore._base import ClosedError, Closing, Deadline, PeerError
from nkcore._memory.view import view_of
from nkcore._runtime import process
from nkcore._sharing import directory, handles, nesting, peers, server, transport

_LEAST_ANSWER_SECONDS = 2.0  # Even a poll must give the owner time to answer.
_LARGEST_PART = transport.MAX_MESSAGE // 4


class Share(Closing):
    """A name for arrays, from `nk.share`. It lasts until `close()` or exit, even if dropped."""

    def __init__(self, array: Any, name: str) -> None:
        self._name, self._path = name, directory.entry(name, directory.ARRAY)
        self._offers = _offers_of(array, name)
        with process.lock:
            lender = server.start()
        with transport.explained(f"share {name!r}"):
            try:
                directory.link(self._path, lender.address)
            except FileExistsError:
                raise directory.in_use(name) from None
        process.close_at_exit(self)
        with process.lock:
            server.offers.update(self._offers)

    @property
    def name(self) -> str:
        return self._name

    @property
    def closed(self) -> bool:
        return not self._offers

    def close(self) -> None:
        """Free the name. Arrays that were attached stay valid."""
        with process.lock:
            if not self._offers or process.forked:
                return
            offers, self._offers = self._offers, {}
            for key in offers:
                server.offers.pop(key, None)
            self._path.unlink(missing_ok=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a share cannot be pickled or copied; send its .name")

    def __repr__(self) -> str:
        return f"<nkcore share {self._name!r}{', closed' * self.closed}>"


def _offers_of(shared: Any, name: str) -> dict[str, server.Offer]:
    """An answer is small, so a container is offered in parts: its outline, then each array."""
    if isinstance(shared, (Array, Buffer)):
        return {name: _array_offer(shared)}
    outline, arrays = nesting.take_apart(shared)
    pieces = [outline[at : at + _LARGEST_PART] for at in range(0, len(outline), _LARGEST_PART)]
    parts = list(map(_plain_offer, pieces))
    for place, array in arrays:
        try:
            parts.append(_array_offer(array))
        except (ClosedError, TypeError, ValueError) as error:
            raise type(error)(f"cannot share the array at {place}: {error}") from None
    prefix = f"{secrets.token_hex(8)}/"  # No name has a slash, and no later share has these parts.
    contents = {"prefix": prefix, "pieces": len(pieces), "parts": len(parts)}
    return {name: _plain_offer(contents)} | {f"{prefix}{i}": part for i, part in enumerate(parts)}


def _plain_offer(value: object) -> server.Offer:
    return lambda: (pickle.dumps(value), None)


def _array_offer(array: Array | Buffer) -> server.Offer:
    view = view_of(array)
    view.open_ref()
    if len(pickle.dumps(view.layout.dtype)) > _LARGEST_PART:
        raise ValueError("this dtype has too many fields to share by name; use a Channel")
    if view.layout.size:
        with process.lock:
            server.start().identify(view.allocation())
    # A view of our own, because the caller may close theirs.
    own = array[...] if isinstance(array, Array) else buffer_over(view, view.ptr, array.nbytes)

    def offer() -> tuple[bytes, int | None]:
        handle = handles.export(own)
        return pickle.dumps(handle), handle["ticket"]

    return offer


def share(
    array: Array | Buffer | dict[Any, Any] | list[Any] | tuple[Any, ...], name: str | None = None
) -> Share:
    """Let any process of this user `attach` the array, by `name` or by a fresh one.

    A dict, list or tuple of arrays, nested or not, is shared with the items that it has now. If
    this raises, nothing was shared.

    Raises:
        ValueError: A live process has that name.
        TypeError: An item is not an array, or its memory is not from a device or pinned `Pool`.
    """
    return Share(array, f"array-{secrets.token_hex(6)}" if name is None else name)


def _fetch(owner: peers.Peer, name: str, patience: peers.Patience) -> Any:
    """`None` unless the name is on offer from start to end."""

    def ask(key: str) -> Any:
        pickled = owner.ask({"name": key}, patience)[0].get("handle")
        return pickle.loads(bytes.fromhex(pickled)) if pickled else None

    if (first := ask(name)) is None:
        return None
    if not (isinstance(first, dict) and "parts" in first):
        return handles.open_handle(first, patience)
    pieces: int = first["pieces"]
    parts: list[Any] = []
    for index in range(first["parts"]):
        if (part := ask(f"{first['prefix']}{index}")) is None:
            return None
        parts.append(part if index < pieces else handles.open_handle(part, patience))
    return nesting.put_together(b"".join(parts[:pieces]), parts[pieces:])


def attach(name: str, *, timeout: float | None = 10) -> Any:
    """A live view of what was shared, ordered after the work that is pending on it there now.

    A dict, list or tuple comes back as one, with a view in the place of each array.

    Raises:
        PeerError: The name did not appear within `timeout` seconds.
    """
    deadline, path = Deadline(timeout), directory.entry(name, directory.ARRAY)
    process.check_not_forked()
    patience = peers.Patience(deadline, _LEAST_ANSWER_SECONDS)

    def look() -> Any:
        with contextlib.suppress(FileNotFoundError, peers.Gone):
            return _fetch(peers.peer(os.readlink(path)), name, patience)
        return None

    with transport.explained(f"attach {name!r}"):
        found = directory.look_until(deadline, look)
    if found is None:
        raise PeerError(
            f"nothing was shared as {name!r} within {timeout:g} s; call nk.share(array, {name!r}) "
            f"in a process that also uses {path.parent} (NKCORE_SOCKET_DIR)"
        )
    return found
