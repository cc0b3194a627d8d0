"""Who is told of allocations. Log handlers are a user's code, so they run outside the lock."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from nkcore._runtime import process

_logger = logging.getLogger("nkcore.memory")
_entries: deque[tuple[str, dict[str, object]]] = deque()

listeners: list[Callable[[Any], None]] = []  # Each is given every new `Allocation`.
LEVEL = logging.DEBUG
is_enabled = _logger.isEnabledFor


def note(action: str, kind: str, device: str, ptr: int, nbytes: int, detail: str = "") -> None:
    message = f"{action} {nbytes} bytes of {kind} memory at {ptr:#x} on {device}{detail}"
    fields = {"action": action, "kind": kind, "device": device, "ptr": ptr, "nbytes": nbytes}
    _entries.append((message, fields))
    process.deferred.append(flush)


def flush() -> None:
    while not process.lock._is_owned():
        try:
            message, fields = _entries.popleft()
        except IndexError:
            return
        _logger.log(LEVEL, "%s", message, extra=fields)
