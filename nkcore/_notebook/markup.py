"""HTML and SVG that read on any background, with no script, style sheet or id.

Text takes the page's colour, and fills are translucent mid-tones. Anything that is not `Markup`
is escaped.
"""

import html
from collections.abc import Iterable, Sequence

BLUE, GREEN, AMBER, RED, GREY = "#3b82f6", "#10a37f", "#e69500", "#e5484d", "#888888"
_CELL = "padding:2px 14px 2px 0;border:none;background:none;color:inherit;vertical-align:middle"


class Markup(str):
    """Text that is safe to put in a page as it is."""


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(p if isinstance(p, Markup) else html.escape(str(p)) for p in parts))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(_attribute(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{join(children)}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)


def svg(width: int, height: int, label: str, shapes: Iterable[object]) -> Markup:
    return tag(
        "svg",
        *shapes,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        role="img",
        aria_label=label,
        fill="currentColor",
        font_size=11,
        style="display:block;max-width:100%;height:auto;margin:2px 0",
    )


def card(title: str, subtitle: str, *body: object, colour: str = BLUE) -> str:
    heading = tag("div", tag("b", title), " ", tag("span", subtitle, style="opacity:.75"))
    style = (
        f"font:13px/1.5 system-ui,sans-serif;border-left:3px solid {colour};"
        "padding:2px 0 2px 10px;margin:4px 0;max-width:100%;overflow-x:auto"
    )
    return str(tag("div", heading, *body, style=style))


def note(*text: object) -> Markup:
    return tag("div", *text, style="opacity:.75")


def table(
    rows: Iterable[Sequence[object]], head: Sequence[object] = (), numbers: Iterable[int] = ()
) -> Markup:
    """`numbers` are the columns to align right."""
    right = set(numbers)

    def line(cells: Sequence[object], kind: str, style: str) -> Markup:
        sides = ("right" if column in right else "left" for column in range(len(cells)))
        made = (
            tag(kind, cell, style=f"{_CELL};text-align:{side}{style}")
            for cell, side in zip(cells, sides, strict=True)
        )
        return tag("tr", *made, style="background:none;border:none")

    lines = [line(head, "th", ";font-weight:normal;opacity:.75")] if head else []
    lines += [line(row, "td", "") for row in rows]
    style = (
        "border:none;border-collapse:collapse;table-layout:auto;width:auto;margin:4px 0;"
        "font:inherit;color:inherit;font-variant-numeric:tabular-nums"
    )
    return tag("table", *lines, style=style)


def bar(parts: Sequence[tuple[str, float, str]], whole: float, width: int = 160) -> Markup:
    """A stacked bar of (name, amount, colour)."""
    shapes, x = [tag("rect", width=width, height=10, fill=GREY, fill_opacity=0.2)], 0.0
    for name, amount, colour in parts:
        if amount:
            length = max(1.0, width * amount / whole)
            shapes.append(
                tag("rect", tag("title", name), x=x, width=length, height=10, fill=colour)
            )
            x += length
    return svg(width, 10, ", ".join(name for name, _, _ in parts), shapes)


def swatch(colour: str, text: str) -> Markup:
    return join([tag("span", "■", style=f"color:{colour}"), " ", text])
