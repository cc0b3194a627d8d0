"""`@nk.kernel`: Numba compiles, and nkcore launches."""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn, overload

from nkcore import _compiler
from nkcore._backends import Binary, Function
from nkcore._base import Deadline, as_int, as_seconds, native
from nkcore._base.interrupts import long_step
from nkcore._compiler.diagnostics import is_about_source
from nkcore._compiler.inspected import CHECK, EXPLAIN
from nkcore._compiler.options import KEYWORDS, JitOptions, Options, forced_options
from nkcore._compiler.references import jitted_source
from nkcore._compiler.signature import Signature, command_format, constants_in
from nkcore._device import Stream, as_stream, state_of
from nkcore._inspection import checking
from nkcore._inspection.explanation import Explanation
from nkcore._inspection.result import CheckResult
from nkcore._inspection.subject import InspectedLaunch, Program
from nkcore._kernel import geometry, inspecting, launcher, messages, wrapping
from nkcore._kernel.arguments import Arguments, types_of
from nkcore._kernel.info import KernelInfo, describe
from nkcore._kernel.parameters import Parameters
from nkcore._kernel.specializations import Policy, Specializations, with_general
from nkcore._kernel.variant import Variant
from nkcore._kernel.watch import Watch
from nkcore._memory.view import View
from nkcore._ops.operands import StreamChoice, require_writable
from nkcore._ordering import rule
from nkcore._ordering.submit import enqueue
from nkcore._runtime import faults, loading
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import KernelLaunch
from nkcore._tools.timing import Timing

_DEFAULT_THREADS = 256
_ONE_THREAD = geometry.pack(1, 1, 0)[0]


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
            args = self._kernel._parameters.in_order(args, named)
        last = self._kernel._last_launcher
        if not last(self, args):
            return
        kernel = self._kernel
        for attempt in kernel._launchers:
            if attempt is not last and not attempt(self, args):
                kernel._last_launcher = attempt
                return
        try:
            self._launch(args)
        except TypeError as error:
            if is_about_source(error):
                error.__traceback__ = None
            raise

    def bind(self, *args: Any, **named: Any) -> Callable[[], None]:
        """Check and compile now; the result launches with these arguments at each call."""
        args = self._kernel._parameters.in_order(args, named) if named else args
        arguments, state, variant, written = self._prepare(args)
        views = [found for found in arguments.operands.values() if isinstance(found, View)]
        # Another library may move its array, or change its current stream, between calls.
        if len(views) < len(arguments.operands) or any(v.open_ref().source for v in views):
            return functools.partial(self, *args)
        if any(view.allocation().context is not state.context for view in views):
            return functools.partial(self, *args)  # Access to a peer's memory can be revoked.
        if self._kernel._options.sees_every_launch:
            return functools.partial(self, *args)
        command, work = self._command(state, variant, arguments, views)
        stream = self._stream or state.context.owner.default_stream
        return _bound(stream, *_split(views, written), work, command, variant.watch)

    def check(self, *args: Any, timeout: float | None = None, **named: Any) -> CheckResult:
        """Look for races, unset memory, bad indices and divergent barriers. This blocks.

        It runs on the CPU device, on copies of the arguments, and covers only these inputs.

        Raises:
            TimeoutError: It did not end within `timeout` seconds. This names the line it was on.
        """
        self._kernel._parameters.refuse_clash("timeout", timeout, len(args))
        timeout = None if timeout is None else as_seconds(timeout)
        return checking.check(self._subject(CHECK, args, named)[0], timeout)

    def explain(self, *args: Any, arch: str | None = None, **named: Any) -> Explanation:
        """Count each line's memory traffic and idle lanes, and say what to change. This blocks.

        It runs on copies of the arguments. `arch` is by default the GPU's, or else sm_90.
        """
        self._kernel._parameters.refuse_clash("arch", arch, len(args))
        subject, arguments = self._subject(EXPLAIN, args, named)
        kernel, backend = self._kernel, self._choice().choose(arguments.operands).backend
        in_order = kernel._parameters.in_order(args, named)
        time_it = None if backend.is_host else functools.partial(self._time, in_order)
        given = subject, arguments, self._geometry, kernel._options, kernel._cache
        return inspecting.explain(*given, backend, arch, time_it)

    def _choice(self) -> StreamChoice:
        return StreamChoice(None if self._follows_library else self._stream or 0)

    def _subject(
        self, mode: str, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[InspectedLaunch, Arguments]:
        kernel, state = self._kernel, self._choice().state
        inspecting.refuse_if_it_cannot_wait(mode)
        arguments = kernel._read(kernel._parameters.in_order(args, named), state)
        program = kernel._program(arguments.signature, mode)
        self._refuse_if_too_large(kernel._options.max_threads, program.function)
        return inspecting.subject_of(program, arguments, self._geometry), arguments

    def _time(self, args: tuple[Any, ...], nbytes: int) -> Timing:
        arguments, state, variant, written = self._prepare(args)

        def work_on(views: list[View]) -> KernelLaunch:
            return self._command(state, variant, arguments, views)[1]

        return inspecting.time_on_copies(state, arguments, written, work_on, nbytes)

    def _command(
        self, stream: StreamState, variant: Variant, arguments: Arguments, views: list[View]
    ) -> tuple[bytes, KernelLaunch]:
        function = variant.function_for(views, self._geometry, self._threads)
        values = arguments.values(views)
        command = variant.command.pack(function.handle, stream.handle, self._geometry, *values)
        return command, variant.work(function, self._geometry, command)

    def _prepare(
        self, args: tuple[Any, ...], afterwards: wrapping.Callbacks | None = None
    ) -> tuple[Arguments, StreamState, Variant, list[int]]:
        kernel, choice = self._kernel, self._choice()
        arguments = kernel._read(args, choice.state, afterwards)
        stream = choice.choose(arguments.operands)
        if check := kernel._watch.check:
            check()
        variant = kernel._variant(stream.context, arguments, self._geometry)
        self._refuse_if_too_large(variant.max_threads, variant.function)
        if self._shared > (most := variant.function.max_dynamic_shared):
            raise ValueError(f"sharedmem is {self._shared} bytes, and this kernel can have {most}")
        written = [i for i, at in enumerate(arguments.parameter_of) if at in variant.written]
        named = list(arguments.operands.items())
        for index in written:
            require_writable(*named[index])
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
        if self._kernel._options.sees_every_launch:  # So there is no launcher.
            faults.keep_up()
            for finish in afterwards:
                stream.synchronize(stream.position, Deadline())
                finish()
            return
        if (kinds := types_of(args)) not in variant.launchers_tried:
            variant.launchers_tried.add(kinds)
            if made := launcher.generate(variant, self._kernel.py_func, args):
                self._kernel._launchers = (made, *self._kernel._launchers)


def _load(kernel: Kernel, config: Any) -> Launch | None:
    global _configure
    slots = {name: native.slot_offset(Launch, name) for name in Launch.__slots__}
    path = Path(__file__).with_name("geometry.ll")
    symbols = native.load_with_objects(path, Stream=id(Stream), Launch=id(Launch), **slots)
    _configure = native.builtin(symbols["nk_configure"], variadic=True)
    return kernel[config]


_configure: Callable[[Kernel, Any], Launch | None] = _load


def _bound(
    stream: Stream,
    reads: list[View],
    writes: list[View],
    work: KernelLaunch,
    command: bytes,
    watch: Watch,
) -> Callable[[], None]:
    state, reporting = state_of(stream), work.submit_with_report
    issue = functools.partial(reporting, state) if reporting else state.backend.submit
    views = *reads, *writes
    accesses = tuple((v.allocation(), v.span(), v in writes) for v in views if v.layout.size)

    def launch() -> None:
        if check := watch.check:
            check()
        for view in views:
            if view.ref is None:
                break
        else:
            if stream._state is state and rule.queue(state, accesses, issue, command):
                return
        enqueue(state_of(stream), reads, writes, work)

    return launch


def _split(views: list[View], written: list[int]) -> tuple[list[View], list[View]]:
    reads = [view for index, view in enumerate(views) if index not in written]
    return reads, [views[index] for index in written]


class _NoThreads(Launch):
    """`forall(0)`: the arguments are checked, and nothing runs."""

    __slots__ = ()

    def __call__(self, *args: Any, **named: Any) -> None:
        self._prepare(self._kernel._parameters.in_order(args, named))

    def bind(self, *args: Any, **named: Any) -> Callable[[], None]:
        self(*args, **named)
        return functools.partial(self, *args, **named)

    def _subject(
        self, mode: str, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[InspectedLaunch, Arguments]:
        subject, arguments = super()._subject(mode, args, named)
        subject.blocks = 0
        return subject, arguments


class Kernel:
    """A function in Numba-CUDA's language that runs on any device. Make one with `nk.kernel`."""

    __name__: str
    __qualname__: str

    def __init__(
        self, function: FunctionType, options: Options, cache: bool, reads: Iterable[str]
    ) -> None:
        functools.update_wrapper(self, function)
        self.py_func = function
        self._options, self._cache = options, cache
        self._parameters = Parameters(function)
        self._names = self._parameters.names
        reads = {reads} if isinstance(reads, str) else set(reads)
        if unknown := reads.difference(self._names):
            raise ValueError(f"reads names {unknown}, but the parameters are {self._names}")
        self._reads = frozenset(map(self._names.index, reads))
        self._default_threads = min(_DEFAULT_THREADS, options.max_threads)
        self._watch = Watch(function)
        self._variants: dict[tuple[Context, Signature], Variant] = {}
        self._programs: dict[tuple[Signature, str], Program] = {}
        self._exact_numbers = itertools.count()
        self._launchers: tuple[launcher.Launcher, ...] = ()
        self._last_launcher: launcher.Launcher = lambda launch, arguments: True

    def __getitem__(self, config: Any) -> Launch:
        """`k[grid, block]`, `k[grid, block, stream]` or `k[grid, block, stream, sharedmem]`."""
        return _configure(self, config) or self._configure_anything(config)

    def _configure_anything(self, config: Any) -> Launch:
        if type(config) is not tuple or not 2 <= len(config) <= 4:
            raise ValueError(f"launch as k[grid, block, stream, sharedmem], not k[{config!r}]")
        grid, block, stream, sharedmem = config + (None, 0)[len(config) - 2 :]
        return Launch(self, geometry.pack(grid, block, sharedmem), stream)

    def forall(self, n: Any, tpb: Any = 0, stream: Any = None, sharedmem: int = 0) -> Launch:
        """A launch of at least `n` threads, `tpb` to a block. The kernel checks its bounds.

        `n` may be a shape of two or three extents, in the order in which `cuda.grid` counts.
        """
        if type(n) is not int or type(tpb) is not int:
            if isinstance(n, (tuple, list)):
                return self._cover(n, tpb or self._default_threads, stream, sharedmem)
            n, tpb = as_int(n, "n"), as_int(tpb, "tpb")
        if n < 0 or tpb < 0:
            raise ValueError(f"forall needs n and tpb of zero or more, not {n} and {tpb}")
        tpb = tpb or self._default_threads
        if not n:
            return _NoThreads(self, geometry.pack(1, tpb, sharedmem), stream)
        return self[-(-n // tpb), tpb, stream, sharedmem]

    def _cover(self, extents: Any, block: Any, stream: Any, sharedmem: int) -> Launch:
        grid, block = geometry.covering(extents, block)
        if all(grid):
            return self[grid, block, stream, sharedmem]
        return _NoThreads(self, geometry.pack(1, block, sharedmem), stream)

    def compile(self, *args: Any, **named: Any) -> KernelInfo:
        """Compile and load for these arguments without running, as is needed before a latch."""
        arguments = self._read(self._parameters.in_order(args, named), None)
        context = StreamChoice(None).choose(arguments.operands).context
        variant = self._variant(context, arguments, _ONE_THREAD)
        used = variant.function_for(arguments.device_views(), _ONE_THREAD, 1)
        writes = tuple(self._names[index] for index in sorted(variant.written))
        return describe(used, variant.max_threads, writes, context.backend.multiprocessor)

    def ptx(self, *args: Any, arch: str = "sm_90", **named: Any) -> str:
        """The PTX for these arguments. It needs a CUDA extra, but no GPU."""
        arguments = self._read(self._parameters.in_order(args, named), None)
        given = self.py_func, arguments.signature, self._options, arch
        assumed = Policy(*given).first(arguments.device_views(), _ONE_THREAD)
        return long_step(_compiler.compile_ptx, *given, assumed)

    def _read(
        self,
        args: tuple[Any, ...],
        stream: StreamState | None,
        afterwards: wrapping.Callbacks | None = None,
    ) -> Arguments:
        args, jit = self._parameters.in_order(args, {}), self._options.jit
        if jit.signatures or jit.extensions:
            callbacks = [] if afterwards is None else afterwards
            args = wrapping.Conversion(jit, self._names, stream, callbacks).apply(args)
        promotion = self._options.promotion
        return Arguments(self._names, args, stream, promotion, self._parameters.constant_type)

    def _program(self, signature: Signature, mode: str) -> Program:
        self._watch.review()
        if (signature, mode) not in self._programs:
            given = self.py_func, signature, self._options, self._cache, mode
            self._programs[signature, mode] = Program(*given)
            self._watch.start(constants_in(signature))
        return self._programs[signature, mode]

    def _variant(
        self, context: Context, arguments: Arguments, sizes: bytes, compiled: Iterable[Binary] = ()
    ) -> Variant:
        signature = arguments.signature
        if (variant := self._variants.get((context, signature))) is not None:
            return variant
        self._watch.review()
        command, views = command_format(signature), arguments.device_views()
        policy = Policy(self.py_func, signature, self._options, context.backend.arch)
        assumed = policy.first(views, sizes)
        made: list[Binary] = []

        def compile_all() -> Binary:
            made.extend(compiled or policy.compile(self._cache, *with_general(assumed)))
            return made[0]

        binary, function = general = loading.load(context, self.__name__, compile_all)
        special = None
        if policy.is_on:
            special = Specializations(context, policy, self._cache, general, self._exact_numbers)
            if assumed is not None and special.may_add_one():
                special.add(assumed, made[1])
        threads = min(function.max_threads, self._options.max_threads)
        written = frozenset(binary.written) - self._reads
        program = self._program(signature, CHECK) if self._options.races else None
        submit = None
        if binary.sites or program:
            submit = messages.Reporter(context, self.__name__, binary, program).submit
        self._watch.start(constants_in(signature))
        variant = Variant(
            context, signature, command, function, special, threads, written, submit, self._watch
        )
        return self._variants.setdefault((context, signature), variant)

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        name = self.__name__
        raise TypeError(f"give a launch size: {name}[grid, block](...) or {name}.forall(n)(...)")

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where another process can import it, and otherwise by value."""
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return str(self.__qualname__)
        import cloudpickle

        reads = [self._names[index] for index in sorted(self._reads)]
        settings = {name: getattr(self._options, name) for name in KEYWORDS}
        settings |= {"cache": self._cache, "reads": reads, "jit": vars(self._options.jit)}
        return _unpickle, (cloudpickle.dumps((self.py_func, settings)),)

    def __repr__(self) -> str:
        return f"<nkcore.Kernel {self.__name__}({', '.join(self._names)})>"


@functools.lru_cache(maxsize=256)  # A worker may get one kernel with each of its tasks.
def _unpickle(pickled: bytes) -> Kernel:
    """Stored pickles name this function and its argument, so neither may change."""
    function, settings = pickle.loads(pickled)
    cache, reads, jit = settings.pop("cache"), settings.pop("reads"), settings.pop("jit", {})
    options = Options(**settings | forced_options(), jit=JitOptions(**jit))
    return Kernel(function, options, cache, reads)


@overload
def kernel(
    function: Callable[..., Any],
    /,
    *,
    cache: bool = ...,
    reads: Iterable[str] = ...,
    **options: Any,
) -> Kernel: ...


@overload
def kernel(
    *, cache: bool = ..., reads: Iterable[str] = ..., **options: Any
) -> Callable[[Callable[..., Any]], Kernel]: ...


def kernel(
    function: Any = None, /, *, cache: bool = True, reads: Iterable[str] = (), **options: Any
) -> Any:
    """Make a kernel from Numba-CUDA source, or from a `@cuda.jit` kernel.

    It is compiled at its first launch with each set of argument types, and cached on disk. Globals
    are read then. Which arguments it writes is inferred; when that is unsure they count as
    written, and `reads` names those that are not. Options: `fastmath`, `lineinfo`,
    `max_registers`, `launch_bounds`. With `promotion="numpy"`, Python's numbers take the type of
    the value that they meet, so float32 code stays float32. With `specialize=True` it is
    compiled for the exact shapes and strides of its arrays.

    With `checked=True`, or `NKCORE_CHECKED=1` for all kernels, an index out of range, a failed
    `assert` or a `raise` stops that thread, and the next wait after it raises `KernelError`.
    """
    if unknown := set(options).difference(KEYWORDS):
        raise TypeError(f"unknown kernel options {sorted(unknown)}; there are {KEYWORDS}")
    if function is None:
        Options(**options)
        return functools.partial(kernel, cache=cache, reads=reads, **options)
    source = function if isinstance(function, FunctionType) else jitted_source(function)
    if source is None:
        raise TypeError(f"nk.kernel takes a function or a @cuda.jit kernel, not {function!r}")
    if isinstance(function, Kernel):
        inherited, reads = function._options, reads or [function._names[i] for i in function._reads]
    else:
        inherited = wrapping.options_of(function)
    options |= forced_options()
    return Kernel(source, replace(inherited, **options), bool(cache), reads)
