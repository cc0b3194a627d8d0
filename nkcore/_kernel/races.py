"""`NKCORE_CHECKED=races`: each launch first copies its arrays aside, in stream order.

So it can be queued behind a latch or replayed in a graph. The next wait checks it on those copies.
"""

import ctypes

from nkcore._base import HostArray, KernelError
from nkcore._inspection import checking
from nkcore._inspection.copies import CopyPlan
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
        plan = CopyPlan(InspectedLaunch(program, command, self._read))
        self._regions, self.nbytes = plan.regions, plan.nbytes
        self._memory = pinned_bytes(stream.context, max(self.nbytes, 1))

    def take(self, stream: StreamState) -> None:
        """With a kernel, since the driver's copy would block on an argument in pinned memory."""
        for region in self._regions:
            low, high = region.low, region.high
            bits = VECTOR | low | high
            given = self._memory.ptr + region.offset_of(low), low, high - low, bits & -bits
            walks.along_run(stream.context, "strided_copy", *given).issue(stream)
        stream.full_at -= len(self._regions)
        blockers.count(stream, len(self._regions))

    def _read(self, address: int, out: HostArray) -> None:
        region = next(one for one in self._regions if one.low <= address < one.high)
        ctypes.memmove(out.ctypes.data, self._memory.ptr + region.offset_of(address), len(out))

    def examine(self) -> KernelError | None:
        return checking.first_error(InspectedLaunch(self._program, self._command, self._read))
