"""Where the arguments' copies lie. They overlap and are aligned as the originals are."""

import functools
import operator
import struct
from typing import NamedTuple

from nkcore._base import HostArray, overlapping, round_up
from nkcore._inspection.subject import ArrayArgument, InspectedLaunch

_ALIGNMENT = 256


class Region(NamedTuple):
    """Arguments that overlap. `start` and `end` are among the copies, and leave no gaps."""

    members: list[ArrayArgument]
    low: int
    high: int
    start: int

    @property
    def end(self) -> int:
        return round_up(self.offset_of(self.high), _ALIGNMENT)

    @property
    def is_written(self) -> bool:
        return any(member.is_written for member in self.members)

    @property
    def shift(self) -> int:
        """Accesses will probably be in whole units of `1 << shift` bytes."""
        sizes = (m.address | m.layout.stride_bits | m.layout.dtype.alignment for m in self.members)
        bits = functools.reduce(operator.or_, sizes)
        return (bits & -bits).bit_length() - 1

    def offset_of(self, address: int) -> int:
        return self.start + self.low % _ALIGNMENT + address - self.low


class CopyPlan:
    """Those that are written come first."""

    def __init__(self, subject: InspectedLaunch) -> None:
        self._subject, arguments = subject, subject.arguments
        groups = [[arguments[i] for i in g] for g in overlapping([a.span for a in arguments])]
        self.regions: list[Region] = []
        self.nbytes = 0
        for members in sorted(groups, key=lambda g: not any(member.is_written for member in g)):
            lows, highs = zip(*(member.span for member in members), strict=True)
            self.regions.append(Region(members, min(lows), max(highs), self.nbytes))
            self.nbytes = self.regions[-1].end
        self.written = [region for region in self.regions if region.is_written]

    def command_for(self, memory: int) -> bytearray:
        command = bytearray(self._subject.command)
        for region in self.regions:
            for member in region.members:
                struct.pack_into("Q", command, member.at, memory + region.offset_of(member.address))
        return command

    def fill(self, memory: HostArray, start: int, end: int) -> None:
        for region in self.regions:
            first = region.offset_of(region.low)
            low, high = max(start, first), min(end, region.offset_of(region.high))
            if low < high:
                self._subject.read(region.low + low - first, memory[low:high])

    def locate(self, offset: int) -> tuple[list[ArrayArgument], int]:
        """The arguments that cover a byte of the copies, and its original's address."""
        region = next(region for region in self.regions if offset < region.end)
        address = region.low + offset - region.offset_of(region.low)
        return [m for m in region.members if m.span[0] <= address < m.span[1]], address
