"""Arrays, streams and pools as HTML. Each is `None`, for plain text, once it cannot be used."""

from collections.abc import Sequence

import numpy as np

from nkcore._array.array import Array
from nkcore._array.base import where
from nkcore._base import ClosedError, DeviceError, DType, KiB, format_bytes
from nkcore._device import Pool, Stream, heap_of, state_of
from nkcore._memory.view import view_of
from nkcore._notebook import peek
from nkcore._notebook.markup import AMBER, BLUE, GREEN, GREY, Markup, bar, card, note, swatch, table
from nkcore._runtime import blockers, process

_EDGE = 3  # Elements shown at each end of an axis.
_LONGEST_VALUE = 40
_LARGEST_ITEM = 64 * KiB


def array(a: Array) -> str | None:
    facts = [f"{a.dtype} {a.shape}{where(view_of(a))}", format_bytes(a.nbytes)]
    if not view_of(a).layout.is_c_contiguous:
        facts.append(f"strides {a.strides}")
    try:
        view_of(a).open_ref()
        return card("Array", ", ".join(facts), *_corners(a) if a.nbytes else ())
    except peek.Unavailable as why:
        return card("Array", ", ".join(facts), note(f"Values not shown: {why}."), colour=AMBER)
    except (ClosedError, DeviceError):
        return None


def _edges(extent: int) -> Sequence[int | None]:
    if extent <= 2 * _EDGE + 2:
        return range(extent)
    return [*range(_EDGE), None, *range(extent - _EDGE, extent)]


def _corners(a: Array) -> list[Markup]:
    """The corners of the first matrix."""
    if a.dtype.itemsize > _LARGEST_ITEM:
        raise peek.Unavailable("its elements are too large")
    height, width = (1, 1, *a.shape)[-2:]
    down, across = (0, 0, *a.strides)[-2:]
    rows, columns = _edges(height), _edges(width)
    places = [(i, j) for i in rows if i is not None for j in columns if j is not None]
    data = peek.read(view_of(a), [(i * down + j * across, a.dtype.itemsize) for i, j in places])
    size = a.dtype.itemsize
    values = {at: _format(data[n * size :][:size], a.dtype) for n, at in enumerate(places)}
    body = [["…" if i is None or j is None else values[i, j] for j in columns] for i in rows]
    head: list[object] = ["" if j is None else j for j in columns] if a.ndim else []
    if a.ndim >= 2:
        head.insert(0, "")
        lines = [[note("" if i is None else i), *row] for i, row in zip(rows, body, strict=True)]
        shown = table(lines, head, range(len(head)))
    else:
        shown = table(body, head, range(len(head)))
    return [shown, note(f"Showing [{'0, ' * (a.ndim - 2)}:, :].")] if a.ndim > 2 else [shown]


def _format(element: bytes, dtype: DType) -> str:
    try:
        value = np.frombuffer(element, dtype)[0]
        item = value.item()
        is_inexact = isinstance(item, (float, complex))
        text = f"{item:.6g}" if is_inexact else str(item if isinstance(item, bytes) else value)
        text = text.encode().decode()  # Jupyter sends UTF-8.
    except (ValueError, SystemError):  # Memory that nothing has written need not be text or a date.
        text = f"0x{element.hex()}"
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"


def stream(s: Stream) -> str | None:
    try:
        with process.lock:
            stream = state_of(s)
            ahead = [one for one in blockers.ahead_of([stream.dependencies]) if one.is_active()]
            if any(blocker.is_latch for blocker in ahead):
                state, colour = "held by a latch", AMBER
            elif ahead:
                state, colour = "waiting for another process", AMBER
            elif stream.is_capturing():
                state, colour = "being captured", AMBER
            else:
                is_idle = stream.backend.is_idle(stream.handle)
                state, colour = ("idle", GREEN) if is_idle else ("running", BLUE)
    except (ClosedError, DeviceError):
        return None
    facts = f"{stream.label.removeprefix('stream ')} on {s.device.name}"
    facts += f", priority {stream.priority}" if stream.priority else ""
    return card("Stream", facts, swatch(colour, state), colour=colour)


def usage_bar(live: int, pending: int, cached: int, whole: int) -> Markup:
    return bar([("live", live, BLUE), ("pending", pending, AMBER), ("cached", cached, GREY)], whole)


USAGE_HEAD = swatch(BLUE, "live"), swatch(AMBER, "pending"), swatch(GREY, "cached")


def pool(p: Pool) -> str | None:
    if (heap := heap_of(p)).is_closed or heap.backend.failure is not None:
        return None
    with process.lock:  # Not `stats()`, which may run a user's `deallocate`.
        process.sweep()
        parts, reserved, peak = (heap.live, heap.pending, heap.cached), heap.reserved, heap.peak
    facts = f"{p.kind} memory on {p.device.name}"
    facts += "" if p.limit is None else f", limit {format_bytes(p.limit)}"
    row = [*map(format_bytes, (*parts, reserved, peak)), usage_bar(*parts, p.limit or reserved)]
    return card("Pool", facts, table([row], [*USAGE_HEAD, "reserved", "peak", ""], range(5)))
