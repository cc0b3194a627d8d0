"""The copies that trials run on. They overlap and are aligned as the caller's arrays are."""

from collections.abc import Collection, Sequence

import numpy as np

from nkcore._base import dense_layout, overlapping
from nkcore._device import Pool, Stream, state_of
from nkcore._memory.view import View
from nkcore._ops.device_copy import copy_views, dense, temporary
from nkcore._ordering.submit import enqueue
from nkcore._runtime.work import Work

_ALIGNMENT = 256

Outputs = dict[str, View]  # by a name such as `out` or `pair[0]`


class Workspace:
    def __init__(
        self, stream: Stream, pool: Pool, arrays: dict[str, View], written: Collection[int]
    ) -> None:
        self.stream, self._state, self._pool = stream, state_of(stream), pool
        self.views = list(arrays.values())
        self._regions: list[tuple[View, View]] = []  # each with what it held at the start
        at_start = list(self.views)
        for members in overlapping([view.span() for view in self.views]):
            if any(i in written for i in members):
                originals = [self.views[i] for i in members]
                pair = self._region_for(originals), self._region_for(originals)
                self._regions.append(pair)
                low = min(view.span()[0] for view in originals)
                for i, view in zip(members, originals, strict=True):
                    self.views[i], at_start[i] = (r.part(view.ptr - low, view.layout) for r in pair)
                    copy_views(at_start[i].spanned_bytes(), view.spanned_bytes(), self._state)
        self._reads = [view for i, view in enumerate(self.views) if i not in written]
        self.outputs = {name: self.views[i] for i, name in enumerate(arrays) if i in written}
        self.at_start = {name: at_start[i] for i, name in enumerate(arrays) if i in written}

    def _region_for(self, views: Sequence[View]) -> View:
        lows, highs = zip(*(view.span() for view in views), strict=True)
        nbytes = max(highs) - min(lows)
        block = temporary(self._state, dense_layout(nbytes + _ALIGNMENT, np.uint8), self._pool)
        return block.part((min(lows) - block.ptr) % _ALIGNMENT, dense_layout(nbytes, np.uint8))

    def restore(self) -> None:
        for region, at_start in self._regions:
            copy_views(region, at_start, self._state)

    def queue(self, work: Work) -> None:
        enqueue(self._state, self._reads, list(self.outputs.values()), work)

    def run(self, work: Work) -> None:
        self.restore()
        self.queue(work)
        self.stream.synchronize()

    def copy_outputs(self) -> Outputs:
        copies = {n: temporary(self._state, dense(v), self._pool) for n, v in self.outputs.items()}
        for name, view in self.outputs.items():
            copy_views(copies[name], view, self._state)
        return copies
