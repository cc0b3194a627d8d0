"""A digest of all that a kernel's machine code depends on: its body, helpers and globals."""

import dis
import enum
import hashlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from nkcore._compiler.references import (
    code_objects,
    code_of,
    fixed_signatures,
    is_library,
    jitted_source,
    names_in,
)


class _Opaque(Exception):
    """The value's meaning is set elsewhere, as an `@overload`'s or an `@intrinsic`'s is."""


def fingerprint(function: FunctionType, with_lines: bool) -> str | None:
    """`None` if the function depends on something whose changes could not be noticed."""
    digest = _Digest(with_lines)
    try:
        digest.add_function(function)
    except _Opaque:
        return None
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self, with_lines: bool) -> None:
        self.hash = hashlib.sha256()
        self._with_lines = with_lines
        self._seen: dict[object, int] = {}

    def _add(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode())

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._add(self._seen.setdefault(key, len(self._seen)))
        return is_new

    def add_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        names = names_in(function)
        self._add_value(code_of(function), names)
        self._add_value(function.__defaults__, names)
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                raise _Opaque from None
            self._add_value(contents, names)
        for code in code_objects(code_of(function)):
            for instruction in dis.get_instructions(code):
                if (
                    instruction.opname == "LOAD_GLOBAL"
                    and instruction.argval in function.__globals__
                ):
                    self._add(instruction.argval)
                    self._add_value(function.__globals__[instruction.argval], names)

    def _add_value(self, value: Any, names: list[str]) -> None:
        """`names` are the attributes that the code in question might look up on the value."""
        self._add(type(value).__name__)
        if isinstance(value, enum.Enum):
            self._add(value.name)
            self._add_value(type(value), names)
        elif isinstance(value, (np.ndarray, np.generic)):
            self._add(value.dtype, value.shape, value.flags.f_contiguous)
            self.hash.update(value.tobytes())
        elif value is None or value is ... or isinstance(value, (int, float, complex, str, bytes)):
            self._add(value)
        elif isinstance(value, (tuple, frozenset)):
            self._add(len(value), getattr(value, "_fields", None))
            for item in value if isinstance(value, tuple) else sorted(value, key=repr):
                self._add_value(item, names)
        elif isinstance(value, CodeType):
            self._add_code(value, names)
        elif isinstance(value, ModuleType):
            self._add_module(value, names)
        elif (source := jitted_source(value)) is not None:
            options = sorted(getattr(value, "targetoptions", {}).items())
            self._add(options, getattr(value, "locals", None), fixed_signatures(value))
            self.add_function(source)
        elif isinstance(value, enum.EnumType):
            self._add_value(
                tuple((k, m.value) for k, m in vars(value)["_member_map_"].items()), names
            )
        elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            self._add(value._fields, getattr(value, "_field_defaults", None))
        else:
            self._add_library_object(value)

    def _add_code(self, code: CodeType, names: list[str]) -> None:
        self._add(code.co_name, code.co_code, code.co_exceptiontable, code.co_argcount)
        self._add(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        if self._with_lines:
            self._add(code.co_filename, code.co_firstlineno, code.co_linetable)
        self._add_value(code.co_consts, names)

    def _add_module(self, module: ModuleType, names: list[str]) -> None:
        self._add(module.__name__)
        if not is_library(module.__name__) and self._is_new((module, tuple(names))):
            if "__getattr__" in vars(module):
                raise _Opaque
            for name in names:
                if name in vars(module):
                    self._add(name)
                    self._add_value(vars(module)[name], names)

    def _add_library_object(self, value: Any) -> None:
        if isinstance(value, (np.dtype, np.ufunc)):
            self._add(value)
        elif is_library(type(value).__module__) and hasattr(value, "is_precise"):  # a Numba type
            self._add(str(value))
        elif hasattr(value, "__qualname__") and is_library(getattr(value, "__module__", None)):
            self._add(value.__module__, value.__qualname__)
        else:
            raise _Opaque
