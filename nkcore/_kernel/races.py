"""`NKCORE_CHECKED=races`: each launch first copies its arrays aside, in stream order.

So it can be queued behind a latch or replayed in a graph. The next wait checks it on those copies.
"""

import ctypes

from nkcore._base import HostArray, KernelError, overlapping, round_up
from nkcore._inspection import checking
from nkcore._inspection.subject import InspectedLaunch, Program
from nkcore._ops import walks
from nkcore._ops.device_copy import pinned_bytes
from nkcore._runtime import blockers
from nkcore._runtime.stream_state import StreamState
from nkcore.kernels.params import VECTOR


class Snapshot:
    def __init__(self, program: Program, stream: StreamState, command: bytes) -> None:
        """The caller holds the lock."""
        self._program, self._command = program, command
        spans = [
            argument.span for argument in InspectedLaunch(program, command, self._read).arguments
        ]
        self._pieces: list[
            tuple[int, int, int]
        ] = []  # the low and high address, and the copy's offset
        self.nbytes = 0
        for members in overlapping(spans):
            low, high = min(spans[i][0] for i in members), max(spans[i][1] for i in members)
            self._pieces.append((low, high, self.nbytes + low % VECTOR))
            self.nbytes = round_up(self._pieces[-1][2] + high - low, VECTOR)
        self._memory = pinned_bytes(stream.context, max(self.nbytes, 1))

    def take(self, stream: StreamState) -> None:
        """With a kernel, since the driver's copy would block on an argument in pinned memory."""
        for low, high, offset in self._pieces:
            bits = VECTOR | low | high
            given = self._memory.ptr + offset, low, high - low, bits & -bits
            walks.along_run(stream.context, "strided_copy", *given).issue(stream)
        stream.full_at -= len(self._pieces)
        blockers.count(stream, len(self._pieces))

    def _read(self, address: int, out: HostArray) -> None:
        low, _, offset = next(piece for piece in self._pieces if address < piece[1])
        ctypes.memmove(out.ctypes.data, self._memory.ptr + offset + address - low, len(out))

    def examine(self) -> KernelError | None:
        return checking.first_error(InspectedLaunch(self._program, self._command, self._read))
