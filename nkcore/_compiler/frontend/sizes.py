"""Works out the sizes of shared and local arrays, and `lang.load`'s count, as literals."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError

from nkcore._compiler.frontend.constants import (
    Constants,
    NotConstant,
    Overflows,
    drop_unused,
    extents,
)
from nkcore._compiler.frontend.definitions import assignments, ir_module
from nkcore._compiler.frontend.translate import translator_of
from nkcore._compiler.frontend.weak_typing import has_weak_numbers

_REMEDY = (
    "make it of literals, globals, closure variables and parameters annotated nk.Const, or for a "
    "size that changes use cuda.shared.array(0, dtype) and the launch's sharedmem"
)
_OVERFLOW = "this size overflows the type of an integer that it is made of; convert that with int()"


def _widened(value: Any, node: Any) -> Any:
    """By Numba's rules a kernel computes in 64 bits."""
    return int(value) if isinstance(value, np.integer) else value


class ConstantSizes:
    """Mixed into a target's `TypeInferer`, because only that knows a helper's literal arguments."""

    func_ir: Any
    typevars: Any
    _skip_recursion: bool

    def build_constraint(self) -> None:
        code, ir = self.func_ir, ir_module(self.func_ir)
        translator = translator_of(code.func_id.func)
        assert translator is not None
        admit = (lambda value, _: value) if has_weak_numbers(code.func_id.func) else _widened
        constants, replaced = Constants(code, translator, self.typevars, admit), list[Any]()
        self._allocators: list[str] = []
        found = []
        for block, statement in assignments(code):
            if size := constants.size_in(statement.value):
                self._allocators.append(statement.value.func.name)
                try:
                    found.append((block, statement, size, extents(constants.of(size))))
                except Overflows:
                    raise TypingError(_OVERFLOW, statement.loc) from None
                except (NotConstant, TypeError):
                    continue  # Its type may yet be a literal.
            elif count := constants.count_in(statement.value):
                found.append((block, statement, count[0], (max(count[1], 0),)))
        # A recursive call is typed by a copy, which must leave the original's code as it is.
        for block, statement, size, shape in () if self._skip_recursion else found:
            call, loc = statement.value, statement.loc
            if min(shape, default=0) < 0 or math.prod(shape) >> 63:
                raise TypingError(f"a shared or local array cannot have the shape {shape}", loc)
            literal = block.scope.redefine(f"{statement.target.name}$size", loc)
            value = ir.Global("size", shape[0] if len(shape) == 1 else shape, loc)
            at = next(at for at, each in enumerate(block.body) if each is statement)
            block.body.insert(at, ir.Assign(value, literal, loc))
            code._definitions[literal.name] = [value]
            place, keyword = (0, "shape") if call.func.name in self._allocators else (2, "n")
            call.args = [literal if at == place else each for at, each in enumerate(call.args)]
            call.kws = [(name, literal if name == keyword else each) for name, each in call.kws]
            replaced.append(size)
        drop_unused(code, replaced)
        super().build_constraint()  # type: ignore[misc]

    def resolve_call(self, function: Any, kinds: Any, named: Any) -> Any:
        if any(self.typevars[name].type == function for name in self._allocators):
            size = kinds[0] if kinds else dict(named).get("shape", types.Tuple([]))
            parts = size if isinstance(size, types.BaseTuple) else [size]
            if not all(isinstance(part, types.IntegerLiteral) for part in parts):
                raise TypingError(
                    f"the shape of a shared or local array must be constant integers; {_REMEDY}"
                )
        return super().resolve_call(function, kinds, named)  # type: ignore[misc]
