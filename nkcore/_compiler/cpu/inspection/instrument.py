"""Makes a kernel tell the inspector of each access to memory.

It works on LLVM's instructions before they are optimised, so it also sees the accesses inside
Numba's own functions, and none that an optimiser would have added, merged or moved.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from numba.core.errors import TypingError

from nkcore._base import native
from nkcore._compiler import inspected
from nkcore._compiler.cpu.flow import Flow, defined_by, opcode, operands
from nkcore._compiler.cpu.indices import PLACEHOLDER
from nkcore._compiler.cpu.marks import LINE, RAN
from nkcore._compiler.cpu.placeholders import FUNCTION
from nkcore._compiler.cpu.protocol import Stop
from nkcore._compiler.inspected import ATOMIC, INSPECTOR, READ, SITE_AT, SIZE_AT, WRITE, Notice
from nkcore._compiler.reachability import closure
from nkcore._compiler.sites import ReportSite

_REPORT = f"{PLACEHOLDER}report"
DECLARATIONS = {
    _REPORT: f"declare i64 @{_REPORT}()",
    INSPECTOR: f"declare void @{INSPECTOR}(i64, i64, i64, i64, i64, i64)",
}
_ODD = 0x2545F4914F6CDD1D
_MOST_COMPARED = 64  # bytes
_MOST_PIECES = 256
_CONVERSIONS = ("extractvalue", "bitcast", "zext", "sext", "trunc", "fpext", "shl", "phi")
_HAS_SWAPPED = re.compile(r"= extractvalue \{ i\d+, i1 \} \S+, 1")  # Only a retry loop asks.


class _Touch(NamedTuple):
    pointer: str
    kind: int
    size: str  # a number, or a value of 64 bits
    alignment: int


class Instrumenter:
    def __init__(self, mode: str, machine: Any) -> None:
        self._is_check, self._machine = mode == inspected.CHECK, machine
        self._serial = itertools.count()
        self.has_fences, self.instructions = False, 0

    def rewrite(self, module: Any) -> str:
        llvm = native.llvm()
        manager = llvm.create_new_module_pass_manager()
        for _ in range(2):  # Variables are then no longer memory.
            manager.add_aggressive_dce_pass()
            manager.add_sroa_pass()
        manager.add_loop_simplify_pass()
        tuning = llvm.create_pipeline_tuning_options()
        manager.run(module, llvm.create_pass_builder(self._machine, tuning))
        bodies = {f.name: self._body(f) for f in module.functions if not f.is_declaration}
        source = FUNCTION.sub(
            lambda f: f[0].partition("\n")[0] + bodies[f[1][1:].strip('"')], str(module)
        )
        declared = {function.name for function in module.functions}
        fields: Any = inspected.STATE.fields
        offsets = {name: fields[name][1] - inspected.STATE.itemsize for name in fields}
        hooks = Template(Path(__file__).with_name("hooks.ll").read_text())
        return "\n".join(
            [
                source,
                *(text for name, text in DECLARATIONS.items() if name not in declared),
                hooks.substitute(offsets, INSPECTOR=INSPECTOR, ACCESS=Notice.ACCESS.value),
            ]
        )

    def _body(self, function: Any) -> str:
        flow = self._flow = Flow(function)
        self._defined = {defined_by(line): line for b in flow.blocks.values() for line in b}
        self._users: dict[str, list[str]] = {}
        for line in itertools.chain(*flow.blocks.values()):
            for name in operands(line):
                self._users.setdefault(name, []).append(line)
        loops = [] if self._is_check else flow.loops()
        counts = {block: f"%{loop.header}.count" for loop in loops for block in loop.body}
        for block in function.blocks:
            pairs = zip(block.instructions, flow.blocks[block.name], strict=True)
            self._count = counts.get(block.name, "0")
            flow.blocks[block.name] = [new for pair in pairs for new in self._lines(*pair)]
        before = flow.predecessors()
        for loop in loops:  # Lanes are in one request if they are in the same turn of every loop.
            (entry,), count = set(before[loop.header]) - {loop.latch}, counts[loop.header]
            flow.blocks[entry].insert(-1, f"{count}.0 = mul i64 {counts.get(entry, 0)}, {_ODD}")
            flow.blocks[loop.latch].insert(-1, f"{count}.next = add i64 {count}, 1")
            phi = f"{count} = phi i64 [ {count}.0, %{entry} ], [ {count}.next, %{loop.latch} ]"
            flow.blocks[loop.header].insert(0, phi)
        flow.blocks[flow.entry][:0] = (
            f"@{LINE} = alloca i64",  # So LLVM works out each access's line.
            f"store i64 0, ptr @{LINE}",
            f"%the.report = call i64 @{_REPORT}()",
        )
        lines = (line for name, block in flow.blocks.items() for line in (f"{name}:", *block))
        return "\n".join(["", *lines, "}"]).replace(f"@{LINE}", f"%{LINE}")

    def _lines(self, instruction: Any, line: str) -> Iterator[str]:
        touches = [t for t in self._touches(instruction, line) if self._may_be_array(t.pointer)]
        if opcode(line) == "fence" and self._is_check:
            self.has_fences = True
            yield _call(Notice.FENCE, int("seq_cst" in line))
        elif f"@{RAN}(" in line:
            name = f"%touch{next(self._serial)}"
            yield from _access(name, READ, "0")
            yield self._log("0", f"{name}.access", self._count)
        elif not touches or (self._is_check and _starts_retrying(line)):
            yield line
        elif self._is_check:
            yield from self._checked(line, touches)
        else:
            for touch in touches:
                yield from self._logged(line, touch)
            yield line

    def _touches(self, instruction: Any, line: str) -> list[_Touch]:
        kind, given = instruction.opcode, list(instruction.operands)
        names = ["%" + value.name * (not value.is_constant) for value in given]
        found = re.search(r"\balign (\d+)", line)
        alignment = int(found[1]) if found else 1
        if kind in ("load", "store", "atomicrmw", "cmpxchg"):
            value = instruction if kind == "load" else given[kind != "store"]
            size = int(self._machine.target_data.get_abi_size(value.type))
            plain = {"load": READ, "store": WRITE}.get(kind)
            is_atomic = plain is None or f"{kind} atomic" in line
            use = ATOMIC + min(size.bit_length() - 1, 3) if is_atomic else plain
            return [_Touch(names[kind == "store"], use or READ, str(size), alignment)]
        callee = given[-1].name if kind == "call" else ""
        if callee.startswith(("llvm.masked.", "llvm.x86.")) and "ptr" in line:
            raise TypingError(f"a function that it calls uses {callee}, which cannot be followed")
        if not callee.startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset")):
            return []
        count = names[2] if given[2].name else str(given[2]).split()[-1]
        read = [_Touch(names[1], READ, count, alignment)] * ("memset" not in callee)
        return [*read, _Touch(names[0], WRITE, count, alignment)]

    def _may_be_array(self, pointer: str) -> bool:
        """Not so for the parameters, the report and constants."""
        while (line := self._defined.get(pointer)) and pointer != "%":
            if f"@{_REPORT}(" in line:
                return False
            base = re.search(r"(?:getelementptr .*?, ptr|inttoptr i64|bitcast ptr) ([^\s,]+)", line)
            if base is None:
                return True
            pointer = base[1]
        return pointer.startswith("%") and pointer not in ("%", "%parameters", f"%{LINE}")

    def _is_used(self, name: str) -> bool:
        def converted(name: str) -> list[str]:
            users = (line for line in self._users.get(name, ()) if not _HAS_SWAPPED.search(line))
            return [defined_by(line) for line in users if opcode(line) in _CONVERSIONS]

        users = (line for each in closure([name], converted) for line in self._users.get(each, ()))
        return any(opcode(line) not in _CONVERSIONS for line in users)

    def _checked(self, line: str, touches: list[_Touch]) -> Iterator[str]:
        after: list[str] = []
        for pointer, kind, size, _ in touches:
            name, result = f"%touch{next(self._serial)}", defined_by(line)
            flags, same = 0, "false"
            if kind >= ATOMIC and result and self._is_used(result):
                flags = inspected.RESULT_IS_USED
            elif kind >= ATOMIC and (" xchg " in line or not result):
                flags = inspected.READS_NOTHING
            if opcode(line) == "cmpxchg":
                after += (f"{name}.won = extractvalue {self._flow.types[result]} {result}, 1",)
                after += (f"{(same := name + '.same')} = xor i1 {name}.won, true",)
            elif opcode(line) == "store" and kind == WRITE and int(size) <= _MOST_COMPARED:
                load = f"load i{8 * int(size)}, ptr {pointer}, align 1"
                yield f"{name}.old = {load}"
                after += (
                    f"{name}.new = {load}",
                    f"{name}.equal = icmp eq i{8 * int(size)} {name}.old, {name}.new",
                    f"{(same := name + '.same')} = freeze i1 {name}.equal",
                )
            after += (
                *_access(name, kind | flags, size),
                f"{name}.flag = select i1 {same}, i64 {inspected.CHANGED_NOTHING}, i64 0",
                f"{name}.all = or i64 {name}.access, {name}.flag",
                f"{name}.at = ptrtoint ptr {pointer} to i64",
                f"call void @nkcore.read(i64 %the.report, i64 {name}.at, i64 {name}.all)"
                if kind == READ and opcode(line) == "load"
                else _call(Notice.ACCESS, f"{name}.at", f"{name}.all"),
            )
        yield from (line, *after)

    def _logged(self, line: str, touch: _Touch) -> Iterator[str]:
        """A GPU moves what is larger than its alignment in pieces."""
        name = f"%touch{next(self._serial)}"
        yield f"{name}.at = ptrtoint ptr {touch.pointer} to i64"
        unit = min(touch.alignment, 16)
        is_split = touch.size.isdigit() and unit < int(touch.size) <= _MOST_PIECES * unit
        size = str(unit) if is_split else touch.size
        yield from _access(name, touch.kind, size)
        if _starts_retrying(line):  # It only brings the memory in.
            yield _call(Notice.LOG, f"{name}.at", f"{name}.access", 0, self._count)
            return
        for offset in range(0, int(touch.size), unit) if is_split else [0]:
            yield f"{name}.at{offset} = add i64 {name}.at, {offset}"
            yield self._log(f"{name}.at{offset}", f"{name}.access", self._count)

    def _log(self, address: str, access: str, count: str) -> str:
        self.instructions += 1  # Number 0 is not counted.
        return _call(Notice.LOG, address, access, self.instructions, count)


def _starts_retrying(line: str) -> bool:
    """Some atomics are a load and then a swap, which stands for both."""
    return "load atomic" in line


def _access(name: str, kind: int, size: str) -> list[str]:
    return [
        f"{name}.line = load i64, ptr @{LINE}",
        f"{name}.site = shl i64 {name}.line, {SITE_AT}",
        f"{name}.size = shl i64 {size}, {SIZE_AT}",
        f"{name}.place = or i64 {name}.site, {kind}",
        f"{name}.access = or i64 {name}.place, {name}.size",
    ]


def _call(why: Notice, *values: object) -> str:
    given = "".join(f", i64 {value}" for value in (*values, *["undef"] * (4 - len(values))))
    return f"call void @{INSPECTOR}(i64 %the.report, i64 {why:d}{given})"


def on_resuming(places: list[ReportSite], kind: Stop, site: int, mask: str) -> list[str]:
    """The lines with which a thread goes on from a stop."""
    if kind is Stop.BARRIER and places[site].text.startswith("lang."):
        kind = Stop.REJOIN  # A GPU has no barrier there.
    wide = (
        f"%wide.{name} = zext i32 %{name} to i64"
        for name in ("blockIdx.x", "blockIdx.y", "blockIdx.z", "gridDim.x", "gridDim.y")
    )
    return [
        *wide,
        "%block.plane = mul i64 %wide.blockIdx.z, %wide.gridDim.y",
        "%block.row = add i64 %block.plane, %wide.blockIdx.y",
        "%block.first = mul i64 %block.row, %wide.gridDim.x",
        "%block.number = add i64 %block.first, %wide.blockIdx.x",
        f"%wide.mask = zext i32 {mask} to i64",
        "%packed.mask = shl i64 %wide.mask, 32",
        "%packed.thread = shl i64 %thread, 8",
        "%packed.both = or i64 %packed.mask, %packed.thread",
        f"%packed = or i64 %packed.both, {kind | site << 18:d}",
        "%block.memory = ptrtoint ptr %locals to i64",
        "%the.report = add i64 %report, 0",
        _call(Notice.RESUME, "%packed", "%block.number", "%block.memory"),
    ]
