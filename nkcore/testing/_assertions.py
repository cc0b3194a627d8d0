"""`nk.compare` and `launch.check` as assertions."""

from typing import Any

from nkcore._base import Deadline
from nkcore._exchange.libraries import is_tensor
from nkcore._ops.closeness import tolerances
from nkcore._ops.compare import compare_operands, read_operands
from nkcore._ops.operands import StreamChoice
from nkcore._runtime import blockers, faults, process
from nkcore._runtime.waits import Wait


def assert_equal(
    actual: Any, expected: Any, *, equal_nan: bool = False, stream: Any = None
) -> None:
    """Block until the comparison is done, and raise `AssertionError` if any element differs."""
    __tracebackhide__ = True
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=equal_nan, stream=stream)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    stream: Any = None,
) -> None:
    """Like `assert_equal`, within a tolerance.

    One that is left out is `torch.testing`'s for the less precise of the two dtypes.
    """
    __tracebackhide__ = True
    choice = StreamChoice(stream)
    operands = read_operands(_values(actual), _values(expected), choice)
    layouts = [found.layout for found in operands.values()]
    if layouts[-1].shape not in (layouts[0].shape, ()):
        raise AssertionError(
            f"actual has shape {layouts[0].shape} but expected {layouts[-1].shape}"
        )
    rtol, atol = tolerances(rtol, atol, *(layout.dtype for layout in layouts))
    comparison = compare_operands(operands, expected, choice, rtol, atol, equal_nan)
    if not comparison:
        raise AssertionError(str(comparison))


def assert_race_free(launch: Any, *args: Any, timeout: float | None = None, **named: Any) -> None:
    """Raise `AssertionError` with the findings, unless `launch.check(*args)` is ok."""
    __tracebackhide__ = True
    if not hasattr(launch, "check"):
        raise TypeError(f"give a launch, such as kernel[grid, block], not {launch!r}")
    if not (result := launch.check(*args, timeout=timeout, **named)).ok:
        raise AssertionError(str(result))


def wait_for_findings() -> None:
    """So that the test which made a launch is the one to fail, also if it never waits."""
    with process.lock:
        ends = {stream: stream.position for stream in faults.watched}
        free = {stream: end for stream, end in ends.items() if not blockers.is_blocked(stream, end)}
    Wait(free, ()).block(Deadline())  # type: ignore[arg-type]


def _values(obj: Any) -> Any:
    """An assertion only reads, so autograd need not know, and a lazy view can be worked out."""
    if not is_tensor(obj):
        return obj
    return (obj.detach() if obj.requires_grad else obj).resolve_conj().resolve_neg()
