"""Wraps the code that Numba compiled for one thread in the loops over a grid."""

import re
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nkcore import _native
from nkcore._compiler.cpu.indices import PLACEHOLDER, REGISTERS

ENTRY = "nk_kernel"
_THREAD = "nk_thread"
_PLACEHOLDER_CALL = re.compile(rf"(?:tail )?call i32 @{re.escape(PLACEHOLDER)}(\w+\.\w)\(\).*")
_THREAD_BODY = re.compile(rf"^define [^\n]*@{_THREAD}\(.*?^}}", re.MULTILINE | re.DOTALL)


def build(compiled: Any, command_bytes: int) -> Any:
    """An optimised module that defines ENTRY and nothing else."""
    machine = _native.target_machine()
    module = _native.parse(_thread_source(compiled), machine)
    module.link_in(_native.parse(compiled.library.get_llvm_str(), machine))
    _inline_into(_THREAD, module, machine)
    source = _THREAD_BODY.sub(
        lambda body: _PLACEHOLDER_CALL.sub(r"add i32 %\1, 0", body[0]), str(module)
    )
    if _PLACEHOLDER_CALL.search(source):
        raise TypeError("on the CPU device, a recursive function cannot read thread indices")
    loops = Path(__file__).with_name("grid.ll").read_text()
    module = _native.parse(loops.replace("$COMMAND_BYTES", str(command_bytes)), machine)
    module.link_in(_native.parse(source, machine))
    _inline_into(ENTRY, module, machine)
    tuning = _native.llvm().create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    passes = _native.llvm().create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _thread_source(compiled: Any) -> str:
    """`nk_thread` unpacks the parameters, laid out as for a GPU, and calls the kernel."""
    context, description = compiled.target_context, compiled.fndesc
    module = ir.Module()
    packer = context.get_arg_packer(description.argtypes)
    block = ir.LiteralStructType(packer.argument_types)
    signature = ir.FunctionType(ir.VoidType(), [block.as_pointer(), *[ir.IntType(32)] * 12])
    thread = ir.Function(module, signature, _THREAD)
    parameters, *registers = thread.args
    for register, name in zip(registers, REGISTERS, strict=True):
        register.name = name
    builder = ir.IRBuilder(thread.append_basic_block())
    flat = [
        builder.load(cgutils.gep_inbounds(builder, parameters, 0, index))
        for index in range(len(block.elements))
    ]
    kernel_type = context.call_conv.get_function_type(description.restype, description.argtypes)
    kernel = ir.Function(module, kernel_type, description.mangled_name)
    # The status is dropped: as on a GPU, a thread that raises just stops.
    context.call_conv.call_function(
        builder,
        kernel,
        description.restype,
        description.argtypes,
        packer.from_arguments(builder, flat),
    )
    builder.ret_void()
    return str(module)


def _inline_into(root: str, module: Any, machine: Any) -> None:
    for function in module.functions:
        if not function.is_declaration and function.name != root:
            function.linkage = "internal"
            if not any(b"noinline" in attribute for attribute in function.attributes):
                function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"
    llvm = _native.llvm()
    manager = llvm.create_new_module_pass_manager()
    manager.add_always_inliner_pass()
    manager.add_global_dead_code_eliminate_pass()
    manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
