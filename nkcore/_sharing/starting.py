"""A `multiprocessing` child whose arguments are being pickled."""

import weakref
from typing import Any


class Starting:
    def __init__(self, popen: Any) -> None:
        # A start that fails tells nobody; all that shows is that its `Popen` goes without a pid.
        self._popen, self._state = weakref.ref(popen), vars(popen)

    @property
    def pid(self) -> int | None:
        pid: int | None = self._state.get("pid")
        return pid

    @property
    def has_failed(self) -> bool:
        return self._popen() is None and self.pid is None
