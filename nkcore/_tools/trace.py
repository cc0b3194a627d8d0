"""`nk.trace`."""

import contextlib
import json
import os
from pathlib import Path
from typing import NoReturn, Self

from nkcore import _runtime
from nkcore._observers import observing
from nkcore._tools.recorder import Recorder
from nkcore._tools.timeline import Timeline, chrome_events


class Trace:
    """The work, waits and allocations of a `with nk.trace()` block. It keeps no array alive."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._block = contextlib.ExitStack()

    def __enter__(self) -> Self:
        _runtime.check_not_forked()
        with _runtime.lock:
            if self._recorder is not None:
                raise ValueError("a trace records one block; call nk.trace() again for another")
            recorder = self._recorder = Recorder()
            _runtime.collectors.append(recorder.sample_memory)  # For frees in an idle program.
            self._block.enter_context(observing(recorder))
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        recorder = self._started()
        self._block.close()
        with _runtime.lock:
            _runtime.collectors.remove(recorder.sample_memory)
        try:
            if kind is None:
                recorder.wait()
                _runtime.collect()
                recorder.sample_memory()
        finally:
            recorder.is_recording = False

    def _started(self) -> Recorder:
        _runtime.check_not_forked()
        if self._recorder is None:
            raise ValueError("this trace has recorded nothing yet; use `with nk.trace() as t:`")
        return self._recorder

    def _timeline(self) -> Timeline:
        return self._started().timeline()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON that Perfetto opens. This waits for the traced work that nothing holds."""
        file = Path(path)
        self._started().wait()
        timeline = self._timeline()
        document = {
            "traceEvents": list(chrome_events(timeline)),
            "otherData": {"left_out": timeline.left_out},
        }
        file.write_text(json.dumps(document))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a trace cannot be pickled or copied; use .save(path)")

    def __repr__(self) -> str:
        if self._recorder is None:
            return "<nkcore trace, not started>"
        timeline = self._timeline()
        spans = sum(len(row.spans) for row in timeline.rows)
        return (
            f"<nkcore trace: operations {spans:,}, streams {len(timeline.rows)}, "
            f"waits {len(timeline.waits):,}, allocations {len(timeline.allocations):,}>"
        )

    def _repr_html_(self) -> str | None:
        from nkcore._notebook import timelines

        return None if self._recorder is None else timelines.draw(self._timeline())


def trace() -> Trace:
    """`with nk.trace() as t:` records nkcore's work, waits and allocations, from every thread.

    `t` draws itself in a notebook, and `t.save(path)` writes it for Perfetto. A block that ends
    normally waits for its work, unless a latch or another process holds that up. Strict ordering
    does not count that wait as order.
    """
    return Trace()
