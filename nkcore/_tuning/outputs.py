"""Compares what two choices wrote, and gets the right outputs from a reference."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nkcore._array.creation import to_device
from nkcore._base import DType, Layout, encode, is_ml_float
from nkcore._device import Pool, Stream, state_of
from nkcore._exchange.inbound import find_operand
from nkcore._exchange.libraries import is_tensor
from nkcore._memory.view import View, view_of
from nkcore._ops.closeness import tolerances
from nkcore._ops.compare import compare
from nkcore._ops.fill import fill_view
from nkcore._runtime.work import Work
from nkcore._tools.workspace import Outputs, Workspace
from nkcore._tuning.space import ByName, Call, leaves

# Two, since the right result may equal one. Nearly every dtype holds them, the 8-bit floats too.
_MARKS = 12, 3


def _is_number(dtype: DType) -> bool:
    return dtype.kind in "biufc" or is_ml_float(dtype)


def as_numbers(view: View) -> Iterator[View]:
    """The fields of a record, and the bytes of whatever else cannot be compared."""
    dtype, shape, strides = view.layout.dtype, view.layout.shape, view.layout.strides
    if dtype.fields is not None:
        for field, offset, *_ in dtype.fields.values():
            inner = Layout(field.base, field.shape)
            layout = Layout(field.base, shape + inner.shape, strides + inner.strides)
            yield from as_numbers(view.part(offset, layout))
    elif _is_number(dtype):
        yield view
    else:
        yield view.part(0, Layout(np.dtype(np.uint8), (*shape, dtype.itemsize), (*strides, 1)))


def count_gaps(
    workspace: Workspace, work: Work, names: list[str], only_floats: bool
) -> dict[str, int]:
    """The unwritten elements of outputs that held the result, so that skipping looks right."""
    stream, gaps = workspace.stream, Counter[str]()
    parts = [
        (name, part)
        for name in names
        for part in as_numbers(workspace.outputs[name])
        if not (only_floats and part.layout.dtype.kind in "biu")
    ]
    if not parts:
        return {}
    marks = {
        number: [number == _MARKS[0] if p.layout.dtype.kind == "b" else number for _, p in parts]
        for number in _MARKS
    }

    def count_marks(number: int) -> list[int]:
        pairs = zip(parts, marks[number], strict=True)
        found = (compare(part, mark, stream=stream) for (_, part), mark in pairs)
        return [one.size - one.mismatches for one in found]

    workspace.run(work)
    # Choices that round differently differ in these.
    in_result = {number: count_marks(number) for number in _MARKS}
    for number in _MARKS:
        workspace.restore()
        for (_, part), mark in zip(parts, marks[number], strict=True):
            fill_view(part, encode(mark, part.layout.dtype), state_of(stream))
        workspace.queue(work)
        stream.synchronize()
        counts = zip(parts, in_result[number], count_marks(number), strict=True)
        for (name, _), before, after in counts:
            gaps[f"{name} as {number}"] += after - before
    return gaps


def difference(
    actual: Outputs, expected: Outputs, rtol: float | None, atol: float | None, stream: Stream
) -> str | None:
    """In words that hold for either side."""
    for name, view in expected.items():
        for one, other in zip(as_numbers(actual[name]), as_numbers(view), strict=True):
            r, a = tolerances(rtol, atol, one.layout.dtype, other.layout.dtype)
            if not (found := compare(one, other, rtol=r, atol=a, equal_nan=True, stream=stream)):
                return (
                    f"{name} differs in {found.mismatches:,} of {found.size:,} elements, first at "
                    f"{found.first_index}, by up to {found.max_abs_error:.3g} "
                    f"(rtol={r:g}, atol={a:g})"
                )
    return None


def from_reference(
    reference: ByName, call: Call, outputs: Outputs, stream: Stream, pool: Pool
) -> Outputs:
    """Those of `outputs` that it gives."""
    copies = {name: _copied(call.named[name]) for name in reference.names}
    stream.device.synchronize()
    returned = reference(copies)
    stream.device.synchronize()  # It may have used any stream.
    given = dict(leaf for name, value in copies.items() for leaf in leaves(name, value))
    written = {name: given[name] for name in outputs if name in given}
    if returned is None or any(returned is one for one in written.values()):
        values = written
    else:
        values = _by_name(returned, list(outputs))
    if not values:
        raise TypeError(
            f"reference must return the outputs or write them, and they are {list(outputs)}"
        )
    expected = {}
    for name, value in values.items():
        if value is None:
            raise TypeError(f"reference gives None for {name}; return a dict that leaves it out")
        value = value.detach().resolve_conj() if is_tensor(value) else value
        view, want = view_of(to_device(value, memory=pool, stream=stream)), outputs[name].layout
        if view.layout.shape != want.shape and (view.layout.size, want.size) != (1, 1):
            raise ValueError(
                f"reference gives shape {view.layout.shape} for {name}, which has {want.shape}"
            )
        if (dtype := view.layout.dtype) != want.dtype and not all(
            map(_is_number, (dtype, want.dtype))
        ):
            raise TypeError(f"reference gives {dtype} for {name}, which has {want.dtype}")
        expected[name] = view.part(0, Layout(dtype, want.shape))
    return expected


def _by_name(returned: Any, names: list[str]) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        if unknown := returned.keys() - set(names):
            raise ValueError(f"reference returns {unknown}, but the kernel writes {names}")
        return dict(returned)
    is_several = isinstance(returned, tuple) or (isinstance(returned, list) and len(names) > 1)
    values = returned if is_several else [returned]
    if len(values) != len(names):
        raise ValueError(
            f"the kernel writes {names}, so reference must return {len(names)} outputs in that "
            f"order, not {len(values)}, or a dict of those to check"
        )
    return dict(zip(names, values, strict=True))


def _copied(value: Any) -> Any:
    """In the caller's own library, which is what a reference is written for."""
    if isinstance(value, tuple):
        items = map(_copied, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_tensor(value):
        return value.detach().clone()
    if isinstance(value, type) or not (isinstance(value, np.void) or find_operand(value, None)):
        return value
    return value.copy() if hasattr(value, "copy") else to_device(value)
