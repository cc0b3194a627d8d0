"""Turns the inspector's tables into findings, in the user's terms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nkcore._base import OutOfMemoryError
from nkcore._compiler import inspected, sites
from nkcore._compiler.inspected import ATOMIC, KIND_MASK, READ, SITE_AT, SITE_MASK, THREAD_AT
from nkcore._inspection.elements import element_at
from nkcore._inspection.result import Finding, Witness, parts
from nkcore._inspection.run import Run
from nkcore._inspection.subject import coordinates

_KINDS = "race", "same-value", "uninitialized", "barrier"  # as `inspected` numbers them
_SPACES = "global", "shared", "local"
_FAILURES = {sites.BOUNDS: "bounds", sites.CHECK: "assert"}
_REMEDIES = {
    "bounds": "Guard the access, as in `if i < a.size:`, or mend the index.",
    "assert": "The thread stopped there, so what it would have done later was not checked.",
    "barrier": "Every thread that has not returned must reach the same barrier, with the same "
    "mask. Move it out of the branch or the loop in which threads differ.",
    "same-value": "This is harmless, as long as nothing reads it before the kernel ends.",
    "shared": "Shared memory starts with any contents. Set it, then call cuda.syncthreads().",
    "local": "A local array starts with any contents. Set it before it is read.",
}


def findings_of(run: Run) -> tuple[Finding, ...]:
    merged: dict[object, Finding] = {}
    for finding in (*_from_failures(run), *_from_accesses(run)):
        known = merged.setdefault(key := (finding.kind, _places(finding)), finding)
        if known is not finding:
            merged[key] = replace(known, count=known.count + finding.count)
    races = [_places(finding) for finding in merged.values() if finding.kind == "race"]
    kept = (finding for finding in merged.values() if not _follows_from(finding, races))
    return tuple(sorted(kept, key=lambda finding: finding.kind == "same-value"))


def _places(finding: Finding) -> frozenset[tuple[str, int]]:
    return frozenset((witness.filename, witness.line) for witness in parts(finding)[1])


def _follows_from(finding: Finding, races: list[frozenset[tuple[str, int]]]) -> bool:
    """A read that races with its write finds nothing there, if its thread happens to run first."""
    if finding.kind == "same-value":
        return _places(finding) in races
    return finding.kind == "uninitialized" and any(_places(finding) <= race for race in races)


def failures(run: Run) -> list[tuple[sites.ReportSite, list[int]]]:
    """Each with its report, the earliest first. The site has the user's line."""
    reports = run.table("failures", np.int64).reshape(-1, inspected.FAILURE_WORDS)
    failed = reports[reports[:, sites.FAILED] != 0].tolist()
    found = []
    for words in sorted(failed, key=lambda words: words[inspected.FAILURE_ORDER]):
        site, line = run.sites[words[sites.FAILED] - 1], run.sites[words[inspected.FAILURE_LINE]]
        if site.kind == sites.NO_MEMORY:
            raise OutOfMemoryError(f"kernel {run.subject.name} cannot run: {site.text}")
        found.append((site._replace(filename=line.filename, line=line.line), words))
    return found


def _from_failures(run: Run) -> Iterator[Finding]:
    for site, words in failures(run):
        if site.kind == sites.STOPPED:
            return  # Later ones may follow from that.
        kind, values = _FAILURES.get(site.kind, "barrier"), words[sites.VALUES : sites.OUTPUT]
        block, thread = sites.who_failed(words)
        does = "waits here" if site.kind == sites.WAIT else "stops here"
        witnesses = [Witness.at(site.filename, site.line, block, thread, does)]
        if site.kind == sites.WAIT:
            other = run.sites[values[0]]
            witnesses.append(
                Witness.at(other.filename, other.line, block, tuple(values[1:4]), does)
            )
        index: Any = site.values(values)[: site.text.partition(" is out of")[0].count("{}")]
        yield Finding(
            kind=kind,
            count=words[inspected.FAILURE_COUNT],
            array=site.array or None,
            index=index if kind == "bounds" else None,
            _summary=sites.reason(run.sites, words),
            _witnesses=tuple(witnesses),
            _remedy=_REMEDIES[kind],
        )


def _from_accesses(run: Run) -> Iterator[Finding]:
    rows = run.table("findings", inspected.FINDING, run.state["finding_count"])
    reaches: dict[object, int] = {}  # A remedy must also mend the later cases on those lines.
    for row in rows:
        reaches[_lines_of(run, row)] = max(reaches.get(_lines_of(run, row), 0), row["reach"])
    for row in rows:
        kind, space = _KINDS[row["key"] >> 2 * THREAD_AT], int(row["space"])
        both = (row["other_block"], row["other_record"]), (row["block"], row["record"])
        accesses = [(int(block), int(record)) for block, record in both if record]
        records = [record for _, record in accesses]
        if kind == "barrier":
            element, summary = None, "some threads go round a barrier at which others wait"
            verbs, remedy = ["waits here", "gets here without it"], _REMEDIES[kind]
        else:
            names = (run.sites[record >> SITE_AT & SITE_MASK].array for record in records[::-1])
            element = element_at(run, space, int(row["offset"]), next(filter(None, names), ""))
            summary = f"{element or 'a byte'} in {_SPACES[space]} memory"
            verbs = [_verb(record & KIND_MASK) for record in records]
            if kind == "uninitialized":
                verbs, remedy = [f"{verbs[0]} before anything wrote it"], _REMEDIES[_SPACES[space]]
            else:
                reach = reaches[_lines_of(run, row)]
                remedy = _REMEDIES.get(kind) or _remedy_for_race(run, accesses, reach)
        yield Finding(
            kind=kind,
            count=int(row["count"]),
            array=None if element is None else element.array,
            index=None if element is None else element.position,
            _summary=summary,
            _witnesses=tuple(_witness(run, *a, v) for a, v in zip(accesses, verbs, strict=True)),
            _remedy=remedy,
        )


def _lines_of(run: Run, row: Any) -> frozenset[tuple[str, int]]:
    both = (run.sites[row[name] >> SITE_AT & SITE_MASK] for name in ("record", "other_record"))
    return frozenset((site.filename, site.line) for site in both)


def _verb(kind: int) -> str:
    return (
        "reads it" if kind == READ else "updates it atomically" if kind >= ATOMIC else "writes it"
    )


def _thread_of(record: int) -> int:
    return record >> THREAD_AT & 1023


def _witness(run: Run, block: int, record: int, does: str) -> Witness:
    site, subject = run.sites[record >> SITE_AT & SITE_MASK], run.subject
    where = coordinates(block, subject.grid), coordinates(_thread_of(record), subject.block)
    return Witness.at(site.filename, site.line, *where, does)


def _remedy_for_race(run: Run, accesses: list[tuple[int, int]], reach: int) -> str:
    kinds = [record & KIND_MASK for _, record in accesses]
    is_one_line = len({_witness(run, *access, "")[:2] for access in accesses}) == 1
    if min(kinds) >= ATOMIC:
        return "Atomics of different widths are not atomic with each other. Use one dtype for both."
    if is_one_line and kinds[0] == inspected.WRITE_AND_READ and max(kinds) < ATOMIC:
        return "Several threads update one element. Use cuda.atomic, or reduce before writing."
    if is_one_line and READ not in kinds:
        return "Several threads write one element. Give each its own, or let only one write."
    if reach == inspected.IN_GRID:
        later = "Later cases are between blocks. " * (accesses[0][0] == accesses[1][0])
        return (
            f"{later}Nothing orders two blocks. Write to another array, or use two launches or "
            "cuda.cg.this_grid().sync(). To hand data over through an atomic, call "
            "cuda.threadfence() before it in the writer and after it in the reader."
        )
    remedy = "Put cuda.syncthreads() between the two"
    if is_one_line:
        remedy = "Read into a variable, call cuda.syncthreads(), and then write"
    if reach == inspected.IN_WARP:
        return f"{remedy}. Within a warp cuda.syncwarp() will do; lanes do not run in lockstep."
    return f"{remedy}."
