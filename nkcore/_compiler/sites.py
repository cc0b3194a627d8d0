"""How a running kernel tells the host that it failed or printed.

The compiler numbers the places that can do either. Each launch of a kernel that has such places
gets a report in host memory, where threads leave a place's number and the values that go with it.
"""

from typing import NamedTuple

from nkcore._base import round_up

# A report, in 64-bit words. FAILED is zero, or the first failure's site number plus one.
FAILED, BLOCK, THREAD, PRINTED, VALUES = 0, 1, 4, 7, 8
OUTPUT = VALUES + 128  # An index and a shape, of 64 axes at most. Printed lines follow.
OUTPUT_WORDS = 1 << 16
CUT_OFF = -1  # Stands in the place of a site's number where a line did not fit.

CHECK, PRINT, WAIT = "check", "print", "wait"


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


def report_offset(command_bytes: int) -> int:
    """The report's address follows the kernel's own parameters."""
    return round_up(command_bytes, 8)


def literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
