"""The one thread that reads every native set, and frees it when its last mailbox has closed.

NVML's waits cannot be cancelled and have no descriptor, so none is made: sets are polled, and
waiters keep their own time. Since no other thread touches an open set, its calls never overlap and
none follows its release.
"""

import os
import threading
from collections import deque
from collections.abc import Callable

from nkcore._base import DeviceError, warn_cleanup
from nkcore.system._mailbox import Entry, Mailbox
from nkcore.system._source import GpuLost, NativeSet, Source

_INTERVAL = 0.01
_INTERVAL_PER_SET = 0.001  # With many sets it slows down, and its share of a core stays small.
_READS_IN_A_TURN = 64  # One set's storm must not starve the others.


class _Feed:
    def __init__(self, native: NativeSet, key: Source | None) -> None:
        self.native, self.key = native, key
        self.mailboxes: list[Mailbox] = []
        self._last_word: str | None = None

    def pump(self) -> bool:
        """Pass on what is ready; return whether there may be more."""
        has_more = True
        for _ in range(_READS_IN_A_TURN):
            entries: list[Entry] = []
            try:
                if self._last_word is None:
                    entries += self.native.read()
                has_more = bool(entries)
            except GpuLost as error:
                self._last_word = str(error)
            except Exception as error:
                message = str(error) if isinstance(error, DeviceError) else repr(error)
                entries, has_more = [DeviceError(message)], False
            for mailbox in self.mailboxes:
                mailbox.deliver(entries, self._last_word)
            if not has_more:
                break
        return has_more


# Lists of feeds and mailboxes are replaced and never changed, so the thread reads them without the
# lock, which is held over slow native calls.
_lock = threading.Lock()
_feeds: list[_Feed] = []
_hurry = threading.Event()
_catching_up: deque[threading.Event] = deque()
_is_running = False


def subscribe(mailbox: Mailbox, open_set: Callable[[], NativeSet], key: Source | None) -> None:
    """Feed the mailbox until it closes. Mailboxes with one key share one native set."""
    global _feeds, _is_running
    with _lock:
        if not _is_running:
            threading.Thread(target=_run, name="nkcore-nvml", daemon=True).start()
            _is_running = True
        feed = next((feed for feed in _feeds if key is not None and feed.key is key), None)
        if feed is None:
            feed = _Feed(open_set(), key)
            _feeds = [*_feeds, feed]
        feed.mailboxes = [*feed.mailboxes, mailbox]


def catch_up() -> None:
    """Block until the thread has read every set once more."""
    done = threading.Event()
    with _lock:
        if not _is_running:
            return
        _catching_up.append(done)
    _hurry.set()
    done.wait()


def _run() -> None:
    while True:
        _hurry.clear()
        catching_up = [_catching_up.popleft() for _ in range(len(_catching_up))]
        busy = [feed for feed in _feeds if feed.pump()]
        for done in catching_up:
            done.set()
        if _lock.acquire(blocking=False):
            try:
                if not _retire():
                    return
            finally:
                _lock.release()
        if not busy:
            _hurry.wait(max(_INTERVAL, len(_feeds) * _INTERVAL_PER_SET))


def _retire() -> bool:
    """Free the sets that nobody reads; return whether the thread is still needed."""
    global _feeds, _is_running
    for feed in _feeds:
        feed.mailboxes = [mailbox for mailbox in feed.mailboxes if not mailbox.is_closed]
        if not feed.mailboxes:
            _feeds = [other for other in _feeds if other is not feed]
            _free(feed.native)
    _is_running = bool(_feeds or _catching_up)
    return _is_running


def _free(native: NativeSet) -> None:
    try:
        native.free()
    except Exception as error:
        warn_cleanup("an NVML event set", error)


def _after_fork() -> None:
    global _lock, _feeds, _hurry, _is_running
    _lock, _feeds, _hurry, _is_running = threading.Lock(), [], threading.Event(), False


os.register_at_fork(after_in_child=_after_fork)
