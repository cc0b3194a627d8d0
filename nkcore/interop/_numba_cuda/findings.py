"""The file in which every process of a checked program notes its kernels' failures.

`nkcore run` makes it, and startup/sitecustomize.py reads it when the program ends.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from multiprocessing import util

from nkcore._base import KernelError
from nkcore._runtime import process
from nkcore._runtime.context import opened

_VARIABLE = "_NKCORE_FINDINGS"
_BEFORE_NKCORE_STOPS = -99  # as a priority among multiprocessing's exit functions


def start() -> None:
    """For the program that this process is about to become."""
    descriptor, path = tempfile.mkstemp(prefix="nkcore-findings-")
    os.close(descriptor)
    os.environ[_VARIABLE] = f"{os.getpid()}:{path}"


def look_at_exit() -> None:
    """For the launches that nothing waits for."""
    if _VARIABLE in os.environ:
        _arrange(_look)
        util.register_after_fork(
            _look, _arrange
        )  # A worker clears its exit functions as it starts.


def _arrange(look: Callable[[], None]) -> None:
    util.Finalize(None, look, exitpriority=_BEFORE_NKCORE_STOPS)


def _look() -> None:
    for context in [] if process.forked else list(opened.values()):  # Those are its parent's.
        try:
            context.owner.synchronize()
        except KernelError as error:
            note(error)


def note(error: KernelError) -> None:
    path = os.environ.get(_VARIABLE, "").partition(":")[2]
    is_over = contextlib.suppress(FileNotFoundError)  # There is none, or the program has ended.
    with is_over, open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write("\n".join([str(error), *getattr(error, "__notes__", ())]) + "\0")
