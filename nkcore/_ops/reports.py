"""Queues the kernels that count mismatches, and fetches their reports from pinned memory."""

import ctypes
import struct
import time
from collections.abc import Sequence

import numpy as np

from nkcore import _faults, _modes, _order, _runtime
from nkcore._deadline import Deadline
from nkcore._lane import Lane
from nkcore._layout import dense_layout
from nkcore._ops import walks
from nkcore._ops.device_copy import temporary
from nkcore._ops.fill import fill_view
from nkcore._pending import Pending
from nkcore._view import View
from nkcore.kernels.params import COUNT, OUTCOME_WORDS, TOTALS_WORDS

_REPORT = struct.Struct("@2q")  # kernels.params.Report
_WATCH_SECONDS = 1e-3
_SPARE_CELLS = 8


class _Cell:
    """Where one report lands."""

    __slots__ = ("is_cleared", "view", "words")

    def __init__(self, lane: Lane) -> None:
        self.view = temporary(lane, dense_layout(OUTCOME_WORDS, np.uint64), lane.device._staging)
        self.words = (ctypes.c_uint64 * OUTCOME_WORDS).from_address(self.view._ptr)
        self.is_cleared = False  # Earlier work on the lane may still be using a new cell.


class _Scratch:
    """A lane's running totals, which each comparison leaves at zero, and its idle cells."""

    def __init__(self, lane: Lane) -> None:
        self.totals = temporary(lane, dense_layout(TOTALS_WORDS, np.uint64), lane.device._scratch)
        fill_view(self.totals, bytes(8), lane)
        self.cells: list[_Cell] = []
        with _runtime.lock:
            history = self.totals._allocation().open_history()
            use = history.record(*self.totals._span(), lane, lane.position, True)
        assert use is not None
        self.use = use


class Receipt:
    """A report that is on its way."""

    __slots__ = ("_cell", "_lane", "_position", "_report", "_spares")

    def __init__(self, lane: Lane, position: int, cell: _Cell, spares: list[_Cell]) -> None:
        self._lane, self._position, self._cell, self._spares = lane, position, cell, spares
        self._report: bytes | None = None

    def launches_ahead(self) -> _faults.Ahead | None:
        """Those that may fail or print. Ask at once: a failure is forgotten when it is raised."""
        if _faults.watched or _faults.output:
            return _faults.Ahead({self._lane: self._position})
        return None

    def pending(self) -> Pending:
        with _runtime.lock:
            if self._report is None:
                return _order.pending(self._cell.view, write=False)
            return Pending({}, ())  # The cell may be another comparison's by now.

    def read(self, timeout: float | None) -> bytes:
        """Wait for the report's words. There are none if nothing differs."""
        cell = self._cell
        allocation, words = cell.view._allocation(), cell.words
        # Watching the memory sees a short kernel end well before an event would.
        is_watched = (
            timeout is None and cell.is_cleared and not (allocation.suspects or _modes.setting())
        )
        if is_watched:
            end = time.perf_counter() + _WATCH_SECONDS
            while not words[COUNT] and time.perf_counter() < end:
                pass
        if not (is_watched and words[COUNT]):
            deadline = Deadline(timeout)
            self.pending().block(deadline)
        with _runtime.lock:
            if self._report is None:  # Or another thread has read it, and given the cell back.
                self._report = b"" if words[COUNT] == 1 else bytes(words)
                self._lane.note_reached(self._position)
                self._lane.observe(self._position)
                if not allocation.suspects and len(self._spares) < _SPARE_CELLS:
                    words[COUNT], cell.is_cleared = 0, True
                    self._spares.append(cell)
        if _runtime.discarded:
            _runtime.finish_outside_lock()
        return self._report


def queue(lane: Lane, plan: walks.Plan, views: Sequence[View], b: int, values: bytes) -> Receipt:
    _modes.refuse_in_capture("a comparison")
    lane.refuse_foreign_capture("a comparison")
    scratch: _Scratch = lane.scratch or _Scratch(lane)
    try:
        cell = scratch.cells.pop()
    except IndexError:
        cell = _Cell(lane)
    parameters = values + _REPORT.pack(scratch.totals._ptr, cell.view._ptr)

    def issue() -> None:
        lane.scratch = None  # Should this be interrupted, the totals are not zero.
        scratch.use.wrote = lane.position
        plan.queue(lane, views[0]._ptr, b, parameters)
        lane.scratch = scratch

    position = _order.enqueue(lane, views, (cell.view,), issue, len(plan.passes))
    return Receipt(lane, position, cell, scratch.cells)
