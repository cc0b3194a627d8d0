"""What a function refers to from outside its own body."""

import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = {"numba", "numba_cuda", "numpy", "ml_dtypes"}
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_library(module_name: str | None) -> bool:
    """Whether a module's contents are fixed by the versions of Python, NumPy and Numba."""
    name = (module_name or "").partition(".")[0]
    if name in sys.stdlib_module_names:  # Unless it is the user's own wave.py or signal.py.
        return (getattr(sys.modules.get(name), "__file__", None) or _STANDARD).startswith(_STANDARD)
    return name in _LIBRARIES


def is_builtin(function: FunctionType) -> bool:
    return str(function.__module__).startswith("nkcore.kernels.")


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def code_of(function: FunctionType) -> CodeType:
    """Its code as written. pytest rewrites `assert` into something that Numba cannot compile."""
    code = function.__code__
    if "@pytest_ar" not in code.co_names:
        return code
    module = compile("".join(linecache.getlines(code.co_filename)), code.co_filename, "exec")
    for original in code_objects(module):
        if (original.co_name, original.co_firstlineno) == (code.co_name, code.co_firstlineno):
            return original
    return code


def names_in(function: FunctionType) -> list[str]:
    """Every global and attribute name in the function and in those nested in it."""
    return sorted({name for code in code_objects(code_of(function)) for name in code.co_names})


def jitted_source(value: Any) -> FunctionType | None:
    """The Python function behind a `@cuda.jit`, `@njit` or `@nk.kernel` object."""
    source = getattr(value, "__dict__", {}).get("py_func")
    return source if isinstance(source, FunctionType) else None


def fixed_signatures(dispatcher: Any) -> list[Any]:
    """The signatures that a function was declared with; calls are cast to these."""
    return [] if getattr(dispatcher, "_can_compile", True) else dispatcher.nopython_signatures
