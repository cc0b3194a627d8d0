"""The exceptions and warnings that nkcore raises."""

import contextvars
import sys
import threading
import warnings


class Error(Exception):
    """The base of nkcore's errors. Wrong arguments raise Python's own errors instead."""


class ClosedError(Error):
    """An object was used after its `close()`."""


class OutOfMemoryError(Error, MemoryError):
    """There was no memory, even after reclaiming what could be."""


class DeviceError(Error):
    """No such device, a driver failure, a broken toolchain, or use after `fork`."""


class KernelError(Error):
    """A kernel failed a check. `block` and `thread` are the (x, y, z) of the first to fail."""

    def __init__(
        self,
        message: str,
        kernel: str = "",
        filename: str = "",
        line: int = 0,
        block: tuple[int, ...] = (),
        thread: tuple[int, ...] = (),
    ) -> None:
        super().__init__(message)
        self.kernel, self.filename, self.line = kernel, filename, line
        self.block, self.thread = block, thread


class OrderingError(Error):
    """In strict ordering, two streams use the same bytes, one to write, with no wait between."""


class LatchError(Error):
    """A latch timed out, or a call would block uninterruptibly behind one."""


class PeerError(Error, ConnectionError):
    """The other process is gone, or a handle is stale or malformed."""


class CleanupWarning(Error, RuntimeWarning):
    """Releasing something failed. It was leaked and will not be tried again."""


def closed(what: str) -> ClosedError:
    return ClosedError(f"this {what} is closed; make a new one, or close it later")


class _CleanupNotice:
    """Warns from its finalizer, so that under `-W error` it is reported and not raised."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __del__(self) -> None:
        # In free-threaded Python, our threads inherit the `catch_warnings` that they started in.
        is_ours = threading.current_thread().name.startswith("nkcore-")
        context = contextvars.Context() if is_ours else contextvars.copy_context()
        context.run(warnings.warn, self._message, CleanupWarning, stacklevel=3)


def warn_without_raising(message: str) -> None:
    if not sys.is_finalizing():
        _CleanupNotice(message)


def warn_cleanup(what: str, cause: BaseException) -> None:
    warn_without_raising(f"could not release {what}: {cause!r}")
