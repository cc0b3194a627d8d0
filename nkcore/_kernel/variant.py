"""A kernel compiled and loaded for one device and one set of argument types."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nkcore._backends import HEAD, Function
from nkcore._compiler.signature import Signature
from nkcore._kernel.specializations import Specializations
from nkcore._kernel.watch import Watch
from nkcore._memory.view import View
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import KernelLaunch


@dataclass
class Variant:
    context: Context
    signature: Signature
    command: struct.Struct
    function: Function  # for any arguments of these types
    specializations: Specializations | None
    max_threads: int
    written: frozenset[int]
    submit_with_report: Callable[[StreamState, bytes], int] | None
    watch: Watch
    launchers_tried: set[object] = field(default_factory=set)

    def function_for(
        self, views: Sequence[View], integers: Sequence[int], geometry: bytes, threads: int
    ) -> Function:
        if self.specializations is None:
            return self.function
        return self.specializations.function_for(views, integers, geometry, threads)

    def work(self, function: Function, geometry: bytes, command: bytes) -> KernelLaunch:
        return KernelLaunch(function, geometry, command[HEAD.size :], self.submit_with_report)
