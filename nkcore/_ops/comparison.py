"""The result of a comparison, which stays on the device until it is read."""

import math
from collections.abc import Generator
from typing import Any, NamedTuple, Self

import numpy as np

from nkcore._base import Displayed, DType, as_seconds
from nkcore._ops import recall
from nkcore._ops.mismatches import Receipt
from nkcore._runtime import process
from nkcore.kernels import params


class Subject(NamedTuple):
    """What was compared."""

    shape: tuple[int, ...]
    actual: DType
    expected: DType
    scalar: Any = None
    rtol: float = 0.0
    atol: float = 0.0
    unit: str = "elements"


class _Outcome(NamedTuple):
    mismatches: int = 0
    first_index: tuple[int, ...] | None = None
    actual: Any = None
    expected: Any = None
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0


_EQUAL = _Outcome()


class Comparison(Displayed):
    """From `nk.compare` or `nk.verify_pattern`. Reading any result blocks until it is known."""

    _operands: tuple[Any, ...] | None = None  # For the display; see `recall`.

    def __init__(self, subject: Subject, receipt: Receipt | None) -> None:
        self._subject = subject
        self._state: Receipt | _Outcome = _EQUAL if receipt is None else receipt
        self._ahead = None if receipt is None else receipt.launches_ahead()

    @property
    def is_done(self) -> bool:
        state = self._state
        with process.lock:
            return isinstance(state, _Outcome) or state.as_wait().poll()

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the result is known. A timeout or Ctrl-C abandons only the wait."""
        self._outcome(timeout)

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `synchronize`, but suspends the task. Gives the comparison, ready to be read."""
        if isinstance(state := self._state, Receipt):
            yield from state.as_wait().suspend(None)
        if self._ahead is not None:
            self._ahead.check(again=True)
        return self

    def _outcome(self, timeout: float | None = None) -> _Outcome:
        state = self._state
        if isinstance(state, Receipt):
            report = state.read(timeout)
            state = self._state = _decode(report, self._subject) if report else _EQUAL
        elif timeout is not None:
            as_seconds(timeout)
        if self._ahead is not None:
            self._ahead.check(again=True)
        return state

    @property
    def equal(self) -> bool:
        return not self._outcome().mismatches

    def __bool__(self) -> bool:
        return self.equal

    @property
    def size(self) -> int:
        return math.prod(self._subject.shape)

    @property
    def mismatches(self) -> int:
        return self._outcome().mismatches

    @property
    def first_index(self) -> tuple[int, ...] | None:
        """The first mismatch in C order."""
        return self._outcome().first_index

    @property
    def actual(self) -> Any:
        """The value at `first_index` when it was compared, as a Python number."""
        return self._outcome().actual

    @property
    def expected(self) -> Any:
        return self._outcome().expected

    @property
    def max_abs_error(self) -> float:
        """Among the mismatches: 0 if there are none, NaN if one involves a NaN."""
        return self._outcome().max_abs_error

    @property
    def max_rel_error(self) -> float:
        """Likewise, each error divided by the magnitude of what was expected."""
        return self._outcome().max_rel_error

    def __getstate__(self) -> dict[str, Any]:
        """Pickling reads the result, so it blocks and raises as any read does."""
        outcome = self._outcome()
        return vars(self) | {"_state": outcome, "_ahead": None}

    def __copy__(self) -> Self:
        return self  # It never changes, and the usual way would wait.

    def __str__(self) -> str:
        outcome, subject = self._outcome(), self._subject
        has_tolerance = subject.rtol or subject.atol
        within = f" (rtol={subject.rtol:g}, atol={subject.atol:g})" if has_tolerance else ""
        if not outcome.mismatches:
            return f"all {self.size:,} {subject.unit} match{within}"
        return (
            f"{outcome.mismatches:,} of {self.size:,} {subject.unit} differ{within}\n"
            f"first at {outcome.first_index}: "
            f"actual {outcome.actual}, expected {outcome.expected}\n"
            f"largest error: absolute {outcome.max_abs_error:g}, "
            f"relative {outcome.max_rel_error:g}"
        )

    def __repr__(self) -> str:
        """Unlike `str`, this never waits."""
        if not self.is_done:
            summary = "pending"
        elif has_failed(self):
            summary = "a kernel failed"
        else:
            summary = str(self).partition("\n")[0]
        return f"<nkcore.Comparison: {summary}>"


def has_failed(done: Comparison) -> bool:
    """Whether reading it would raise a `KernelError`, which this leaves for that read."""
    return done._ahead is not None and done._ahead.has_failed


def noted(comparison: Comparison, actual: Any, expected: Any, equal_nan: bool) -> Comparison:
    kept = recall.remember(actual), recall.remember(expected), equal_nan
    comparison._operands = recall.Remembered(kept)
    return comparison


def inputs_of(comparison: Comparison) -> tuple[Subject, tuple[Any, ...] | None]:
    return comparison._subject, comparison._operands


def _decode(report: bytes, subject: Subject) -> _Outcome:
    def read(word: int, dtype: Any) -> Any:
        return np.frombuffer(report, dtype, 1, 8 * word).item()

    index = np.unravel_index(~read(params.NOT_FIRST, np.int64), subject.shape)
    scalar = subject.scalar
    return _Outcome(
        read(params.COUNT, np.int64) - 1,
        tuple(map(int, index)),
        read(params.ACTUAL, subject.actual),
        read(params.EXPECTED, subject.expected) if scalar is None else scalar.item(),
        read(params.MAX_ABS, np.float64),
        read(params.MAX_REL, np.float64),
    )
