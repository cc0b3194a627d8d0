"""The process that `nk.spawn` starts. It answers with a traceback or `None`, then the outcome."""

import contextlib
import os
import socket
import sys
import threading
import traceback
from typing import Any

import cloudpickle

from nkcore import _holds
from nkcore._deadline import Deadline
from nkcore._device import opened
from nkcore._errors import Error
from nkcore._handle import Handle
from nkcore._sharing import handles, messages, transport
from nkcore._sharing.endpoint import Endpoint, fail_all


def main() -> None:
    fd, sys.argv = int(sys.argv[1]), sys.argv[:1]
    os.set_inheritable(fd, False)
    endpoint = Endpoint(socket.socket(fileno=fd), sys.maxsize)
    endpoint.claim()
    threading.Thread(target=_die_with_parent, args=(os.dup(fd),), daemon=True).start()
    arrival, trace = endpoint.receive(Deadline()), None
    assert arrival is not None
    try:
        fn, args, kwargs = arrival.unpack()
        result = fn(*args, **kwargs)
        if not _holds.active():  # A fault in work that was only queued must not go unseen.
            for device in list(opened.values()):
                device.synchronize()
        packed = _pack(result, arrival)
    except Exception as error:
        trace = traceback.format_exc()
        fail_all(but=endpoint)
        try:
            packed = _pack(error, arrival)
        except Exception:
            packed = _pack(RuntimeError(trace.splitlines()[-1]), arrival)
    sys.stdout.flush()
    endpoint.send(*messages.pack(trace), Deadline())
    endpoint.send(*packed, Deadline())


def _pack(outcome: Any, arrival: messages.Arrival) -> tuple[bytes, list[handles.Fields]]:
    arguments = [one for one in arrival.opened if isinstance(one, Handle) and not one.closed]
    with contextlib.suppress(Error):  # After a fault they cannot be sent.
        return messages.pack((outcome, arguments), cloudpickle.Pickler)
    return messages.pack((outcome, []), cloudpickle.Pickler)


def _die_with_parent(fd: int) -> None:
    while not transport.poll(fd, 3600, transport.HUNG_UP):
        pass
    os._exit(1)
