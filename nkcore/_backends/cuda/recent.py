"""The last launches on a GPU, which launch.ll notes so that a fault can name them."""

import ctypes
import itertools
from collections.abc import Mapping

from nkcore._base import native

GRAPH = 0  # in place of a function's handle
_KEPT = 64  # as in launch.ll
_RUNS_SHOWN = 8


class RecentLaunches:
    def __init__(self) -> None:
        self._ring = (ctypes.c_uint64 * (1 + _KEPT))()  # how many there were, then the last few
        native.leak(self._ring)
        self.address = ctypes.addressof(self._ring)

    def note(self, handle: int) -> None:
        self._ring[1 + self._ring[0] % _KEPT] = handle
        self._ring[0] += 1

    def explain_fault(self, names: Mapping[int, str]) -> str:
        count = self._ring[0]
        handles = [self._ring[1 + n % _KEPT] for n in range(max(0, count - _KEPT), count)]
        runs = [
            name + (f" ({times} times)" if (times := len(list(run))) > 1 else "")
            for name, run in itertools.groupby(names.get(handle, "a graph") for handle in handles)
        ]
        return (
            "An earlier kernel faulted, perhaps another library's. nkcore's last launches, oldest "
            f"first: {', '.join(runs[-_RUNS_SHOWN:]) or 'none'}. This process must restart to use "
            "the GPU. Under nk.spawn the fault would have been contained, and NKCORE_CHECKED=1 "
            "finds a bad index before it faults."
        )
