"""A progress bar, where there is somebody to see it."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nkcore._memory.callers import ipython_shell


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], object]]:
    """Gives the function to call after each step."""
    is_notebook = hasattr(ipython_shell(), "kernel")
    file = sys.stdout if is_notebook else sys.stderr  # A notebook shows stderr as a warning.
    if total and (is_notebook or getattr(file, "isatty", bool)()):
        with _bar_class()(desc=title, total=total, file=file, leave=False, miniters=1) as bar:
            yield bar.update
    else:
        yield lambda: None


@functools.cache
def _bar_class() -> Any:
    """With no thread, and not tqdm's own lock, which would fix multiprocessing's start method."""
    from tqdm import tqdm

    quiet: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})
    quiet.set_lock(threading.RLock())
    return quiet
