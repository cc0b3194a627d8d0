"""A comparison as HTML, with a map of its mismatches.

The compare kernel keeps only a count and the first index. So the map is worked out on the host,
from the arrays as they are now, and is drawn only if it agrees with those two.
"""

import math
from typing import Any

import numpy as np

from nkcore._base import HostArray, format_bytes, is_ml_float
from nkcore._base.dtypes import is_inexact
from nkcore._base.errors import ClosedError, DeviceError, KernelError, PeerError
from nkcore._exchange.inbound import Host, operand
from nkcore._exchange.libraries import is_tensor
from nkcore._notebook import peek
from nkcore._notebook.markup import AMBER, GREEN, GREY, RED, Markup, card, note, svg, tag
from nkcore._ops import recall
from nkcore._ops.comparison import Comparison, has_failed, inputs_of

_MOST_ROWS, _MOST_COLUMNS = 48, 64
_WIDTH, _HEIGHT, _MARGIN = 384, 240, 60


def comparison(c: Comparison) -> str | None:
    try:
        if not c.is_done:
            advice = note("Show it again later, or `await` it.")
            return card("Comparison", "pending", advice, colour=AMBER)
        # Reading the result would take the error from the wait that should raise it.
        if has_failed(c):
            advice = note("Reading it raises the KernelError.")
            return card("Comparison", "a kernel failed", advice, colour=RED)
        summary, *details = str(c).splitlines()
    except (PeerError, KernelError) as error:
        return card("Comparison", "failed", note(error), colour=RED)
    except DeviceError:
        return None
    if c.equal:
        return card("Comparison", summary, colour=GREEN)
    lines = [tag("div", line) for line in details]
    return card("Comparison", summary, *lines, *_where(c) if c.size > 1 else (), colour=RED)


def _where(c: Comparison) -> list[Markup]:
    shape = inputs_of(c)[0].shape
    height, width = math.prod(shape[:-1]), shape[-1]
    assert c.first_index is not None
    first = int(np.ravel_multi_index(c.first_index, shape))
    rows, columns = _bins(height, _MOST_ROWS), _bins(width, _MOST_COLUMNS)
    try:
        wrong = _mismatches(c).reshape(height, width)
        if np.count_nonzero(wrong) != c.mismatches or wrong.argmax() != first:
            raise peek.Unavailable("the arrays have changed since")
        by_row = np.array([part.sum(axis=0) for part in np.split(wrong, rows[1:-1])])
        counts = np.add.reduceat(by_row, columns[:-1], axis=1)
        caption = "Stronger red is a larger share of mismatches. The ring is the first."
    except (peek.Unavailable, ClosedError) as why:
        counts = np.zeros((0, 0), int)
        caption = f"Only the first mismatch is marked: {why}."
    if len(shape) > 2:
        caption += " Rows run over all axes but the last."
    return [_draw(counts, rows, columns, divmod(first, width)), note(caption)]


def _bins(extent: int, most: int) -> list[int]:
    """Edges of bins of one size, but for the last."""
    return [*range(0, extent, -(-extent // most)), extent]


def _mismatches(c: Comparison) -> HostArray:
    subject, operands = inputs_of(c)
    if operands is None:
        raise peek.Unavailable("a pattern is not drawn")
    actual, expected, equal_nan = operands
    a = _values(actual)
    b = _widened(np.asarray(subject.scalar)) if subject.scalar is not None else _values(expected)
    if a.shape != subject.shape or b.shape not in (a.shape, ()):
        raise peek.Unavailable("the arrays have changed since")
    if not (is_inexact(a.dtype) or is_inexact(b.dtype) or subject.rtol or subject.atol):
        return np.asarray(a != b)
    with np.errstate(all="ignore"):
        return np.asarray(~np.isclose(a, b, subject.rtol, subject.atol, bool(equal_nan)))


def _values(remembered: Any) -> HostArray:
    if (obj := recall.recall(remembered)) is None:
        raise peek.Unavailable("the arrays are no longer at hand")
    found = operand(obj.detach() if is_tensor(obj) else obj)
    layout = found.layout
    if not layout.size:
        raise peek.Unavailable("the arrays have changed since")
    if max(layout.nbytes, layout.high - layout.low) > recall.LARGEST:
        raise peek.Unavailable(f"an array is over {format_bytes(recall.LARGEST)}; compare a part")
    return _widened(found.array if isinstance(found, Host) else peek.whole(found))


def _widened(values: HostArray) -> HostArray:
    return values.astype(np.float32) if is_ml_float(values.dtype) else values


def _draw(counts: HostArray, rows: list[int], columns: list[int], first: tuple[int, int]) -> Markup:
    height, width = rows[-1], columns[-1]
    tall = max(24.0, min(_HEIGHT, _WIDTH * height / width)) if height > 1 else 24.0
    wide = max(24.0, min(_WIDTH, tall * width / height)) if height > 1 else float(_WIDTH)
    left, top, across, down = _MARGIN if height > 1 else 8, 8, wide / width, tall / height
    shapes = [tag("rect", x=left, y=top, width=wide, height=tall, fill=GREY, fill_opacity=0.15)]
    for i, j in zip(*np.nonzero(counts), strict=True):
        (y, y_end), (x, x_end) = rows[i : i + 2], columns[j : j + 2]
        size = (y_end - y) * (x_end - x)
        place = f"{y}:{y_end}, " * (height > 1) + f"{x}:{x_end}"
        shapes.append(
            tag(
                "rect",
                tag("title", f"[{place}]: {counts[i, j]:,} of {size:,}"),
                x=left + x * across,
                y=top + y * down,
                width=max(1.0, (x_end - x) * across),
                height=max(1.0, (y_end - y) * down),
                opacity=0.35 + 0.65 * int(counts[i, j]) / size,
            )
        )
    shapes[1:] = [tag("g", *shapes[1:], fill=RED, shape_rendering="crispEdges")]
    cx, cy = left + (first[1] + 0.5) * across, top + (first[0] + 0.5) * down
    shapes.append(tag("circle", cx=cx, cy=cy, r=6, fill="none", stroke="currentColor"))
    labels = [(0, left, top + tall + 14, "start")]
    if width > 1:
        labels.append((width - 1, int(left + wide), top + tall + 14, "end"))
    if height > 1:
        labels += [(0, left - 8, top + 9, "end"), (height - 1, left - 8, top + tall, "end")]
    shapes += [tag("text", n, x=x, y=y, text_anchor=side, opacity=0.75) for n, x, y, side in labels]
    return svg(int(left + wide + 8), int(top + tall + 18), "where the mismatches lie", shapes)
