"""`assert_stream_safe`: finds work that any library put on the wrong stream."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nkcore._base import Deadline, HostArray, as_seconds, is_ml_float
from nkcore._device import Stream, state_of
from nkcore._exchange.inbound import Host, Operand, find_operand
from nkcore._exchange.libraries import is_tensor
from nkcore._exchange.pointer import unordered
from nkcore._memory.view import View
from nkcore._ops import transfer
from nkcore._ops.copy import to_host
from nkcore._ops.device_copy import copy_views, dense, temporary
from nkcore._ops.latch import Latch
from nkcore._ops.operands import StreamChoice
from nkcore._runtime import blockers, libraries, process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore.testing._assertions import assert_close

# Another library may have made its stream wait for ours, which nkcore cannot see.
_PATIENCE_SECONDS = 0.5
# A GPU stream that nkcore has never met cannot be asked, so its stray work gets this long to run.
_STRAY_SECONDS = 0.05


def assert_stream_safe(fn: Callable[..., Any], *inputs: Any, timeout: float = 5.0) -> None:
    """Check that `fn(*inputs, stream=s)` queues all its work in order with `s`, and does not block.

    `fn` is called twice: plainly, and then with its device inputs poisoned until a latch on `s`
    lets the real values in. What it returns and what it leaves in its inputs must be close both
    times. A call that is not back within `timeout` seconds counts as a host synchronize.

    Raises:
        AssertionError: The results differ, or `fn` synchronized; the message says which.
    """
    __tracebackhide__ = True
    timeout = as_seconds(timeout)
    arrays = {name: found for name, _, found in _leaves("inputs", inputs) if found is not None}
    views = {name: view for name, view in arrays.items() if isinstance(view, View)}
    if not views:
        raise ValueError("assert_stream_safe needs at least one input that is a device array")
    context = StreamChoice(None).choose(views).context
    stream = _unseen_stream(context)
    _finish_work(context)
    saved = [_Input(found, state_of(stream)) for found in arrays.values() if _is_ours(found)]

    expected = _outcome(fn(*inputs, stream=context.owner.default_stream), inputs, context)
    for each in saved:
        each.poison()
    stream.synchronize()
    try:
        with contextlib.closing(Latch(stream, timeout=timeout)) as latch:
            for each in saved:
                each.restore()
            returned = fn(*inputs, stream=stream)
            synchronized = latch.timed_out
            _let_stray_work_run(context)
    finally:
        stream.synchronize()
    if synchronized:
        raise AssertionError(
            f"{_name(fn)} synchronizes the host with its stream: it did not return in the "
            f"{timeout:g} s for which the stream was held. Look for a synchronize, a value read on "
            "the host, or a copy to or from ordinary host memory."
        )
    if difference := _difference(_outcome(returned, inputs, context), expected, stream):
        raise AssertionError(
            f"{_name(fn)} put work on the wrong stream, or does not repeat its results. With its "
            f"stream held, {difference}"
        )


def _name(fn: object) -> str:
    return getattr(fn, "__name__", repr(fn))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any, Operand | None]]:
    if isinstance(value, (tuple, list, Mapping)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", item)
    else:
        yield (
            name,
            value,
            find_operand(value.detach() if is_tensor(value) else value, None),
        )


def _is_ours(found: Operand) -> bool:
    """Whether we may write it. Another library's read-only memory may really be so."""
    return not found.readonly or (isinstance(found, View) and not found.allocation().is_foreign)


class _Input:
    """An input's real values. It writes them unseen: automatic waits would hide the mistake."""

    def __init__(self, found: Operand, stream: StreamState) -> None:
        self._found, self._stream, self._values = found, stream, _values_of(found)
        if isinstance(found, View):
            allocation, (low, high) = found.allocation(), found.span()
            whole = unordered(allocation.context, allocation.kind, low, high - low)
            self._target = whole.part(found.ptr - low, found.layout)
            self._real = temporary(stream, dense(found))
            transfer.upload(self._real, self._values, stream)

    def poison(self) -> None:
        if isinstance(self._found, View):
            transfer.upload(self._target, _poison_for(self._values), self._stream)

    def restore(self) -> None:
        if isinstance(self._found, Host):
            np.copyto(self._found.array, self._values)
        else:
            copy_views(self._target, self._real, self._stream)


def _poison_for(values: HostArray) -> HostArray:
    if values.dtype.kind in "fc" or is_ml_float(values.dtype):
        return np.full_like(values, np.nan)
    # Integers may be indices, and a wild one would fault the device.
    is_blank = not values.reshape(-1).view(np.uint8).any()
    return np.ones_like(values) if is_blank else np.zeros_like(values)


def _values_of(found: Operand) -> HostArray:
    values: HostArray = found.array.copy() if isinstance(found, Host) else to_host(found)
    return values


def _unseen_stream(context: Context) -> Stream:
    """Libraries cache memory by stream, and an old result there could pass for a new one."""
    streams: list[Stream] = [context.owner.stream()]
    while not context.backend.is_host and state_of(streams[-1]).position:
        streams.append(context.owner.stream())
    return streams[-1]


def _finish_work(context: Context) -> None:
    context.owner.synchronize()
    for stream in _library_streams(context):
        Stream(stream).synchronize()


def _library_streams(context: Context) -> list[StreamState]:
    return libraries.current_streams(context)


def _let_stray_work_run(context: Context) -> None:
    is_host = context.backend.is_host
    if not is_host:
        time.sleep(_STRAY_SECONDS)
    with process.lock:
        streams = {context.default_stream, *context.own_streams, *_library_streams(context)}
        ends = [(stream, stream.advance()) for stream in streams]
        ends = [end for end in ends if not blockers.is_blocked(*end)]
    deadline = Deadline(None if is_host else _PATIENCE_SECONDS)
    with contextlib.suppress(TimeoutError):
        for stream, position in ends:
            stream.synchronize(position, deadline)


def _outcome(returned: Any, inputs: tuple[Any, ...], context: Context) -> dict[str, HostArray]:
    _finish_work(context)
    outcome = {}
    for name, value, found in (*_leaves("result", returned), *_leaves("inputs", inputs)):
        if found is not None:
            outcome[name] = _values_of(found)
        elif isinstance(value, (int, float, complex, np.generic)) and name.startswith("result"):
            outcome[name] = np.asarray(value)
    return outcome


def _difference(
    actual: dict[str, HostArray], expected: dict[str, HostArray], stream: Stream
) -> str | None:
    if actual.keys() != expected.keys():
        return f"it gave {list(actual)} in place of {list(expected)}"
    for name, values in actual.items():
        other = expected[name]
        if (values.shape, values.dtype) != (other.shape, other.dtype):
            return f"{name} is {values.dtype} {values.shape}, not {other.dtype} {other.shape}"
        if values.tobytes() == other.tobytes():
            continue
        if values.dtype.kind not in "biufc" and not is_ml_float(values.dtype):
            return f"{name} differs from a plain run's"
        try:
            assert_close(values, other, equal_nan=True, stream=stream)
        except AssertionError as error:
            return f"{name} differs from a plain run's: {error}"
    return None
