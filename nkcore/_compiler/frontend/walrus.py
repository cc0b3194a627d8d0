"""Lets a kernel use `:=`.

Numba turns `$1 = f(); i = $1` into `i = f()`, although the expression around `:=` still reads `$1`.
"""

import contextlib
from typing import Any

from nkcore._compiler.frontend.definitions import ir_module, operation, variables_in
from nkcore._compiler.frontend.patching import patched


def allowed(interpreter: Any) -> contextlib.AbstractContextManager[None]:
    """`interpreter` is the target's class that turns bytecode into Numba's IR."""
    theirs = interpreter._end_current_block

    def end_block(self: Any) -> None:
        block = self.current_block
        before = [(each, each.target) for each in block.body if operation(each) == "Assign"]
        theirs(self)
        read = {variable.name for each in block.body for variable in variables_in(each)}
        for statement, temporary in before:
            if statement.target is not temporary and temporary.name in read:
                copy = ir_module(block).Assign(statement.target, temporary, statement.loc)
                at = next(at for at, each in enumerate(block.body) if each is statement)
                block.body.insert(at + 1, copy)
                self.definitions[temporary.name].append(statement.target)

    return patched(interpreter, _end_current_block=end_block)
