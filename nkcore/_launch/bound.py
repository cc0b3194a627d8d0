"""A launch whose arguments are all nkcore's own, so that its command is packed only once."""

from collections.abc import Callable

from nkcore import _order, _runtime
from nkcore._holds import holds
from nkcore._modes import detours, setting
from nkcore._stream import Stream
from nkcore._view import View


def bind(
    stream: Stream,
    reads: list[View],
    writes: list[View],
    work: tuple[bytes, Callable[[bytes], int]],
) -> Callable[[], None]:
    lane, lock, (command, submit) = stream._open_lane(), _runtime.lock, work

    def launch() -> None:
        # `enqueue` begins with the same test, but calling it would cost as much again.
        with lock:
            if not (holds or detours or setting()) and stream._lane is lane:
                position = lane.position + 1
                for view in reads:
                    if view._use.may_read is not lane:
                        break
                else:
                    for view in writes:
                        if view._use.may_write is not lane:
                            break
                    else:
                        lane.position = position
                        for view in reads:
                            view._use.read = position
                        for view in writes:
                            view._use.wrote = position
                        if status := submit(command):
                            lane.backend.launch_failed(status)
                        return
        _order.enqueue(stream._open_lane(), reads, writes, work)

    return launch
