"""A kernel compiled and loaded for one device and one set of argument types."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from nkcore._backends import HEAD, Function
from nkcore._compiler.signature import Signature
from nkcore._kernel.watch import Watch
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import KernelLaunch


@dataclass
class Variant:
    context: Context
    signature: Signature
    command: struct.Struct
    function: Function
    max_threads: int
    written: frozenset[int]
    submit_with_report: Callable[[StreamState, bytes], int] | None
    watch: Watch
    launchers_tried: set[object] = field(default_factory=set)

    def work(self, geometry: bytes, command: bytes) -> KernelLaunch:
        return KernelLaunch(self.function, geometry, command[HEAD.size :], self.submit_with_report)
