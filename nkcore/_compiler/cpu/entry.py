"""Wraps the code that Numba compiled for one thread in the loops over a grid."""

import functools
import re
import struct
from pathlib import Path
from string import Template
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.ir import Loc

from nkcore._backends import COMMAND_HEAD
from nkcore._backends.cpu import MAX_SHARED
from nkcore._base import native, round_up
from nkcore._compiler import sites
from nkcore._compiler.assumptions import Assumptions
from nkcore._compiler.cpu import guards, loops, placeholders, uniform
from nkcore._compiler.cpu.collectives import STOP
from nkcore._compiler.cpu.flow import Flow
from nkcore._compiler.cpu.indices import REGISTERS
from nkcore._compiler.cpu.inspection import instrument
from nkcore._compiler.cpu.memory import DECLARED_AT, SHARED
from nkcore._compiler.cpu.protocol import Stop
from nkcore._compiler.cpu.regions import OnResuming, Regions
from nkcore._compiler.frontend import assuming
from nkcore._compiler.inspected import INSPECTOR, Traits

ENTRY = "nk_kernel"
ADDRESS = "numba.dynamic.globals"  # Left unfolded, so that one which is really used can be seen.
_THREAD = "nk_thread"
_SHARED_CALL = re.compile(rf"(?:tail )?call ptr @{SHARED}\(i64 (\d+), i64 (\d+), i64 (\d+)\).*")
_STOP_SITE = re.compile(rf"call i64 @{STOP}\(i32 \d+, i32 (\d+)")
_THREAD_BODY = re.compile(rf"^define [^\n]*@{_THREAD}\(.*?^}}", re.MULTILINE | re.DOTALL)
_UMIN = "declare i32 @llvm.umin.i32(i32, i32)"


class Thread:
    """The code for one thread, with its helpers inlined and its placeholders filled in."""

    def __init__(
        self,
        compiled: Any,
        is_tuned: bool,
        places: list[sites.ReportSite],
        assumed: Assumptions | None,
        inspect: str,
    ) -> None:
        """A tuned kernel has no barriers, and its loops suit this device as they are."""
        self._machine = native.target_machine()
        caller = _thread_source(compiled, assumed)
        module = _with_caller(compiled, caller, _THREAD, self._machine, bool(inspect))
        self._instrumenter = instrument.Instrumenter(inspect, self._machine) if inspect else None
        source = self._instrumenter.rewrite(module) if self._instrumenter else str(module)
        source = self._place_shared_arrays(source)
        _refuse_what_was_not_inlined(source, places)
        self._module = native.parse(placeholders.fill_in(source, _THREAD), self._machine)
        self._flow = None if is_tuned else self._read_flow()
        on_resuming = functools.partial(instrument.on_resuming, places) if inspect else None
        self._regions = None if self._flow is None else _cut(self._flow, source, on_resuming)
        self.needs_heap = self._regions is not None and not self._regions.stack_bytes
        self.is_cooperative = self._regions is not None and self._regions.is_cooperative

    def traits(self) -> tuple[int, ...]:
        if self._instrumenter is None or self._regions is None:
            return ()
        stops, found = self._regions.stops, self._instrumenter
        has = found.has_fences, Stop.SYNC_WARP in stops, Stop.PAUSE in stops
        return Traits(self._regions.local_bytes, *has, found.instructions + 1)

    def _read_flow(self) -> Flow:
        _optimise(self._module, self._machine, unrolls=False, vectorises=False)
        return Flow(self._module.get_function(_THREAD))

    def _can_vectorise(self) -> bool:
        if (flow := self._flow) is None or self._instrumenter:
            return True
        if flow.loops():
            _optimise(unrolled := self._module.clone(), self._machine, vectorises=False)
            flow = Flow(unrolled.get_function(_THREAD))
        return not uniform.stalls_vectoriser(flow)

    def _place_shared_arrays(self, source: str) -> str:
        """Static arrays lie one after another, and all dynamic ones start where those end."""
        body = next(_THREAD_BODY.finditer(source))[0]
        arrays = {m[1]: (int(m[2]), int(m[3])) for m in _SHARED_CALL.finditer(body)}
        offsets, self.shared_bytes = {}, 0
        for name, (nbytes, alignment) in sorted(arrays.items(), key=lambda a: _rank(*a[1])):
            offsets[name] = round_up(self.shared_bytes, alignment)
            self.shared_bytes = offsets[name] + nbytes
        if self.shared_bytes > MAX_SHARED:
            raise TypingError(
                f"its shared arrays take {self.shared_bytes} bytes, and a block has {MAX_SHARED}",
                DECLARED_AT[int(max(arrays, key=arrays.__getitem__))],
            )
        placed = _SHARED_CALL.sub(
            lambda call: f"getelementptr i8, ptr %shared, i64 {offsets[call[1]]}", body
        )
        return source.replace(body, placed)

    def over_grid(self, command_bytes: int, has_report: bool, no_memory_site: int) -> Any:
        """An optimised module that defines ENTRY and nothing else."""
        report_at = sites.report_offset(command_bytes) if has_report else 0
        layout = {
            "COMMAND_BYTES": max(command_bytes, report_at + 8),
            "PARAMETERS_AT": struct.calcsize(COMMAND_HEAD),
            "REPORT_AT": report_at,
        }
        source = str(self._module)
        if self._regions is not None:
            rest = _THREAD_BODY.sub("", source)
            regions = self._regions.source(self.shared_bytes, no_memory_site, layout)
            declared = "" if _UMIN in rest else _UMIN
            if self._instrumenter and f"declare void @{INSPECTOR}(" not in rest:
                declared += f"\n{instrument.DECLARATIONS[INSPECTOR]}"
            module = native.parse("\n".join([rest, declared, regions]), self._machine)
        else:
            grid = Template(Path(__file__).with_name("grid.ll").read_text()).substitute(layout)
            module = native.parse(grid, self._machine)
            copies = guards.source(self._flow, next(_THREAD_BODY.finditer(source))[0])
            module.link_in(native.parse(f"{source}\n{copies}", self._machine))
        _inline_into(ENTRY, module, self._machine)
        _optimise(module, self._machine, vectorises=self._can_vectorise())
        return module


def _cut(flow: Flow, source: str, on_resuming: OnResuming | None) -> Regions | None:
    """`None` if each thread can run from start to end by itself."""
    has_stops = loops.add_stops(flow, bool(on_resuming)) or f"@{STOP}(" in source
    is_scheduled = has_stops or f"@{SHARED}(" in source or on_resuming
    return Regions(flow, on_resuming) if is_scheduled else None


def _rank(nbytes: int, alignment: int) -> tuple[bool, int]:
    return not nbytes, -alignment


def _refuse_what_was_not_inlined(source: str, places: list[sites.ReportSite]) -> None:
    rest = _THREAD_BODY.sub("", source)
    if array := _SHARED_CALL.search(rest):
        what, place = "declare a shared array", DECLARED_AT[int(array[1])]
    elif stop := _STOP_SITE.search(rest):
        site = places[int(stop[1])]
        what, place = f"call {site.text}", Loc(site.filename, site.line)
    else:
        return
    raise TypingError(
        f"on the CPU device, a recursive function cannot {what}, nor can one chosen at run time",
        place,
    )


def export(compiled: Any, name: str) -> Any:
    """An optimised module with a function of 64-bit integers, callable from C by this name."""
    module, machine = ir.Module(), native.target_machine()
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(compiled.fndesc.argtypes))
    function = ir.Function(module, signature, name)
    _call_and_return(ir.IRBuilder(function.append_basic_block()), compiled, function.args)
    linked = _with_caller(compiled, str(module), name, machine)
    _optimise(linked, machine)
    return linked


def _with_caller(compiled: Any, source: str, name: str, machine: Any, tidy: bool = False) -> Any:
    module = native.parse(source, machine)
    module.link_in(native.parse(compiled.library.get_llvm_str(), machine))
    _inline_into(name, module, machine, tidy)
    return module


def _thread_source(compiled: Any, assumed: Assumptions | None) -> str:
    """`nk_thread` unpacks the parameters, laid out as for a GPU, and calls the kernel."""
    module, i32 = ir.Module(), ir.IntType(32)
    packer = compiled.target_context.get_arg_packer(compiled.fndesc.argtypes)
    block = ir.LiteralStructType(packer.argument_types)
    arguments = {
        "parameters": block.as_pointer(),
        **dict.fromkeys(REGISTERS, i32),
        "report": ir.IntType(64),
        "dynamic": i32,
        "shared": cgutils.voidptr_t,
    }
    thread = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments.values()), _THREAD)
    for argument, name in zip(thread.args, arguments, strict=True):
        argument.name = name
    builder = ir.IRBuilder(thread.append_basic_block())
    flat = [
        builder.load(cgutils.gep_inbounds(builder, thread.args[0], 0, index))
        for index in range(len(block.elements))
    ]
    if assumed is not None:
        flat = assuming.parameters(builder, compiled, flat, assumed)
    _call_and_return(builder, compiled, packer.from_arguments(builder, flat))
    return str(module)


def _call_and_return(builder: Any, compiled: Any, values: Any) -> None:
    convention, description = compiled.target_context.call_conv, compiled.fndesc
    signature = description.restype, description.argtypes
    callee_type = convention.get_function_type(*signature)
    callee = ir.Function(builder.module, callee_type, description.mangled_name)
    # The status is dropped: as on a GPU, a thread that raises just stops.
    convention.call_function(builder, callee, *signature, values)
    builder.ret_void()


def _inline_into(root: str, module: Any, machine: Any, tidy: bool = False) -> None:
    """With `tidy`, inlining also folds the structs that keep loop counters in memory."""
    for function in module.functions:
        if not function.is_declaration and function.name != root:
            function.linkage = "internal"
            if not any(b"noinline" in attribute for attribute in function.attributes):
                function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration and not variable.name.startswith(ADDRESS):
            variable.linkage = "internal"
    llvm = native.llvm()
    manager = llvm.create_new_module_pass_manager()
    if tidy:
        manager.add_sroa_pass()
    manager.add_always_inliner_pass()
    manager.add_global_dead_code_eliminate_pass()
    manager.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _optimise(module: Any, machine: Any, unrolls: bool = True, vectorises: bool = True) -> None:
    """Unless it vectorises, each loop is left with one way in and one back edge."""
    llvm = native.llvm()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3 if unrolls else 2)
    tuning.loop_vectorization = tuning.slp_vectorization = vectorises
    tuning.loop_unrolling, tuning.loop_interleaving = unrolls, vectorises
    passes = llvm.create_pass_builder(machine, tuning)
    manager = passes.getModulePassManager()
    if not vectorises:
        manager.add_loop_simplify_pass()
    manager.run(module, passes)
