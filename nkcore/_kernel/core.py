"""`@nk.kernel`: Numba compiles, and nkcore launches."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FunctionType
from typing import Any, NoReturn, overload

from nkcore import _compiler
from nkcore._base import as_int
from nkcore._base.interrupts import long_step
from nkcore._compiler.options import KEYWORDS, JitOptions, Options, forced_options
from nkcore._compiler.references import jitted_source
from nkcore._kernel import geometry, launch, wrapping
from nkcore._kernel.info import KernelInfo, describe
from nkcore._kernel.launch import Launch
from nkcore._kernel.specializations import Policy
from nkcore._kernel.state import KernelState
from nkcore._ops.operands import StreamChoice

_DEFAULT_THREADS = 256
_ONE_THREAD = geometry.pack(1, 1, 0)[0]


class Kernel:
    """A function in Numba-CUDA's language that runs on any device. Make one with `nk.kernel`."""

    __name__: str
    __qualname__: str

    def __init__(
        self, function: FunctionType, options: Options, cache: bool, reads: Iterable[str]
    ) -> None:
        functools.update_wrapper(self, function)
        self.py_func = function
        self._state = KernelState(function, options, cache, reads)
        self._default_threads = min(_DEFAULT_THREADS, options.max_threads)

    def __getitem__(self, config: Any) -> Launch:
        """`k[grid, block]`, `k[grid, block, stream]` or `k[grid, block, stream, sharedmem]`."""
        return launch.configure(self, config) or launch.configure_anything(self, config)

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
            return launch.without_threads(self, tpb, stream, sharedmem)
        return self[-(-n // tpb), tpb, stream, sharedmem]

    def _cover(self, extents: Any, block: Any, stream: Any, sharedmem: int) -> Launch:
        grid, block = geometry.covering(extents, block)
        if all(grid):
            return self[grid, block, stream, sharedmem]
        return launch.without_threads(self, block, stream, sharedmem)

    def compile(self, *args: Any, **named: Any) -> KernelInfo:
        """Compile and load for these arguments without running, as is needed before a latch."""
        arguments = self._state.read(self._state.parameters.in_order(args, named), None)
        context = StreamChoice(None).choose(arguments.operands).context
        variant = self._state.variant(context, arguments, _ONE_THREAD)
        used = variant.function_for(arguments.device_views(), arguments.integers, _ONE_THREAD, 1)
        writes = tuple(self._state.parameters.names[index] for index in sorted(variant.written))
        return describe(used, variant.max_threads, writes, context.backend.multiprocessor)

    def ptx(self, *args: Any, arch: str = "sm_90", **named: Any) -> str:
        """The PTX for these arguments. It needs a CUDA extra, but no GPU."""
        arguments = self._state.read(self._state.parameters.in_order(args, named), None)
        given = self.py_func, arguments.signature, self._state.options, arch
        assumed = Policy(*given).first(arguments.placed_views(), arguments.integers, _ONE_THREAD)
        return long_step(_compiler.compile_ptx, *given, assumed)

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        name = self.__name__
        raise TypeError(f"give a launch size: {name}[grid, block](...) or {name}.forall(n)(...)")

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where another process can import it, and otherwise by value."""
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return str(self.__qualname__)
        import cloudpickle

        reads = self._state.reads
        settings = {name: getattr(self._state.options, name) for name in KEYWORDS}
        settings |= {
            "cache": self._state.cache,
            "reads": reads,
            "jit": vars(self._state.options.jit),
        }
        return _unpickle, (cloudpickle.dumps((self.py_func, settings)),)

    def __repr__(self) -> str:
        return f"<nkcore.Kernel {self.__name__}({', '.join(self._state.parameters.names)})>"


def kernel_state(kernel: Kernel) -> KernelState:
    return kernel._state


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
        inherited, reads = function._state.options, reads or function._state.reads
    else:
        inherited = wrapping.options_of(function)
    options |= forced_options()
    return Kernel(source, replace(inherited, **options), bool(cache), reads)
