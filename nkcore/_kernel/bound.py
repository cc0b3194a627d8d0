"""What `Launch.bind` gives: a launch whose command is packed already."""

import functools
from typing import Self

from nkcore._device import Stream, state_of
from nkcore._kernel.watch import Watch
from nkcore._memory.view import View
from nkcore._ordering import rule
from nkcore._ordering.submit import enqueue
from nkcore._runtime.work import KernelLaunch


class BoundLaunch:
    """Each call queues the kernel with the arguments that were bound."""

    # Programs may treat it as a function. calling.ll reads the slots.
    __slots__ = ("__dict__", "__weakref__", "_given", "_stream", "_views", "_watch", "_work")

    def __init__(
        self,
        stream: Stream,
        reads: list[View],
        writes: list[View],
        work: KernelLaunch,
        command: bytes,
        watch: Watch,
    ) -> None:
        state, reporting = state_of(stream), work.submit_with_report
        issue = functools.partial(reporting, state) if reporting else state.backend.submit
        self._views = views = *reads, *writes
        accesses = tuple((v.allocation(), v.span(), v in writes) for v in views if v.layout.size)
        self._given = state, accesses, issue, command  # to `rule.queue`
        self._stream, self._watch, self._work = stream, watch, (reads, writes, work)
        self.__name__ = self.__qualname__ = "launch"

    def __call__(self) -> None:
        if check := self._watch.check:
            check()
        for view in self._views:
            if view.ref is None:
                view.open_ref()  # It raises.
        if self._stream._state is None or not rule.queue(*self._given):
            enqueue(state_of(self._stream), *self._work)

    def __deepcopy__(self, memo: object) -> Self:
        return self
