"""Whether this process is ending badly, which its peers must not take for a clean close."""

import multiprocessing
import sys
from types import FrameType
from typing import Any

from nkcore._base import internals


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def has_target_failed(_get_frame: Any = sys._getframe) -> bool:
    """In a `Process`, from Python 3.13 on, only its exit code shows that by the time it ends."""
    frame: FrameType | None = _get_frame()  # Bound early, for finalizers at shutdown.
    while frame is not None:
        if frame.f_code.co_qualname == "BaseProcess._bootstrap":
            return bool(frame.f_locals.get("exitcode"))
        frame = frame.f_back
    return False


def is_failing() -> bool:
    """For exit handlers."""
    is_interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
    error = sys.exception() or (None if is_interactive else getattr(sys, "last_value", None))
    return is_failure(error) or has_target_failed()


# Now, and in the parent too: a child that is ending has nobody to tell.
internals.warn_if_changed(
    multiprocessing.process.__name__,
    "BaseProcess._bootstrap",
    "exitcode",
    "a Process that fails may seem to have closed its channels cleanly",
)
