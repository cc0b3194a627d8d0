"""Timings and the memory report as HTML."""

from nkcore._base import format_bytes
from nkcore._memory import report as usage
from nkcore._memory.report import BLOCKS_SHOWN, BlockUsage, MemoryReport
from nkcore._notebook.markup import AMBER, BLUE, GREEN, Markup, bar, card, note, svg, table, tag
from nkcore._notebook.objects import USAGE_HEAD, usage_bar
from nkcore._tools.timing import Timing, remark, rows

_STRIP = 160


def timing(t: Timing) -> str:
    longest = max(*t.samples, *t.host_samples) or 1.0
    pictures = {
        "device": _strip(t.samples, longest, BLUE),
        "host": _strip(t.host_samples, longest, AMBER),
    }
    if t.bandwidth is not None and t.copy_bandwidth:
        share = min(1.0, t.bandwidth / t.copy_bandwidth)
        pictures["bandwidth"] = bar([("share of a device copy", share, GREEN)], 1.0)
    lines = [
        [name, tag("b", value), pictures.get(name, ""), note(detail)]
        for name, value, detail in rows(t)
    ]
    colour = AMBER if t.includes_host else BLUE
    return card("Timing", "of one call", table(lines, numbers=[1]), note(remark(t)), colour=colour)


def _strip(samples: tuple[float, ...], longest: float, colour: str) -> Markup:
    """A dot for each sample, on an axis from zero."""
    axis = tag("path", d=f"M.5 1v10M0 6H{_STRIP}", stroke="currentColor", opacity=0.3)
    dots = (
        tag("circle", cx=(_STRIP - 4) * s / longest, cy=6, r=3.5, fill=colour, fill_opacity=0.45)
        for s in samples
    )
    return svg(_STRIP, 12, "samples", [axis, *dots])


def memory(report: MemoryReport) -> str:
    body = []
    if report.pools or report.libraries:
        head = ["", *USAGE_HEAD, "", "free"]
        body.append(table(_usage_rows(report), head, (1, 2, 3)))
    pooled = usage.by_library(report).items()
    for library, device, size in sorted((name, where, size) for (where, name), size in pooled):
        body.append(note(f"{library} has {format_bytes(size)} of nkcore's memory on {device}."))
    if blocks := report.blocks:
        lines = [_block_row(block, blocks[0].nbytes) for block in blocks[:BLOCKS_SHOWN]]
        body.append(table(lines, ["block", "", "where", "held by", "made at"], [0]))
    if rest := blocks[BLOCKS_SHOWN:]:
        nbytes = format_bytes(sum(block.nbytes for block in rest))
        body.append(note(f"And {nbytes} in {len(rest):,} smaller blocks; see .blocks."))
    if usage.is_held_by_history(report):
        body.append(note("nk.reclaim(history=True) drops stored tracebacks and outputs."))
    return card("Memory", "who holds what" if body else "nkcore holds none", *body)


def _usage_rows(report: MemoryReport) -> list[list[object]]:
    usages = [
        (
            f"{pool.device}, {pool.kind}",
            (pool.live, pool.pending, pool.cached),
            f"{format_bytes(pool.free)} of {format_bytes(pool.total)}",
        )
        for pool in report.pools
    ]
    usages += [(f"{x.device}, {x.name}", (x.live, 0, x.cached), "") for x in report.libraries]
    largest = max(sum(parts) for _, parts, _ in usages)
    return [
        [name, *map(format_bytes, parts), usage_bar(*parts, largest), free]
        for name, parts, free in usages
    ]


def _block_row(block: BlockUsage, largest: int) -> list[object]:
    where = [block.device, *[block.kind] * (block.kind != "device"), *["received"] * block.received]
    where += [] if block.library is None else [block.library]
    colour = BLUE if block.state == "live" else AMBER
    return [
        format_bytes(block.nbytes),
        bar([(block.state, block.nbytes, colour)], largest, 80),
        ", ".join(where),
        " and ".join(block.holders).replace("`", "") or "native code, or an object with no name",
        block.made_at or "",
    ]
