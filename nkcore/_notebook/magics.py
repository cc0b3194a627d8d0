"""The IPython extension."""

import ast
import asyncio
import contextlib
import sys
import threading
import weakref
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display

from nkcore._base import SLICE
from nkcore._memory import callers
from nkcore._memory.report import MemoryReport, memory_report
from nkcore._notebook import statements
from nkcore._ops.latch import LatchBlocker
from nkcore._runtime import blockers
from nkcore._tools.timing import Timing
from nkcore._tools.trace import trace

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def install(shell: Any) -> None:
    def nk_memory(line: str) -> MemoryReport:
        """Show who holds nkcore's memory: a variable, an `Out[n]` or a traceback."""
        if line.strip():
            raise UsageError("%nk_memory takes no arguments")
        return memory_report()

    def nk_timeit(line: str, cell: str | None = None, local_ns: Any = None) -> Timing:
        """Time a statement, or the cell, on the device and on the host. See `nk.timeit`.

        %nk_timeit [--stream=EXPRESSION] [--nbytes=EXPRESSION] [--flush-cache] statement
        """
        options, rest = statements.split_options(line)
        if rest.startswith("--") or bool(rest) == bool(cell and cell.strip()):
            raise UsageError(statements.USAGE)
        variables = {**shell.user_ns, **(local_ns or {})}
        try:
            return statements.time_statement(shell.transform_cell(rest or cell), options, variables)
        finally:
            variables.clear()

    def nk_trace(line: str, cell: str) -> Any:
        """Run the cell and draw its timeline. `%%nk_trace name` also keeps the trace as `name`."""
        name = line.strip()
        if name and not name.isidentifier():
            raise UsageError("usage: %%nk_trace [variable]")
        body, last = _compile(shell, cell)
        recorded = trace()
        if name:
            shell.user_ns[name] = recorded
        try:
            with recorded:
                exec(body, shell.user_global_ns, shell.user_ns)
                return eval(last, shell.user_global_ns, shell.user_ns)
        finally:
            display(recorded)

    shell.register_magic_function(nk_memory, "line")
    shell.register_magic_function(no_var_expand(needs_local_scope(nk_timeit)), "line_cell")
    shell.register_magic_function(no_var_expand(nk_trace), "cell")
    if shell not in _guarded:
        _guarded.add(shell)
        guard = _LatchGuard()
        shell.events.register("pre_run_cell", guard.begin)
        shell.events.register("post_run_cell", guard.end)


def _compile(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements, and its last expression, under the name and lines of the cell."""
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * (1 + blank_lines) + shell.transform_cell(cell)
    number = len(shell.history_manager.input_hist_raw) - 1
    filename = shell.compile.cache(source, number, raw_code=source)
    callers.cell_numbers[filename] = number
    tree = ast.parse(source, filename)
    last: Any = "None"
    final = tree.body[-1] if tree.body else None
    if isinstance(final, ast.Expr) and not _is_silenced(final, source):
        tree.body.pop()
        last = ast.Expression(final.value)
    return compile(tree, filename, "exec"), compile(last, filename, "eval")


def _is_silenced(statement: Any, source: str) -> bool:
    """By a semicolon after it. IPython 7 does not do this for a magic."""
    line = source.encode().splitlines()[statement.end_lineno - 1]
    return bool(line[statement.end_col_offset :].lstrip().startswith(b";"))


class _LatchGuard:
    """An interrupted cell never reaches its `release()`, and would hold up all later cells."""

    def __init__(self) -> None:
        self._earlier: list[list[blockers.Blocker]] = []  # A magic may run one cell inside another.
        # The cell that loads the extension, if it is a cell that does, has already begun.
        self._at_load = list(blockers.listed)
        self._heartbeat = _Heartbeat()
        self._heartbeat.start()

    def begin(self, info: Any) -> None:
        self._earlier.append(list(blockers.listed))
        self._heartbeat.start()

    def end(self, result: Any) -> None:
        earlier = self._earlier.pop() if self._earlier else self._at_load
        if not self._earlier:
            self._at_load = []
            self._heartbeat.stop()
        # IPython counts an interrupt between two statements as an error before the cell ran.
        if result and not _is_interruption(result.error_before_exec or result.error_in_exec):
            return
        latches = [
            blocker
            for blocker in list(blockers.listed)
            if isinstance(blocker, LatchBlocker) and blocker.thread == threading.get_ident()
            if blocker.is_active() and blocker not in earlier
        ]
        for latch in latches:
            latch.release()
        if latches:
            what = "the latch" if len(latches) == 1 else f"the {len(latches)} latches"
            print(f"nkcore released {what} that this cell held.", file=sys.stderr)


def _is_interruption(error: BaseException | None) -> bool:
    # Interrupting an `await` cancels it. So does `asyncio.timeout`, so an earlier one is no proof.
    if isinstance(error, asyncio.CancelledError):
        return True
    seen = set()  # Cleaning up after an interrupt may have raised something else.
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


class _Heartbeat:
    """ipykernel acts on an interrupt during an `await` only when its loop next wakes.

    Behind a latch nothing else would wake it, so this does while a cell runs.
    """

    _timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.stop()
        with contextlib.suppress(RuntimeError):  # A terminal has no loop.
            self._timer = asyncio.get_running_loop().call_later(SLICE, self.start)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
