"""What `check` gives back."""

import linecache
from dataclasses import dataclass, field
from typing import NamedTuple

from nkcore._base import Displayed
from nkcore._inspection.subject import Index
from nkcore._memory.callers import CallSite


class Witness(NamedTuple):
    """One thread's part in a finding."""

    filename: str
    line: int
    source: str
    block: Index
    thread: Index
    does: str

    @classmethod
    def at(cls, filename: str, line: int, block: Index, thread: Index, does: str) -> "Witness":
        return cls(filename, line, linecache.getline(filename, line).strip(), block, thread, does)

    def __str__(self) -> str:
        return f"block {self.block}, thread {self.thread} {self.does}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Finding:
    """All the cases of one kind on one set of lines. The details are those of the first."""

    kind: str
    count: int
    array: str | None
    index: Index | None
    _summary: str
    _witnesses: tuple[Witness, ...]
    _remedy: str = field(compare=False)

    @property
    def lines(self) -> tuple[int, ...]:
        return tuple(witness.line for witness in self._witnesses)

    @property
    def threads(self) -> tuple[tuple[Index, Index], ...]:
        """For each of `lines`, the (x, y, z) of the block and of the thread in it."""
        return tuple((witness.block, witness.thread) for witness in self._witnesses)

    def __repr__(self) -> str:
        heading, witnesses, remedy = parts(self)
        lines = [heading]
        for witness in witnesses:
            lines.append(f"  {CallSite(witness.filename, witness.line)}: {witness}")
            lines += [f"      {witness.source}"] * bool(witness.source)
        return "\n".join([*lines, f"  {remedy}"])


def parts(finding: Finding) -> tuple[str, tuple[Witness, ...], str]:
    """The heading, the threads and the remedy, for text and HTML alike."""
    cases = f", the first of {finding.count:,} cases" * (finding.count > 1)
    return f"{finding.kind}: {finding._summary}{cases}", finding._witnesses, finding._remedy


@dataclass(frozen=True, repr=False)
class CheckResult(Displayed):
    """It is true if it is `ok`."""

    kernel: str
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.kind == "same-value" for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n\n".join([verdict(self), *map(repr, self.findings)])


def verdict(result: CheckResult) -> str:
    count = len(result.findings)
    found = f"{count or 'no'} finding{'s' * (count != 1)}"
    harmless = ", all harmless," * bool(count and result.ok)
    return f"kernel {result.kernel} has {found}{harmless} on these arguments"
