"""How the calling thread or task wants its work queued: its ordering mode, and any capture."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from contextvars import ContextVar, Token
from typing import Any, NamedTuple

from nkcore._base import interrupts

AUTO, STRICT, OFF = MODES = "auto", "strict", "off"


class Setting(NamedTuple):
    ordering: str | None = None  # None for the process's default
    capture: Any = None


class _PerThread(threading.local):
    """A variable for each thread, so that none finds its setting in an inherited context."""

    def __init__(self) -> None:
        self._variable: ContextVar[Setting | None] = ContextVar("nkcore", default=None)
        self.set, self.reset = self._variable.set, self._variable.reset

    def get(self) -> Setting | None:
        return self._variable.get()


_setting: ContextVar[Setting | None] | _PerThread = ContextVar("nkcore", default=None)
# As in free-threaded Python. A pool's thread would keep for life the mode that it started in.
if getattr(sys.flags, "thread_inherit_context", False):
    _setting = _PerThread()
setting = _setting.get
interrupts.open_blocks.append(setting)
_default = AUTO

# The reasons, beside a `setting()`, why work must go through `enqueue` and no faster path.
slow_path: set[object] = set()


def read_environment() -> None:
    global _default
    chosen = os.environ.get("NKCORE_ORDERING") or AUTO
    if chosen not in MODES:
        raise ValueError(f"NKCORE_ORDERING must be one of {MODES}, not {chosen!r}")
    (slow_path.discard if chosen == AUTO else slow_path.add)("NKCORE_ORDERING")
    _default = MODES[MODES.index(chosen)]  # Modes are compared by identity.


def ordering_now() -> str:
    found = setting()
    return _default if found is None else found.ordering or _default


def capture_now() -> Any:
    found = setting()
    # A task that was made inside the block has a copy of the setting, and may outlive it.
    return found.capture if found and found.capture and found.capture.is_listing else None


def is_only_strict() -> bool:
    """Whether strict ordering is all that sets the caller's work apart."""
    is_plain = slow_path <= {"NKCORE_ORDERING"}
    return is_plain and ordering_now() is STRICT and capture_now() is None


def refuse_in_capture(what: str) -> None:
    if setting() is not None and capture_now():
        raise ValueError(
            f"{what} cannot be captured, so do it before or after the `nk.capture` block; a graph "
            "holds kernel launches, fills and copies between device arrays"
        )


class changed(contextlib.ContextDecorator):
    """Not a generator, whose `with` could be interrupted in contextlib's frames."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._tokens: list[Token[Setting | None]] = []

    def _recreate_cm(self) -> changed:
        return changed(**self._changes)

    def __enter__(self) -> None:
        wanted = (setting() or Setting())._replace(**self._changes)
        # The default is read only when a device is opened, which may be inside the block.
        is_auto = _default is AUTO and os.environ.get("NKCORE_ORDERING", AUTO) == AUTO
        is_plain = wanted.capture is None and wanted.ordering in (None, AUTO) and is_auto
        self._tokens.append(_setting.set(None if is_plain else wanted))

    def __exit__(self, *exception: object) -> None:
        _setting.reset(self._tokens.pop())


def ordering(mode: str) -> contextlib.AbstractContextManager[None]:
    """Choose, for this thread or task, what happens when work needs a wait that is not there.

    `"auto"` inserts the wait. `"strict"` raises `OrderingError` before anything is queued. `"off"`
    does neither, as in raw CUDA. `NKCORE_ORDERING` sets the default.
    """
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"the ordering mode must be one of {MODES}, not {mode!r}")
    interrupts.install()
    return changed(ordering=MODES[MODES.index(mode)])
