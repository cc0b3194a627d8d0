"""`@nk.kernel`: Numba compiles, and nkcore launches."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NoReturn, overload

from nkcore import _compiler
from nkcore._base import Deadline, as_int
from nkcore._base.interrupts import long_step
from nkcore._compiler.diagnostics import is_about_source
from nkcore._compiler.options import KEYWORDS, JitOptions, Options, forced_options
from nkcore._compiler.references import jitted_source
from nkcore._compiler.signature import Signature, command_format
from nkcore._device import Stream, as_stream, state_of
from nkcore._kernel import geometry, launcher, messages, wrapping
from nkcore._kernel.arguments import Arguments, types_of
from nkcore._kernel.variant import Variant
from nkcore._kernel.watch import Watch
from nkcore._memory.view import View
from nkcore._ops.operands import StreamChoice, require_writable
from nkcore._ordering import rule
from nkcore._ordering.submit import enqueue
from nkcore._runtime import loading
from nkcore._runtime.context import Context
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import KernelLaunch

_DEFAULT_THREADS = 256
_SIZES_KEPT = 256


@dataclass(frozen=True)
class KernelInfo:
    """What a compiled kernel uses. The CPU device reports no registers or local memory."""

    registers: int
    shared_bytes: int
    local_bytes: int
    max_threads: int
    writes: tuple[str, ...]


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

    def __call__(self, *args: Any) -> None:
        """Queue the kernel. Only a host array that it writes makes the call wait."""
        kernel = self._kernel
        if not kernel._last_launcher(self, args):
            return
        for attempt in kernel._launchers:
            if attempt is not kernel._last_launcher and not attempt(self, args):
                kernel._last_launcher = attempt
                return
        try:
            self._launch(args)
        except TypeError as error:
            if is_about_source(error):
                error.__traceback__ = None
            raise

    def bind(self, *args: Any) -> Callable[[], None]:
        """Check and compile now; the result launches with these arguments at each call."""
        arguments, state, variant, written = self._prepare(args)
        views = [found for found in arguments.operands.values() if isinstance(found, View)]
        # Another library may move its array, or change its current stream, between calls.
        if len(views) < len(arguments.operands) or any(v.open_ref().source for v in views):
            return functools.partial(self, *args)
        if any(view.allocation().context is not state.context for view in views):
            return functools.partial(self, *args)  # Access to a peer's memory can be revoked.
        if self._kernel._options.jit.extensions:
            return functools.partial(self, *args)
        command = self._command(state, variant, arguments, views)
        stream, work = self._stream or state.context.owner.default_stream, variant.work
        reads, writes = _split(views, written)
        return _bound(stream, reads, writes, work(self._geometry, command), command, variant.watch)

    def _command(
        self, stream: StreamState, variant: Variant, arguments: Arguments, views: list[View]
    ) -> bytes:
        values = arguments.values(views)
        return variant.command.pack(variant.function.handle, stream.handle, self._geometry, *values)

    def _prepare(
        self, args: tuple[Any, ...], afterwards: wrapping.Callbacks | None = None
    ) -> tuple[Arguments, StreamState, Variant, list[int]]:
        kernel = self._kernel
        choice = StreamChoice(None if self._follows_library else self._stream or 0)
        arguments = kernel._read(args, choice.state, afterwards)
        stream = choice.choose(arguments.operands)
        if check := kernel._watch.check:
            check()
        variant = kernel._variant(stream.context, arguments.signature)
        if self._threads > variant.max_threads:
            raise ValueError(
                f"kernel {kernel.__name__} runs at most {variant.max_threads} threads in a block, "
                f"not {self._threads}; see its launch_bounds and registers"
            )
        if self._shared > (most := variant.function.max_dynamic_shared):
            raise ValueError(f"sharedmem is {self._shared} bytes, and this kernel can have {most}")
        written = [i for i, at in enumerate(arguments.parameter_of) if at in variant.written]
        named = list(arguments.operands.items())
        for index in written:
            require_writable(*named[index])
        return arguments, stream, variant, written

    def _launch(self, args: tuple[Any, ...]) -> None:
        afterwards: wrapping.Callbacks = []
        arguments, stream, variant, written = self._prepare(args, afterwards)
        views = arguments.staging.views(stream, written)
        command = self._command(stream, variant, arguments, views)
        enqueue(stream, *_split(views, written), variant.work(self._geometry, command))
        arguments.staging.copy_back()
        if self._kernel._options.jit.extensions:  # They see every launch, so there is no launcher.
            for finish in afterwards:
                stream.synchronize(stream.position, Deadline())
                finish()
            return
        if (kinds := types_of(args)) not in variant.launchers_tried:
            variant.launchers_tried.add(kinds)
            if made := launcher.generate(variant, self._kernel.py_func, args):
                self._kernel._launchers = (made, *self._kernel._launchers)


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

    def __call__(self, *args: Any) -> None:
        self._prepare(args)

    def bind(self, *args: Any) -> Callable[[], None]:
        self._prepare(args)
        return functools.partial(self, *args)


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
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters):
            raise TypeError(f"kernel {self.__name__} must take only plain positional parameters")
        self._names = tuple(parameter.name for parameter in parameters)
        reads = {reads} if isinstance(reads, str) else set(reads)
        if unknown := reads.difference(self._names):
            raise ValueError(f"reads names {unknown}, but the parameters are {self._names}")
        self._reads = frozenset(map(self._names.index, reads))
        self._default_threads = min(_DEFAULT_THREADS, options.max_threads)
        self._watch = Watch(function)
        self._variants: dict[tuple[Context, Signature], Variant] = {}
        self._launchers: tuple[launcher.Launcher, ...] = ()
        self._last_launcher: launcher.Launcher = lambda launch, arguments: True
        self._launches: dict[tuple[int, int], Launch] = {}

    def __getitem__(self, config: Any) -> Launch:
        """`k[grid, block]`, `k[grid, block, stream]` or `k[grid, block, stream, sharedmem]`."""
        if type(config) is tuple and len(config) == 2:
            grid, block = config
            if type(grid) is type(block) is int:
                return self._launches.get(config) or self._keep_launch(grid, block)
        if type(config) is not tuple or not 2 <= len(config) <= 4:
            raise ValueError(f"launch as k[grid, block, stream, sharedmem], not k[{config!r}]")
        if len(config) == 4:
            return Launch(self, geometry.pack(config[0], config[1], config[3]), config[2])
        return Launch(
            self, geometry.pack(config[0], config[1], 0), config[2] if config[2:] else None
        )

    def _keep_launch(self, grid: int, block: int) -> Launch:
        if len(self._launches) >= _SIZES_KEPT:
            self._launches.clear()
        made = self._launches[grid, block] = Launch(self, geometry.pack(grid, block, 0), None)
        return made

    def forall(self, n: int, tpb: int = 0, stream: Any = None, sharedmem: int = 0) -> Launch:
        """A 1-D launch of at least `n` threads, `tpb` to a block. The kernel checks its bounds."""
        if type(n) is not int or type(tpb) is not int:
            n, tpb = as_int(n, "n"), as_int(tpb, "tpb")
        if n < 0 or tpb < 0:
            raise ValueError(f"forall needs n and tpb of zero or more, not {n} and {tpb}")
        tpb = tpb or self._default_threads
        blocks = -(-n // tpb) or 1
        if n and stream is None and type(sharedmem) is int and not sharedmem:
            return self._launches.get((blocks, tpb)) or self._keep_launch(blocks, tpb)
        return (Launch if n else _NoThreads)(self, geometry.pack(blocks, tpb, sharedmem), stream)

    def compile(self, *args: Any) -> KernelInfo:
        """Compile and load for these arguments without running, as is needed before a latch."""
        arguments = self._read(args, None)
        context = StreamChoice(None).choose(arguments.operands).context
        variant = self._variant(context, arguments.signature)
        used = variant.function
        writes = tuple(self._names[index] for index in sorted(variant.written))
        return KernelInfo(
            used.registers, used.shared_bytes, used.local_bytes, variant.max_threads, writes
        )

    def ptx(self, *args: Any, arch: str = "sm_90") -> str:
        """The PTX for these arguments. It needs a CUDA extra, but no GPU."""
        signature = self._read(args, None).signature
        return long_step(_compiler.compile_ptx, self.py_func, signature, self._options, arch)

    def _read(
        self,
        args: tuple[Any, ...],
        stream: StreamState | None,
        afterwards: wrapping.Callbacks | None = None,
    ) -> Arguments:
        defaults = self.py_func.__defaults__ or ()
        missing = len(self._names) - len(args)
        if not 0 <= missing <= len(defaults):
            raise TypeError(
                f"kernel {self.__name__}({', '.join(self._names)}) takes {len(self._names)} "
                f"arguments, not {len(args)}"
            )
        args, jit = (*args, *defaults[len(defaults) - missing :]), self._options.jit
        if jit.signatures or jit.extensions:
            callbacks = [] if afterwards is None else afterwards
            args = wrapping.Conversion(jit, self._names, stream, callbacks).apply(args)
        return Arguments(self._names, args, stream, self._options.promotion)

    def _variant(self, context: Context, signature: Signature) -> Variant:
        if (variant := self._variants.get((context, signature))) is not None:
            return variant
        self._watch.review()
        command, arch = command_format(signature), context.backend.arch
        binary, function = loading.load(
            context,
            self.__name__,
            lambda: _compiler.compile_kernel(
                self.py_func, signature, self._options, arch, self._cache
            ),
        )
        threads = min(function.max_threads, self._options.max_threads)
        written = frozenset(binary.written) - self._reads
        submit = messages.Reporter(context, self.__name__, binary).submit if binary.sites else None
        self._watch.start()
        variant = Variant(
            context, signature, command, function, threads, written, submit, self._watch
        )
        return self._variants.setdefault((context, signature), variant)

    def __call__(self, *args: Any) -> NoReturn:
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
    the value that they meet, so float32 code stays float32.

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
