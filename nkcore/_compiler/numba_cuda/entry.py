"""A kernel's first instructions: a wait for the one before it, and what it may assume."""

import re
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nkcore._compiler.assumptions import ALIGNMENT, Assumptions
from nkcore._compiler.frontend import assuming

_FIRST_CAPABILITY = (9, 0)
# The assembler may move a load through the read-only cache to before the wait.
_READ_ONLY_LOAD = re.compile(r"\.nc\b|\bldg\b|\bldu\b|invariant\.load")
_TOUCHES_NO_MEMORY = re.compile(
    r"__nv_|llvm\.(?!nvvm)|llvm\.nvvm\.read\.ptx\.sreg\.(n?tid|n?ctaid|laneid|warpsize)"
)
# The last makes a pointer to memory that may be an argument's.
_MAY_TALK = ("atomicrmw", "cmpxchg", "fence", "load atomic", "store atomic", "inttoptr")


def can_wait(library: Any, capability: tuple[int, int]) -> bool:
    """Then the driver may start it early. Linked code cannot be searched for such loads."""
    if capability < _FIRST_CAPABILITY or library._linking_files or library.use_cooperative:
        return False
    return not any(_READ_ONLY_LOAD.search(str(module)) for module in library.modules)


def threads_may_talk(library: Any) -> bool:
    """Then `noalias` would keep a value in a register while another thread changes it."""
    functions = [function for module in library.modules for function in module.functions]
    defined = {function.name for function in functions if function.blocks}

    def may_talk(instruction: Any) -> bool:
        callee = instruction.callee if isinstance(instruction, ir.CallInstr) else None
        if isinstance(callee, ir.InlineAsm):
            return bool(callee.side_effect) or "[" in callee.asm
        if callee is not None:
            return callee.name not in defined and not _TOUCHES_NO_MEMORY.match(callee.name)
        return instruction.opname in _MAY_TALK

    blocks = (block for function in functions for block in function.blocks)
    return any(may_talk(instruction) for block in blocks for instruction in block.instructions)


def add_wait(kernel: Any) -> Any:
    builder = ir.IRBuilder()
    builder.position_at_start(kernel.entry_basic_block)
    return _opaque(builder, "griddepcontrol.wait;")


def _opaque(builder: Any, text: str, *pointers: Any) -> Any:
    declared = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
    return builder.asm(declared, text, "l," * len(pointers) + "~{memory}", pointers, True)


def add_assumptions(
    kernel: Any, wait: Any, compiled: Any, assumed: Assumptions, apart: Sequence[int]
) -> None:
    """The kernel gets new parameters, and the old ones' names stand for what is known of them."""
    builder, former = ir.IRBuilder(), kernel.args
    builder.position_at_start(kernel.entry_basic_block)
    kernel.args = tuple(ir.Argument(kernel, parameter.type) for parameter in former)
    starts = assuming.array_starts(compiled)
    pointers = [kernel.args[starts[array][0] + assuming.DATA] for array in apart]
    for pointer in pointers:
        pointer.add_attribute("noalias")
    if wait is not None:
        # Memory that this may write is not loaded before it, nor through the read-only cache.
        builder.position_after(wait)
        _opaque(builder, "", *pointers)
    for (start, _), is_aligned in zip(starts, assumed.aligned, strict=True):
        kernel.args[start + assuming.DATA].attributes.align = ALIGNMENT * is_aligned
    known = assuming.parameters(builder, compiled, kernel.args, assumed)
    for parameter, value in zip(former, known, strict=True):
        builder.select(cgutils.true_bit, value, value)._name = parameter.name
