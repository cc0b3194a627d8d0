"""`nk.compare` and `nk.verify_pattern`."""

from typing import Any

import numpy as np

from nkcore._base import DType, Layout, is_scalar
from nkcore._exchange.inbound import Operand, operand, operand_or_values
from nkcore._memory.view import View
from nkcore._ops import closeness, mismatches, walks
from nkcore._ops.comparison import Comparison, Subject, noted
from nkcore._ops.fill import PATTERN, pattern_of, pattern_plan
from nkcore._ops.operands import StreamChoice, usual_case
from nkcore._ops.staging import Staging
from nkcore._ops.walks import LINE, Ints
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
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
    usual = usual_case(stream, actual, expected)
    if usual and usual[1].layout.size and type(rtol) in _PLAIN and type(atol) in _PLAIN:
        made = _queue(*usual, None, rtol, atol, bool(equal_nan))
        return noted(made, actual, expected, equal_nan)
    choice = StreamChoice(stream)
    operands = read_operands(actual, expected, choice)
    made = compare_operands(operands, expected, choice, rtol, atol, equal_nan)
    return noted(made, actual, expected, equal_nan)


def read_operands(actual: Any, expected: Any, choice: StreamChoice) -> dict[str, Operand]:
    operands = {"actual": operand(actual, choice.state)}
    if not is_scalar(expected):
        operands["expected"] = operand_or_values(expected, choice.state)
    return operands


def compare_operands(
    operands: dict[str, Operand],
    expected: Any,
    choice: StreamChoice,
    rtol: float,
    atol: float,
    equal_nan: bool,
) -> Comparison:
    rtol, atol = closeness.as_tolerance(rtol, "rtol"), closeness.as_tolerance(atol, "atol")
    layout, scalar = operands["actual"].layout, None
    closeness.kind_of(layout.dtype)
    if "expected" in operands:
        other = operands["expected"].layout
    else:
        scalar = closeness.as_expected_scalar(expected, layout.dtype)
        other = Layout(scalar.dtype, ())
    subject = _subject(layout.shape, layout.dtype, other.shape, other.dtype, rtol, atol)
    stream = choice.choose(operands)
    if not layout.size:
        return Comparison(subject, None)
    views = Staging(list(operands.values())).views(stream)
    b = views[1] if scalar is None else None
    return _queue(stream, views[0], b, scalar, rtol, atol, bool(equal_nan))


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
    stream: StreamState,
    a: View,
    b: View | None,
    scalar: Any,
    rtol: float,
    atol: float,
    equal_nan: bool,
) -> Comparison:
    layout = a.layout
    actual = layout.shape, layout.dtype, layout.strides, a.ptr % LINE
    if b is not None:
        layout = b.layout
        expected = layout.shape, layout.dtype, layout.strides, b.ptr % LINE
        subject, plan, rule = _prepare(stream.context, actual, expected, rtol, atol, equal_nan)
        return Comparison(subject, mismatches.queue(stream, plan, (a, b), b.ptr, rule + _NO_SCALAR))
    expected, element = ((), scalar.dtype, (), 0), scalar.tobytes()
    subject, plan, rule = _prepare(stream.context, actual, expected, rtol, atol, equal_nan)
    parameters = rule + element.ljust(VECTOR, b"\0") + element * (VECTOR // len(element))
    return Comparison(
        subject._replace(scalar=scalar), mismatches.queue(stream, plan, (a,), 0, parameters)
    )


@walks.remembered
def _prepare(
    context: Context, actual: _Side, expected: _Side, rtol: float, atol: float, equal_nan: bool
) -> tuple[Subject, walks.Plan, bytes]:
    (shape, dtype, strides, a), (b_shape, b_dtype, b_strides, b) = actual, expected
    subject = _subject(shape, dtype, b_shape, b_dtype, rtol, atol)
    rule = closeness.packed_rule(dtype, b_dtype, subject.rtol, subject.atol, equal_nan)
    axes = walks.in_c_order(shape, strides, b_strides or None)
    operands = walks.Addresses(a, dtype.itemsize, b, b_dtype.itemsize)
    plan = walks.plan(context, "compare", operands, axes, vectorize=dtype == b_dtype, reduces=True)
    return subject, plan, rule


def verify_pattern(a: Any, seed: int = 0, *, kind: str = "hash", stream: Any = None) -> Comparison:
    """Queue a check of the bytes that `fill_pattern` wrote. `first_index` is `(byte_offset,)`."""
    pattern = pattern_of(seed, kind)
    choice = StreamChoice(stream)
    found = operand(a, choice.state)
    state = choice.choose({"the array": found})
    subject = Subject((found.layout.nbytes,), _BYTE, _BYTE, unit="bytes")
    if not found.layout.size:
        return Comparison(subject, None)
    (view,) = Staging([found]).views(state)
    plan = pattern_plan("verify_pattern", view, state)
    return Comparison(subject, mismatches.queue(state, plan, (view,), 0, PATTERN.pack(*pattern)))
