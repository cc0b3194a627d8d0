"""`k[grid, block]`, and the general path by which its call is queued."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nkcore._backends import Function
from nkcore._base import Deadline, as_seconds, native
from nkcore._compiler.diagnostics import is_about_source
from nkcore._compiler.inspected import CHECK, EXPLAIN
from nkcore._device import Stream, as_stream
from nkcore._inspection import checking
from nkcore._inspection.explanation import Explanation
from nkcore._inspection.result import CheckResult
from nkcore._inspection.subject import InspectedLaunch
from nkcore._kernel import geometry, inspecting, launcher, wrapping
from nkcore._kernel.arguments import Arguments, types_of
from nkcore._kernel.bound import BoundLaunch
from nkcore._kernel.variant import Variant
from nkcore._kernel.watch import Watch
from nkcore._memory.view import View
from nkcore._ops.operands import StreamChoice, require_writable
from nkcore._ordering import rule
from nkcore._ordering.submit import enqueue
from nkcore._runtime import faults
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import KernelLaunch
from nkcore._tools.timing import Timing

if TYPE_CHECKING:
    from nkcore._kernel.core import Kernel


class Launch:
    """A kernel with its launch sizes and stream. Call it with the kernel's arguments."""

    __slots__ = ("_follows_library", "_geometry", "_kernel", "_shared", "_stream", "_threads")

    def __init__(self, kernel: Kernel, sizes: tuple[bytes, int, int], stream: Any) -> None:
        self._kernel = kernel
        self._geometry, self._threads, self._shared = sizes
        self._stream: Stream | None = (
            stream if stream is None or type(stream) is Stream else as_stream(stream)
        )
        self._follows_library = stream is None

    def __call__(self, *args: Any, **named: Any) -> None:
        """Queue the kernel. Only a host array that it writes makes the call wait."""
        if named:
            args = self._kernel._state.parameters.in_order(args, named)
        if self._kernel._state.last_launcher(self, args):
            self._call_another(args)

    def _call_another(self, args: tuple[Any, ...]) -> None:
        kernel = self._kernel._state
        last = kernel.last_launcher
        for attempt in kernel.launchers:
            if attempt is not last and not attempt(self, args):
                kernel.last_launcher = attempt
                return
        try:
            self._launch(args)
        except TypeError as error:
            if is_about_source(error):
                error.__traceback__ = None
            raise

    def bind(self, *args: Any, **named: Any) -> Callable[[], None]:
        """Check and compile now; the result launches with these arguments at each call."""
        args = self._kernel._state.parameters.in_order(args, named) if named else args
        arguments, state, variant, written = self._prepare(args)
        views = [found for found in arguments.operands.values() if isinstance(found, View)]
        # Another library may move its array, or change its current stream, between calls.
        if len(views) < len(arguments.operands) or any(v.open_ref().source for v in views):
            return functools.partial(self, *args)
        if any(view.allocation().context is not state.context for view in views):
            return functools.partial(self, *args)  # Access to a peer's memory can be revoked.
        if self._kernel._state.options.sees_every_launch:
            return functools.partial(self, *args)
        command, work = self._command(state, variant, arguments, views)
        stream = self._stream or state.context.owner.default_stream
        return BoundLaunch(stream, *_split(views, written), work, command, variant.watch)

    def check(self, *args: Any, timeout: float | None = None, **named: Any) -> CheckResult:
        """Look for races, unset memory, bad indices and divergent barriers. This blocks.

        It runs on the CPU device, on copies of the arguments, and covers only these inputs.

        Raises:
            TimeoutError: It did not end within `timeout` seconds. This names the line it was on.
        """
        self._kernel._state.parameters.refuse_clash("timeout", timeout, len(args))
        timeout = None if timeout is None else as_seconds(timeout)
        return checking.check(self._subject(CHECK, args, named)[0], timeout)

    def explain(self, *args: Any, arch: str | None = None, **named: Any) -> Explanation:
        """Count each line's memory traffic and idle lanes, and say what to change. This blocks.

        It runs on copies of the arguments. `arch` is by default the GPU's, or else sm_90.
        """
        self._kernel._state.parameters.refuse_clash("arch", arch, len(args))
        subject, arguments = self._subject(EXPLAIN, args, named)
        kernel, backend = self._kernel._state, self._choice().choose(arguments.operands).backend
        in_order = kernel.parameters.in_order(args, named)
        time_it = None if backend.is_host else functools.partial(self._time, in_order)
        given = subject, arguments, self._geometry, kernel.options, kernel.cache
        return inspecting.explain(*given, backend, arch, time_it)

    def _choice(self) -> StreamChoice:
        return StreamChoice(None if self._follows_library else self._stream or 0)

    def _subject(
        self, mode: str, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[InspectedLaunch, Arguments]:
        kernel, state = self._kernel._state, self._choice().state
        inspecting.refuse_if_it_cannot_wait(mode)
        arguments = kernel.read(kernel.parameters.in_order(args, named), state)
        program = kernel.program(arguments.signature, mode)
        self._refuse_if_too_large(kernel.options.max_threads, program.function)
        return inspecting.subject_of(program, arguments, self._geometry), arguments

    def _time(self, args: tuple[Any, ...], nbytes: int) -> Timing:
        arguments, state, variant, written = self._prepare(args)

        def work_on(views: list[View]) -> KernelLaunch:
            return self._command(state, variant, arguments, views)[1]

        return inspecting.time_on_copies(state, arguments, written, work_on, nbytes)

    def _command(
        self, stream: StreamState, variant: Variant, arguments: Arguments, views: list[View]
    ) -> tuple[bytes, KernelLaunch]:
        function = variant.function_for(views, arguments.integers, self._geometry, self._threads)
        values = arguments.values(views)
        command = variant.command.pack(function.handle, stream.handle, self._geometry, *values)
        return command, variant.work(function, self._geometry, command)

    def _prepare(
        self, args: tuple[Any, ...], afterwards: wrapping.Callbacks | None = None
    ) -> tuple[Arguments, StreamState, Variant, list[int]]:
        kernel, choice = self._kernel._state, self._choice()
        arguments = kernel.read(args, choice.state, afterwards)
        stream = choice.choose(arguments.operands)
        if check := kernel.watch.check:
            check()
        variant = kernel.variant(stream.context, arguments, self._geometry)
        self._refuse_if_too_large(variant.max_threads, variant.function)
        if self._shared > (most := variant.function.max_dynamic_shared):
            raise ValueError(f"sharedmem is {self._shared} bytes, and this kernel can have {most}")
        written = [i for i, at in enumerate(arguments.parameter_of) if at in variant.written]
        named = list(arguments.operands.items())
        for index in written:
            require_writable(*named[index], arguments.operands.values())
        return arguments, stream, variant, written

    def _refuse_if_too_large(self, max_threads: int, function: Function) -> None:
        name = self._kernel.__name__
        if self._threads > max_threads:
            raise ValueError(
                f"kernel {name} runs at most {max_threads} threads in a block, "
                f"not {self._threads}; see its launch_bounds and registers"
            )
        if (most_blocks := function.most_blocks) and not function.fits(self._geometry):
            raise ValueError(
                f"kernel {name} synchronizes its grid, so all blocks must run at once, "
                f"and at most {most_blocks(self._threads, self._shared)} blocks of {self._threads} "
                "threads can; launch no more, and let each thread loop over its share"
            )

    def _launch(self, args: tuple[Any, ...]) -> None:
        afterwards: wrapping.Callbacks = []
        arguments, stream, variant, written = self._prepare(args, afterwards)
        views = arguments.staging.views(stream, written)
        _, work = self._command(stream, variant, arguments, views)
        enqueue(stream, *_split(views, written), work)
        arguments.staging.copy_back()
        if self._kernel._state.options.sees_every_launch:  # So there is no launcher.
            faults.keep_up()
            for finish in afterwards:
                stream.synchronize(stream.position, Deadline())
                finish()
            return
        if (kinds := types_of(args)) not in variant.launchers_tried:
            variant.launchers_tried.add(kinds)
            if made := launcher.generate(variant, self._kernel.py_func, args):
                self._kernel._state.launchers = (made, *self._kernel._state.launchers)


def _split(views: list[View], written: list[int]) -> tuple[list[View], list[View]]:
    reads = [view for index, view in enumerate(views) if index not in written]
    return reads, [views[index] for index in written]


class _NoThreads(Launch):
    """`forall(0)`: the arguments are checked, and nothing runs."""

    __slots__ = ()

    def __call__(self, *args: Any, **named: Any) -> None:
        self._prepare(self._kernel._state.parameters.in_order(args, named))

    def bind(self, *args: Any, **named: Any) -> Callable[[], None]:
        self(*args, **named)
        return functools.partial(self, *args, **named)

    def _subject(
        self, mode: str, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[InspectedLaunch, Arguments]:
        subject, arguments = super()._subject(mode, args, named)
        subject.blocks = 0
        return subject, arguments


_own_call = Launch.__call__


@native.loader
def _load() -> Callable[[Kernel, Any], Launch | None]:
    slots = {
        Launch: Launch.__slots__,
        BoundLaunch: ("_given", "_stream", "_views", "_watch"),
        View: ("ref",),
        Watch: ("check",),
    }
    names = "_state", "last_launcher", "_call_another", "__call__"
    objects = {"Stream": Stream, "Launch": Launch, "queue": rule.load()}
    objects |= {f"name.{name}": sys.intern(name) for name in names}
    paths = [Path(__file__).with_name(name) for name in ("geometry.ll", "calling.ll")]
    symbols = native.load_with_objects(*paths, named=objects, **native.slot_offsets(slots))
    native.replace_call(BoundLaunch, symbols["nk_call_bound"])
    if Launch.__call__ is _own_call:  # and not a mock
        native.replace_call(Launch, symbols["nk_call_launch"])
    return native.builtin(symbols["nk_configure"], variadic=True)


def _load_and_configure(kernel: Kernel, config: Any) -> Launch | None:
    global configure
    return (configure := _load())(kernel, config)


# `None` leaves it to `configure_anything`. Call it as `launch.configure`, since it is replaced.
configure: Callable[[Kernel, Any], Launch | None] = _load_and_configure


def configure_anything(kernel: Kernel, config: Any) -> Launch:
    if type(config) is not tuple or not 2 <= len(config) <= 4:
        raise ValueError(f"launch as k[grid, block, stream, sharedmem], not k[{config!r}]")
    grid, block, stream, sharedmem = config + (None, 0)[len(config) - 2 :]
    return Launch(kernel, geometry.pack(grid, block, sharedmem), stream)


def without_threads(kernel: Kernel, block: Any, stream: Any, sharedmem: int) -> Launch:
    return _NoThreads(kernel, geometry.pack(1, block, sharedmem), stream)
