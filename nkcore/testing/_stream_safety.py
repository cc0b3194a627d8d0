"""`assert_stream_safe`: finds work that any library put on the wrong stream."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nkcore import _holds, _runtime
from nkcore._deadline import Deadline, as_seconds
from nkcore._device import Device
from nkcore._dtypes import HostArray, is_bfloat16
from nkcore._exchange import libraries
from nkcore._exchange.inbound import Host, Operand, find_operand
from nkcore._exchange.pointer import unordered
from nkcore._lane import Lane
from nkcore._ops import transfer
from nkcore._ops.copy import to_host
from nkcore._ops.device_copy import copy_views, dense, temporary
from nkcore._ops.latch import Latch
from nkcore._ops.operands import Target
from nkcore._stream import Stream
from nkcore._view import View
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
    device = Target(None).choose(views).device
    stream = _unseen_stream(device)
    _finish_work(device)
    saved = [_Input(found, stream._open_lane()) for found in arrays.values() if _is_ours(found)]

    expected = _outcome(fn(*inputs, stream=device.default_stream), inputs, device)
    for each in saved:
        each.poison()
    stream.synchronize()
    try:
        with contextlib.closing(Latch(stream, timeout=timeout)) as latch:
            for each in saved:
                each.restore()
            returned = fn(*inputs, stream=stream)
            synchronized = latch.timed_out
            _let_stray_work_run(device)
    finally:
        stream.synchronize()
    if synchronized:
        raise AssertionError(
            f"{_name(fn)} synchronizes the host with its stream: it did not return in the "
            f"{timeout:g} s for which the stream was held. Look for a synchronize, a value read on "
            "the host, or a copy to or from ordinary host memory."
        )
    if difference := _difference(_outcome(returned, inputs, device), expected, stream):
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
            find_operand(value.detach() if libraries.is_tensor(value) else value, None),
        )


def _is_ours(found: Operand) -> bool:
    """Whether we may write it. Another library's read-only memory may really be so."""
    return not found._readonly or (isinstance(found, View) and not found._allocation().is_foreign)


class _Input:
    """An input's real values. It writes them unseen: automatic waits would hide the mistake."""

    def __init__(self, found: Operand, lane: Lane) -> None:
        self._found, self._lane, self._values = found, lane, _values_of(found)
        if isinstance(found, View):
            allocation, (low, high) = found._allocation(), found._span()
            whole = unordered(allocation.device, allocation.kind, low, high - low)
            self._target = whole._part(found._ptr - low, found._layout)
            self._real = temporary(lane, dense(found))
            transfer.upload(self._real, self._values, lane)

    def poison(self) -> None:
        if isinstance(self._found, View):
            transfer.upload(self._target, _poison_for(self._values), self._lane)

    def restore(self) -> None:
        if isinstance(self._found, Host):
            np.copyto(self._found.array, self._values)
        else:
            copy_views(self._target, self._real, self._lane)


def _poison_for(values: HostArray) -> HostArray:
    if values.dtype.kind in "fc" or is_bfloat16(values.dtype):
        return np.full_like(values, np.nan)
    # Integers may be indices, and a wild one would fault the device.
    is_blank = not values.reshape(-1).view(np.uint8).any()
    return np.ones_like(values) if is_blank else np.zeros_like(values)


def _values_of(found: Operand) -> HostArray:
    values: HostArray = found.array.copy() if isinstance(found, Host) else to_host(found)
    return values


def _unseen_stream(device: Device) -> Stream:
    """Libraries cache memory by stream, and an old result there could pass for a new one."""
    streams = [device.stream()]
    while not device._backend.is_host and streams[-1]._open_lane().position:
        streams.append(device.stream())
    return streams[-1]


def _finish_work(device: Device) -> None:
    device.synchronize()
    for lane in _library_lanes(device):
        Stream(lane).synchronize()


def _library_lanes(device: Device) -> list[Lane]:
    return [] if device._backend.is_host else libraries.current_lanes(device)


def _let_stray_work_run(device: Device) -> None:
    is_host = device._backend.is_host
    if not is_host:
        time.sleep(_STRAY_SECONDS)
    with _runtime.lock:
        lanes = {device._default_lane, *device._own_lanes, *_library_lanes(device)}
        ends = [(lane, lane.advance()) for lane in lanes]
        ends = [end for end in ends if not _holds.is_held(*end)]
    deadline = Deadline(None if is_host else _PATIENCE_SECONDS)
    with contextlib.suppress(TimeoutError):
        for lane, position in ends:
            lane.wait(position, deadline)


def _outcome(returned: Any, inputs: tuple[Any, ...], device: Device) -> dict[str, HostArray]:
    _finish_work(device)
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
        if values.dtype.kind not in "biufc" and not is_bfloat16(values.dtype):
            return f"{name} differs from a plain run's"
        try:
            assert_close(values, other, equal_nan=True, stream=stream)
        except AssertionError as error:
            return f"{name} differs from a plain run's: {error}"
    return None
