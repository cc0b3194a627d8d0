"""What `explain` gives back."""

from dataclasses import dataclass

from nkcore._base import Displayed
from nkcore._memory.callers import shown_name
from nkcore._tools.timing import Timing, rows


@dataclass(frozen=True, kw_only=True)
class LineCost:
    """One source line that ran. Counts are for the whole launch."""

    filename: str
    line: int
    sectors: int
    ideal_sectors: int
    wavefronts: int
    ideal_wavefronts: int
    active: float
    float64: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation(Displayed):
    kernel: str
    arch: str
    lines: tuple[LineCost, ...]
    sampled: bool
    registers: int | None
    spilled_bytes: int | None
    occupancy: float | None
    timing: Timing | None
    advice: tuple[str, ...]
    _coverage: str
    # Each function that ran, as rows of a file's name, a line's number and its text.
    _source: tuple[tuple[str, int, str], ...]

    def __repr__(self) -> str:
        table = [[*HEADINGS, ""]]
        for _, number, text, cost in listing(self):
            table.append([*cells(cost), f"{number:>4}  {text}" if number else f"{text}:"])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in table]
        advice = [f"{rank}. {sentence}" for rank, sentence in enumerate(self.advice, 1)]
        parts = [f"kernel {self.kernel}", *facts(self)], lines, advice
        return "\n\n".join("\n".join(part) for part in parts if part)


HEADINGS = "sectors", "ideal", "wavefronts", "ideal", "active", "float64"


def cells(cost: LineCost | None) -> list[str]:
    if cost is None:
        return [""] * len(HEADINGS)
    counts = cost.sectors, cost.ideal_sectors, cost.wavefronts, cost.ideal_wavefronts
    return [*(f"{n:,}" if n else "" for n in counts), f"{cost.active:.0%}", "yes" * cost.float64]


def listing(explanation: Explanation) -> list[tuple[str, int, str, LineCost | None]]:
    """Before each file comes a row with its name for a text, and no number."""
    costs = {(cost.filename, cost.line): cost for cost in explanation.lines}
    found: list[tuple[str, int, str, LineCost | None]] = []
    for filename, number, text in explanation._source:
        if not found or found[-1][0] != filename:
            found.append((filename, 0, shown_name(filename), None))
        found.append((filename, number, text, costs.get((filename, number))))
    return found


def facts(e: Explanation) -> list[str]:
    found = [e._coverage]
    if e.registers is not None:
        occupancy = "" if e.occupancy is None else f", {e.occupancy:.0%} occupancy"
        spills = f"{e.spilled_bytes or 'no'} bytes spilled"
        found.append(f"On {e.arch}: {e.registers} registers, {spills}{occupancy}.")
    if e.timing is not None:
        shown = {name: (value, detail) for name, value, detail in rows(e.timing)}
        rate = ", ".join(filter(None, shown.get("bandwidth", ())))
        found.append(f"It takes {shown['device'][0]}{rate and ': '}{rate}.")
    return found
