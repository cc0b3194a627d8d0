"""Cuts the code for one thread at each place where it stops for others.

What lies between stops is a region: a function that takes a thread from one stop to its next, run
in a loop over threads. Values that outlive a region are kept in the block's frames, except those
that can be worked out again from the thread's indices.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template

from nkcore._backends.cpu import MAX_SHARED, SCHEDULER
from nkcore._base import MiB, native, round_up
from nkcore._compiler.cpu import protocol
from nkcore._compiler.cpu.collectives import STOP
from nkcore._compiler.cpu.flow import VALUE, Flow, defined_by, opcode, operands
from nkcore._compiler.cpu.indices import REGISTERS
from nkcore._compiler.cpu.memory import MAX_ALIGNMENT
from nkcore._compiler.cpu.protocol import Stop
from nkcore._compiler.reachability import closure

_MAX_STACK_BYTES = MiB  # A block that may need more takes it from the heap, which can fail.
_STOP_CALL = re.compile(rf"@{re.escape(STOP)}\((.*)\)")
_ALLOCA = re.compile(r"= alloca (.*?)(?:, i\d+ (\d+))?, align (\d+)")
_SLOT = re.compile(r"ptr (%v[\w.]+\.slot)$")
_PARAMETERS = ", ".join(
    [
        "ptr %parameters",
        *(f"i32 %{name}" for name in REGISTERS),
        "i64 %report, i32 %dynamic, ptr %shared, ptr %frames, ptr %locals",
        "i64 %thread, i64 %iteration",
    ]
)

# Given a stop's kind and site and the thread's mask, the lines with which it goes on.
OnResuming = Callable[[Stop, int, str], list[str]]


@dataclass(frozen=True)
class _Cut:
    """Where a thread stops, and the block that it goes on from."""

    state: int
    kind: Stop
    site: int
    resume: str


@functools.cache
def _size_of(kind: str) -> int:
    machine = native.target_machine()
    module = native.parse(f"@value = external global {kind}", machine)
    value_type = module.get_global_variable("value").global_value_type
    return int(machine.target_data.get_abi_size(value_type))


class Regions:
    def __init__(self, flow: Flow, on_resuming: OnResuming | None) -> None:
        """With `on_resuming`, blocks run one at a time, with any amount of shared memory."""
        self._flow, self._on_resuming = flow, on_resuming
        self._serial = itertools.count()
        self._slots: dict[str, str] = {}  # the stack slot of each value, and its type
        self._columns: dict[str, int] = {}
        self._frame_bytes = protocol.SAVED
        self.local_bytes = 0
        self._prologue = flow.invariants()
        self._move_out_of_blocks()
        self._replace_phis()
        self._places = self._cut()  # by the block that ends there
        self._keep_in_slots()
        self._live = self._live_slots()
        self._threads = [self._thread(place) for place in self._all_places(0)]
        self._frame_bytes = round_up(self._frame_bytes, MAX_ALIGNMENT)
        most = MAX_ALIGNMENT + protocol.HEADER_BYTES + self._frame_bytes
        most += 1024 * self.local_bytes + MAX_SHARED
        self.stops = {cut.kind for cut in self._places.values()}
        self.is_cooperative = Stop.GRID_BARRIER in self.stops
        needs_heap = most > _MAX_STACK_BYTES or self.is_cooperative or on_resuming
        self.stack_bytes = 0 if needs_heap else most

    def _all_places(self, first_site: int) -> list[_Cut]:
        start = _Cut(protocol.START, Stop.START, first_site, self._flow.entry)
        return [start, *self._places.values()]

    def _move_out_of_blocks(self) -> None:
        """Every region starts by working out the invariants and where its local arrays are."""
        for lines in self._flow.blocks.values():
            for line in lines:
                if match := _ALLOCA.search(line):
                    offset = round_up(self.local_bytes, int(match[3]))
                    self.local_bytes = offset + _size_of(match[1]) * int(match[2] or 1)
                    name = defined_by(line)
                    self._prologue[name] = f"{name} = getelementptr i8, ptr %own, i64 {offset}"
            lines[:] = [
                line
                for line in lines
                if defined_by(line) not in self._prologue and "@llvm.lifetime." not in line
            ]
        self.local_bytes = round_up(self.local_bytes, MAX_ALIGNMENT)

    def _replace_phis(self) -> None:
        flow = self._flow
        phis = [(b, line) for b in flow.blocks for line in flow.blocks[b] if opcode(line) == "phi"]
        for block, phi in phis:
            name, lines = defined_by(phi), flow.blocks[block]
            slot, kind = f"{name}.phi.slot", flow.types[name]
            self._slots[slot] = kind
            lines[lines.index(phi)] = f"{name} = load {kind}, ptr {slot}"
            for source, value in flow.incoming(phi).items():
                flow.blocks[source].insert(-1, f"store {kind} {value}, ptr {slot}")

    def _cut(self) -> dict[str, _Cut]:
        flow, places = self._flow, dict[str, _Cut]()
        for block in flow.in_order():
            lines, flow.blocks[block] = flow.blocks[block], []
            for line in lines:
                if not (call := _STOP_CALL.search(line)):
                    flow.blocks[block].append(line)
                    continue
                kind, site, *posted = call[1].replace(" noundef", "").split(", ")
                state = protocol.START + 1 + len(places)
                place = _Cut(state, Stop(int(kind[4:])), int(site[4:]), f"resume.{state}")
                places[block] = place
                if place.kind > Stop.BARRIER:
                    columns = protocol.MASKS, protocol.VALUES, protocol.LANES
                    for operand, column in zip(posted, columns, strict=True):
                        at, address = self._cell(column, operand[:3])
                        flow.blocks[block] += *address, f"store {operand}, ptr {at}"
                flow.blocks[block].append(f"br label %{place.resume}")
                block = place.resume
                flow.blocks[block] = []
                if name := defined_by(line):
                    at, address = self._cell(protocol.RESULTS, "i64")
                    flow.blocks[block] += *address, f"{name} = load i64, ptr {at}"
        return places

    def _cell(self, column: int, kind: str) -> tuple[str, list[str]]:
        """This thread's place in a column, and the lines that work it out."""
        at = f"%cell.{next(self._serial)}"
        return at, [
            f"{at}.top = getelementptr inbounds i8, ptr %frames, i64 {column}",
            f"{at} = getelementptr inbounds {kind}, ptr {at}.top, i64 %thread",
        ]

    def _keep_in_slots(self) -> None:
        """Pass values between blocks through the stack, so that any block can be entered first."""
        flow = self._flow
        home = {defined_by(line): block for block in flow.blocks for line in flow.blocks[block]}
        travelling = {
            name
            for block, lines in flow.blocks.items()
            for line in lines
            for name in operands(line)
            if home.get(name, block) != block
        }
        for block, lines in flow.blocks.items():
            rewritten = flow.blocks[block] = []
            for line in lines:
                copies = {}
                for name in dict.fromkeys(operands(line)):
                    if home.get(name, block) != block:
                        copy = copies[name] = f"{name}.copy{next(self._serial)}"
                        rewritten.append(f"{copy} = load {flow.types[name]}, ptr {name}.slot")
                rewritten.append(_renamed(line, copies))
                if (name := defined_by(line)) in travelling:
                    self._slots[f"{name}.slot"] = flow.types[name]
                    rewritten.append(f"store {flow.types[name]} {name}, ptr {name}.slot")

    def _accesses(self, block: str) -> Iterator[tuple[str, bool]]:
        for line in self._flow.blocks[block]:
            if match := _SLOT.search(line):
                yield match[1], line.startswith("store")

    def _live_slots(self) -> dict[str, set[str]]:
        """The slots that may be read before they are written, from the top of each block."""
        flow = self._flow
        live: dict[str, set[str]] = {block: set() for block in flow.blocks}
        written: dict[str, set[str]] = {block: set() for block in flow.blocks}
        for block in flow.blocks:
            for slot, is_store in self._accesses(block):
                if slot not in written[block]:
                    (written if is_store else live)[block].add(slot)
        backwards, changed = flow.in_order()[::-1], True
        while changed:
            changed = False
            for block in backwards:
                known = len(live[block])
                for successor in flow.successors(block):
                    live[block] |= live[successor] - written[block]
                changed |= len(live[block]) != known
        return live

    def _move(self, slot: str, saving: bool) -> list[str]:
        kind = self._slots[slot]
        if slot not in self._columns:
            self._columns[slot] = self._frame_bytes
            self._frame_bytes += _size_of(kind) * protocol.COLUMN
        at, address = self._cell(self._columns[slot], kind)
        source, target = (slot, at) if saving else (at, slot)
        load = f"{at}.value = load {kind}, ptr {source}"
        return [*address, load, f"store {kind} {at}.value, ptr {target}"]

    def _thread(self, place: _Cut) -> str:
        """A function that runs one thread on from a place, and returns its next state."""
        flow = self._flow
        blocks = closure([place.resume], lambda b: () if b in self._places else flow.successors(b))
        changed = {slot for b in blocks for slot, is_store in self._accesses(b) if is_store}
        body = [line for s in sorted(self._live[place.resume]) for line in self._move(s, False)]
        if self._on_resuming:
            at, address = self._cell(protocol.MASKS, "i32")
            body += *address, f"%mask = load i32, ptr {at}"
            body += self._on_resuming(place.kind, place.site, "%mask")
        body.append(f"br label %{place.resume}")
        for block in blocks:
            *lines, last = flow.blocks[block]
            if (stop := self._places.get(block)) is not None:
                for slot in sorted(self._live[stop.resume] & changed):
                    lines += self._move(slot, saving=True)
                last = f"ret i32 {stop.state}"
            body += f"{block}:", *lines, f"ret i32 {protocol.DONE}" if last == "ret void" else last
        used = closure(
            VALUE.findall("\n".join(body)), lambda name: operands(self._prologue.get(name, ""))
        )
        return "\n".join(
            [
                f"define internal i32 @thread.{place.state}({_PARAMETERS}) alwaysinline {{",
                *(f"{slot} = alloca {kind}" for slot, kind in self._slots.items() if slot in used),
                f"%own.offset = mul i64 %thread, {self.local_bytes}",
                "%own = getelementptr i8, ptr %locals, i64 %own.offset",
                *(line for name, line in self._prologue.items() if name in used),
                *body,
                "}",
            ]
        )

    def source(self, shared_bytes: int, no_memory_site: int, layout: dict[str, int]) -> str:
        """The regions, their table, and an entry point that hands both to the scheduler."""
        places = self._all_places(no_memory_site)
        # A pointer that was put away and fetched again could be one into shared memory.
        is_kept = self.local_bytes or any("ptr" in self._slots[slot] for slot in self._columns)
        loops = [
            _template("region.ll").substitute(
                layout, STATE=place.state, SHARED="" if is_kept else "noalias"
            )
            for place in places
        ]
        rows = [f"ptr null, i64 {Stop.DONE:d}, i64 0"]
        rows += [f"ptr @region.{p.state}, i64 {p.kind:d}, i64 {p.site}" for p in places]
        entry = _template("scheduled.ll").substitute(
            layout,
            SCHEDULER=SCHEDULER,
            ROWS=len(rows),
            TABLE=", ".join(f"{{ptr, i64, i64}} {{{row}}}" for row in rows),
            STACK_BYTES=self.stack_bytes,
            STACK="%stack" if self.stack_bytes else "null",
            FRAME_BYTES=self._frame_bytes,
            LOCAL_BYTES=self.local_bytes,
            SHARED_BYTES=shared_bytes,
            HAS_LOOP=int(Stop.LOOP in self.stops and not self._on_resuming),
            IS_COOPERATIVE=int(self.is_cooperative),
        )
        return "\n".join([*self._threads, *loops, entry])


def _renamed(line: str, names: dict[str, str]) -> str:
    return VALUE.sub(lambda match: names.get(match[0], match[0]), line) if names else line


@functools.cache
def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(name).read_text())
