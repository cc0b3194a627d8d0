"""One LLVM function as text that can be rearranged, which llvmlite offers no other way to do."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nkcore._compiler.reachability import closure

VALUE = re.compile(r"%v\d+(?:\.\w+)*")
_LABEL = re.compile(r"label %([\w.]+)")
_INCOMING = re.compile(r"\[ (.*?), %(b[\w.]+) \]")
_DEFINITION = re.compile(r"(%\S+) = (?:tail )?(\w+)")
_PURE = {
    *("add", "sub", "mul", "shl", "lshr", "ashr", "and", "or", "xor", "icmp", "select", "freeze"),
    *("zext", "sext", "trunc", "bitcast", "inttoptr", "ptrtoint", "getelementptr"),
    *("sitofp", "uitofp", "fpext", "fptrunc", "insertvalue", "extractvalue"),
}
_PURE_CALL = re.compile(r"@llvm\.[su](min|max)\.")


def defined_by(line: str) -> str:
    match = _DEFINITION.match(line)
    return match[1] if match else ""


def opcode(line: str) -> str:
    match = _DEFINITION.match(line)
    return match[2] if match else line.partition(" ")[0]


def operands(line: str) -> list[str]:
    """The results of other instructions that a line uses."""
    return VALUE.findall(line, len(defined_by(line)))


@dataclass(frozen=True)
class Loop:
    header: str
    latch: str
    body: frozenset[str]


class Flow:
    """Values are named `%v1` and blocks `b1`; names that are added here have a suffix."""

    def __init__(self, function: Any) -> None:
        self.types: dict[str, str] = {}
        for number, block in enumerate(function.blocks):
            block.name = f"b{number}"
            for instruction in block.instructions:
                if (kind := str(instruction.type)) != "void":
                    instruction.name = f"v{len(self.types)}"
                    self.types[f"%{instruction.name}"] = kind
        self.blocks: dict[str, list[str]] = {}
        body = str(function).partition("{\n")[2].rpartition("}")[0]
        body = re.sub(r"\n    |\n  (?=\])", " ", body)  # A switch has many lines.
        for line in body.splitlines():
            if line.startswith(" "):
                self.blocks[next(reversed(self.blocks))].append(line.strip())
            elif line:
                self.blocks[line.partition(":")[0]] = []
        self.entry = next(iter(self.blocks))

    def successors(self, block: str) -> list[str]:
        return _LABEL.findall(self.blocks[block][-1])

    def predecessors(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {block: [] for block in self.blocks}
        for block in self.blocks:
            for successor in self.successors(block):
                found[successor].append(block)
        return found

    def definitions(self) -> dict[str, str]:
        lines = (line for block in self.in_order() for line in self.blocks[block])
        return {name: line for line in lines if (name := defined_by(line))}

    def incoming(self, phi: str) -> dict[str, str]:
        """The value that a phi takes from each block."""
        choices = phi.partition(f" {self.types[defined_by(phi)]} ")[2]
        return {block: value for value, block in _INCOMING.findall(choices)}

    def in_order(self) -> list[str]:
        """Reverse postorder: a block comes after all that lead to it, back edges aside."""
        seen, finished = {self.entry}, []
        path = [(self.entry, self.successors(self.entry))]
        while path:
            remaining = path[-1][1]
            if not remaining:
                finished.append(path.pop()[0])
            elif (successor := remaining.pop()) not in seen:
                seen.add(successor)
                path.append((successor, self.successors(successor)))
        return finished[::-1]

    def loops(self) -> list[Loop]:
        """Those with one way in and one back edge, outermost first."""
        rank = {block: number for number, block in enumerate(self.in_order())}
        before, found = self.predecessors(), []
        for header in rank:
            latches = [block for block in before[header] if rank.get(block, -1) >= rank[header]]
            if len(latches) == 1 and len(before[header]) == 2:
                body = closure([header, *latches], (before | {header: []}).__getitem__)
                if self.entry not in body:
                    found.append(Loop(header, latches[0], frozenset(body)))
        return found

    def invariants(self) -> dict[str, str]:
        """The definitions that depend only on the launch and the thread's indices, in order."""
        found: dict[str, str] = {}
        in_parameters = {"%parameters"}
        for name, line in self.definitions().items():
            # The scheduler's count of a loop's iterations is gone once the loop is left.
            if "%iteration" in line or not all(operand in found for operand in operands(line)):
                continue
            pointer = re.search(r", ptr (%[\w.]+)", line)
            is_parameter = pointer is not None and pointer[1] in in_parameters
            if opcode(line) == "getelementptr" and is_parameter and line.count("%") == 2:
                in_parameters.add(name)
            is_load = opcode(line) == "load" and is_parameter
            if opcode(line) in _PURE or is_load or _PURE_CALL.search(line):
                found[name] = line
        return found

    def recomputed(self, names: Iterable[str]) -> list[str]:
        """The lines that these values depend on, in order. None may be a phi."""
        definitions = self.definitions()
        needed = closure(names, lambda name: operands(definitions[name]))
        return [line for name, line in definitions.items() if name in needed]
