"""One run of the inspector: its tables, its thread, and how it is stopped."""

import ctypes
import itertools
import math
import mmap
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nkcore._backends import GEOMETRY, HEAD, host_memory
from nkcore._base import Deadline, HostArray, KiB, MiB, OutOfMemoryError, format_bytes, round_up
from nkcore._compiler import inspected, sites
from nkcore._compiler.inspected import BUCKETS, CHUNK_BITS, SITE_AT, Notice
from nkcore._inspection.copies import CopyPlan
from nkcore._inspection.subject import InspectedLaunch

UNLIMITED = 1 << 62
_MAP_NORESERVE = 0x4000
_MOST_SPARE = 16 << 30  # Entries and nodes are numbered in 32 bits.
_SLACK = 4 * MiB  # more than one call of the inspector can add to a table
_MOST_FINDINGS = 1 << 20
_MOST_DECLARED = 64 * KiB
_PIECE = 64 * MiB  # copied between two looks for Ctrl-C
_PATIENCE = 5.0  # seconds, for stopped threads to reach the top of a loop

_Inspector = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
_Fetch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


def _cell_bytes(nbytes: int, shift: int) -> int:
    return 8 * (nbytes >> shift) if shift else 8 + inspected.BYTE_CELL.itemsize * nbytes


class Run:
    """Tables are untouched memory, so each costs only what is used of it."""

    def __init__(self, subject: InspectedLaunch, shifts: list[int] | None = None) -> None:
        """`shifts` give the size of the cells of shared memory, and then of each written region."""
        self.subject, self.copies, program = subject, CopyPlan(subject), subject.program
        self.sites, self._is_check = program.sites, program.mode == inspected.CHECK
        self._shifts = shifts or [2, *(region.shift for region in self.copies.written)]
        self._is_cooperative = program.function.most_blocks is not None
        self._shared_bytes = program.function.shared_bytes + subject.dynamic_bytes
        self._error: BaseException | None = None
        self._allocate()
        self._report = self.table("head", np.int64)[inspected.STATE.itemsize // 8 :]
        self.state = self.table("head", inspected.STATE, 1)[0]
        self._describe_launch()

    def _allocate(self) -> None:
        subject, copies, traits = self.subject, self.copies, self.subject.program.traits
        slots = subject.blocks if self._is_cooperative else 1
        block_bytes = subject.threads * traits.local_bytes + self._shared_bytes
        needed = {"thread_states": slots * subject.threads * inspected.THREAD.itemsize}
        if self._is_check:
            cells = zip(copies.written, self._shifts[1:], strict=True)
            needed |= {
                f"cells {r.start}": _cell_bytes(r.end - r.start, shift) for r, shift in cells
            }
            needed |= {
                "memory": copies.nbytes,
                "all_initialized": slots * block_bytes,
                "all_shared_cells": 8 * slots * ((self._shared_bytes >> self._shifts[0]) + 1),
            }
        fixed, free = sum(needed.values()) + slots * block_bytes, host_memory.free_memory()
        if fixed > free:
            raise OutOfMemoryError(
                f"to {subject.program.mode} kernel {subject.name} on these arguments takes "
                f"{format_bytes(fixed)} of the host's memory, and {format_bytes(max(free, 0))} is "
                "free; use smaller arrays"
            )
        self._spare = min((free - fixed) * 3 // 4, _MOST_SPARE) * self._is_check
        sizes = needed | {
            "head": inspected.STATE.itemsize + 8 * (sites.OUTPUT + sites.OUTPUT_WORDS),
            "memory": copies.nbytes,
            "regions": (len(copies.written) + 1) * inspected.REGION.itemsize,
            "present": (copies.nbytes >> CHUNK_BITS) + 1,
            "residents": slots * inspected.RESIDENT.itemsize,
            "settled": 8 * self._shared_bytes,
            **dict.fromkeys(("turns", "nodes", "chains", "entries"), self._spare + _SLACK),
            "chain_buckets": 4 * BUCKETS,
            "fact_buckets": BUCKETS * inspected.FACT_BUCKET.itemsize,
            "failures": 8 * inspected.FAILURE_WORDS * len(self.sites),
            "findings": _MOST_FINDINGS * inspected.FINDING.itemsize,
            "declared": _MOST_DECLARED * inspected.DECLARED.itemsize,
            "tallies": traits.instructions * inspected.TALLY.itemsize,
            "log": inspected.LOG_LENGTH * inspected.EVENT.itemsize,
        }
        starts = [0, *itertools.accumulate(round_up(n + 1, mmap.PAGESIZE) for n in sizes.values())]
        try:
            mapping = mmap.mmap(-1, starts[-1], mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            raise OutOfMemoryError(f"the inspector's tables cannot be mapped: {error}") from None
        whole = np.frombuffer(mapping, np.uint8)
        self._tables = {n: whole[at : at + sizes[n]] for n, at in zip(sizes, starts, strict=False)}
        self._addresses = {n: whole.ctypes.data + at for n, at in zip(sizes, starts, strict=False)}

    def table(self, name: str, dtype: Any, count: int = -1) -> HostArray:
        return np.frombuffer(self._tables[name], dtype, count)

    def _describe_launch(self) -> None:
        subject, copies, traits = self.subject, self.copies, self.subject.program.traits
        written_bytes = copies.written[-1].end if copies.written else 0
        values = self._addresses | {
            "report": self._report.ctypes.data,
            "is_check": self._is_check,
            "block_count": subject.blocks,
            "threads": subject.threads,
            "local_bytes": traits.local_bytes,
            "shared_bytes": self._shared_bytes,
            "shared_shift": self._shifts[0],
            "is_cooperative": self._is_cooperative,
            "has_fences": traits.has_fences,
            "has_syncwarp": traits.has_syncwarp,
            "written_bytes": written_bytes,
            "constant": self._addresses["memory"] + written_bytes,
            "constant_bytes": copies.nbytes - written_bytes,
            "block": -1,
            "grid_time": 1,  # An empty cell is then older than any that matters.
            "spare_bytes": self._spare,
            "step": 1,
            "most_events": UNLIMITED,
            "most_pauses": UNLIMITED,
            "instructions": traits.instructions,
        }
        for name in values.keys() & inspected.STATE.fields.keys():  # type: ignore[union-attr]
            self.state[name] = values[name]
        for number, region in enumerate(copies.written if self._is_check else ()):
            shift, cells = self._shifts[1 + number], self._addresses[f"cells {region.start}"]
            self.table("regions", inspected.REGION)[number] = region.start, region.end, shift, cells
            if not shift:
                bits = SITE_AT + (len(self.sites) - 1).bit_length()
                self.table(f"cells {region.start}", np.int64, 1)[0] = bits

    @property
    def shifts(self) -> list[int]:
        """As the run found that they must be."""
        regions = self.table("regions", inspected.REGION, len(self.copies.written))
        return [int(self.state["shared_shift"]), *regions["shift"].tolist()]

    def copy_arguments(self, deadline: Deadline) -> None:
        pieces = iter(range(0, self.copies.nbytes, _PIECE))

        def copy_one(_: float) -> bool:
            if (start := next(pieces, None)) is not None:
                self.copies.fill(self._tables["memory"], start, start + _PIECE)
            return start is None

        deadline.block(copy_one)

    def _fetch(self, chunk: int) -> None:
        try:
            self.copies.fill(self._tables["memory"], chunk << CHUNK_BITS, chunk + 1 << CHUNK_BITS)
        except BaseException as error:  # It cannot pass through native code.
            self._error = error
            self.stop()

    def _call_inspector(self) -> None:
        subject, weak = self.subject, weakref.proxy(self)  # A callback lies in a cycle.
        fetch = _Fetch(lambda chunk, *_: weak._fetch(chunk))
        self.state["fetch"] = ctypes.cast(fetch, ctypes.c_void_p).value
        command = self.copies.command_for(self._addresses["memory"])
        cores_at = HEAD.size - GEOMETRY.size + struct.calcsize("7I")
        struct.pack_into("I", command, cores_at, 1)
        padded = command.ljust(sites.report_offset(len(command)), b"\0")
        words = np.frombuffer(padded + struct.pack("Q", self._report.ctypes.data), np.int64).copy()
        given = self._report.ctypes.data, Notice.RUN, subject.program.function.handle
        _Inspector(subject.program.inspector)(*given, words.ctypes.data, 0, 0)

    def go(self, deadline: Deadline, meanwhile: Callable[[], None] = lambda: None) -> None:
        """On a thread of its own, so that a timeout or Ctrl-C can stop it."""
        if not threading.main_thread().is_alive():  # At exit, no thread can be started.
            self._call_inspector()
            return
        thread = threading.Thread(target=self._call_inspector, name="inspector", daemon=True)
        thread.start()

        def has_ended(seconds: float) -> bool:
            thread.join(seconds)
            meanwhile()
            return not thread.is_alive()

        try:
            deadline.block(has_ended)
        except BaseException:
            self.stop()
            thread.join(_PATIENCE)
            raise
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self._report[sites.STOP] = 1

    @property
    def was_stopped(self) -> bool:
        return bool(self._report[sites.STOP])

    def spread_over_grid(self) -> None:
        """Blocks then run in an order in which any number of them is a fair sample."""
        blocks = self.subject.blocks
        steps = itertools.count(round(blocks * (math.sqrt(5) - 1) / 2))
        self.state["step"] = next(step for step in steps if math.gcd(step, blocks) == 1)
