"""Loads kernels at a moment when no stream is held, since the driver would wait for all of them."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, Protocol

from nkcore._backends import Binary, Function
from nkcore._base import Deadline, LatchError
from nkcore._base.interrupts import checkpoint, long_step
from nkcore._base.lifetimes import OnDrop, keep_with
from nkcore._runtime import blockers, libraries, process
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState

_compiling = threading.Lock()  # A second thread then finds the first one's work in the cache.


# The handles of dropped kernels; then in batches, with the positions that may still run them.
_dropped: defaultdict[Context, list[int]] = defaultdict(list)
_draining: defaultdict[Context, list[tuple[list[int], dict[StreamState, int]]]] = defaultdict(list)


class BuiltinCompiler(Protocol):
    BUILTINS: dict[str, str]

    def compile_builtin(self, name: str, arch: str) -> Binary: ...
    def compile_builtins_at_once(self, names: list[str], arch: str) -> dict[str, Binary]: ...


def load(context: Context, name: str, compile_it: Callable[[], Binary]) -> tuple[Binary, Function]:
    if blockers.is_latch_held(context):
        _refuse(name)
    binary = long_step(compile_it)
    checkpoint()
    while True:
        with process.lock:
            blocking = blockers.active(context)
            if not blocking:
                _unload_dropped(context)
                function = context.backend.load(binary)
                context.backend.kernel_names[function.handle] = name
                keep_with(function, OnDrop(_dropped[context].append, function.handle))
                return binary, function
        if any(blocker.is_latch for blocker in blocking):
            _refuse(name)
        blocking[0].timeline.synchronize(blocking[0].position, Deadline())


def is_barred(context: Context) -> bool:
    """Whether a stream is held or a graph is being captured."""
    with process.lock:
        return not context.everything.can_wait(0)


def becomes_idle(context: Context, seconds: float) -> bool:
    """For code that can be done without: a running kernel may be waiting for the next launch."""

    def is_idle() -> bool:
        with process.lock:
            streams = context.default_stream, *libraries.current_streams(context)
            return context.everything.can_wait(0) and all(
                stream.is_idle() for stream in (*streams, *context.streams.values())
            )

    try:
        Deadline(seconds).poll(is_idle)
    except TimeoutError:
        return False
    return True


def _unload_dropped(context: Context) -> None:
    """Unloading blocks as loading does, so it is done only beside that."""
    if dropped := _dropped[context]:
        streams = context.default_stream, *context.streams.values()
        handles = [dropped.pop() for _ in range(len(dropped))]
        _draining[context].append(
            (handles, {s: s.position for s in streams if s.position > s.done})
        )
    for batch in list(_draining[context]):
        if all(stream.is_done(position) for stream, position in batch[1].items()):
            _draining[context].remove(batch)
            for handle in batch[0]:
                del context.backend.kernel_names[handle]
                context.backend.unload(handle)


def _refuse(name: str) -> NoReturn:
    raise LatchError(
        f"kernel {name} is not loaded for these argument types, and loading would block until "
        f"the latch is released; call {name}.compile(...) with the same arguments first"
    )


def builtin(context: Context, name: str, binary: Binary | None = None) -> Function:
    def compile_it() -> Binary:
        return binary or context.compiler.compile_builtin(name, context.backend.arch)

    if name not in context.builtins:
        try:
            context.builtins.setdefault(name, load(context, name, compile_it)[1])
        except LatchError:
            if name not in context.builtins:  # Or another thread loaded it, and took a latch.
                raise
    return context.builtins[name]


def load_builtins(context: Context) -> None:
    """Call before holding a stream: nothing can be loaded until it is free again."""
    if len(context.builtins) < len(context.compiler.BUILTINS):
        context.check()
        compiled = long_step(_compile_missing, context)
        for name in context.compiler.BUILTINS:
            builtin(context, name, compiled.get(name))


def _compile_missing(context: Context) -> dict[str, Binary]:
    with _compiling:
        names = [name for name in context.compiler.BUILTINS if name not in context.builtins]
        return context.compiler.compile_builtins_at_once(names, context.backend.arch)
