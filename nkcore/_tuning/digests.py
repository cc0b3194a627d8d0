"""Tells when `launch`, `reference` or a value in the space has been edited.

They are any Python, which a kernel's fingerprint cannot follow. This one covers a function's code,
and the numbers, arrays and functions of its own module that it names.
"""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from nkcore._compiler.fingerprint import Reach
from nkcore._compiler.references import uses_in


def digest_of(value: Any) -> str:
    return hashlib.sha256(repr(list(_parts(value, {}))).encode()).hexdigest()


def _parts(value: Any, seen: dict[FunctionType, None]) -> Iterator[object]:
    if isinstance(value, tuple):
        for item in value:
            yield list(_parts(item, seen))
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, *value.keywords.items()), seen)
    elif inspect.ismethod(value):
        yield from _parts(value.__func__, seen)
    elif isinstance(value, FunctionType):
        yield value.__name__
        if value not in seen and value.__globals__ is next(iter(seen), value).__globals__:
            seen[value] = None
            yield from _parts((value.__code__, *_named_in(value)), seen)
    else:
        reach = Reach().of_value(value, set())
        yield type(value).__name__ if reach.opaque else reach.digest


def _named_in(function: FunctionType) -> Iterator[object]:
    yield function.__defaults__, *(function.__kwdefaults__ or {}).items()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            yield cell.cell_contents
    for name, *_ in uses_in(function.__code__)[0]:
        yield function.__globals__.get(name)
