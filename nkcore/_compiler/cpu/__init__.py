"""Numba-CUDA source to object code for the CPU device, with Numba's CPU target."""

import contextlib
import enum
import functools
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import ml_dtypes
import numba
import numpy as np
from numba import cuda, types
from numba.core import interpreter, typeinfer
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import intrinsic
from numba.np import numpy_support

from nkcore._backends import Binary
from nkcore._backends.cpu import SCHEDULER
from nkcore._base import native
from nkcore._compiler import inspected, sites
from nkcore._compiler.assumptions import Assumptions
from nkcore._compiler.cpu import (
    bits,
    collectives,
    entry,
    grid_group,
    indices,
    libdevice,
    maths,
    memory,
    narrow,
    vectors,
)
from nkcore._compiler.cpu.atomics import atomic
from nkcore._compiler.cpu.pipeline import jit, lambdas_as_helpers, placeholders_resolved
from nkcore._compiler.frontend import bindings, calls, inference, numbers, overloads, walrus
from nkcore._compiler.frontend.numba_types import to_numba
from nkcore._compiler.frontend.translate import Translator
from nkcore._compiler.frontend.writes import written_arguments
from nkcore._compiler.options import Options
from nkcore._compiler.references import is_builtin, is_mapped
from nkcore._compiler.signature import Signature, command_format

_NAMESPACES = {"atomic": atomic, **memory.NAMESPACES}
_NAMES = {**indices.NAMES, **collectives.NAMES, **bits.NAMES, **_NAMESPACES, "cbrt": maths.cbrt}
_REPLACEMENTS = {
    **{id(getattr(cuda, name)): ours for name, ours in _NAMES.items()},
    **{
        id(getattr(getattr(cuda, space), name)): ours
        for space, members in _NAMESPACES.items()
        for name, ours in vars(members).items()
        if not name.startswith("_")
    },
    **{id(theirs): ours for theirs, ours in maths.REPLACEMENTS.items()},
    **dict.fromkeys(map(id, (np.float16, types.float16)), narrow.float16),
    id(ml_dtypes.bfloat16): narrow.bfloat16,
}
_HINTED = {id(getattr(cuda, n)): ours for n, ours in memory.HINTED.items() if hasattr(cuda, n)}
_NO_MEMORY = "the host has no memory for a block's shared and local arrays"


class _GpuOnly:
    """Fails when it is typed, so that the error carries the line that used it."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def _numba_type_(self) -> NoReturn:
        raise TypingError(f"{self._name} is not available on the CPU device")


@functools.cache
def _half_functions() -> ModuleType:
    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = libdevice.from_fp16(name) or _GpuOnly(f"cuda.fp16.{name}")
        cpu_target.typing_context.refresh()
        return vars(module).setdefault(name, found)

    module = ModuleType("cuda.fp16")
    vars(module)["__getattr__"] = find
    return module


class CpuTranslator(Translator):
    target = "cpu"

    def jit(self, function: FunctionType, options: dict[str, Any]) -> Any:
        # Inlining before types are known lets an argument be the shape of a shared array.
        return jit(function, options.get("fastmath") or False, options.get("inline") == "always")

    def declare(self, dispatcher: Any, signature: Any) -> None:
        result, *arguments = map(self.value, (signature.return_type, *signature.args))
        dispatcher.compile(tuple(arguments) if result is None else result(*arguments))

    def looks_inside(self, module: ModuleType) -> bool:
        name = module.__name__
        if name == "numba.cuda.fp16":
            return False
        is_ours = name in ("math", "numba", "numba.core.types", "numpy")
        return is_ours or name.startswith("numba.cuda") or super().looks_inside(module)

    def attribute(self, module: ModuleType, name: str) -> Any:
        if module is cuda and name == "fp16":  # numba-cuda adds it only as its compiler loads.
            return _half_functions()
        return super().attribute(module, name)

    def value(self, value: Any) -> Any:
        # Without numba-cuda, the shuffles and votes would pass for the user's device functions.
        return _REPLACEMENTS[id(value)] if id(value) in _REPLACEMENTS else super().value(value)

    def stand_in(self, function: Any) -> Any:
        return _REPLACEMENTS.get(id(function), function)

    def as_on_gpu(self, kind: Any) -> Any:
        if isinstance(kind, types.Array) and isinstance(kind.dtype, narrow.Narrow):
            return kind.copy(dtype=self.as_on_gpu(kind.dtype))
        if isinstance(kind, narrow.Narrow):
            return getattr(getattr(cuda, "types", None), kind.name, kind)
        return kind

    def substitute(self, value: Any) -> Any:
        ours = self._counterpart(value)
        if ours is not value:
            cpu_target.typing_context.refresh()  # It may be new, and typing may be under way.
        return ours

    def _counterpart(self, value: Any) -> Any:
        if id(value) in _HINTED:
            return self.value(_HINTED[id(value)])
        module, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
        is_cuda_object = type(value).__module__.startswith("numba.cuda")
        if name.rpartition(".")[2] == "fp16":
            return _half_functions()
        if is_cuda_object and str(value) in ("__nv_bfloat16", "bfloat16"):
            return narrow.bfloat16
        if type(value).__name__ == "ExternFunction":
            return _GpuOnly(f"{value.name}, which is linked CUDA C,")
        if hasattr(type(value), "__cuda_ndarray__") or is_mapped(value):
            return _GpuOnly("a device array as a global")
        if not module.startswith("numba.cuda"):
            # A user's own intrinsic may well be portable; lowering refuses it if it is not.
            return intrinsic(value._defn) if is_cuda_object and hasattr(value, "_defn") else value
        if isinstance(value, (types.Type, enum.EnumType, enum.Enum)):
            return value
        if name in ("literal_unroll", "literally"):
            return getattr(numba, name)
        if module == "numba.cuda.libdevice":
            return libdevice.from_libdevice(name) or _GpuOnly(f"cuda.libdevice.{name}")
        if vector := vectors.constructor(name):
            return vector
        if module == "numba.cuda.cg":
            return grid_group.this_grid if name == "this_grid" else _GpuOnly(f"cuda.cg.{name}")
        if "bf16" in module:
            return libdevice.from_bf16(name) or _GpuOnly(f"cuda.bf16.{name}")
        half = libdevice.from_fp16(name) if "fp16" in module else None
        return half or _GpuOnly(f"cuda.{getattr(value, '__qualname__', value)}")


new_translator = CpuTranslator


@contextlib.contextmanager
def _compiling(translator: Translator, is_builtin: bool) -> Iterator[None]:
    with (
        global_compiler_lock,
        overloads.copied(translator, cpu_target.target_context, templates, is_builtin),
        inference.extended(typeinfer),
        bindings.applied(interpreter.Interpreter),
        calls.as_in_python(numba.core),
        walrus.allowed(interpreter.Interpreter),
        lambdas_as_helpers(),
        placeholders_resolved(),
        narrow.known_to(cpu_target.target_context),
        numbers.known_to(cpu_target.target_context, "numba", is_builtin),
    ):
        yield


def _compile(dispatcher: Any, arguments: tuple[Any, ...]) -> Any:
    dispatcher.compile(types.void(*arguments))
    compiled = dispatcher.overloads[arguments]
    compiled.library._ensure_finalized()  # This links its helpers in.
    return compiled


def _imports(module: Any) -> tuple[str, ...]:
    declared = (*module.functions, *module.global_variables)
    return tuple(v.name for v in declared if v.is_declaration and not v.name.startswith("llvm."))


def to_binaries(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    translator: Translator,
    wanted: Sequence[Assumptions | None] = (None,),
) -> list[Binary]:
    if options.inspect:  # Site 0 stands for what has no line of its own.
        code = function.__code__
        translator.number(sites.ReportSite(sites.LINE, code.co_filename, code.co_firstlineno, ""))
    with _compiling(translator, is_builtin(function)):
        arguments = tuple(to_numba(kind, numpy_support.from_dtype) for kind in signature)
        kernel = bindings.kernel_for(translator, function, signature)
        compiled = _compile(jit(kernel, options.fastmath), arguments)
        return [_to_binary(function, signature, compiled, translator, each) for each in wanted]


def _to_binary(
    function: FunctionType,
    signature: Signature,
    compiled: Any,
    translator: Translator,
    assumed: Assumptions | None,
) -> Binary:
    places, inspect = list(translator.sites), translator.options.inspect
    if inspect and len(places) > inspected.SITE_MASK:
        raise TypingError(f"it is too long to {inspect}")
    thread = entry.Thread(compiled, is_builtin(function), places, assumed, inspect)
    code, no_memory = function.__code__, 0
    if thread.needs_heap:
        site = sites.ReportSite(sites.NO_MEMORY, code.co_filename, code.co_firstlineno, _NO_MEMORY)
        no_memory = translator.number(site)
    module = thread.over_grid(command_format(signature).size, bool(translator.sites), no_memory)
    has_addresses = any(v.name.startswith(entry.ADDRESS) for v in module.global_variables)
    if has_addresses:
        native.leak(compiled)  # The code holds addresses of objects in this process.
    return Binary(
        native.target_machine().emit_object(module),
        entry.ENTRY,
        written_arguments(compiled, translator),
        _imports(module),
        cacheable=not has_addresses,
        sites=tuple(translator.sites),
        shared_bytes=thread.shared_bytes,
        is_cooperative=thread.is_cooperative,
        traits=thread.traits(),
    )


def library_binary(name: str) -> Binary:
    """The scheduler or the inspector."""
    from nkcore._compiler.cpu.groups import run_blocks
    from nkcore._compiler.cpu.inspection.inspector import inspect

    function = run_blocks if name == SCHEDULER else inspect
    with _compiling(CpuTranslator(), True):
        arguments = (types.int64,) * function.py_func.__code__.co_argcount
        module = entry.export(_compile(function, arguments), name)
    return Binary(native.target_machine().emit_object(module), name, (), _imports(module))
