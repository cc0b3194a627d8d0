"""A check's findings with their lines, and a kernel's source with the heat of each line."""

from nkcore._inspection.explanation import HEADINGS, Explanation, LineCost, cells, facts, listing
from nkcore._inspection.result import CheckResult, parts, verdict
from nkcore._memory.callers import shown_name
from nkcore._notebook.markup import (
    AMBER,
    BLUE,
    GREEN,
    RED,
    Markup,
    bar,
    card,
    note,
    swatch,
    table,
    tag,
)

_HEAT = 70


def _code(text: str) -> Markup:
    return tag("span", text, style="font:12px ui-monospace,monospace;white-space:pre")


def check(result: CheckResult) -> str:
    body = []
    for finding in result.findings:
        heading, witnesses, remedy = parts(finding)
        rows = [
            [
                tag("span", f"line\N{NO-BREAK SPACE}{w.line}", title=shown_name(w.filename)),
                _code(w.source),
                note(w),
            ]
            for w in witnesses
        ]
        colour = AMBER if finding.kind == "same-value" else RED
        title = tag("div", swatch(colour, heading), style="margin-top:8px")
        body += [title, tag("div", table(rows), remedy, style="margin-left:1.1em")]
    return card("Check", verdict(result), *body, colour=GREEN if result.ok else RED)


def _heat(cost: LineCost | None, most: int) -> Markup | str:
    if cost is None or not (spent := cost.sectors + cost.wavefronts):
        return ""
    needed = cost.ideal_sectors + cost.ideal_wavefronts
    drawn = bar([("needed", needed, BLUE), ("wasted", spent - needed, RED)], most, _HEAT)
    return tag("div", drawn, style=f"width:{_HEAT}px")  # A narrow page would squeeze it to nothing.


def explanation(e: Explanation) -> str:
    most = max((cost.sectors + cost.wavefronts for cost in e.lines), default=0)
    source = listing(e)
    has_files = len({filename for filename, *_ in source}) > 1
    used = [any(column) for column in zip(*(cells(row[3]) for row in source), strict=True)]
    rows = [
        [
            note(number or ""),
            _heat(cost, most),
            _code(text) if number else note(text),
            *(cell for cell, is_used in zip(cells(cost), used, strict=True) if is_used),
        ]
        for _, number, text, cost in source
        if number or has_files
    ]
    head = ["", "", "", *(name for name, is_used in zip(HEADINGS, used, strict=True) if is_used)]
    advice = tag(
        "ol", *(tag("li", text) for text in e.advice), style="margin:4px 0;padding-left:1.5em"
    )
    return card(
        "Explanation",
        f"of kernel {e.kernel}",
        advice if e.advice else tag("div", "Nothing stands out."),
        table(rows, head, [0, *range(3, len(head))]),
        note(swatch(BLUE, "memory traffic that is needed"), " ", swatch(RED, "wasted")),
        *map(note, facts(e)),
        colour=AMBER if e.advice else GREEN,
    )
