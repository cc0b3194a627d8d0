"""Loops that a thread should not run to their end while the rest of its block waits its turn."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from nkcore._compiler.cpu.collectives import STOP
from nkcore._compiler.cpu.flow import Flow, Loop, defined_by, opcode, operands
from nkcore._compiler.cpu.protocol import Stop
from nkcore._compiler.reachability import closure

# A monotonic `cmpxchg` is our own retry loop, which waits for nobody and ignores the value found.
_POLL = re.compile(
    r"= (atomicrmw|cmpxchg .* seq_cst|load atomic .* acquire|extractvalue \{ i\d+, i1 \} \S+, 0)"
)
_STEP = re.compile(r"= (add|sub) ((?:nuw |nsw )*)i\d+ ([^\s,]+), ([^\s,]+)")


class _Induction(NamedTuple):
    start: str
    operation: str
    step: str
    flags: str  # on overflow


def _stop(kind: Stop) -> str:
    return f"call i64 @{STOP}(i32 {kind:d}, i32 0, i32 0, i64 0, i32 0)"


def add_stops(flow: Flow, is_inspected: bool) -> bool:
    """Make threads take turns in polling and grid-stride loops; return whether there are any."""
    definitions, loops = flow.definitions(), flow.loops()
    polling = [loop for loop in loops if _polls(flow, loop, definitions, is_inspected)]
    for loop in polling:
        _pause_before_repeating(flow, loop)
    if polling:
        return True
    invariants, taken = flow.invariants(), set[str]()
    for loop in loops:
        has_stop = any(STOP in line for block in loop.body for line in flow.blocks[block])
        if has_stop or loop.header in taken:
            continue
        counters = _counters(flow, loop, definitions)
        if any(_spans_grid(counter.step, invariants) for counter in counters.values()):
            _run_in_step(flow, loop, counters)
            taken |= loop.body
    return bool(taken)


def _polls(flow: Flow, loop: Loop, definitions: dict[str, str], is_inspected: bool) -> bool:
    """Whether leaving the loop may depend on what another thread does meanwhile."""
    lines = [line for block in loop.body for line in flow.blocks[block]]
    inside = {defined_by(line) for line in lines} - {""}

    def causes(blocks: Iterable[str]) -> set[str]:
        """What the branches that end these blocks depend on, of the loop's own values."""
        names = [name for block in blocks for name in operands(flow.blocks[block][-1])]
        return inside & set(
            closure(names, lambda n: operands(definitions[n]) if n in inside else ())
        )

    def finds(names: set[str]) -> bool:
        return any(_POLL.search(definitions[name]) for name in names)

    exits = [block for block in loop.body if not loop.body.issuperset(flow.successors(block))]
    if finds(causes(exits)):
        return True
    deciding = [definitions[name] for name in causes(exits)]
    if is_inspected and "phi" not in map(opcode, deciding):  # Plain reads race, but must end.
        return any(opcode(line) == "load" and "load atomic" not in line for line in deciding)
    used = inside.intersection(name for line in lines for name in operands(line))
    if not finds(used) and "fence" not in map(opcode, lines):
        return False
    # The news can also reach the exit through memory or a flag. A loop that counts ends by itself.
    counters = _counters(flow, loop, definitions)
    return all(
        any(
            opcode(definitions[name]) in ("load", "phi") for name in causes([block]) - set(counters)
        )
        for block in exits
        if causes([block])
    )


def _pause_before_repeating(flow: Flow, loop: Loop) -> None:
    pause, header = f"{loop.header}.pause", flow.blocks[loop.header]
    flow.blocks[pause] = [_stop(Stop.PAUSE), f"br label %{loop.header}"]
    header[:] = [line.replace(f", %{loop.latch} ]", f", %{pause} ]") for line in header]
    latch = flow.blocks[loop.latch]
    latch[-1] = re.sub(rf"%{loop.header}(?![\w.])", f"%{pause}", latch[-1])


def _counters(flow: Flow, loop: Loop, definitions: dict[str, str]) -> dict[str, _Induction]:
    """The variables that change by a fixed amount."""
    inside = {defined_by(line) for block in loop.body for line in flow.blocks[block]}
    found = {}
    for line in flow.blocks[loop.header]:
        if opcode(line) == "phi":
            name, incoming = defined_by(line), flow.incoming(line)
            match = _STEP.search(definitions.get(incoming.pop(loop.latch), ""))
            if match and (name == match[3] or (name == match[4] and match[1] == "add")):
                step = match[4] if match[3] == name else match[3]
                if step not in inside and flow.types[name] in ("i32", "i64"):
                    found[name] = _Induction(incoming.popitem()[1], match[1], step, match[2])
    return found


def _spans_grid(step: str, invariants: dict[str, str]) -> bool:
    if step not in invariants:
        return False
    text = " ".join(invariants[name] for name in closure([step], lambda n: operands(invariants[n])))
    return "%gridDim.x" in text and "%blockDim.x" in text


def _run_in_step(flow: Flow, loop: Loop, counters: dict[str, _Induction]) -> None:
    """One thread alone would stride through memory; one iteration of a block is contiguous.

    The scheduler counts the iterations, so counters need no saving and LLVM can see that
    neighbouring threads use neighbouring elements.
    """
    header = [_stop(Stop.LOOP)]
    for line in flow.blocks[loop.header]:
        if (name := defined_by(line)) not in counters:
            header.append(line)
            continue
        (start, operation, step, flags), kind = counters[name], flow.types[name]
        flags, convert = (flags, "bitcast") if kind == "i64" else ("", "trunc")
        header += (
            f"{name}.times = {convert} i64 %iteration to {kind}",
            f"{name}.moved = mul {flags}{kind} {name}.times, {step}",
            f"{name} = {operation} {flags}{kind} {start}, {name}.moved",
        )
    flow.blocks[loop.header] = header
    for block in {after for inner in loop.body for after in flow.successors(inner)} - loop.body:
        if flow.blocks[block] != ["ret void"]:
            flow.blocks[block].insert(0, _stop(Stop.REJOIN))
