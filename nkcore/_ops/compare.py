"""`nk.compare` and `nk.verify_pattern`."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from nkcore import _builtins, _modes, _order
from nkcore._dtypes import is_scalar
from nkcore._exchange.inbound import Operand, operand, operand_or_values
from nkcore._lane import Lane
from nkcore._layout import dense_layout
from nkcore._ops import closeness, walks
from nkcore._ops.comparison import Comparison, Subject
from nkcore._ops.device_copy import temporary
from nkcore._ops.fill import PATTERN, byte_axes, fill_view, pattern_of
from nkcore._ops.operands import Staging, Target
from nkcore._view import View
from nkcore.kernels.params import ACTUAL, REPORT_WORDS, VECTOR

_ADDRESS = struct.Struct("@q")
_REPORT = struct.Struct("@qQqqq")  # pattern, key, last, totals, outcome
_NO_PATTERN = (-1, 0)
_BYTE = np.dtype(np.uint8)


def compare(
    actual: Any,
    expected: Any,
    *,
    rtol: float = 0,
    atol: float = 0,
    equal_nan: bool = False,
    stream: Any = None,
) -> Comparison:
    """Queue a comparison by `numpy.isclose`'s rule, in one pass and with no scratch memory.

    `expected` has the same shape or is a scalar; dtypes and layouts may differ. Integers are
    compared exactly at zero tolerance. This does not block, but reading the result does.
    """
    target = Target(stream)
    operands = read_operands(actual, expected, target)
    return compare_operands(operands, expected, target, rtol, atol, equal_nan)


def read_operands(actual: Any, expected: Any, target: Target) -> dict[str, Operand]:
    operands = {"actual": operand(actual, target.lane)}
    if not is_scalar(expected):
        operands["expected"] = operand_or_values(expected, target.lane)
    return operands


def compare_operands(
    operands: dict[str, Operand],
    expected: Any,
    target: Target,
    rtol: float,
    atol: float,
    equal_nan: bool,
) -> Comparison:
    rtol, atol = closeness.as_tolerance(rtol, "rtol"), closeness.as_tolerance(atol, "atol")
    layout, scalar = operands["actual"]._layout, None
    closeness.kind_of(layout.dtype)
    if "expected" in operands:
        other = operands["expected"]._layout
        if other.shape not in (layout.shape, ()):
            raise ValueError(f"actual has shape {layout.shape} but expected has {other.shape}")
        dtype = other.dtype
    else:
        scalar = closeness.as_expected_scalar(expected, layout.dtype)
        dtype = scalar.dtype
    rule = closeness.packed_rule(layout.dtype, dtype, rtol, atol, bool(equal_nan))
    subject = Subject(layout.shape, layout.dtype, dtype, scalar, rtol, atol)
    lane = target.choose(operands)
    if not layout.size:
        return Comparison(subject, None)

    views = Staging(list(operands.values())).views(lane)
    a, b = views[0], views[1] if scalar is None else None
    element = b"\0" if scalar is None else scalar.tobytes()
    passes = walks.plan(
        lane.backend.tuning,
        a._ptr,
        layout.dtype.itemsize,
        walks.in_c_order(
            layout.shape,
            a._layout.strides,
            None if b is None else b._layout.broadcast(layout.shape).strides,
        ),
        0 if b is None else b._ptr,
        dtype.itemsize,
        has_b=b is not None,
        vectorize=dtype == layout.dtype,
        max_blocks=lane.backend.tuning.reduce_blocks,
    )
    parameters = rule + element.ljust(VECTOR, b"\0") + element * (VECTOR // len(element))
    return Comparison(subject, _tally("compare", lane, views, passes, parameters, _NO_PATTERN))


def verify_pattern(a: Any, seed: int = 0, *, kind: str = "hash", stream: Any = None) -> Comparison:
    """Queue a check of the bytes that `fill_pattern` wrote. `first_index` is `(byte_offset,)`."""
    pattern = pattern_of(seed, kind)
    target = Target(stream)
    found = operand(a, target.lane)
    lane = target.choose({"the array": found})
    subject = Subject((found._layout.nbytes,), _BYTE, _BYTE, unit="bytes")
    if not found._layout.size:
        return Comparison(subject, None)
    (view,) = Staging([found]).views(lane)
    tuning = lane.backend.tuning
    axes = byte_axes(view._layout)
    passes = walks.plan(tuning, view._ptr, 1, axes, max_blocks=tuning.reduce_blocks)
    report = _tally("verify_pattern", lane, [view], passes, PATTERN.pack(*pattern), pattern)
    return Comparison(subject, report)


def _tally(
    kernel: str,
    lane: Lane,
    views: Sequence[View],
    passes: list[walks.Pass],
    parameters: bytes,
    pattern: tuple[int, int],
) -> View:
    """Queue the passes, each followed by the report kernel; return where the report will be."""
    _modes.refuse_in_capture("a comparison")
    device = lane.device
    count, report = _builtins.function(device, kernel), _builtins.function(device, "report")
    outcome = temporary(lane, dense_layout(8 * REPORT_WORDS, _BYTE), device._staging)
    totals = lane.scratch
    if totals is None:
        totals = temporary(lane, dense_layout(8 * ACTUAL, _BYTE), device._scratch)
        fill_view(totals, b"\0", lane)

    def issue() -> None:
        lane.scratch = None  # Should this be interrupted, the totals are not zero.
        totals._allocation().open_history().record(*totals._span(), lane, lane.position, True)
        a, b = views[0]._ptr, views[1]._ptr if len(views) > 1 else 0
        for number, one in enumerate(passes, 1):
            walks.Plan(count, [one]).queue(lane, a, b, parameters + _ADDRESS.pack(totals._ptr))
            rest = _REPORT.pack(*pattern, number == len(passes), totals._ptr, outcome._ptr)
            walks.Plan(report, [one._replace(geometry=walks.ONE_THREAD)]).queue(lane, a, b, rest)
        lane.scratch = totals

    _order.enqueue(lane, views, [outcome], issue, 2 * len(passes))
    return outcome
