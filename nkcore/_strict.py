"""Strict ordering: finds the missing wait, and says which two calls needed it.

An allocation's history holds positions. Those of strict calls are `Stamp`s, so the call's place in
the source lasts exactly as long as the history needs the position.
"""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Collection
from types import FrameType

from nkcore._errors import OrderingError
from nkcore._history import Stamp
from nkcore._lane import Lane
from nkcore._memory.sites import Site
from nkcore._view import View

_OURS = os.path.dirname(__file__) + os.sep, "<launch>"


class Excused(int):
    """The position of another library's work, which is waited for in every mode but "off"."""


def stamp(lane: Lane, position: int) -> Stamp:
    frame: FrameType = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_OURS) and frame.f_back is not None:
        frame = frame.f_back
    made = Stamp(position)
    made.call = frame.f_code.co_filename, frame.f_lineno, lane.label
    return made


def check(lane: Lane, view: View, write: bool, excused: Collection[Lane]) -> None:
    anchor = view._open_anchor()
    allocation = anchor.allocation
    if anchor.source is not None or allocation.was_received or allocation.history is None:
        return
    for low, high, other, position, wrote in allocation.history.uses(*view._span(), write):
        if not isinstance(other, Lane) or other in excused or type(position) is Excused:
            continue
        if not lane.track.comes_after(other.track, position):
            theirs = getattr(position, "call", (None, 0, other.label))
            ours = stamp(lane, 0).call
            raise OrderingError(
                f"two streams use bytes {low - allocation.ptr:,} to {high - allocation.ptr:,} of "
                f"one allocation ({view._layout.dtype} {view._layout.shape} here) with no order "
                "between them:\n"
                f"{_describe('earlier', wrote, *theirs)}\n{_describe('now', write, *ours)}\n"
                f"Between the two, make {ours[2]} wait for {theirs[2]}, with stream.wait(other) or "
                "stream.wait(event), or synchronize."
            )


def _describe(when: str, write: bool, filename: str | None, line: int, stream: str) -> str:
    start = f"  {when}, {'a write' if write else 'a read'} on {stream}, "
    if filename is None:
        return start + "by a call made outside strict ordering"
    source = linecache.getline(filename, line).strip()
    return start + f"at {Site(filename, line)}" + (source and f"\n      {source}")
