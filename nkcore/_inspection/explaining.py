"""`launch.explain`: runs a sample of a launch's blocks, and adds up each line's costs."""

import inspect
import itertools
import linecache
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from nkcore._backends import HOPPER, WARP, Multiprocessor
from nkcore._base import Deadline, KiB
from nkcore._compiler import CubinUsage, inspected
from nkcore._compiler.inspected import ATOMIC, GLOBAL, NOWHERE, READ, SHARED, WRITE
from nkcore._inspection import advice
from nkcore._inspection.checking import as_error, refuse_if_incomplete
from nkcore._inspection.counting import Count, counts_of
from nkcore._inspection.explanation import Explanation, LineCost
from nkcore._inspection.findings import findings_of
from nkcore._inspection.result import CheckResult
from nkcore._inspection.run import Run
from nkcore._inspection.subject import InspectedLaunch
from nkcore._tools.timing import Timing

_MOST_EVENTS = 1 << 24  # No block starts after this many,
_LAST_START, _LAST_END = 2.0, 3.0  # or after these seconds; and then it is cut short.

_AMPERE = HOPPER._replace(shared_bytes=164 * KiB)
_ADA = Multiprocessor(1536, 24, 65536, 100 * KiB, KiB)
MULTIPROCESSORS = {
    "sm_75": Multiprocessor(1024, 16, 65536, 64 * KiB, 0),
    "sm_80": _AMPERE,
    "sm_86": _ADA._replace(blocks=16),
    "sm_87": _AMPERE._replace(threads=1536, blocks=16),
    **dict.fromkeys(("sm_89", "sm_120", "sm_121"), _ADA),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103"), HOPPER),
}


def explain(
    subject: InspectedLaunch,
    arch: str,
    usage: CubinUsage | None,
    multiprocessor: Multiprocessor | None,
    time_it: Callable[[int], Timing] | None,
) -> Explanation:
    """`time_it` takes the bytes that the launch must move."""
    run = _sample(subject)
    counts, blocks = counts_of(run), int(run.state["blocks_run"])
    is_thinned = bool(run.table("tallies", inspected.TALLY)["level"].any())
    coverage = "Counted in its one block." if blocks == 1 else f"Counted in all {blocks:,} blocks."
    if run.was_stopped:
        coverage = f"Its blocks are too long to run here: counts cover their first {_LAST_END:g} s."
    elif blocks < subject.blocks or is_thinned:
        coverage = (
            f"Estimated from a sample of the warps in {blocks:,} of {subject.blocks:,} blocks."
        )
    occupancy = None
    if usage is not None and multiprocessor is not None:
        shared_bytes = usage.shared_bytes + subject.dynamic_bytes
        occupancy = multiprocessor.occupancy(subject.threads, usage.registers, shared_bytes)
    lines = tuple(_lines(counts))
    return Explanation(
        kernel=subject.name,
        arch=arch,
        lines=lines,
        sampled=run.was_stopped or is_thinned or blocks < subject.blocks,
        registers=None if usage is None else usage.registers,
        spilled_bytes=None if usage is None else usage.spilled_bytes,
        occupancy=occupancy,
        # What did not end here may never end, and a GPU cannot be rescued.
        timing=None if time_it is None or run.was_stopped else time_it(_bytes_moved(run, counts)),
        advice=advice.advise(run, counts, usage, multiprocessor),
        _coverage=coverage,
        _source=tuple(_source(subject, lines)),
    )


def _sample(subject: InspectedLaunch) -> Run:
    run, began = Run(subject), time.monotonic()
    run.state["most_events"] = _MOST_EVENTS
    if not subject.program.traits.polls:  # Otherwise a block may wait for the one before it.
        run.spread_over_grid()

    def keep_time() -> None:
        if (spent := time.monotonic() - began) > _LAST_START:
            run.state["most_events"] = 1
        if spent > _LAST_END:
            run.stop()

    run.go(Deadline(), keep_time)
    refuse_if_incomplete(run)
    if error := as_error(CheckResult(subject.name, findings_of(run))):
        raise error
    return run


def _lines(counts: list[Count]) -> Iterator[LineCost]:
    by_line = defaultdict(list)
    for count in counts:
        by_line[count.site.filename, count.site.line].append(count)
    for (filename, line), here in sorted(by_line.items()):
        (sectors, ideal_sectors), (wavefronts, ideal_wavefronts) = (
            (round(sum(c.cost for c in chosen)), round(sum(c.ideal for c in chosen)))
            for chosen in ([c for c in here if c.space == space] for space in (GLOBAL, SHARED))
        )
        statements = [count for count in here if count.space == NOWHERE] or here
        yield LineCost(
            filename=filename,
            line=line,
            sectors=sectors,
            ideal_sectors=ideal_sectors,
            wavefronts=wavefronts,
            ideal_wavefronts=ideal_wavefronts,
            active=sum(c.lanes for c in statements) / sum(WARP * c.requests for c in statements),
            float64=any(count.site.codes for count in statements),
        )


def _bytes_moved(run: Run, counts: list[Count]) -> int:
    """Each element is read at most once and written at most once, as with a perfect cache."""
    moved: dict[tuple[int, int], float] = defaultdict(float)
    sizes = {argument.at: argument.layout.nbytes for argument in run.subject.arguments}
    for count in counts:
        if count.space == GLOBAL:
            holder = max(run.copies.locate(count.offset)[0], key=lambda one: one.layout.nbytes)
            for kind in (READ, WRITE) if count.kind >= ATOMIC else (count.kind,):
                moved[holder.at, kind] += count.lanes * count.size
    return round(sum(min(nbytes, sizes[at]) for (at, _), nbytes in moved.items()))


def _source(
    subject: InspectedLaunch, lines: tuple[LineCost, ...]
) -> Iterator[tuple[str, int, str]]:
    """The kernel first, then each function with a line that ran."""
    code, shown = subject.program.source.__code__, set[tuple[str, int]]()
    places = [(code.co_filename, code.co_firstlineno), *((c.filename, c.line) for c in lines)]
    for filename, line in places:
        if (filename, line) in shown:
            continue
        text = linecache.getlines(filename)
        starts = (n for n in range(min(line, len(text)), 0, -1) if _opens_function(text[n - 1]))
        first = line if not shown else next(starts, line)
        block = inspect.getblock(text[first - 1 :])
        if first + len(block) <= line:
            first, block = line, text[line - 1 : line] or [""]
        margin = len(block[0]) - len(block[0].lstrip())
        for number, one in zip(itertools.count(first), block):
            if (filename, number) not in shown:
                shown.add((filename, number))
                yield filename, number, one.rstrip().removeprefix(block[0][:margin])


def _opens_function(line: str) -> bool:
    return line.lstrip().startswith("def ")
