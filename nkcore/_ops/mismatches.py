"""Queues the kernels that count mismatches, and fetches their reports from pinned memory."""

import ctypes
import struct
import time
from collections.abc import Sequence

from nkcore._base import Deadline
from nkcore._memory.view import View
from nkcore._ops import walks
from nkcore._ops.device_copy import internal
from nkcore._ops.fill import fill_view
from nkcore._ordering import host, submit
from nkcore._runtime import faults, modes, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.waits import Wait
from nkcore.kernels.params import COUNT, OUTCOME_WORDS, TOTALS_WORDS

_REPORT = struct.Struct("@2q")  # kernels.params.Report
_WATCH_SECONDS = 1e-3
_SPARE_CELLS = 8


class _Cell:
    """Where one report lands."""

    __slots__ = ("is_cleared", "view", "words")

    def __init__(self, stream: StreamState) -> None:
        self.view = internal(stream.context.staging, 8 * OUTCOME_WORDS, stream)
        self.words = (ctypes.c_uint64 * OUTCOME_WORDS).from_address(self.view.ptr)
        self.is_cleared = False  # Earlier work on the stream may still be using a new cell.


class _Scratch:
    """A stream's running totals, which each comparison leaves at zero, and its idle cells."""

    def __init__(self, stream: StreamState) -> None:
        self.totals = internal(stream.context.scratch, 8 * TOTALS_WORDS, stream)
        fill_view(self.totals, b"\0", stream)
        self.cells: list[_Cell] = []
        self.span, self.writes = self.totals.span(), self.totals.allocation().history.logs[True]


class Receipt:
    """A report that is on its way."""

    __slots__ = ("_cell", "_position", "_report", "_spares", "_stream")

    def __init__(self, stream: StreamState, position: int, cell: _Cell, scratch: _Scratch) -> None:
        self._stream, self._position, self._cell = stream, position, cell
        self._spares = scratch.cells
        self._report: bytes | None = None

    def launches_ahead(self) -> faults.Ahead | None:
        """Those that may fail or print. Ask at once: a failure is forgotten when it is raised."""
        if faults.watched or faults.output:
            return faults.Ahead({self._stream: self._position})
        return None

    def as_wait(self) -> Wait:
        with process.lock:
            if self._report is None:
                return host.wait_of(self._cell.view, write=False)
            return Wait({}, ())  # The cell may be another comparison's by now.

    def read(self, timeout: float | None) -> bytes:
        """Wait for the report's words. There are none if nothing differs."""
        cell = self._cell
        allocation, words = cell.view.allocation(), cell.words
        # Watching the memory sees a short kernel end well before an event would.
        is_watched = (
            timeout is None and cell.is_cleared and not (allocation.peer_work or modes.setting())
        )
        if is_watched:
            end = time.perf_counter() + _WATCH_SECONDS
            while not words[COUNT] and time.perf_counter() < end:
                pass
        if not (is_watched and words[COUNT]):
            deadline = Deadline(timeout)
            self.as_wait().block(deadline)
        with process.lock:
            if self._report is None:  # Or another thread has read it, and given the cell back.
                self._report = b"" if words[COUNT] == 1 else bytes(words)
                self._stream.note_reached(self._position)
                self._stream.observe(self._position)
                if not allocation.peer_work and len(self._spares) < _SPARE_CELLS:
                    words[COUNT], cell.is_cleared = 0, True
                    self._spares.append(cell)
        if process.discarded:
            process.finish_outside_lock()
        return self._report


def queue(
    stream: StreamState, plan: walks.Plan, views: Sequence[View], b: int, values: bytes
) -> Receipt:
    modes.refuse_in_capture("a comparison")
    # For the default stream `enqueue` asks the libraries too, and refuses.
    if stream is not stream.context.default_stream or not stream.scratch:
        stream.refuse_foreign_capture("a comparison")
    try:
        scratch: _Scratch = stream.scratch.pop()
    except IndexError:
        scratch = _Scratch(stream)
    cell = scratch.cells.pop() if scratch.cells else _Cell(stream)
    work = plan.work(views[0].ptr, b, values + _REPORT.pack(scratch.totals.ptr, cell.view.ptr))
    try:
        position = submit.enqueue(stream, views, (cell.view,), work)
    finally:  # The totals are not among the writes, or they would pass on peers' failures.
        scratch.writes[scratch.span] = stream.position
    stream.scratch.append(scratch)  # Not after an interrupt, which may leave them above zero.
    return Receipt(stream, position, cell, scratch)
