"""How a running kernel tells the host that it failed, warned or printed.

The compiler numbers the places that can do so. Each launch of a kernel that has such places
gets a report in host memory, where threads leave a place's number and the values that go with it.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from nkcore._base import round_up

# A report, in 64-bit words. FAILED is zero, or the first failure's site number plus one, and WARNED
# is that of any warning. The host sets STOP to end the loops of a checked kernel on the CPU device.
FAILED, BLOCK, THREAD, PRINTED, STOP, WARNED, VALUES = 0, 1, 4, 7, 8, 9, 10
OUTPUT = VALUES + 128  # An index and a shape, of 64 axes at most. Printed lines follow.
OUTPUT_WORDS = 1 << 16
CUT_OFF = -1  # Stands in the place of a site's number where a line did not fit.

# The kinds of site: those that fail, then the others. The last two serve only the inspector.
CHECK, BOUNDS, WAIT, MISSING, STOPPED, NO_MEMORY = (
    "check",
    "bounds",
    "wait",
    "missing",
    "stopped",
    "no memory",
)
PRINT, WARNING, LINE, ARRAY = "print", "warning", "line", "array"


class ReportSite(NamedTuple):
    """`text` is a format string, with a `struct` code in `codes` for each of its values.

    A WAIT site's text names the call. Its values are the site and index of a thread that is
    waiting somewhere else.
    """

    kind: str
    filename: str
    line: int
    text: str
    codes: str = ""
    array: str = ""  # the name of the one that it is about

    def values(self, words: Sequence[int]) -> tuple[object, ...]:
        raw = struct.pack(f"<{len(self.codes)}q", *words[: len(self.codes)])
        return struct.unpack("<" + self.codes.replace("?", "?7x"), raw)

    def filled_in(self, words: Sequence[int]) -> str:
        return self.text.format(*self.values(words))


def who_failed(report: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The (x, y, z) of the block, and of the thread in it."""
    return tuple(report[BLOCK : BLOCK + 3]), tuple(report[THREAD : THREAD + 3])


def reason(places: Sequence[ReportSite], report: Sequence[int]) -> str:
    """Why the thread that a report names has failed."""
    site, values = places[report[FAILED] - 1], report[VALUES:OUTPUT]
    if site.kind != WAIT:
        return site.filled_in(values)
    other = places[values[0]]
    where = f"at {other.text} on {other.filename}:{other.line}"
    return (
        f"it waits at {site.text} for thread {tuple(values[1:4])}, which waits "
        f"{'there with another mask' if other is site else where}"
    )


def report_offset(command_bytes: int) -> int:
    """The report's address follows the kernel's own parameters."""
    return round_up(command_bytes, 8)


def literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
