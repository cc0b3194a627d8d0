"""`cuda.jit`, and what it makes of a function."""

from __future__ import annotations

import functools
import importlib
import io
import pickle
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import cloudpickle
from numba import config, cuda, types
from numba.core import sigutils, typing
from numba.cuda.errors import missing_launch_config_msg, normalize_kernel_dimensions
from numba.np import numpy_support

from nkcore._compiler.frontend.numba_types import to_numba
from nkcore._compiler.numba_cuda import target
from nkcore._compiler.references import jitted_source
from nkcore._kernel.arguments import Arguments
from nkcore._kernel.core import Kernel, kernel, kernel_state
from nkcore.interop._numba_cuda import devices, pointers, selection
from nkcore.interop._numba_cuda.errors import KernelTypingError, not_served, refusal
from nkcore.interop._numba_cuda.freezing import freeze, warn_of_changed_helpers
from nkcore.interop._numba_cuda.launches import NumbaLaunch
from nkcore.interop._numba_cuda.overloads import NumbaOverload

_LAUNCHES_KEPT = 128
_NOT_PICKLED = "kernel", "_real", "_numba_type_", "__wrapped__"
_POSITIONAL = "device", "inline", "forceinline", "link", "debug", "opt", "lineinfo", "cache"
# numba-cuda's also knows the names of its own types.
_parser = importlib.import_module("numba.cuda.core.sigutils") if hasattr(cuda, "core") else sigutils


def jit(func_or_sig: Any = None, *args: Any, **options: Any) -> Any:
    options |= dict(zip(_POSITIONAL, args, strict=False))
    is_one = sigutils.is_signature(func_or_sig) or _parser.is_signature(func_or_sig)
    given = [func_or_sig] if is_one else func_or_sig if isinstance(func_or_sig, list) else None
    options = _checked(options)
    if given is None and func_or_sig is not None:
        return CUDADispatcher(func_or_sig, options)

    def decorate(function: Any) -> CUDADispatcher:
        made = CUDADispatcher(function, options, [*map(_signature, given or ())], is_one)
        if given:
            made.compile_declared()
        return made

    return decorate


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """Numba's decorator refuses and warns as it would, and compiles nothing without a function."""
    cuda.decorators.jit(**options)
    if isinstance(inline := options.get("inline"), bool):
        options["inline"] = "always" if inline else "never"
    if options.get("debug") is None:
        options["debug"] = getattr(cuda, "config", config).CUDA_DEBUGINFO_DEFAULT
    options.pop("cache", None)  # nkcore's is always on, and sees a change to a helper or a global.
    return options


def _signature(given: Any) -> Any:
    arguments, result = _parser.normalize_signature(given)
    return typing.signature(result, *arguments)


class CUDADispatcher:
    """`nk.kernel` and the compilers read it by the attributes that numba-cuda's has."""

    __name__: str
    __numba__ = "py_func"  # By this, `cuda.compile_ptx` finds the function.
    is_served = True

    def __init__(
        self,
        function: Any,
        targetoptions: dict[str, Any],
        signatures: Any = (),
        specialized: bool = False,
    ) -> None:
        source = function if isinstance(function, FunctionType) else jitted_source(function)
        if source is None:
            raise TypeError(f"cuda.jit takes a function or a signature, not {function!r}")
        functools.update_wrapper(self, source)
        self.py_func, self.specialized = source, specialized
        self.extensions = list(targetoptions.get("extensions", ()))  # A program may add to it.
        self.targetoptions = targetoptions | {"extensions": self.extensions}
        self.nopython_signatures, self._can_compile = list(signatures), not signatures
        self.pointers = pointers.among(self.nopython_signatures)
        self.specializations: dict[Any, CUDADispatcher] = {}
        self._launches: dict[Any, NumbaLaunch] = {}
        self._compiled: list[tuple[Any, ...]] = []

    def compile_declared(self) -> None:
        freeze(self)
        if self.targetoptions.get("device"):
            return
        if any(each.return_type not in (None, types.void) for each in self.nopython_signatures):
            raise TypeError("CUDA kernel must have void return type.")
        try:
            for overload in self.overloads.values():
                overload.info()
        except KernelTypingError as error:
            # A module may well define kernels that this run never launches.
            if "is not available on the CPU device" not in str(error):
                raise

    @functools.cached_property
    def kernel(self) -> Kernel:
        if self.targetoptions.get("device"):
            raise RuntimeError(f"Cannot compile a device function as a kernel: {self.__name__}")
        warn_of_changed_helpers(self.py_func)
        options = self.targetoptions | {"extensions": ()}  # A launch applies those itself.
        function, signatures = self.py_func, self.nopython_signatures
        if self.pointers:
            helper = CUDADispatcher(function, options | {"device": True}, signatures)
            function = pointers.caller_of(helper, self.pointers)
            signatures = [types.void(*pointers.as_arrays(signatures[0].args, self.pointers))]
        return kernel(CUDADispatcher(function, options, signatures))

    def __getitem__(self, config: Any) -> NumbaLaunch:
        try:
            if (launch := self._launches[config]).device is selection.current():
                return launch
        except KeyError:
            pass
        except TypeError:  # A list of sizes.
            return self.configure(*config)
        if len(config) not in (2, 3, 4):
            raise ValueError("must specify at least the griddim and blockdim")
        if len(self._launches) >= _LAUNCHES_KEPT:
            self._launches.clear()
        launch = self._launches[config] = self.configure(*config)
        return launch

    def configure(
        self, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
    ) -> NumbaLaunch:
        grid, block = normalize_kernel_dimensions(griddim, blockdim)
        return NumbaLaunch(self, grid, block, stream, sharedmem)

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Any:
        if ntasks < 0:
            raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")
        if not ntasks:
            return lambda *args: None
        return NumbaLaunch(self, ntasks, tpb, stream, sharedmem)

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise ValueError(missing_launch_config_msg)

    @property
    def __code__(self) -> CodeType:
        return self.py_func.__code__

    def __get__(self, owner: object, kind: object = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def specialize(self, *args: Any) -> CUDADispatcher:
        if self.specialized:
            raise RuntimeError("Dispatcher already specialized")
        kinds = tuple(map(_numba_type, args))
        if kinds not in self.specializations:
            made = CUDADispatcher(self.py_func, self.targetoptions, [types.void(*kinds)], True)
            made.compile_declared()
            self.specializations[kinds] = made
        return self.specializations[kinds]

    def compile(self, sig: Any) -> NumbaOverload:
        (overload := NumbaOverload(self.kernel, kinds := _signature(sig).args)).info()
        self._compiled.append(kinds)
        return overload

    @property
    def signatures(self) -> list[tuple[Any, ...]]:
        if self.nopython_signatures:
            return [each.args for each in self.nopython_signatures]
        launched = [_numba_types(signature) for _, signature in kernel_state(self.kernel).variants]
        return list(dict.fromkeys([*self._compiled, *launched]))

    @property
    def overloads(self) -> dict[tuple[Any, ...], NumbaOverload]:
        if self.targetoptions.get("device"):
            raise not_served("the overloads of a device function")
        return {
            kinds: NumbaOverload(self.kernel, kinds, self.pointers) for kinds in self.signatures
        }

    def _ask(self, name: str, signature: Any = None) -> Any:
        overloads = self.overloads
        if signature is not None:
            return getattr(overloads[signature.args], name)
        answers = {kinds: getattr(each, name) for kinds, each in overloads.items()}
        return answers.popitem()[1] if self.specialized else answers

    get_regs_per_thread = functools.partialmethod(_ask, "regs_per_thread")
    get_shared_mem_per_block = functools.partialmethod(_ask, "shared_mem_per_block")
    get_local_mem_per_thread = functools.partialmethod(_ask, "local_mem_per_thread")
    get_max_threads_per_block = functools.partialmethod(_ask, "max_threads_per_block")

    def inspect_asm(self, signature: Any = None) -> Any:
        capability, overloads = devices.get_current_device().compute_capability, self.overloads
        if signature is not None:
            return overloads[signature].inspect_asm(capability)
        return {kinds: each.inspect_asm(capability) for kinds, each in overloads.items()}

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """For numba-cuda's compiler, in `compile_ptx` and for a kernel's inner functions."""
        target.prepare()
        self._real = cuda.decorators.jit(**self.targetoptions | {"device": True})(self.py_func)
        for each in self.nopython_signatures:
            self._real.compile_device(each.args, each.return_type)
        if self.nopython_signatures:
            self._real.disable_compile()
        return self._real._numba_type_

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, as numba-cuda's. cloudpickle can follow a function back to its dispatcher."""
        return pickle.loads, (_by_value(self),)

    def __repr__(self) -> str:
        return f"CUDADispatcher({self.py_func})"


for _name in (
    *("inspect_llvm", "inspect_lto_ptx", "inspect_sass", "inspect_sass_cfg", "inspect_types"),
    *("get_const_mem_size", "get_metadata", "compile_device", "recompile", "disable_compile"),
):
    setattr(CUDADispatcher, _name, refusal(f"a kernel's {_name}"))


def _by_value(dispatcher: CUDADispatcher) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, CUDADispatcher):
                return super().reducer_override(value)
            state = {name: item for name, item in vars(value).items() if name not in _NOT_PICKLED}
            return object.__new__, (CUDADispatcher,), state | {"_launches": {}}

    Pickler(file := io.BytesIO()).dump(dispatcher)
    return file.getvalue()


def _numba_type(value: Any) -> Any:
    if isinstance(value, types.Type):
        return value
    return _numba_types(Arguments(["to specialize"], [value], None).signature)[0]


def _numba_types(signature: Any) -> tuple[Any, ...]:
    kinds = [to_numba(kind, numpy_support.from_dtype) for kind in signature]
    is_record = [getattr(kind, "is_record", False) for kind in signature]
    return tuple(kind.dtype if one else kind for kind, one in zip(kinds, is_record, strict=True))
