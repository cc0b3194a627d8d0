"""Numba-CUDA source to object code for the CPU device, with Numba's CPU target."""

from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numba
from numba import cuda, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError

from nkcore import _native
from nkcore._backends import Binary
from nkcore._compiler.cpu import entry, indices, maths
from nkcore._compiler.cpu.atomics import atomic
from nkcore._compiler.numba_types import to_numba
from nkcore._compiler.options import Options
from nkcore._compiler.signature import Signature, command_format
from nkcore._compiler.translate import Translator
from nkcore._compiler.writes import written_arguments
from nkcore._dtypes import DType, is_bfloat16

_REPLACEMENTS = {
    **{id(getattr(cuda, name)): ours for name, ours in indices.NAMES.items()},
    **{id(getattr(cuda.atomic, n)): f for n, f in vars(atomic).items() if not n.startswith("_")},
    **{id(theirs): ours for theirs, ours in maths.REPLACEMENTS.items()},
    id(cuda.atomic): atomic,
    id(cuda.warpsize): 32,
}


class _Unavailable:
    """Fails when it is typed, so that the error carries the line that used it."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def _numba_type_(self) -> NoReturn:
        raise TypingError(f"{self._name} is not available on the CPU device")


class CpuTranslator(Translator):
    def jit(self, function: FunctionType, options: dict[str, Any]) -> Any:
        function.__globals__["print"] = _Unavailable("print")
        return numba.njit(
            function,
            fastmath=options.get("fastmath") or False,
            error_model="numpy",
            boundscheck=False,
            _nrt=False,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
        )

    def declare(self, dispatcher: Any, signature: Any) -> None:
        dispatcher.compile(signature)

    def looks_inside(self, module: ModuleType) -> bool:
        name = module.__name__
        is_ours = name in ("math", "numba") or name.startswith("numba.cuda")
        return is_ours or super().looks_inside(module)

    def substitute(self, value: Any) -> Any:
        if id(value) in _REPLACEMENTS:
            return _REPLACEMENTS[id(value)]
        is_cuda = str(getattr(value, "__module__", "")).startswith("numba.cuda")
        if is_cuda and not isinstance(value, types.Type):
            return _Unavailable(f"cuda.{getattr(value, '__qualname__', value)}")
        return value


new_translator = CpuTranslator


def _element_type(dtype: DType) -> Any:
    if dtype == "float16" or is_bfloat16(dtype):
        raise TypingError(f"kernels on the CPU device cannot take {dtype}")
    return numba.from_dtype(dtype)


def to_binary(
    function: FunctionType,
    signature: Signature,
    options: Options,
    arch: str,
    translator: Translator,
) -> Binary:
    arguments = tuple(to_numba(kind, _element_type) for kind in signature)
    with global_compiler_lock:
        dispatcher = translator.jit(translator.kernel(function), {"fastmath": options.fastmath})
        dispatcher.compile(types.void(*arguments))
        compiled = dispatcher.overloads[arguments]
        module = entry.build(compiled, command_format(signature).size)
    declared = (*module.functions, *module.global_variables)
    imports = [v.name for v in declared if v.is_declaration and not v.name.startswith("llvm.")]
    if compiled.library.has_dynamic_globals:
        _native.leak(compiled)  # The code holds addresses of objects in this process.
    return Binary(
        _native.target_machine().emit_object(module),
        entry.ENTRY,
        written_arguments(compiled),
        tuple(imports),
        cacheable=not compiled.library.has_dynamic_globals,
    )
