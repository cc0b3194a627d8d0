"""Begins a kernel with a wait for the one before it, so that the driver may start it early."""

import re
from typing import Any

from llvmlite import ir

_FIRST_CAPABILITY = (9, 0)
# The assembler may move a load through the read-only cache to before the wait.
_READ_ONLY_LOAD = re.compile(r"\.nc\b|\bldg\b|\bldu\b|invariant\.load")


def add_wait(kernel: Any, library: Any, capability: tuple[int, int]) -> bool:
    """Returns whether it could. Linked code cannot be searched for such loads."""
    if capability < _FIRST_CAPABILITY or library._linking_files:
        return False
    if any(_READ_ONLY_LOAD.search(str(module)) for module in set(library.modules)):
        return False
    builder = ir.IRBuilder()
    builder.position_at_start(kernel.entry_basic_block)
    builder.asm(ir.FunctionType(ir.VoidType(), []), "griddepcontrol.wait;", "~{memory}", [], True)
    return True
