"""Copies of a kernel and its helpers, bound to one target.

A copy shares the original's code object, so no source text is needed and errors keep their lines.
The user's own dispatchers are never compiled: code they had cached could be older than the globals
in the cache key.
"""

import builtins
import contextlib
import inspect
import warnings
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from nkcore._compiler.extensions import jitable_options
from nkcore._compiler.frontend import float8, lang, nonlocals
from nkcore._compiler.options import Options
from nkcore._compiler.references import (
    LANG,
    code_of,
    fixed_signatures,
    has_try,
    is_library,
    jitted_source,
    uses_in,
)
from nkcore._compiler.sites import ReportSite
from nkcore.kernels import python_builtins

_OWNER = "__nkcore_translator__"
_LOCALS = "__nkcore_locals__"
_DEBUG = "__nkcore_debug__"
_F = TypeVar("_F", bound=Callable[..., Any])


def translator_of(function: FunctionType) -> "Translator | None":
    owner: Translator | None = function.__globals__.get(_OWNER)
    return owner


def local_types(function: FunctionType) -> dict[str, Any]:
    """A helper's `locals=`. It is a new dictionary, because Numba adds to it."""
    return dict(function.__globals__.get(_LOCALS, {}))


def refuses_zero_divisors(function: FunctionType) -> bool:
    """In a numba-cuda program, if it had `debug=True` itself. A helper does not inherit that."""
    return bool(function.__globals__.get(_DEBUG))


def without_star(function: _F) -> _F:
    """Shows Numba keyword-only parameters as ordinary ones, which it binds as Python does."""
    found = inspect.signature(function).parameters.values()
    if named := {p.name for p in found if p.kind is p.KEYWORD_ONLY}:
        shown = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) if p.name in named else p for p in found]
        # No `def` could have them after a default or after `*args`, but they bind all the same.
        vars(function)["__signature__"] = inspect.Signature(shown, __validate_parameters__=False)
    return function


class _ModuleView(ModuleType):
    """A module whose attributes are translated as the compiler asks for them."""

    def __init__(self, module: ModuleType, find: Callable[[ModuleType, str], Any]) -> None:
        super().__init__(module.__name__)
        self.__dict__["__getattr__"] = lambda name: find(module, name)


class Translator:
    """Subclasses say how to compile a helper, and what stands for a library's objects."""

    target: str  # Numba's name for it

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()
        self.checked = self.options.checked
        self.has_member = False  # Whether an argument is an `IntEnum`'s.
        self.has_try = False
        self.sites: dict[ReportSite, int] = {}
        self.overloaded: set[tuple[Any, Any]] = set()  # a program's overloads in use: name, type
        self.warned: set[tuple[str, str, int]] = set()
        self._done: dict[int, tuple[Any, Any]] = {}

    def number(self, site: ReportSite) -> int:
        return self.sites.setdefault(site, len(self.sites))

    def warn(self, message: str, loc: Any) -> None:
        """Once, though Numba may go over a line many times."""
        if (message, loc.filename, loc.line) not in self.warned:
            warnings.warn_explicit(message, RuntimeWarning, loc.filename, loc.line)
            self.warned.add((message, loc.filename, loc.line))

    def jit(self, function: FunctionType, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def declare(self, dispatcher: Any, signature: Any) -> None:
        raise NotImplementedError

    def substitute(self, value: Any) -> Any:
        return value

    def stand_in(self, function: Any) -> Any:
        """What compiled code calls in place of a library's function."""
        return function

    def builtin(self, name: str) -> Any:
        """What the user's code calls in place of one of Python's functions, or else `None`."""
        is_replaced = name == "sum" and self.options.promotion == "numpy"
        return self.value(python_builtins.sum) if is_replaced else None

    def as_on_gpu(self, kind: Any) -> Any:
        return kind

    def looks_inside(self, module: ModuleType) -> bool:
        return module.__name__ in ("ml_dtypes", LANG) or not is_library(module.__name__)

    def attribute(self, module: ModuleType, name: str) -> Any:
        return self.value(getattr(module, name))

    def kernel(self, function: FunctionType) -> FunctionType:
        copy = self._blank_copy(function)
        copy.__globals__[_DEBUG] = self.options.jit.debug and self.options.jit.is_served
        self._bind(copy, function)
        return copy

    def helper(self, copy: FunctionType, options: dict[str, Any]) -> Any:
        copy.__globals__[_DEBUG] = options.get("debug") and self.options.jit.is_served
        if declared := options.get("locals"):
            copy.__globals__[_LOCALS] = {name: self.value(kind) for name, kind in declared.items()}
            options = {**options, "inline": "never"}  # Numba's inlining would drop them.
        return self.jit(copy, options)

    def value(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        if (ours := lang.source_of(value)) is not None:
            return self.value(ours)
        options = jitable_options(value)
        if (source := jitted_source(value) if options is None else value) is not None:
            copy = self._blank_copy(source)
            theirs = getattr(value, "targetoptions", {}) | {"locals": getattr(value, "locals", {})}
            helper = self.helper(copy, options or theirs)
            self._done[id(value)] = value, helper  # Before its body, which may call it.
            self._bind(copy, source)
            for signature in fixed_signatures(value):
                self.declare(helper, signature)
            if fixed_signatures(value):
                helper.disable_compile()
            return helper
        if isinstance(value, ModuleType) and self.looks_inside(value):
            translated: Any = _ModuleView(value, self.attribute)
        elif type(value) is tuple:
            translated = tuple(map(self.value, value))
        elif type(value) is np.ndarray:  # Numba would only point at a large or strided one.
            translated = value.copy("A")
        elif id(value) in float8.BY_CLASS:
            translated = float8.BY_CLASS[id(value)]
        else:
            translated = self.substitute(value)
        self._done[id(value)] = value, translated
        return translated

    def _blank_copy(self, function: FunctionType) -> FunctionType:
        nonlocals.refuse_lost_writes(function.__code__)
        self.has_try |= has_try(function.__code__)
        namespace = {
            "__name__": function.__module__,
            "__builtins__": function.__globals__.get("__builtins__", builtins),
            _OWNER: self,
        }
        cells = tuple(CellType() for _ in function.__closure__ or ())
        defaults = self.value(function.__defaults__)
        copy = FunctionType(code_of(function), namespace, None, defaults, cells)
        copy.__kwdefaults__ = {k: self.value(v) for k, v in (function.__kwdefaults__ or {}).items()}
        copy.__annotations__ = function.__annotations__  # An overload's must match its typer's.
        return without_star(copy)

    def _bind(self, copy: FunctionType, function: FunctionType) -> None:
        for name, *_ in uses_in(copy.__code__)[0]:
            if name in function.__globals__:
                copy.__globals__[name] = self.value(function.__globals__[name])
            elif not is_library(function.__module__) and (ours := self.builtin(name)):
                copy.__globals__[name] = ours
        for new, old in zip(copy.__closure__ or (), function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Numba says which one is not set yet.
                new.cell_contents = self.value(old.cell_contents)
