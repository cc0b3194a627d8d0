"""What tests of the public API cannot do through it: inject a fault, or look without ordering.

Only this module takes public objects apart, so a change of their insides is mended here.
"""

from nkcore._base.deadline import Deadline
from nkcore._device.core import context_of
from nkcore._device.pool import heap_of
from nkcore._device.stream import state_of
from nkcore._memory.view import view_of
from nkcore._runtime import blockers, modes, process

__all__ = ["context_of", "heap_of", "state_of", "view_of"]

lock = process.lock


def backend_of(device):
    return context_of(device).backend


def finish_unseen(stream):
    """nkcore learns that the stream's work is done, and the program does not."""
    state_of(stream).synchronize(state_of(stream).position, Deadline())


def poll_unseen(stream):
    return state_of(stream).is_idle()


def events_on(stream):
    return len(state_of(stream)._events)


def is_any_stream_held():
    return bool(blockers.active())


def is_any_observer_on():
    return any(not isinstance(reason, str) for reason in modes.slow_path)


def staging_in_use(device):
    process.collect()
    return context_of(device).staging.live


def watch_staging(device):
    """Gives a function that tells by how many bytes the pinned staging has peaked since."""
    heap = context_of(device).staging
    process.collect()
    with lock:
        heap.trim()
        before = heap.peak = heap.reserved
    return lambda: heap.peak - before


def wire_of(channel):
    return channel._endpoint.wire


def launchers_of(kernel):
    return kernel._state.launchers


def waiters_on(events):
    return events._mailbox._waiters


def native_sets_of(script):
    return script._driver.sets
