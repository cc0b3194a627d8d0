"""What a function refers to from outside its own body."""

import contextlib
import dis
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

LANG = "nkcore.lang"
_LIBRARIES = {"numba", "numba_cuda", "numpy", "ml_dtypes"}
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_library(module_name: str | None) -> bool:
    """Whether a module's contents are fixed by the versions of Python, NumPy, Numba and us."""
    name = (module_name or "").partition(".")[0]
    if name in sys.stdlib_module_names:  # Unless it is the user's own wave.py or signal.py.
        return (getattr(sys.modules.get(name), "__file__", None) or _STANDARD).startswith(_STANDARD)
    return module_name == LANG or (name in _LIBRARIES and ".tests." not in str(module_name))


def is_mapped(value: Any) -> bool:
    """Whether it is a NumPy array that a kernel uses in place, as numba-cuda's managed ones are."""
    return isinstance(value, np.ndarray) and hasattr(value, "__cuda_ndarray__")


def is_builtin(function: FunctionType) -> bool:
    return str(function.__module__).startswith("nkcore.kernels.")


def inner_functions(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def has_try(code: CodeType) -> bool:
    """Generators and comprehensions have exception tables too, but no handler."""
    handled = (each for each in code_objects(code) if each.co_exceptiontable)
    return any(s.opname == "PUSH_EXC_INFO" for each in handled for s in dis.get_instructions(each))


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in inner_functions(code):
        yield from code_objects(inner)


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


@functools.lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> tuple[tuple[tuple[str, ...], ...], frozenset[str]]:
    """The outer variables that it reads, each with the attributes that follow; its operators."""
    paths: list[list[str]] = []
    operators = set()
    for nested in code_objects(code):
        path: list[str] = []
        for step in dis.get_instructions(nested):
            is_free = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
            if is_free or step.opname == "LOAD_GLOBAL":
                paths.append(path := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                path = []
            if step.opname in ("BINARY_OP", "COMPARE_OP"):
                symbol = step.argrepr.removeprefix("bool(").removesuffix(")")
                operators |= {symbol, symbol.removesuffix("=")}
    return tuple(dict.fromkeys(map(tuple, paths))), frozenset(operators)


def home_of(value: Any) -> str:
    """The module that defined it, whatever `functools.wraps` has made of a function."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or type(value).__module__)


def cell_values(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def jitted_source(value: Any) -> FunctionType | None:
    """The Python function behind a `@cuda.jit`, `@njit` or `@nk.kernel` object."""
    source = getattr(value, "__dict__", {}).get("py_func")
    return source if isinstance(source, FunctionType) else None


def fixed_signatures(dispatcher: Any) -> list[Any]:
    """The signatures that a function was declared with; calls are cast to these."""
    return [] if getattr(dispatcher, "_can_compile", True) else dispatcher.nopython_signatures
