"""A kernel's parameters: which are constants, and where keywords and defaults go."""

import enum
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from nkcore._base import as_dtype
from nkcore._compiler.references import jitted_source
from nkcore._compiler.signature import ConstType

_PLAIN = (bool, int, float, complex, str, enum.Enum, np.generic)


class Const:
    """Annotate a kernel's parameter with it, and each value gets code of its own.

    The value may be a number, a tuple, a dtype, a string or a device function.
    """

    __module__ = "nkcore"  # Stored pickles of kernels name it.


class Parameters:
    def __init__(self, function: FunctionType) -> None:
        self._function, code = function, function.__code__
        self.where = f"{code.co_filename}:{code.co_firstlineno}: kernel {function.__name__}"
        self.signature = inspect.signature(function, follow_wrapped=False)
        found = self.signature.parameters.values()
        if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in found):
            raise TypeError(
                f"{self.where} must take only plain positional parameters; take out the * or **, "
                "since a launch can give any parameter by keyword"
            )
        self.names = tuple(parameter.name for parameter in found)
        self.constants = {p.name for p in found if self._is_const(p.annotation)}
        self._orders: dict[tuple[Any, ...], Callable[[Any], Any]] = {}

    def _is_const(self, annotation: Any) -> bool:
        if not isinstance(annotation, str):
            return annotation is Const
        first, *rest = annotation.split(".")
        if first not in self._function.__globals__:  # A local import, or an unpickled function.
            return annotation.rpartition(".")[2] == "Const"
        found = self._function.__globals__[first]
        return (
            functools.reduce(lambda owner, name: getattr(owner, name, None), rest, found) is Const
        )

    def in_order(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """An argument for each parameter."""
        defaults = self._function.__defaults__ or ()
        if not named and 0 <= (missing := len(self.names) - len(args)) <= len(defaults):
            return (*args, *defaults[len(defaults) - missing :])
        pick = self._orders.get(call := (len(args), len(defaults), *named))
        if pick is None:
            pick = self._orders[call] = self._find_order(len(args), list(named), len(defaults))
        found: tuple[Any, ...] = pick((*args, *named.values(), *defaults))
        return found

    def _find_order(self, given: int, keywords: list[str], defaults: int) -> Callable[[Any], Any]:
        """Picks each parameter's value from the positional ones, the keywords and the defaults."""
        names, kernel = self.names, f"{self.where}({', '.join(self.names)})"
        for name in keywords:
            if name not in names[self._function.__code__.co_posonlyargcount :]:
                raise TypeError(f"{kernel} takes no keyword {name}; use a parameter's name")
            if name in names[:given]:
                raise TypeError(f"{kernel} got {name} by position and by keyword; leave one out")
        listed = [*names[:given], *keywords, *names[len(names) - defaults :]]
        if (missing := [name for name in names if name not in listed]) or given > len(names):
            advice = f"pass {', '.join(missing)} too" if missing else "leave out the rest"
            raise TypeError(
                f"{kernel} takes {len(names)} arguments, not {given + len(keywords)}; {advice}"
            )
        return operator.itemgetter(*map(listed.index, names)) if names[1:] else lambda all: all[:1]

    def refuse_clash(self, keyword: str, value: object, by_position: int) -> None:
        """For a keyword that is nkcore's own in this call."""
        if value is not None and keyword in self.names[by_position:]:
            raise TypeError(
                f"{self.where}: {keyword}= could be nkcore's or the kernel's; give the kernel's "
                "by position"
            )

    def constant_type(self, position: int, value: Any) -> ConstType | None:
        """Members of a plain `Enum` and device functions are constants with no annotation."""
        if (name := self.names[position]) in self.constants:
            return ConstType(self._as_constant(name, value))
        is_member = isinstance(value, enum.Enum) and not isinstance(value, int)
        is_function = callable(value) and jitted_source(value) is not None
        return ConstType(value) if is_member or is_function else None

    def _as_constant(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            items = [self._as_constant(name, item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if type(value).__name__ == "dtype" or isinstance(value, np.dtype):  # PyTorch's too
            dtype = as_dtype(value)
            return dtype.type if dtype.names is None and dtype.kind not in "mMSU" else dtype
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
            raise TypeError(f"{self.where}: {name} is {value}, which does not fit in 64 bits")
        is_code = callable(value) and type(value).__hash__ is not None
        if (
            value is None
            or is_code
            or (isinstance(value, _PLAIN) and not isinstance(value, np.void))
        ):
            return value
        raise TypeError(
            f"{self.where}: {name} is an nk.Const, which must be a number, a tuple, a dtype, a "
            f"string or a device function, not {type(value).__name__}; pass a tuple for a list, "
            "or take the annotation off for an array"
        )
