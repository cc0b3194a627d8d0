"""Arrays, buffers and events through `multiprocessing`, without copying and in order."""

import sys
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any, NoReturn

from nkcore._array.array import Array, Buffer
from nkcore._base import Error, internals
from nkcore._device import Event
from nkcore._runtime import hooks
from nkcore._sharing.starting import Starting


class _Undelivered:
    """Arrives in place of an object that could not be sent or opened, and raises when used."""

    _error: Exception

    def __getattr__(self, name: str) -> NoReturn:
        """Every use gets here, because the object has none of its usual state."""
        raise type(self._error)(*self._error.args)

    def __repr__(self) -> str:
        return f"<nkcore object that was not delivered: {self._error}>"


STAND_INS = {
    kind.__name__.lower(): type(f"_Undelivered{kind.__name__}", (_Undelivered, kind), {})
    for kind in (Array, Buffer, Event)
}


def _undelivered(kind: str, error: Exception) -> Any:
    stand_in: _Undelivered = object.__new__(STAND_INS[kind])
    stand_in._error = error.with_traceback(None)
    return stand_in


# A queue's feeder and the pools' loops, where an error would drop the message or hang.
_UNATTENDED = {
    "multiprocessing.queues": ("Queue._feed",),
    "multiprocessing.pool": ("worker", "Pool._handle_results"),
    "concurrent.futures.process": (
        "_process_worker",
        "_ExecutorManagerThread.wait_result_broken_or_wakeup",
    ),
}
_IF_CHANGED = "an array that cannot be sent or opened there may be lost, or may hang a pool"


def _unattended_callers() -> set[str]:
    """Those of these functions that are pickling or unpickling this."""
    frame: FrameType | None = sys._getframe(2)
    names = set()
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith(
        ("multiprocessing.", "concurrent.futures.")
    ):
        for function in _UNATTENDED.get(module, ()):
            internals.warn_if_changed(module, function, None, _IF_CHANGED)
            if frame.f_code.co_qualname == function:
                names.add(function)
        frame = frame.f_back
    return names


def _send(obj: Array | Buffer | Event) -> tuple[Any, ...]:
    from nkcore._sharing import handles

    kind = "event" if isinstance(obj, Event) else "buffer" if isinstance(obj, Buffer) else "array"
    callers = _unattended_callers()
    try:
        if "worker" in callers:  # Leaving a pool's `with` block kills its workers.
            handles.finish_own_work(obj)
        handle = handles.export(obj)
    except (Error, TypeError, ValueError) as error:
        if not callers:
            raise
        return _undelivered, (kind, error)
    if (popen := context.get_spawning_popen()) is not None:
        _arguments.append((Starting(popen), handle))
    return _receive, (handle,)


_arguments: list[tuple[Starting, Any]] = []  # handles on their way to a starting process


@hooks.TICK.add
def _withdraw_from_the_dead() -> None:
    """A child may fail to start, or die before it has opened its arguments."""
    if not _arguments:
        return
    from nkcore._sharing import handles, transport

    for entry in list(_arguments):
        child, handle = entry
        if handles.is_unopened(handle):
            if not child.has_failed and (child.pid is None or transport.is_running(child.pid)):
                continue
            handles.withdraw(handle)
        _arguments.remove(entry)


def _receive(handle: Any) -> Any:
    from nkcore._sharing import handles

    try:
        return handles.open_handle(handle)
    except Error as error:
        if not _unattended_callers():
            raise
        return _undelivered(handle["type"], error)


for _kind in (Array, Buffer, Event, *STAND_INS.values()):
    ForkingPickler.register(_kind, _send)
