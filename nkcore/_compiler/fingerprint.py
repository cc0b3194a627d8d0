"""One walk over all that a kernel's machine code depends on: its body, helpers and globals.

It gives the disk cache its key, and a launch the variables to keep an eye on.
"""

import builtins
import enum
import hashlib
import operator
import struct
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from nkcore._compiler import extensions
from nkcore._compiler.references import (
    code_of,
    fixed_signatures,
    home_of,
    is_library,
    is_mapped,
    jitted_source,
    uses_in,
)

MISSING = object()
_DATA = (int, float, complex, str, bytes, tuple, np.ndarray, np.generic)
_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "lshift": "<<",
    "rshift": ">>",
    "xor": "^",
    "and_": "&",
    "iand": "&",
    "or_": "|",
    "ior": "|",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_UNSPELLED = {"bool", "static_getitem", "static_setitem", "getiter", "iternext", None}


class Variable(NamedTuple):
    """A global, a module's attribute, a closure's cell or a function's code, as it was read."""

    label: str
    holder: Any
    name: str
    value: Any

    def now(self) -> Any:
        return _read(self.holder, self.name)


def _read(holder: dict[str, Any] | CellType | FunctionType, name: str) -> Any:
    try:
        return holder[name] if isinstance(holder, dict) else getattr(holder, name)
    except (KeyError, ValueError):
        return MISSING


def fingerprint(
    function: FunctionType, with_lines: bool, constants: tuple[Any, ...] = ()
) -> str | None:
    """`None` if the function depends on something whose changes could not be noticed."""
    reach = Reach(with_lines).of_kernel(function, constants)
    return None if reach.opaque else reach.digest


class Reach:
    def __init__(self, with_lines: bool = False) -> None:
        self.variables: dict[tuple[int, str], Variable] = {}
        # Nearly every kernel has some of these, and a launch should not pay for watching them.
        self.rarely_changed: dict[tuple[int, str], Variable] = {}
        self.arrays: list[tuple[str, Any]] = []  # with the label of the variable that led to each
        self.opaque: list[Any] = []  # Their meaning is set elsewhere, as an `@overload`'s is.
        self.words: set[Any] = set()  # every name, string and operator that was met
        self._hash = hashlib.sha256()
        self._with_lines = with_lines
        self._seen: dict[object, int] = {}
        self._passed_modules: list[tuple[str, ModuleType]] = []
        self._label = ""

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def of_kernel(self, function: FunctionType, constants: tuple[Any, ...] = ()) -> "Reach":
        self._add_function(function)  # A launch passes the defaults itself.
        self._add_value(constants)
        known = -1
        while known < len(self._seen):
            known = len(self._seen)
            self._add_passed_modules()
            for extension in extensions.registered():
                if self._may_meet(extension):
                    self._add_opaque(extension.code)
        return self

    def of_value(self, value: Any, words: set[Any]) -> "Reach":
        self.words |= words
        self._add_value(value)
        self._add_passed_modules()
        return self

    def _may_meet(self, extension: extensions.Extension) -> bool:
        """Whether it changes a library's function, an attribute or an operator that may be used."""
        subject, name = extension.subject, extension.name
        if callable(subject) and not is_library(home_of(subject)):
            return False  # It is met by way of a variable, or not at all.
        if isinstance(name, str) and subject is getattr(operator, name, MISSING):
            symbol = _SYMBOLS.get(name) or _SYMBOLS.get(name.removeprefix("i"))
            return symbol is None or bool({name, symbol} & self.words)
        name = name.rpartition(".")[2] if isinstance(name, str) else None
        return name in self.words or name in _UNSPELLED

    def _add(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._add(self._seen.setdefault(key, len(self._seen)))
        return is_new

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        code, is_users = code_of(function), not is_library(home_of(function))
        if is_users:  # IPython's autoreload gives a function other code in place.
            label = self._label or function.__name__
            self._note(label, function, "__code__", is_watched=bool(self._label))
        self._add_value(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        paths, operators = uses_in(code)
        self.words |= operators
        for name, *attributes in paths:
            if name in cells:
                self._add_path(name, cells[name], "cell_contents", attributes, is_users)
            elif name in function.__globals__:
                self._add_path(name, function.__globals__, name, attributes, is_users)
            elif is_users:
                self._note(
                    name, function.__globals__, name, is_watched=False
                )  # It may be shadowed.
                self._add_attribute("", builtins, name, attributes)

    def _note(self, label: str, holder: Any, name: str, is_watched: bool) -> None:
        noted = self.variables if is_watched else self.rarely_changed
        noted.setdefault((id(holder), name), Variable(label, holder, name, _read(holder, name)))

    def _add_helper(self, function: FunctionType) -> None:
        is_new = function not in self._seen
        self._add_function(function)
        if is_new:
            self._add_value((function.__defaults__, *(function.__kwdefaults__ or {}).items()))

    def _add_path(
        self, label: str, holder: Any, name: str, attributes: list[str], is_users: bool = True
    ) -> None:
        """A variable, and the attributes that are looked up on it there and then."""
        if (value := _read(holder, name)) is MISSING:
            return
        is_module = isinstance(value, ModuleType)
        if is_users:
            is_import = is_module and _is_imported_as(value, label.rpartition(".")[2])
            self._note(label, holder, name, is_watched=not is_import)
        self._add(label)
        if is_module and attributes:
            self._add_attribute(label, value, attributes[0], attributes[1:])
        else:
            outer, self._label = self._label, label if is_users else ""
            self._add_value(value)
            self._label = outer

    def _add_attribute(self, label: str, module: ModuleType, name: str, rest: list[str]) -> None:
        self._add(module.__name__)
        members, label = vars(module), f"{label}.{name}".removeprefix(".")
        if is_library(module.__name__):
            self._add_library_attribute(label, members, name, rest)
        elif name in members:
            self._add_path(label, members, name, rest)
        elif "__getattr__" in members or type(module) is not ModuleType:
            self.opaque.append(module)

    def _add_library_attribute(
        self, label: str, members: dict[str, Any], name: str, rest: list[str]
    ) -> None:
        """Only what a program may have put there, since the library's own may load lazily."""
        if (value := members.get(name, MISSING)) is MISSING:
            return
        if isinstance(value, ModuleType) and is_library(value.__name__):
            if rest and not value.__name__.startswith("numba.cuda."):  # Compiling fills those.
                self._add_library_attribute(f"{label}.{rest[0]}", vars(value), rest[0], rest[1:])
            return
        self._note(label, members, name, is_watched=False)
        is_foreign = isinstance(value, ModuleType) or not is_library(home_of(value))
        is_renamed = getattr(value, "__name__", name) != name
        if is_foreign or is_renamed or isinstance(value, _DATA) or jitted_source(value):
            self._add_path(label, members, name, rest, is_users=False)

    def _add_passed_modules(self) -> None:
        """Any function may be handed these, and so may look up any word on them."""
        for label, module in self._passed_modules:  # It grows meanwhile.
            for word in sorted(self.words):
                if (module, word) not in self._seen and self._is_new((module, word)):
                    self._add_attribute(label, module, word, [])

    def _add_value(self, value: Any) -> None:
        self._add(type(value).__name__)
        if isinstance(value, enum.Enum):
            self._add(value.name)
            self._add_value(type(value))
        elif is_mapped(value):  # The code holds its address.
            self._add_opaque(value)
        elif isinstance(value, (np.ndarray, np.generic)):
            self._add(value.dtype, value.shape, value.flags.f_contiguous)
            self._hash.update(value.tobytes())
            if self._label and isinstance(value, (np.ndarray, np.void)):
                self.arrays.append((self._label, value))
        elif isinstance(value, (float, complex)):
            self._add(struct.pack("dd", value.real, value.imag))  # A NaN's repr has no sign.
        elif value is None or value is ... or isinstance(value, (int, str, bytes)):
            self._add(value)
            self.words.update([value] * isinstance(value, str))  # It may go to `getattr`.
        elif isinstance(value, (tuple, frozenset)):
            self._add(len(value), getattr(value, "_fields", None))
            for item in value if isinstance(value, tuple) else sorted(value, key=repr):
                self._add_value(item)
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, ModuleType):
            self._add(value.__name__)
            if self._is_new(value):
                self._passed_modules.append((self._label, value))
        elif (source := jitted_source(value)) is not None:
            options = sorted(getattr(value, "targetoptions", {}).items())
            self._add(options, getattr(value, "locals", None), fixed_signatures(value))
            self._add_helper(source)
        elif (jitable := extensions.jitable_options(value)) is not None:
            self._add(sorted(jitable.items()))
            self._add_helper(value)
        elif isinstance(value, enum.EnumType):
            self._add(issubclass(value, int))
            self._add_value(tuple((k, m.value) for k, m in vars(value)["_member_map_"].items()))
        elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            self._add(value._fields)
            self._add_value(tuple(getattr(value, "_field_defaults", {}).items()))
        else:
            self._add_library_object(value)

    def _add_code(self, code: CodeType) -> None:
        self._add(code.co_name, code.co_code, code.co_exceptiontable, code.co_argcount)
        self._add(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
        self._add(code.co_flags, code.co_kwonlyargcount)
        if self._with_lines:
            self._add(code.co_filename, code.co_firstlineno, code.co_linetable)
        self.words.update(code.co_names)
        self._add_value(code.co_consts)

    def _add_library_object(self, value: Any) -> None:
        if isinstance(value, (np.dtype, np.ufunc)):
            self._add(value)
        elif is_library(type(value).__module__) and hasattr(value, "is_precise"):  # a Numba type
            self._add(str(value))
        elif hasattr(value, "__qualname__") and is_library(home_of(value)):
            self._add(home_of(value), value.__qualname__)
        else:
            self._add_opaque(value)
        self.words.add(str(getattr(value, "__name__", "")))

    def _add_opaque(self, value: Any) -> None:
        """It may run at compile time and read anything. Its own variables are still followed."""
        self.opaque.append(value)
        source = getattr(value, "__dict__", {}).get("_defn", value)  # an intrinsic's
        if not isinstance(source, FunctionType):
            self._add(id(value))
        elif source not in self._seen:
            self._add_helper(source)
            for overload in extensions.overloads_of(value):
                self._add_opaque(overload.code)


def _is_imported_as(module: ModuleType, name: str) -> bool:
    return is_library(module.__name__) and module.__name__.rpartition(".")[2] == name
