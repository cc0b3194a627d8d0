"""How code on a GPU finds its launch's report: as a last parameter, handed down through calls."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nkcore._compiler.frontend.checks import Checks
from nkcore._compiler.frontend.counted_loops import CountedLoops
from nkcore._compiler.frontend.division import ShortDivision
from nkcore._compiler.frontend.operators import OperatorChecks
from nkcore._compiler.frontend.patching import add_parameter

_PLACEHOLDER = "nkcore_report"

_i32, _i64 = ir.IntType(32), ir.IntType(64)


def _call(builder: Any, name: str, result: Any) -> Any:
    signature = ir.FunctionType(result, [])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [])


class _GpuChecks(Checks):
    def report_address(self) -> Any:
        return _call(self.builder, _PLACEHOLDER, _i64)

    def block_and_thread(self) -> list[Any]:
        names = [f"{register}.{axis}" for register in ("ctaid", "tid") for axis in "xyz"]
        return [_call(self.builder, f"llvm.nvvm.read.ptx.sreg.{name}", _i32) for name in names]


@functools.cache
def with_checks(lowering: type) -> type:
    bases = _GpuChecks, CountedLoops, OperatorChecks, ShortDivision, lowering
    return type("Lower", bases, {"divides_to_unroll": True})


def _calls(function: Any) -> Iterator[Any]:
    for block in function.blocks:
        yield from (call for call in block.instructions if isinstance(call, ir.CallInstr))


def _callee(call: Any) -> str | None:
    return getattr(call.callee, "name", None)


def pass_report_down(kernel: Any, modules: Iterable[Any]) -> None:
    """Add the parameter to the kernel, and to every function on the way to a placeholder."""
    functions = [function for module in modules for function in module.functions]
    callees = [(function.name, set(map(_callee, _calls(function)))) for function in functions]
    takers = {_PLACEHOLDER, kernel.name}
    while found := {name for name, called in callees if called & takers} - takers:
        takers |= found
    for function in functions:
        if function.name in takers:
            add_parameter(function, _i64, "report")
            for call in _calls(function):
                if _callee(call) in takers:
                    call.operands.append(function.args[-1])
                    call._clear_string_cache()
    for placeholder in functions:
        if placeholder.name == _PLACEHOLDER:
            placeholder.linkage = "internal"
            ir.IRBuilder(placeholder.append_basic_block()).ret(placeholder.args[0])
