"""Keeps the assignments to a `nonlocal` variable in Python's order, or refuses them.

Numba has no cells. Such an assignment lasts only because its function is inlined into the one that
owns the variable, and only the first in that function does.
"""

import contextlib
import dis
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from numba.core.errors import TypingError
from numba.core.ir import Loc

from nkcore._compiler.frontend.patching import patched


def refuse_lost_writes(code: CodeType, owned_by_caller: Collection[str] = ()) -> None:
    """For a function that is compiled by itself, and those inside it."""
    allowed = set(owned_by_caller)
    for name, line in _writes(code):
        if name not in allowed:
            raise TypingError(
                f"this assignment to nonlocal {name} would be lost; return the value, or assign it "
                f"once, in a function that is defined and called in the one that owns {name}",
                Loc(code.co_filename, line),
            )
        allowed.remove(name)
    for inner in _inner_functions(code):
        refuse_lost_writes(inner, code.co_cellvars)


def read_in_order(interpreter: Any) -> contextlib.AbstractContextManager[None]:
    """In `c + f()`, Numba reads `c` after the call, since it sees no assignment between the two."""
    theirs = interpreter.op_LOAD_DEREF

    def load(self: Any, step: Any, *args: Any, **named: Any) -> None:
        theirs(self, step, *args, **named)
        if step.opname != "LOAD_DEREF":  # From Python 3.13 it also loads the cell for a closure.
            return
        source = getattr(self.current_block.body[-1].value, "name", None)
        inner = _inner_functions(self.func_id.func.__code__)
        if any(name == source for each in inner for name, _ in _writes(each)):
            self.assigner = type(self.assigner)()  # It forgets which variables are copies.

    return patched(interpreter, op_LOAD_DEREF=load)


def _inner_functions(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _writes(code: CodeType) -> Iterator[tuple[str, int | None]]:
    """The name and line of each assignment to a variable from outside."""
    for step in dis.get_instructions(code) if code.co_freevars else ():
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            yield step.argval, step.positions and step.positions.lineno
