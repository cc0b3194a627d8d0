"""`nk.compare` and `nk.verify_pattern`."""

from typing import Any

import numpy as np

from nkcore._device import Device
from nkcore._dtypes import DType, is_scalar
from nkcore._exchange.inbound import Operand, operand, operand_or_values
from nkcore._lane import Lane
from nkcore._layout import Layout
from nkcore._ops import closeness, recall, reports, walks
from nkcore._ops.comparison import Comparison, Subject
from nkcore._ops.fill import PATTERN, pattern_of, pattern_plan
from nkcore._ops.operands import Staging, Target, usual_lane
from nkcore._ops.walks import LINE, Ints
from nkcore._view import View
from nkcore.kernels.params import VECTOR

_BYTE = np.dtype(np.uint8)
_PLAIN = (int, float)
_NO_SCALAR = bytes(2 * VECTOR)

_Side = tuple[Ints, DType, Ints, int]  # shape, dtype, strides, address modulo LINE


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
    lane = usual_lane(stream, actual, expected)
    if lane is not None and actual._layout.size and type(rtol) in _PLAIN and type(atol) in _PLAIN:
        made = _queue(lane, actual, expected, None, rtol, atol, bool(equal_nan))
        return recall.noted(made, actual, expected, equal_nan)
    target = Target(stream)
    operands = read_operands(actual, expected, target)
    made = compare_operands(operands, expected, target, rtol, atol, equal_nan)
    return recall.noted(made, actual, expected, equal_nan)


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
    else:
        scalar = closeness.as_expected_scalar(expected, layout.dtype)
        other = Layout(scalar.dtype, ())
    subject = _subject(layout.shape, layout.dtype, other.shape, other.dtype, rtol, atol)
    lane = target.choose(operands)
    if not layout.size:
        return Comparison(subject, None)
    views = Staging(list(operands.values())).views(lane)
    b = views[1] if scalar is None else None
    return _queue(lane, views[0], b, scalar, rtol, atol, bool(equal_nan))


def _subject(
    shape: Ints, dtype: DType, b_shape: Ints, b_dtype: DType, rtol: float, atol: float
) -> Subject:
    """Raises if the two cannot be compared."""
    rtol, atol = closeness.as_tolerance(rtol, "rtol"), closeness.as_tolerance(atol, "atol")
    closeness.kind_of(dtype)
    if b_shape not in (shape, ()):
        raise ValueError(f"actual has shape {shape} but expected has {b_shape}")
    closeness.kind_of(b_dtype)
    return Subject(shape, dtype, b_dtype, None, rtol, atol)


def _queue(
    lane: Lane, a: View, b: View | None, scalar: Any, rtol: float, atol: float, equal_nan: bool
) -> Comparison:
    layout = a._layout
    actual = layout.shape, layout.dtype, layout.strides, a._ptr % LINE
    if b is not None:
        layout = b._layout
        expected = layout.shape, layout.dtype, layout.strides, b._ptr % LINE
        subject, plan, rule = _prepare(lane.device, actual, expected, rtol, atol, equal_nan)
        return Comparison(subject, reports.queue(lane, plan, (a, b), b._ptr, rule + _NO_SCALAR))
    expected, element = ((), scalar.dtype, (), 0), scalar.tobytes()
    subject, plan, rule = _prepare(lane.device, actual, expected, rtol, atol, equal_nan)
    parameters = rule + element.ljust(VECTOR, b"\0") + element * (VECTOR // len(element))
    return Comparison(
        subject._replace(scalar=scalar), reports.queue(lane, plan, (a,), 0, parameters)
    )


@walks.remembered
def _prepare(
    device: Device, actual: _Side, expected: _Side, rtol: float, atol: float, equal_nan: bool
) -> tuple[Subject, walks.Plan, bytes]:
    (shape, dtype, strides, a), (b_shape, b_dtype, b_strides, b) = actual, expected
    subject = _subject(shape, dtype, b_shape, b_dtype, rtol, atol)
    rule = closeness.packed_rule(dtype, b_dtype, subject.rtol, subject.atol, equal_nan)
    axes = walks.in_c_order(shape, strides, b_strides or None)
    operands = walks.Operands(a, dtype.itemsize, b, b_dtype.itemsize)
    plan = walks.plan(device, "compare", operands, axes, vectorize=dtype == b_dtype, reduces=True)
    return subject, plan, rule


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
    plan = pattern_plan("verify_pattern", view, lane)
    return Comparison(subject, reports.queue(lane, plan, (view,), 0, PATTERN.pack(*pattern)))
