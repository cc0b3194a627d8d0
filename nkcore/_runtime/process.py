"""Process-wide state: the lock, the finalizer queue, the service thread, exit and fork.

Locking rules:

- `lock` guards all bookkeeping and is held while work is queued, so that the two agree.
- Nobody waits for a device, or runs a user's code, while holding it.
- A finalizer only appends to `dropped`: the collector can run inside any lock, on any thread, or in
  a forked child.
"""

from __future__ import annotations

import os
import resource
import select
import threading
import weakref
from collections import deque
from multiprocessing import util
from typing import Any

from nkcore._backends import Backend
from nkcore._base import DeviceError, interrupts, native, warn_cleanup
from nkcore._runtime import hooks, modes
from nkcore._runtime.hooks import Chore

BRIEF_SECONDS = 0.05  # How long a destructor may wait for a lock, whose holder may need its thread.
_TICK_SECONDS = 0.05
_FEW_DESCRIPTORS = 16
_FORKED = (
    "this process was forked after its parent had used an nkcore device; start it with "
    "multiprocessing.get_context('spawn') or 'forkserver' instead"
)

lock: Any = threading.RLock()

dropped: deque[Chore] = deque()  # run under the lock
deferred: deque[Chore] = deque()  # run outside it
discarded: list[object] = []  # let go outside it, because their destructors may block

_backends: list[Backend] = []
_closed_at_exit: weakref.WeakSet[Any] = weakref.WeakSet()
_stopping = threading.Event()
_service: threading.Thread | None = None
forked = False


def drain() -> None:
    """Run the finalizers that are waiting. The caller holds the lock."""
    while dropped:
        dropped.popleft()()


def sweep() -> None:
    """Like `drain`, and also look for what has finished since. The caller holds the lock."""
    drain()
    for phase in hooks.SWEEP:
        phase.run()
    drain()


def collect(*, wait: bool = True) -> None:
    """Release all that can be released now. With `wait=False` it is safe inside a destructor."""
    if forked or lock._is_owned() or not lock.acquire(timeout=-1 if wait else BRIEF_SECONDS):
        return
    try:
        sweep() if wait else drain()
    finally:
        lock.release()
    if deferred or discarded:
        finish_outside_lock()
        collect(wait=wait)


def finish_outside_lock() -> None:
    discarded.clear()
    while True:
        try:
            chore = deferred.popleft()
        except IndexError:
            return
        chore()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_own = threading.current_thread().name.startswith("nkcore-")


_this_thread = _ThisThread()


def is_own_thread() -> bool:
    return _this_thread.is_own


def spare_descriptors() -> None:
    """Call before opening any. They go lowest first, so the top ones show a shortage."""
    limit, probe = resource.getrlimit(resource.RLIMIT_NOFILE)[0], select.poll()
    top = range(max(0, limit - _FEW_DESCRIPTORS), limit)
    for fd in top:
        probe.register(fd, 0)
    if [event for _, event in probe.poll(0)].count(select.POLLNVAL) < len(top):
        with lock:
            sweep()
            hooks.SHORT_OF_DESCRIPTORS.run()


def check_not_forked() -> None:
    if forked:
        raise DeviceError(_FORKED)


def start_service(*backends: Backend) -> None:
    """The service thread tidies up, also after these back ends, while the process is idle."""
    global _service
    interrupts.install()
    with lock:
        _backends.extend(backends)
        if _service is None:
            _service = threading.Thread(target=_serve, name="nkcore-service", daemon=True)
            _service.start()
            _arrange_exit()
            util.register_after_fork(_service, lambda _: _arrange_exit())


def close_at_exit(obj: Any) -> None:
    """For what other processes can see, such as a name. This does not keep it alive."""
    with lock:
        _closed_at_exit.add(obj)
    start_service()


def _arrange_exit() -> None:
    # Unlike atexit, these also run in multiprocessing's workers, which clear them as they start.
    if not forked:
        util.Finalize(None, hooks.EXIT_UNBLOCK.run, exitpriority=100)
        util.Finalize(None, _shut_down, exitpriority=-100)


def _serve() -> None:
    while not _stopping.wait(_TICK_SECONDS):
        for chore in (collect, *hooks.TICK):
            try:
                chore()
            except Exception as error:
                # After a device fault, every call by the user reports it already.
                if not any(backend.failure for backend in _backends):
                    warn_cleanup("resources in the background", error)


def _shut_down() -> None:
    """Stop our own activity and leave the rest to the system: queued work may still be running."""
    if _stopping.is_set() or _service is None:
        return
    try:
        for obj in list(_closed_at_exit):
            obj.close()
        hooks.EXIT_FINISH.run()
        hooks.EXIT_DISCONNECT.run()
        for backend in _backends:
            backend.finish()
    finally:
        _stopping.set()
        native.leak(dropped)
        _service.join(1)


def _after_fork() -> None:
    global forked, _service, _stopping
    lock._at_fork_reinit()
    if not _backends:
        _service, _stopping = None, threading.Event()
    else:
        forked = True
        modes.slow_path.add("forked")
        for backend in _backends:
            backend.failure = _FORKED


os.register_at_fork(after_in_child=_after_fork)
