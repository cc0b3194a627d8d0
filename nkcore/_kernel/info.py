"""What a compiled kernel uses, and how much of a multiprocessor that lets it fill."""

from dataclasses import dataclass
from typing import ClassVar

from nkcore._backends import HOPPER, Function, Multiprocessor
from nkcore._base import as_int, round_up

_WARP = 32
# Registers go to warps in units of 256, from one of four files. Shared memory has units too.
_REGISTER_UNIT, _FILES, _SHARED_UNIT = 256, 4, 128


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
        sm, warps = self._multiprocessor, -(-threads // _WARP)
        shared = round_up(self.shared_bytes + sharedmem + sm.reserved_bytes, _SHARED_UNIT)
        registers = round_up(max(self.registers, 1) * _WARP, _REGISTER_UNIT)
        blocks = min(
            sm.blocks,
            sm.threads // _WARP // warps,
            sm.registers // _FILES // registers * _FILES // warps,
            sm.shared_bytes // max(shared, 1),
        )
        return blocks * warps * _WARP / sm.threads if threads <= self.max_threads else 0.0


def describe(
    used: Function, max_threads: int, writes: tuple[str, ...], multiprocessor: Multiprocessor
) -> KernelInfo:
    info = KernelInfo(used.registers, used.shared_bytes, used.local_bytes, max_threads, writes)
    vars(info)["_multiprocessor"] = multiprocessor
    return info
