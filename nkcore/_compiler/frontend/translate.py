"""Copies of a kernel and its helpers, bound to one target.

A copy shares the original's code object, so no source text is needed and errors keep their lines.
The user's own dispatchers are never compiled: code they had cached could be older than the globals
in the cache key.
"""

import builtins
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from nkcore._compiler.frontend.overloads import jitable_options
from nkcore._compiler.references import (
    code_of,
    fixed_signatures,
    is_library,
    jitted_source,
    names_in,
)
from nkcore._compiler.sites import ReportSite

_OWNER = "__nkcore_translator__"


def translator_of(function: FunctionType) -> "Translator | None":
    owner: Translator | None = function.__globals__.get(_OWNER)
    return owner


class _ModuleView(ModuleType):
    """A module whose attributes are translated as the compiler asks for them."""

    def __init__(self, module: ModuleType, find: Callable[[ModuleType, str], Any]) -> None:
        super().__init__(module.__name__)
        self.__dict__["__getattr__"] = lambda name: find(module, name)


class Translator:
    """Subclasses say how to compile a helper, and what stands for a library's objects."""

    def __init__(self, checked: bool = False) -> None:
        self.checked = checked
        self.sites: dict[ReportSite, int] = {}
        self._done: dict[int, tuple[Any, Any]] = {}

    def number(self, site: ReportSite) -> int:
        return self.sites.setdefault(site, len(self.sites))

    def jit(self, function: FunctionType, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def declare(self, dispatcher: Any, signature: Any) -> None:
        raise NotImplementedError

    def substitute(self, value: Any) -> Any:
        return value

    def options_if_jitable(self, value: Any) -> dict[str, Any] | None:
        """With options, a `@register_jitable` function is copied and checked like any helper."""
        return jitable_options(value)

    def looks_inside(self, module: ModuleType) -> bool:
        return not is_library(module.__name__)

    def attribute(self, module: ModuleType, name: str) -> Any:
        return self.value(getattr(module, name))

    def kernel(self, function: FunctionType) -> FunctionType:
        copy = self._blank_copy(function)
        self._bind(copy, function)
        return copy

    def value(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        options = self.options_if_jitable(value)
        if (source := jitted_source(value) if options is None else value) is not None:
            copy = self._blank_copy(source)
            helper = self.jit(copy, options or getattr(value, "targetoptions", {}))
            helper.locals = getattr(value, "locals", {})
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
        else:
            translated = self.substitute(value)
        self._done[id(value)] = value, translated
        return translated

    def _blank_copy(self, function: FunctionType) -> FunctionType:
        namespace = {
            "__name__": function.__module__,
            "__builtins__": function.__globals__.get("__builtins__", builtins),
            _OWNER: self,
        }
        cells = tuple(CellType() for _ in function.__closure__ or ())
        defaults = self.value(function.__defaults__)
        return FunctionType(code_of(function), namespace, None, defaults, cells)

    def _bind(self, copy: FunctionType, function: FunctionType) -> None:
        for name in names_in(function):
            if name in function.__globals__:
                copy.__globals__[name] = self.value(function.__globals__[name])
        for new, old in zip(copy.__closure__ or (), function.__closure__ or (), strict=True):
            new.cell_contents = self.value(old.cell_contents)
