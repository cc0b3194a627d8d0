"""`nk.Latch`: holds a stream until the host lets it go."""

import ctypes
import math
import struct
import threading
from functools import partial
from typing import Any

from nkcore import _builtins, _holds, _modes, _observers, _runtime
from nkcore._closing import Closing
from nkcore._deadline import as_seconds
from nkcore._errors import LatchError
from nkcore._lane import Lane
from nkcore._ops import walks
from nkcore._ops.device_copy import pinned_bytes
from nkcore._ops.operands import Target
from nkcore._view import View
from nkcore.kernels.params import RELEASED, TIMED_OUT

_PARAMETERS = struct.Struct("@3q")
_Cell = ctypes.c_uint64 * 2


class _LatchHold(_holds.Hold):
    is_latch = True

    def __init__(self, lane: Lane, memory: View) -> None:
        super().__init__(lane.device, lane, lane.position)
        self._memory, self.thread = memory, threading.get_ident()
        self._cell = _Cell.from_address(memory._ptr)
        self._cell[RELEASED] = self._cell[TIMED_OUT] = 0
        self._verdict: bool | None = None

    def is_active(self) -> bool:
        return not (self._cell[RELEASED] or self._cell[TIMED_OUT])

    def release(self) -> None:
        if self._verdict is None:
            self._cell[RELEASED] = 1
            # A timeout that is reported only after this let nothing run before the release.
            self._verdict = bool(self._cell[TIMED_OUT])
            for listener in _holds.release_listeners:
                listener()

    @property
    def timed_out(self) -> bool:
        return bool(self._cell[TIMED_OUT]) if self._verdict is None else self._verdict


class Latch(Closing):
    """Holds `stream` until `release()`, so that work can be queued without starting.

    The timeout counts from when the stream reaches the latch; the queued work then runs anyway.
    Leaving a `with` block releases the latch, and raises `LatchError` if it had timed out.
    """

    def __init__(self, stream: Any, *, timeout: float = 10.0) -> None:
        if timeout is None or as_seconds(timeout) == math.inf:
            raise ValueError("a latch's timeout must be finite, so that no stream is held for good")
        _modes.refuse_in_capture("a latch")
        self._timeout = float(timeout)
        lane = Target(stream).choose({})
        _builtins.load_all(lane.device)
        function = _builtins.function(lane.device, "latch")
        memory = pinned_bytes(lane.device, ctypes.sizeof(_Cell))
        nanoseconds = int(min(self._timeout * 1e9, 1 << 62))
        parameters = _PARAMETERS.pack(memory._ptr, nanoseconds, lane.backend.tuning.latch_nap_ns)
        _holds.admit(lane)
        with _runtime.lock:
            _runtime.sweep()  # What was dropped before the latch must not be accounted behind it.
            lane.close_gate()
            position = lane.advance()
            memory._allocation().open_history().record(*memory._span(), lane, position, True)
            self._hold = _LatchHold(lane, memory)
            issue = partial(walks.launch, lane, function, walks.ONE_THREAD, parameters)
            _holds.count(lane, _observers.issue_latch(lane, issue))
            lane.learn({lane: position})
            _holds.holds.append(self._hold)

    @property
    def is_held(self) -> bool:
        """Whether it is neither released nor timed out."""
        return self._hold.is_active()

    @property
    def timed_out(self) -> bool:
        return self._hold.timed_out

    def release(self) -> None:
        """Let the stream go on. This is a store to memory: it takes no lock and cannot block."""
        _runtime.check_not_forked()
        self._hold.release()

    @property
    def closed(self) -> bool:
        return self._hold._verdict is not None

    def close(self) -> None:
        """The same as `release()`."""
        self.release()

    def __exit__(self, *exception: object) -> None:
        self.release()
        if self.timed_out and exception[0] is None:
            raise LatchError(
                f"the latch timed out after {self._timeout:g} s, and the work behind it ran early. "
                "The usual causes are a host synchronize behind the latch, or another library "
                "loading code: run its operations once before taking the latch."
            )

    def __repr__(self) -> str:
        state = "held" if self.is_held else "timed out" if self.timed_out else "released"
        return f"<nkcore.Latch on {self._hold.device.name}, {state}>"


def _release_all() -> None:
    for hold in list(_holds.holds):
        if isinstance(hold, _LatchHold):
            hold.release()


_runtime.first_exit_steps.append(_release_all)
