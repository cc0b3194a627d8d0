"""Which line of a user's program asked for memory, or queued work."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

PACKAGE = f"{Path(__file__).parent.parent}/"
OUR_FILES = PACKAGE, "<launcher>"  # The second is generated code.


class CallSite(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        compiler = getattr(ipython_shell(), "compile", None)
        cell = getattr(compiler, "format_code_name", lambda _: None)(self.filename)
        return f"{cell[1]}, line {self.line}" if cell else f"{self.filename}:{self.line}"


def calling_frame() -> FrameType:
    """The nearest one outside nkcore."""
    frame: FrameType = sys._getframe(3)  # The frames before this are ours, and each look costs.
    while frame.f_code.co_filename.startswith(OUR_FILES) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def caller() -> CallSite:
    frame = calling_frame()
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


def ipython_shell() -> Any:
    """The running shell or `None`. IPython is never imported here."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
