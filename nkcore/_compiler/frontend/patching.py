"""Numba has few ways to pass things in, so ours stand in for its own under its compiler lock."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir


@contextlib.contextmanager
def patched(owner: object, **attributes: object) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name in attributes:
            if name in own:
                setattr(owner, name, own[name])
            elif name in vars(owner):
                delattr(owner, name)


def lowered_first(
    context: Any, ours: Callable[[Any, Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """`ours` gives the lowering for a function and a signature, or None to leave it to Numba."""
    theirs = type(context).get_function

    def find(self: Any, function: Any, signature: Any, *rest: Any, **keywords: Any) -> Any:
        if lower := ours(getattr(function, "typing_key", function), signature):
            return lambda builder, values, *_: lower(self, builder, signature, values)
        return theirs(self, function, signature, *rest, **keywords)

    return patched(type(context), get_function=find)


def add_parameter(function: Any, kind: Any, name: str) -> Any:
    """To an LLVM function that Numba has already declared."""
    before = function.ftype
    function.ftype = ir.FunctionType(before.return_type, [*before.args, kind])
    function.type = function.ftype.as_pointer()
    function.args = (*function.args, ir.Argument(function, kind, name))
    return function.args[-1]
