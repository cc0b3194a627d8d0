"""Which line of a user's program asked for memory, or queued work."""

import linecache
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

PACKAGE = f"{Path(__file__).parent.parent}/"
OUR_FILES = PACKAGE, "<launcher>"  # The second is generated code.

cell_numbers: dict[str, int] = {}  # By file name, for the cells that our magics compile.


class CallSite(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        cell = _cell_name(self.filename)
        return f"{cell}, line {self.line}" if cell else f"{self.filename}:{self.line}"


def _cell_name(filename: str) -> str | None:
    if (shell := ipython_shell()) is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        cell = shell.compile.format_code_name(filename)
        return str(cell[1]) if cell else None
    # IPython 7 keeps no numbers, so the cell is found by its text.
    if filename not in cell_numbers and (text := "".join(linecache.getlines(filename)).rstrip()):
        for number, source in reversed(list(enumerate(shell.history_manager.input_hist_parsed))):
            if source.rstrip() == text:
                return f"In[{number}]"
    return f"In[{cell_numbers[filename]}]" if filename in cell_numbers else None


def calling_frame() -> FrameType:
    """The nearest one outside nkcore."""
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(OUR_FILES) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def shown_name(filename: str) -> str:
    """A notebook's cell has a number that its user knows, and a file name that they do not."""
    return _cell_name(filename) or filename


def caller() -> CallSite:
    frame = calling_frame()
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


def warn_caller(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_code.co_filename.startswith(OUR_FILES) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, level)


def ipython_shell() -> Any:
    """The running shell or `None`. IPython is never imported here."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
