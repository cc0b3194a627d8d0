"""Any picklable value as bytes, with handles in place of its arrays and events.

The handles lie apart from the rest, so that all of them are opened or withdrawn even if the rest
cannot be unpickled.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import threading
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from nkcore._array.array import Array, Buffer
from nkcore._base import PeerError
from nkcore._device import Event
from nkcore._sharing import STAND_INS, handles
from nkcore._sharing.handles import Fields
from nkcore._sharing.peers import Patience

_SHARED = (Array, Buffer, Event, *STAND_INS.values())
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_unpacking = threading.local()

Reducers = Mapping[type, Callable[[Any], Any]]


def pack(
    obj: Any, pickler: type[pickle.Pickler] = pickle.Pickler, reducers: Reducers | None = None
) -> tuple[bytes, list[Fields]]:
    """The bytes, and the handles in them, which the caller withdraws unless they are sent."""
    if type(obj) in _PLAIN:
        return pickle.dumps(([], False, obj)), []
    if type(obj) is Array:
        found = [handles.export(obj)]
        return pickle.dumps((found, False, None)), found
    found = []

    def reduce(shared: Any) -> Any:
        found.append(handles.export(shared))
        return _opened, (len(found) - 1,)

    rest = io.BytesIO()
    table: Any = dict.fromkeys(_SHARED, reduce) | dict(reducers or {})
    try:
        _with_table(pickler, rest, table).dump(obj)
        return pickle.dumps((found, True, rest.getvalue())), found
    except BaseException:
        withdraw(found)
        raise


def _with_table(pickler: type[pickle.Pickler], file: io.BytesIO, table: Any) -> pickle.Pickler:
    if pickler is pickle.Pickler:
        made = pickler(file, pickle.HIGHEST_PROTOCOL)
        made.dispatch_table = copyreg.dispatch_table | table
        return made
    # A subclass's table is read when it is made, and hides any that is set later.
    table = ChainMap(table, pickler.dispatch_table)  # type: ignore[arg-type]
    subclass: type[pickle.Pickler] = type("Pickler", (pickler,), {"dispatch_table": table})
    return subclass(file, pickle.HIGHEST_PROTOCOL)


def withdraw(found: list[Fields]) -> None:
    for handle in found:
        handles.withdraw(handle)


def _opened(index: int) -> Any:
    return _unpacking.opened[index]


class Arrival:
    """A received message. After one of `handles.PASSING`, `open` can be called again."""

    def __init__(self, data: bytes) -> None:
        try:
            self.handles, self._is_pickled, self._rest = pickle.loads(data)
            self.handles[:0]
        except Exception as error:
            raise PeerError(f"this message is truncated or malformed: {error!r}") from None
        self.opened: list[Any] = []

    def open(self, patience: Patience | None = None) -> None:
        try:
            for handle in self.handles[len(self.opened) :]:
                self.opened.append(handles.open_handle(handle, patience, True))
        except handles.PASSING:
            raise
        except BaseException:
            withdraw(self.handles)
            raise

    def value(self) -> Any:
        if not self._is_pickled:
            return self.opened[0] if self.opened else self._rest
        outer, _unpacking.opened = getattr(_unpacking, "opened", None), self.opened
        try:
            return pickle.loads(self._rest)
        finally:
            _unpacking.opened = outer
