"""Copies of functions that keep the globals of this moment.

numba-cuda compiles a function with a signature where it is defined. nkcore may compile it later,
for another layout or as part of a kernel, and must then read the same values.
"""

import contextlib
import functools
import weakref
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from nkcore._compiler.fingerprint import Reach
from nkcore._compiler.references import fixed_signatures, is_library, jitted_source, uses_in
from nkcore._memory.callers import warn_caller

_ESSENTIAL = {"__name__", "__builtins__"}
_first_seen: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def freeze(dispatcher: Any) -> None:
    """Its own name, which is not set yet, stands for itself."""
    function = dispatcher.py_func
    dispatcher.py_func = _Freezer({function.__name__: dispatcher}).function(function)


def warn_of_changed_helpers(kernel: FunctionType) -> None:
    """numba-cuda compiles a helper once for its argument types, and nkcore with each kernel."""
    for variable in Reach().of_kernel(kernel).variables.values():
        helper = variable.value
        if getattr(type(helper), "is_served", False) and not fixed_signatures(helper):
            now = Reach().of_kernel(helper.py_func).digest
            if _first_seen.setdefault(helper, now) != now:
                warn_caller(
                    f"a global of {helper.__name__} has changed since another kernel called it. "
                    f"Kernel {kernel.__name__} gets the new value, where numba-cuda keeps the old "
                    "one for the same argument types; pass what changes as an argument."
                )


class _Freezer:
    def __init__(self, unset: dict[str, Any]) -> None:
        self._unset = unset
        self._made: dict[int, Any] = {}

    def function(self, original: FunctionType) -> FunctionType:
        code, theirs = original.__code__, original.__globals__
        names = {name: value for name, value in theirs.items() if name in _ESSENTIAL}
        cells = {name: CellType() for name in code.co_freevars}
        values = {name: theirs[name] for name, *_ in uses_in(code)[0] if name in theirs}
        for name, cell in zip(code.co_freevars, original.__closure__ or (), strict=True):
            values.pop(name, None)
            with contextlib.suppress(ValueError):
                values[name] = cell.cell_contents
        unset, self._unset = self._unset, {}
        values = {**unset, **{name: self._value(value) for name, value in values.items()}}
        for name, *attributes in uses_in(code)[0]:
            self._follow(values.get(name), attributes)
        for name, value in values.items():
            if name in cells:
                cells[name].cell_contents = value
            else:
                names[name] = value
        made = FunctionType(code, names, None, original.__defaults__, tuple(cells.values()))
        made.__kwdefaults__ = original.__kwdefaults__
        return functools.update_wrapper(made, original)  # type: ignore[return-value]

    def _follow(self, module: Any, attributes: list[str]) -> None:
        """Such as `config.TILE`, in the copy of that module."""
        if isinstance(module, ModuleType) and attributes and not is_library(module.__name__):
            members, name = vars(module), attributes[0]
            if name in members:
                members[name] = self._value(members[name])
                self._follow(members[name], attributes[1:])

    def _value(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, tuple):
            items = tuple(map(self._value, value))
            return value._make(items) if hasattr(value, "_make") else items
        source = jitted_source(value)
        if type(value) is np.ndarray:
            made: Any = value.copy("A")
        elif isinstance(value, ModuleType) and not is_library(value.__name__):
            vars(made := ModuleType(value.__name__)).update(vars(value))
        elif source and not is_library(source.__module__) and not fixed_signatures(value):
            made = _FrozenHelper(value)
        else:
            return value
        self._made[id(value)] = self._made[id(made)] = made
        if source is not None:  # Only now, since it may call itself.
            made.py_func = self.function(source)
        return made


class _FrozenHelper:
    """All that nkcore's compiler reads of a `@cuda.jit` or `@njit` function."""

    def __init__(self, helper: Any) -> None:
        self.targetoptions = getattr(helper, "targetoptions", {})
        self.locals = getattr(helper, "locals", {})
