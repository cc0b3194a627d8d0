"""A trace as inline SVG. However long the trace, the picture has a few shapes for each pixel."""

import itertools
import math
from collections.abc import Iterator

from nkcore._base import format_bytes
from nkcore._notebook.markup import AMBER, BLUE, GREEN, GREY, Markup, card, note, svg, swatch, tag
from nkcore._tools.timeline import Recording, Span, StreamWait, source_name
from nkcore._tools.timing import format_seconds
from nkcore._tools.trace import Trace, recording_of

_WIDTH, _LEFT, _RIGHT, _TOP = 860, 130, 24, 22
_CALLS, _ROW, _BAR, _CURVE = 18, 38, 20, 58  # heights
_LETTER = 6.4  # A generous width.
_MOST_ROWS, _MOST_ARROWS = 32, 300
_COLOURS = BLUE, GREEN, "#9b6cf0", "#e0609c", "#14a5c2", "#7f9c2a"


class _Axis:
    """From the first thing that happened to the last."""

    def __init__(self, timeline: Recording) -> None:
        spans = [span for row in timeline.rows for span in row.spans]
        times = [time for span in spans for time in (span.queued, span.end)]
        times += [made.time for made in timeline.allocations]
        times += [wait.queued for wait in timeline.waits]
        self.start = min(times)
        self.seconds = max(max(times) - self.start, 1e-6)
        self._shown = self.seconds * (1.02 if all(span.is_done for span in spans) else 1.2)

    def x(self, time: float) -> float:
        share = min(1.0, max(0.0, (time - self.start) / self._shown))
        return _LEFT + share * (_WIDTH - _LEFT - _RIGHT)

    def draw(self, height: int) -> Iterator[Markup]:
        power = 10.0 ** math.floor(math.log10(self._shown / 8))
        step = next(power * n for n in (1, 2, 5, 10) if self._shown / (power * n) <= 8)
        for tick in range(int(self._shown / step) + 1):
            x, text = self.x(self.start + tick * step), format_seconds(tick * step) if tick else "0"
            yield tag("path", d=f"M{x:.1f} {_TOP - 4}V{height}", stroke=GREY, opacity=0.25)
            yield tag("text", text, x=x, y=_TOP - 9, text_anchor="middle", opacity=0.75)


def draw(trace: Trace) -> str | None:
    if (timeline := recording_of(trace)) is None:
        return None
    if not (timeline.rows or timeline.allocations):
        return card("Trace", "nothing was queued or allocated")
    axis, rows = _Axis(timeline), timeline.rows[:_MOST_ROWS]
    devices = {row.device for row in rows} | {made.device for made in timeline.allocations}
    curves = {name: curve for name, curve in timeline.memory.items() if name in devices}
    height = _row_top(len(rows)) + _CURVE * len(curves)
    shapes = [*axis.draw(height), *_calls(timeline, axis)]
    colours = _colours(timeline)
    for number, row in enumerate(rows):
        name, top = row.name.replace("stream '", "'"), _row_top(number)
        shapes.append(_label(f"{row.device} {name}" if len(devices) > 1 else name, top + _ROW / 2))
        shapes += _spans(row.spans, axis, top + (_ROW - _BAR) // 2, colours)
    waits = [w for w in timeline.waits if max(w.row, w.source_row or 0) < _MOST_ROWS]
    shapes += [_arrow(timeline, wait, axis) for wait in waits[:_MOST_ARROWS]]
    for number, (device, curve) in enumerate(curves.items()):
        shapes += _memory(device, curve, axis, _row_top(len(rows)) + _CURVE * number)

    spans = [span for row in timeline.rows for span in row.spans]
    counts = _count(len(spans), "operation"), _count(len(timeline.rows), "stream")
    summary = "{} on {}, ".format(*counts) + _count(len(timeline.waits), "wait")
    omissions = {
        "unfinished, drawn in outline": sum(not span.is_done for span in spans),
        "more streams are only in .save()": len(timeline.rows) - len(rows),
        "more waits are only in .save()": len(timeline.waits) - len(waits[:_MOST_ARROWS]),
        "later records were left out, because the trace was full": timeline.left_out,
    }
    notes = [note(f"{count:,} {what}.") for what, count in omissions.items() if count]
    named = colours.items() if len(colours) <= len(_COLOURS) else ()  # Or they would repeat.
    legend = tag("div", *(tag("span", swatch(colour, name), "\u2003") for name, colour in named))
    picture = svg(_WIDTH, height + 2, "a timeline of streams", shapes)
    return card("Trace", f"{summary}, {format_seconds(axis.seconds)}", picture, legend, *notes)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _colours(timeline: Recording) -> dict[str, str]:
    names = dict.fromkeys(s.name for row in timeline.rows for s in row.spans if not s.is_latch)
    return dict(zip(names, itertools.cycle(_COLOURS)))


def _row_top(number: int) -> int:
    return _TOP + _CALLS + _ROW * number


def _cut(text: str, width: float) -> str:
    most = int(width / _LETTER)
    return text if len(text) <= most else text[: most - 1] + "…" if most >= 4 else ""


def _label(text: str, middle: float, opacity: float = 1.0) -> Markup:
    shown, title = _cut(text, _LEFT - 8), tag("title", text)
    return tag("text", shown, title, x=_LEFT - 8, y=middle + 4, text_anchor="end", opacity=opacity)


def _calls(timeline: Recording, axis: _Axis) -> list[Markup]:
    """When the host queued each operation."""
    xs = {round(axis.x(span.queued)) for row in timeline.rows for span in row.spans}
    ticks = "".join(f"M{x} {_TOP + 4}v10" for x in sorted(xs))
    label = _label("host calls", _TOP + _CALLS / 2, 0.75)
    return [label, tag("path", d=ticks, stroke="currentColor", opacity=0.6)]


def _spans(spans: list[Span], axis: _Axis, y: int, colours: dict[str, str]) -> Iterator[Markup]:
    def pixel(numbered: tuple[int, Span]) -> int:
        """Slivers in the same pixel share a key, and every other operation has its own."""
        number, span = numbered
        x = axis.x(span.start)
        return int(x) if axis.x(span.end) - x < 1 else -1 - number

    finished = [span for span in spans if span.is_done]
    for _, numbered in itertools.groupby(enumerate(finished), pixel):
        group = [span for _, span in numbered]
        span, x = group[0], axis.x(group[0].start)
        seconds = format_seconds(group[-1].end - span.start)
        title = f"{_names(group)}, {seconds}\ncalled at {span.site}"
        width = max(1.5, axis.x(group[-1].end) - x)
        colour = AMBER if span.is_latch else colours[span.name]
        yield _box(span.name, title, x, y, width, fill=colour, stroke=colour, fill_opacity=0.35)
    if waiting := spans[len(finished) :]:
        x, name = axis.x(waiting[0].start), _names(waiting)
        title = f"{name}, unfinished\ncalled at {waiting[0].site}"
        outline = {"stroke": AMBER, "stroke_dasharray": "4 3", "fill_opacity": 0}
        yield _box(name, title, x, y, _WIDTH - _RIGHT - x, **outline)


def _names(spans: list[Span]) -> str:
    return spans[0].name + f" and {len(spans) - 1:,} more" * (len(spans) > 1)


def _box(name: str, title: str, x: float, y: int, width: float, **paint: object) -> Markup:
    shapes = [tag("title", title), tag("rect", x=x, y=y, width=width, height=_BAR, rx=2, **paint)]
    if text := _cut(name, width - 6):
        shapes.append(tag("text", text, x=x + 4, y=y + 14))
    return tag("g", *shapes)


def _arrow(timeline: Recording, wait: StreamWait, axis: _Axis) -> Markup:
    """From the end of what was waited for to the start of what waited."""
    source, target = wait.source, wait.target
    ready = max(wait.queued, source.end) if source else wait.queued
    x = axis.x(target.start if target else ready)
    is_down = wait.source_row is None or wait.source_row < wait.row
    sign = 1 if is_down else -1
    y = _row_top(wait.row) + (_ROW - sign * _BAR) / 2
    if source and wait.source_row is not None:
        x0, y0 = axis.x(source.end), _row_top(wait.source_row) + (_ROW + sign * _BAR) / 2
    else:  # What it waited for is outside the trace.
        x0, y0 = x, y - sign * 10
    base, bend = y - sign * 6, sign * 6
    curve = f"M{x0:.1f} {y0}C{x0:.1f} {y0 + bend} {x:.1f} {base - bend} {x:.1f} {base}"
    return tag(
        "g",
        tag("title", f"{timeline.rows[wait.row].name} waits for {source_name(timeline, wait)}"),
        tag("path", d=curve, fill="none", stroke="currentColor", stroke_width=1.2),
        tag("path", d=f"M{x:.1f} {y}l-3.5 {-sign * 6}h7z"),
        opacity=0.85,
    )


def _memory(device: str, curve: list[tuple[float, int]], axis: _Axis, top: int) -> list[Markup]:
    peak, floor = max(nbytes for _, nbytes in curve), top + _CURVE
    steps = [f"M{_LEFT} {floor}"]
    for x, points in itertools.groupby(curve, lambda point: round(axis.x(point[0]))):
        sizes = [nbytes for _, nbytes in points]
        levels = (floor - (_CURVE - 10) * n / (peak or 1) for n in (max(sizes), sizes[-1]))
        steps.append(f"H{x}" + "".join(f"V{level:.1f}" for level in levels))
    outline = "".join(steps) + f"H{_WIDTH - _RIGHT}"
    return [
        _label(f"{device} memory", top + _CURVE / 2 - 2),
        _label(f"peak {format_bytes(peak)}", top + _CURVE / 2 + 12, 0.75),
        tag("path", d=f"{outline}V{floor}z", fill=GREY, fill_opacity=0.25),
        tag("path", d=outline, fill="none", stroke=GREY, stroke_width=1.5),
    ]
