"""Strict ordering: finds the missing wait, and says which two calls needed it.

An allocation's history holds positions. Those of strict calls are `Stamp`s, so the call's place in
the source lasts exactly as long as the history needs the position.
"""

from __future__ import annotations

import linecache
from collections.abc import Collection

from nkcore._base import OrderingError
from nkcore._memory.callers import CallSite, calling_frame
from nkcore._memory.view import View
from nkcore._runtime.history import Stamp
from nkcore._runtime.stream_state import StreamState


class Excused(int):
    """The position of another library's work, which is waited for in every mode but "off"."""


def stamp(stream: StreamState, position: int) -> Stamp:
    frame, made = calling_frame(), Stamp(position)
    made.call = frame.f_code.co_filename, frame.f_lineno, stream.label
    return made


def check(stream: StreamState, view: View, write: bool, excused: Collection[StreamState]) -> None:
    ref = view.open_ref()
    allocation = ref.allocation
    if ref.source is not None or allocation.was_received or allocation.history.owner is stream:
        return
    for low, high, other, position, wrote in allocation.history.accesses(*view.span(), write):
        if not isinstance(other, StreamState) or other in excused or type(position) is Excused:
            continue
        if not stream.order.comes_after(other.order, position):
            theirs = getattr(position, "call", (None, 0, other.label))
            ours = stamp(stream, 0).call
            raise OrderingError(
                f"two streams use bytes {low - allocation.ptr:,} to {high - allocation.ptr:,} of "
                f"one allocation ({view.layout.dtype} {view.layout.shape} here) with no order "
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
    return start + f"at {CallSite(filename, line)}" + (source and f"\n      {source}")
