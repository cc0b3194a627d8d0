"""The file in which every process of a checked program notes its kernels' failures.

`nkcore run` makes it, and startup/sitecustomize.py reads it when the program ends.
"""

import contextlib
import os
import tempfile

from nkcore._base import KernelError

_VARIABLE = "_NKCORE_FINDINGS"


def start() -> None:
    """For the program that this process is about to become."""
    descriptor, path = tempfile.mkstemp(prefix="nkcore-findings-")
    os.close(descriptor)
    os.environ[_VARIABLE] = f"{os.getpid()}:{path}"


def are_collected() -> bool:
    return _VARIABLE in os.environ


def note(error: KernelError) -> None:
    path = os.environ.get(_VARIABLE, "").partition(":")[2]
    is_over = contextlib.suppress(FileNotFoundError)  # There is none, or the program has ended.
    with is_over, open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write("\n".join([str(error), *getattr(error, "__notes__", ())]) + "\0")
