"""`nk.trace`."""

import contextlib
import json
import os
from pathlib import Path
from typing import NoReturn, Self

from nkcore._base import Displayed
from nkcore._memory import journal
from nkcore._runtime import hooks, process
from nkcore._runtime.observers import observing
from nkcore._tools.recorder import Recorder
from nkcore._tools.timeline import Recording, chrome_events


class Trace(Displayed):
    """The work, waits and allocations of a `with nk.trace()` block. It keeps no array alive."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._block = contextlib.ExitStack()

    def __enter__(self) -> Self:
        process.check_not_forked()
        with process.lock:
            if self._recorder is not None:
                raise ValueError("a trace records one block; call nk.trace() again for another")
            recorder = self._recorder = Recorder()
            hooks.MEASURE.add(recorder.sample_memory)  # For frees in an idle program.
            journal.listeners.append(recorder.allocated)
            self._block.enter_context(observing(recorder))
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        recorder = self._started()
        self._block.close()
        with process.lock:
            hooks.MEASURE.remove(recorder.sample_memory)
            journal.listeners.remove(recorder.allocated)
        try:
            if kind is None:
                recorder.wait()
                process.collect()
                recorder.sample_memory()
        finally:
            recorder.is_recording = False

    def _started(self) -> Recorder:
        process.check_not_forked()
        if self._recorder is None:
            raise ValueError("this trace has recorded nothing yet; use `with nk.trace() as t:`")
        return self._recorder

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that Perfetto opens. This waits for the traced work that nothing holds."""
        file = Path(path)
        self._started().wait()
        timeline = self._started().timeline()
        document = {
            "traceEvents": list(chrome_events(timeline)),
            "otherData": {"left_out": timeline.left_out},
        }
        file.write_text(json.dumps(document))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a trace cannot be pickled or copied; use .save(path)")

    def __repr__(self) -> str:
        if (timeline := recording_of(self)) is None:
            return "<nkcore trace, not started>"
        spans = sum(len(row.spans) for row in timeline.rows)
        return (
            f"<nkcore trace: operations {spans:,}, streams {len(timeline.rows)}, "
            f"waits {len(timeline.waits):,}, allocations {len(timeline.allocations):,}>"
        )


def recording_of(trace: Trace) -> Recording | None:
    return None if trace._recorder is None else trace._started().timeline()


def trace() -> Trace:
    """`with nk.trace() as t:` records nkcore's work, waits and allocations, from every thread.

    `t` draws itself in a notebook, and `t.save(path)` writes it for Perfetto. A block that ends
    normally waits for its work, unless a latch or another process holds that up. Strict ordering
    does not count that wait as order.
    """
    return Trace()
