"""What a compiled kernel uses, and how much of a multiprocessor that lets it fill."""

from dataclasses import dataclass
from typing import ClassVar

from nkcore._backends import HOPPER, Function, Multiprocessor
from nkcore._base import as_int


@dataclass(frozen=True)
class KernelInfo:
    """What a compiled kernel uses. The CPU device reports no registers or local memory."""

    registers: int
    shared_bytes: int
    local_bytes: int
    max_threads: int
    writes: tuple[str, ...]
    _multiprocessor: ClassVar[Multiprocessor] = HOPPER  # unless an instance has its own

    def occupancy(self, threads: int, sharedmem: int = 0) -> float:
        """The share of a multiprocessor's warps that can be resident, from 0 to 1.

        The CPU device answers as an H100 would for a kernel that needs no registers.
        """
        threads, sharedmem = as_int(threads, "threads"), as_int(sharedmem, "sharedmem")
        if threads < 1 or sharedmem < 0:
            raise ValueError(f"a block cannot have {threads} threads and {sharedmem} shared bytes")
        used = threads, self.registers, self.shared_bytes + sharedmem
        return self._multiprocessor.occupancy(*used) if threads <= self.max_threads else 0.0


def describe(
    used: Function, max_threads: int, writes: tuple[str, ...], multiprocessor: Multiprocessor
) -> KernelInfo:
    info = KernelInfo(used.registers, used.shared_bytes, used.local_bytes, max_threads, writes)
    vars(info)["_multiprocessor"] = multiprocessor
    return info
