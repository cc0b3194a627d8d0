"""Puts Ctrl-C off while nkcore's own code runs, so that no step is ever left half done.

Under one of our frames the signal is only raised again, so Python calls back at its next check,
until that is in the user's code or at a `checkpoint`. Calls pay nothing for this. Only a wait can
be cut short, at the place where it can also time out. Another signal's handler runs at once, since
an event loop may be counting on it, and only its exception is put off.

Jupyter sets its handler anew for each cell, and asyncio looks at which one is set. So the guard
lies inside `signal.signal` and `signal.getsignal`, where neither can see it.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Generator
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

from nkcore._base.lifetimes import OnDrop
from nkcore._base.native import leak, libc

_T = TypeVar("_T")

# These are written as a user's program is, and run users' code.
_UNGUARDED = (
    "nkcore._cli",
    "nkcore.testing",
    "nkcore._notebook.magics",
    "nkcore._notebook.statements",
)
_PATIENCE = 10.0  # seconds; by then nkcore is stuck, and an interrupt is the lesser harm
_PRESS_AGAIN = 1.0

_set_handler, _get_handler = _signal.signal, _signal.getsignal
# By signal: its handler's exception, if the handler has run, and when it came.
_put_off: dict[int, tuple[BaseException | None, float]] = {}
_wakeup_fd = -1
_long_steps = 0
_idle_runners: list[Generator[None, list[Any], None]] = []
_receiver: tuple[CodeType, int] | None = None
_is_installed = False

open_blocks: list[Callable[[], object]] = []  # Each tells whether one of ours must yet be left.


class _Guard:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> OnDrop | None:
        if number not in _put_off:  # Otherwise this is our own repeat.
            if not (_long_steps or _is_guarded(frame)):
                self.handler(number, frame)
                return None
            try:
                if number != signal.SIGINT:
                    self.handler(number, frame)
                    return None
                _keep(number, None)
            except BaseException as error:
                _keep(number, error.with_traceback(None))
        if (entry := _put_off.get(number)) is None:  # A nested call has just delivered it.
            return None
        waited = time.monotonic() - entry[1]
        if _long_steps and waited < _PRESS_AGAIN:
            return None
        if not _long_steps and waited < _PATIENCE and _is_guarded(frame):
            # It is raised again as the result is dropped. Any earlier, it would land here.
            return OnDrop(_thread.interrupt_main, number)
        if (kept := _take(number)) is not None:
            raise kept
        self.handler(number, frame)
        return None


def _keep(number: int, error: BaseException | None) -> None:
    global _wakeup_fd
    if not _put_off:  # An event loop would take each repeat for a new signal.
        _wakeup_fd = signal.set_wakeup_fd(-1)
    _put_off.setdefault(number, (error, time.monotonic()))


def _take(number: int) -> BaseException | None:
    error, _ = _put_off.pop(number, (None, 0))
    if not _put_off and _wakeup_fd != -1:
        signal.set_wakeup_fd(_wakeup_fd, warn_on_full_buffer=False)
    return error


def _is_guarded(interrupted: FrameType | None) -> bool:
    if interrupted is None or interrupted.f_code is checkpoint.__code__:
        return False
    if (interrupted.f_code, interrupted.f_lasti) == _receiver:
        return True
    # An `ExitStack` or a `@contextmanager` would lose the exit of a block that it has entered.
    if interrupted.f_globals.get("__name__") == "contextlib" and any(ask() for ask in open_blocks):
        return True
    frame: FrameType | None = interrupted
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module in ("weakref", "_weakrefset") and code.co_name.endswith("remove"):
            return True  # Our weak containers' callbacks, in which Python would drop it.
        if module.startswith("llvmlite.") and code.co_name == "__del__":
            return True  # Likewise; compiling leaves these to the collector.
        if code is call_user.__code__ and frame is not interrupted:
            return False
        if code.co_filename == "<launcher>" or module.startswith("nkcore."):
            if not module.startswith(_UNGUARDED):
                return True
        elif code.co_name == "<module>" and code.co_filename == frame.f_globals.get("__file__"):
            return False  # An import is interrupted as the user's own would be.
        frame = frame.f_back
    return False


def checkpoint() -> None:
    """An interrupt that was put off is raised from here."""


def call_user(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """For a user's function that may run long. It is interrupted as it would be anywhere."""
    return function(*args, **kwargs)


def long_step(function: Callable[..., _T], /, *args: Any) -> _T:
    """For seconds of other packages' code that must not be cut short, unless Ctrl-C comes twice."""
    global _long_steps
    if threading.current_thread() is not threading.main_thread():
        return _apart(function, args)
    _long_steps += 1
    try:
        return _apart(function, args)
    finally:
        _long_steps -= 1
        for number, (error, _) in list(_put_off.items()) if not _long_steps else ():
            _put_off[number] = error, time.monotonic()
            _thread.interrupt_main(number)  # type: ignore[arg-type]


def _apart(function: Callable[..., _T], args: tuple[Any, ...]) -> _T:
    """Numba keeps tracebacks, which through a plain call would hold the callers' arrays.

    A generator's frame has no caller while it is suspended, so one is kept for ever.
    """
    try:
        runner = _idle_runners.pop()
    except IndexError:
        next(runner := _run_calls())
    runner.send(call := [function, args])
    _idle_runners.append(runner)
    return cast(_T, call.pop())


def _run_calls() -> Generator[None, list[Any], None]:
    while True:
        call = yield
        call[:] = [call[0](*call[1])]


def hand_over(caller: FrameType) -> None:
    """Python also checks as a constructor returns, where the new object would be lost unclosed."""
    global _receiver
    if threading.current_thread() is threading.main_thread():
        _receiver = caller.f_code, caller.f_lasti


def _bare(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Guard) else handler


def _set_guarded(number: int, handler: Any, /) -> Any:
    return _bare(_set_handler(number, _Guard(handler) if callable(handler) else handler))


def install() -> None:
    """Only the main thread can, and only it is ever interrupted."""
    global _is_installed
    if _is_installed:
        return
    if threading.current_thread() is not threading.main_thread():
        ctypes.pythonapi.Py_AddPendingCall(_install_later, None)
        return
    for number in signal.valid_signals():
        if callable(handler := _bare(_get_handler(number))):
            action = ctypes.create_string_buffer(256)  # Native code may have put its own on top.
            libc.sigaction(number, None, action)
            _set_guarded(number, handler)
            libc.sigaction(number, action, None)
    _signal.signal, _signal.getsignal = _set_guarded, lambda number: _bare(_get_handler(number))
    _is_installed = True


def _install_pending(_: object) -> int:
    if threading.current_thread() is threading.main_thread():
        install()
    return 0


_install_later = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_install_pending)
leak(_install_later)
os.register_at_fork(after_in_child=_put_off.clear)
