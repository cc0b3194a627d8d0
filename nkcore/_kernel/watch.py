"""Warns when a variable that was compiled into a kernel has another value."""

import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from nkcore._compiler.fingerprint import MISSING, Reach, Variable
from nkcore._memory.callers import warn_caller

_COMPARED_EACH_TIME = 1024  # bytes; larger arrays take at most one part in _REST of the time
_REST = 100
_PLAIN = (int, float, complex, str, np.number, np.bool_)
_SOURCE = """
def check():
    try:
        if {}: return
    except (KeyError, ValueError): pass
    review()
"""


class Watch:
    """`check` is on the hot path, so it is generated: one `is` for each variable."""

    __slots__ = (
        "_arrays",
        "_constants",
        "_function",
        "_kept",
        "_names",
        "_reach",
        "_told",
        "check",
    )

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._constants: tuple[Any, ...] = ()  # that it was given, since a function has globals
        self._kept: dict[int, Any] = {}
        self._told: set[str] = set()
        self._look(Reach())

    @property
    def has_variables(self) -> bool:
        return bool(self._reach.variables)

    def start(self, constants: tuple[Any, ...]) -> None:
        """The kernel has just been compiled, with the values of this moment."""
        self._told = set()
        self._constants += tuple(c for c in constants if callable(c) or isinstance(c, tuple))
        self._look(Reach().of_kernel(self._function, self._constants))
        # Code may hold their addresses, as it does a device array's.
        self._kept.update((id(value), value) for value in self._reach.opaque)

    def _look(self, reach: Reach) -> None:
        names: dict[str, Any] = {"review": self.review, "clock": time.monotonic, "due": 0.0}
        tests = []
        for i, (label, holder, name, value) in enumerate(reach.variables.values()):
            names |= {f"h{i}": holder, f"v{i}": value}
            read = f"[{name!r}]" if isinstance(holder, dict) else f".{name}"
            tests += [f"h{i}{read} is v{i}"] * (label not in self._told)
        distinct = {id(array): (label, array) for label, array in reach.arrays}.values()
        arrays = [(label, a, _state(a)) for label, a in distinct if label not in self._told]
        for i, (_, array, state) in enumerate(arrays):
            names |= {f"a{i}": array, f"s{i}": state}
            is_same = f"(a{i}.tobytes(), a{i}.shape, a{i}.dtype) == s{i}"
            tests.append(is_same if array.nbytes <= _COMPARED_EACH_TIME else "clock() < due")
        if tests:
            source = _SOURCE.format(" and ".join(dict.fromkeys(tests)))
            exec(compile(source, "<launcher>", "exec"), names)
        self._reach, self._arrays, self._names = reach, arrays, names
        self.check: Callable[[], None] | None = names.get("check")

    def review(self) -> None:
        reach, names, began = self._reach, self._names, time.monotonic()
        changed = {label: "" for label, array, was in self._arrays if _state(array) != was}
        names["due"] = began + _REST * (time.monotonic() - began)
        has_moved = False
        for i, variable in enumerate((*reach.variables.values(), *reach.rarely_changed.values())):
            now = variable.now()
            if now is names.get(f"v{i}", variable.value) or variable.label in self._told:
                continue
            if now is not MISSING and not self._is_equal(variable.value, now):
                changed[variable.label] = _from_and_to(variable, now)
            elif isinstance(now, _PLAIN):
                names[f"v{i}"] = now
            else:
                has_moved = True
        if changed or has_moved:
            self._told |= changed.keys()
            self._look(Reach().of_kernel(self._function, self._constants))
        if changed:
            self._warn(", ".join(label + values for label, values in changed.items()))

    def _is_equal(self, old: Any, new: Any) -> bool:
        return len({Reach().of_value(one, self._reach.words).digest for one in (old, new)}) == 1

    def _warn(self, changes: str) -> None:
        name = self._function.__name__
        warn_caller(
            f"kernel {name} was compiled before a change to {changes}, and keeps the old value "
            f"for the argument types that it has had. Define {name} again, or pass what changes "
            "as an argument."
        )


def _state(array: Any) -> tuple[Any, ...]:
    return array.tobytes(), array.shape, array.dtype


def _from_and_to(variable: Variable, now: Any) -> str:
    is_plain = isinstance(variable.value, _PLAIN) and isinstance(now, _PLAIN)
    return f" (from {variable.value!r} to {now!r})" if is_plain else ""
