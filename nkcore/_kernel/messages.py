"""Gives each launch of a kernel that can fail or print its report, and reads it afterwards."""

import contextvars
import ctypes
import functools
import linecache
import struct
import warnings
from collections import defaultdict
from typing import Any

from nkcore._backends import Binary
from nkcore._base import KernelError, MiB
from nkcore._compiler import sites
from nkcore._inspection.subject import Program
from nkcore._kernel.races import Snapshot
from nkcore._ops.device_copy import pinned_bytes
from nkcore._runtime import faults, loading
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState

_ADDRESS = struct.Struct("@Q")
_SPARE_BYTES = MiB


class _ReportMemory:
    __slots__ = ("address", "memory", "words")

    def __init__(self, context: Context, words: int) -> None:
        self.memory = pinned_bytes(context, 8 * words)
        self.address = _ADDRESS.pack(self.memory.ptr)
        self.words = (ctypes.c_int64 * words).from_address(self.memory.ptr)


_spares: dict[tuple[Context, int], list[_ReportMemory]] = defaultdict(list)


class Reporter:
    def __init__(
        self, context: Context, name: str, binary: Binary, program: Program | None
    ) -> None:
        """With a `program`, every launch is checked for races as well."""
        self._context, self._name, self._program = context, name, program
        if program is not None:
            loading.builtin(context, "strided_copy")
        self._sites = binary.sites
        self.prints = any(site.kind == sites.PRINT for site in self._sites)
        self._words = sites.OUTPUT + self.prints * sites.OUTPUT_WORDS
        self._spares = _spares[context, self._words]
        self._warned: dict[Any, Any] = {}  # Python shows a warning once for each registry.

    def submit(self, stream: StreamState, command: bytes) -> int:
        """The caller holds the lock, and has advanced the stream to this launch's position."""
        if stream.is_capturing():
            raise ValueError(
                f"kernel {self._name} is checked or prints, and could not report from inside "
                "another library's graph; capture an unchecked kernel without print"
            )
        report, snapshot = self._find_memory(stream, command)
        words = report.words
        words[sites.FAILED] = words[sites.WARNED] = words[sites.PRINTED] = words[sites.STOP] = 0
        launch = _ReportingLaunch(stream, self, report, snapshot)
        try:
            if snapshot is not None:
                snapshot.take(stream)
            if self._sites:
                command = command.ljust(sites.report_offset(len(command)), b"\0") + report.address
            return stream.backend.submit(command)
        finally:  # Even after Ctrl-C, the kernel may be using the report.
            faults.watch(launch)

    def _find_memory(
        self, stream: StreamState, command: bytes
    ) -> tuple[_ReportMemory, Snapshot | None]:
        if self._spares and self._program is None:
            return self._spares.pop(), None
        stream.position -= 1  # Or a poll that found it idle would count this launch as done.
        try:
            faults.read_finished()
            snapshot = Snapshot(self._program, stream, command) if self._program else None
            spare = self._spares.pop() if self._spares else None
            return spare or _ReportMemory(self._context, self._words), snapshot
        finally:
            stream.position += 1

    def take_back(self, report: _ReportMemory) -> None:
        if 8 * self._words * len(self._spares) < _SPARE_BYTES:
            self._spares.append(report)

    def error(self, words: Any) -> KernelError:
        site = self._sites[words[sites.FAILED] - 1]
        block, thread = sites.who_failed(words)
        reason = sites.reason(self._sites, words)
        source = linecache.getline(site.filename, site.line).strip()
        return KernelError(
            f"{site.filename}:{site.line}: kernel {self._name} failed in block {block}, "
            f"thread {thread}: {reason}" + (source and f"\n    {source}"),
            kernel=self._name,
            filename=site.filename,
            line=site.line,
            block=block,
            thread=thread,
        )

    def warn(self, number: int) -> None:
        site = self._sites[number]
        where = site.filename, site.line
        try:
            warnings.warn_explicit(site.text, RuntimeWarning, *where, registry=self._warned)
        except RuntimeWarning as error:  # Raised, it could displace a KernelError, or reach no one.
            warnings.showwarning(error, RuntimeWarning, *where)

    def print(self, words: list[int], wanted: int) -> None:
        lines, at = [], 0
        while at < len(words) and words[at] != sites.CUT_OFF:
            site = self._sites[words[at]]
            start, at = at + 1, at + 1 + len(site.codes)
            lines.append(site.filled_in(words[start:at]))
        if at < wanted:
            lines.append(f"[kernel {self._name} printed more than these {len(lines):,} lines]")
        print("\n".join(lines), flush=True)


class _ReportingLaunch(faults.Watched):
    __slots__ = ("_report", "_reporter", "_variables")

    def __init__(
        self, stream: StreamState, reporter: Reporter, report: _ReportMemory, rest: Snapshot | None
    ) -> None:
        super().__init__(stream, rest)
        self._reporter, self._report = reporter, [report]
        self._variables = contextvars.copy_context()  # Jupyter knows the cell by these.

    def ask_to_stop(self, is_wanted: bool) -> bool:
        words = self._report[0].words
        words[sites.STOP] = is_wanted
        return bool(words[sites.FAILED])

    def read(self) -> None:
        reporter, report = self._reporter, self._report.pop()
        if wanted := report.words[sites.PRINTED]:
            printed = report.words[sites.OUTPUT : sites.OUTPUT + wanted]
            chore = functools.partial(self._variables.run, reporter.print, printed, wanted)
            faults.output.append(chore)
        if mark := report.words[sites.WARNED]:
            faults.output.append(functools.partial(self._variables.run, reporter.warn, mark - 1))
        if report.words[sites.FAILED]:
            self.error = reporter.error(report.words)
        reporter.take_back(report)
