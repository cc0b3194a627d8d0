"""`nk.Latch`: holds a stream until the host lets it go."""

import ctypes
import math
import struct
import sys
import threading
from typing import Any, NoReturn

from nkcore._base import Closing, LatchError, as_seconds, interrupts
from nkcore._memory.view import View
from nkcore._ops import walks
from nkcore._ops.device_copy import pinned_bytes
from nkcore._ops.operands import StreamChoice
from nkcore._runtime import blockers, hooks, loading, modes, observers, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import LatchLaunch
from nkcore.kernels.params import RELEASED, TIMED_OUT

_DEFAULT_SECONDS = 10.0
_PARAMETERS = struct.Struct("@3q")
_WATCHDOG = (
    " The default timeout is this short because the GPU drives a display, whose watchdog would end "
    "the context under a longer latch."
)
_Flags = ctypes.c_uint64 * 2


class LatchBlocker(blockers.Blocker):
    is_latch = True

    def __init__(self, stream: StreamState, memory: View) -> None:
        super().__init__(stream.context, stream, stream.position)
        self._memory, self.thread = memory, threading.get_ident()
        self._flags = _Flags.from_address(memory.ptr)
        self._flags[RELEASED] = self._flags[TIMED_OUT] = 0
        self.verdict: bool | None = None

    def is_active(self) -> bool:
        return not (self._flags[RELEASED] or self._flags[TIMED_OUT])

    def release(self) -> None:
        if self.verdict is None:
            self._flags[RELEASED] = 1
            # A timeout that is reported only after this let nothing run before the release.
            self.verdict = bool(self._flags[TIMED_OUT])
            hooks.LATCH_RELEASED.run()

    @property
    def timed_out(self) -> bool:
        return bool(self._flags[TIMED_OUT]) if self.verdict is None else self.verdict


class Latch(Closing):
    """Holds `stream` until `release()`, so that work can be queued without starting.

    The timeout counts from when the stream reaches the latch; the queued work then runs anyway.
    Leaving a `with` block releases the latch, and raises `LatchError` if it had timed out.
    """

    def __init__(self, stream: Any, *, timeout: float = _DEFAULT_SECONDS) -> None:
        if timeout is None or as_seconds(timeout) == math.inf:
            raise ValueError("a latch's timeout must be finite, so that no stream is held for good")
        modes.refuse_in_capture("a latch")
        state = StreamChoice(stream).choose({})
        most = 0.75 * state.backend.longest_kernel
        self._is_cut_short = timeout is _DEFAULT_SECONDS and most < timeout
        self._timeout = most if self._is_cut_short else float(timeout)
        loading.load_builtins(state.context)
        function = loading.builtin(state.context, "latch")
        memory = pinned_bytes(state.context, ctypes.sizeof(_Flags))
        nanoseconds = int(min(self._timeout * 1e9, 1 << 62))
        parameters = _PARAMETERS.pack(memory.ptr, nanoseconds, state.backend.tuning.latch_nap_ns)
        work = observers.wrap(state, LatchLaunch(function, walks.ONE_THREAD, parameters))
        blockers.admit(state)
        with process.lock:
            process.sweep()  # What was dropped before the latch must not be accounted behind it.
            state.record_before_wait()
            position = state.advance()
            memory.allocation().open_history().note(*memory.span(), state, position, True)
            self._blocker = LatchBlocker(state, memory)
            work.issue(state)
            blockers.count(state, work.operations)
            state.depend_on({state: position})
            blockers.add(self._blocker)
        interrupts.hand_over(sys._getframe(1))

    @property
    def is_held(self) -> bool:
        """Whether it is neither released nor timed out."""
        return self._blocker.is_active()

    @property
    def timed_out(self) -> bool:
        return self._blocker.timed_out

    def release(self) -> None:
        """Let the stream go on. This is a store to memory: it takes no lock and cannot block."""
        process.check_not_forked()
        self._blocker.release()

    @property
    def closed(self) -> bool:
        return self._blocker.verdict is not None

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
                + _WATCHDOG
                * self._is_cut_short
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Latch cannot be pickled or copied; send an event recorded behind it")

    def __repr__(self) -> str:
        state = "held" if self.is_held else "timed out" if self.timed_out else "released"
        return f"<nkcore.Latch on {self._blocker.context.name}, {state}>"


@hooks.EXIT_UNBLOCK.add
def _release_all() -> None:
    for blocker in list(blockers.listed):
        if isinstance(blocker, LatchBlocker):
            blocker.release()
