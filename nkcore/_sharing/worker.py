"""The process that `nk.spawn` starts. It answers with a traceback or `None`, then the outcome."""

import contextlib
import os
import socket
import sys
import threading
import traceback
from typing import Any

import cloudpickle

from nkcore._array.array import Array
from nkcore._array.base import ArrayBase
from nkcore._base import Deadline, Error, PeerError
from nkcore._base.interrupts import call_user
from nkcore._memory.allocation import AllocationRef
from nkcore._memory.view import View, view_of
from nkcore._runtime import blockers, process
from nkcore._runtime.context import opened
from nkcore._sharing import exiting, handles, messages, transport
from nkcore._sharing.endpoint import Endpoint, fail_all
from nkcore._sharing.peers import Patience


class _Argument:
    """The bytes of an array that was passed in. The function may close it with work pending."""

    def __init__(self, view: View) -> None:
        self._memory, self._ptr, self._layout = view.allocation(), view.ptr, view.layout

    def again(self) -> Array | None:
        with process.lock:
            if self._memory.is_freed:  # Then its work has finished.
                return None
            return Array(View(AllocationRef.another(self._memory), self._ptr, self._layout))


def main() -> None:
    fd, sys.argv = int(sys.argv[1]), sys.argv[:1]
    os.set_inheritable(fd, False)
    endpoint = Endpoint(socket.socket(fileno=fd), sys.maxsize)
    endpoint.claim()
    watched = endpoint.wire.connection.dup()
    os.register_at_fork(after_in_child=watched.close)  # A copy would hide this process's death.
    threading.Thread(target=_die_with_parent, args=(watched,), daemon=True).start()
    arrival, trace = endpoint.receive(Deadline()), None
    given: list[_Argument] = []
    assert arrival is not None
    try:
        arrival.open(Patience(Deadline(), 0))
        given += (_Argument(view_of(one)) for one in arrival.opened if isinstance(one, ArrayBase))
        fn, args, kwargs = arrival.value()
        result = call_user(fn, *args, **kwargs)
        if not blockers.active():  # A fault in work that was only queued must not go unseen.
            for context in list(opened.values()):
                context.owner.synchronize()
        packed = _pack(result, given)
    except SystemExit as error:
        if exiting.is_failure(error):
            fail_all(but=endpoint)
        raise
    except BaseException as error:
        trace = traceback.format_exc()
        fail_all(but=endpoint)
        try:
            packed = _pack(error, given)
        except Exception:
            packed = _pack(RuntimeError(trace.splitlines()[-1]), given)
    sys.stdout.flush()
    with contextlib.suppress(PeerError):  # The parent has exited.
        endpoint.send(*messages.pack(trace), Deadline())
        endpoint.send(*packed, Deadline())


def _pack(outcome: Any, given: list[_Argument]) -> tuple[bytes, list[handles.Fields]]:
    arguments = [one.again() for one in given]
    with contextlib.suppress(Error):  # After a fault they cannot be sent.
        return messages.pack((outcome, arguments), cloudpickle.Pickler)
    return messages.pack((outcome, []), cloudpickle.Pickler)


def _die_with_parent(connection: socket.socket) -> None:
    while not transport.poll(connection.fileno(), 3600, transport.HUNG_UP):
        pass
    os._exit(1)
