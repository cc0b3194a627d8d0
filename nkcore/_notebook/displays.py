"""Which function draws which object. `None` leaves it to `repr`."""

from collections.abc import Callable
from typing import Any

from nkcore._array.array import Array
from nkcore._device import Pool, Stream
from nkcore._inspection.explanation import Explanation
from nkcore._inspection.result import CheckResult
from nkcore._memory.report import MemoryReport
from nkcore._notebook import comparisons, inspections, objects, reports, timelines, tunings
from nkcore._ops.comparison import Comparison
from nkcore._tools.timing import Timing
from nkcore._tools.trace import Trace
from nkcore._tuning.result import TuningResult

_DRAWERS: dict[type, Callable[[Any], str | None]] = {
    Array: objects.array,
    CheckResult: inspections.check,
    Comparison: comparisons.comparison,
    Explanation: inspections.explanation,
    MemoryReport: reports.memory,
    Pool: objects.pool,
    Stream: objects.stream,
    Timing: reports.timing,
    Trace: timelines.draw,
    TuningResult: tunings.draw,
}


def draw(obj: object) -> str | None:
    return next((draw(obj) for kind, draw in _DRAWERS.items() if isinstance(obj, kind)), None)
