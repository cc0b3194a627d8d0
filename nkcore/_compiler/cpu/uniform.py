"""Finds code that LLVM 22's loop vectoriser would take hours over.

To see that a value is the same in every lane, it follows each path back through the operands, and
remembers nothing. A hash of `seed[0]` doubles those paths at each step. One of an argument is
harmless, since it is hoisted, and so is one of a thread's own value, where the search stops.
"""

from nkcore._compiler.cpu.flow import Flow, defined_by, opcode, operands

_MOST_PATHS = 2**16  # about 10 ms


def stalls_vectoriser(flow: Flow) -> bool:
    """The flow's short loops must be unrolled already."""
    order, parameters = flow.in_order(), flow.invariants()

    def stalls(blocks: list[str], header: str | None) -> bool:
        """In a loop of the kernel's own, or with no header, in the loop over threads."""
        paths, varying = dict[str, int](), set[str]()
        for block, line in ((each, text) for each in blocks for text in flow.blocks[each]):
            name, kind, used = defined_by(line), opcode(line), operands(line)
            is_index = (block, kind) == (header, "phi") if header else "%threadIdx.x" in line
            if is_index or varying.intersection(used):
                varying.add(name)
            elif name not in parameters:
                found = 0 if kind == "load" else sum(paths.get(each, 0) for each in used)
                paths[name] = max(found, 1)
        return max(paths.values(), default=0) > _MOST_PATHS

    return stalls(order, None) or any(
        stalls([block for block in order if block in loop.body], loop.header)
        for loop in flow.loops()
    )
