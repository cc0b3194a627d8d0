"""Compiles a built-in kernel's slowest helpers in children, while the caller compiles the rest.

The kernel knows them by their annotations. NVVM still sees all the code together, and inlines it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from nkcore._backends import Binary
from nkcore._compiler import forked
from nkcore._compiler.numba_cuda import target
from nkcore._compiler.options import Options
from nkcore._compiler.signature import Signature, from_annotation, parameters_of


@dataclass(eq=False)
class _LinkedModules:
    """As much of a numba-cuda library as linking needs."""

    modules: list[str]


class _Declaring(target.GpuTranslator):
    def __init__(self, helpers: Mapping[str, Any], results: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self._symbols, self._results = list(helpers), results
        for symbol, helper in helpers.items():
            declared = target.numba_cuda().declare_device(symbol, _signature(helper))
            self._done[id(helper)] = helper, declared

    def complete(self, library: Any) -> None:
        made = self._results()
        library._linking_libraries.update(_LinkedModules(made[symbol]) for symbol in self._symbols)


def _signature(helper: Any) -> Any:
    returned = from_annotation(helper.py_func.__annotations__["return"])
    return target.numba_type(returned)(*map(target.numba_type, parameters_of(helper.py_func)))


def _to_llvm(helper: Any, symbol: str, arch: str) -> list[str]:
    signature = _signature(helper)
    with target.compiling_for(arch, translator := target.new_translator(), True):
        dispatcher = translator.value(helper)
        compiled = dispatcher.compile_device(signature.args, signature.return_type)
    name = compiled.fndesc.llvm_func_name
    compiled.library.get_function(name).linkage = "linkonce_odr"  # Gone once it is inlined.
    return [module.replace(name, symbol) for module in compiled.library.llvm_strs]


def to_binary(
    function: FunctionType, signature: Signature, options: Options, arch: str, slow: Sequence[Any]
) -> Binary:
    """Raises `KeyError` if a child fails."""
    helpers = {f"nk_{helper.__name__}": helper for helper in slow}
    jobs = {name: functools.partial(_to_llvm, h, name, arch) for name, h in helpers.items()}
    with forked.running(jobs) as results:
        translator = _Declaring(helpers, results)
        return target.to_binaries(function, signature, options, arch, translator)[0]
