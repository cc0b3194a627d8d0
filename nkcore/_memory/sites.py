"""Which line of a user's program asked for memory."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

PACKAGE = f"{Path(__file__).parent.parent}/"


class Site(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        compiler = getattr(ipython_shell(), "compile", None)
        cell = getattr(compiler, "format_code_name", lambda _: None)(self.filename)
        return f"{cell[1]}, line {self.line}" if cell else f"{self.filename}:{self.line}"


def caller() -> Site:
    """The nearest line outside nkcore."""
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def ipython_shell() -> Any:
    """The running shell or `None`. IPython is never imported here."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
