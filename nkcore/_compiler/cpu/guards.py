"""A copy of a thread's code without its opening `if i < n`, for rows in which every thread passes.

Under such a guard, LLVM can vectorise only with masked stores, which some processors run more
slowly than scalar code (AMD's up to Zen 3) and others lack.
"""

import re

from nkcore._compiler.cpu.flow import Flow

_BRANCH = re.compile(r"br i1 (%v\d+), label %(\w+), label %(\w+)")
_MOST_LINES = 400  # Longer code gains little, and would take twice as long to compile.


def _guards(flow: Flow) -> dict[str, str]:
    """The conditions on indices that decide whether a thread returns, and the values that pass."""
    if flow.loops() or sum(map(len, flow.blocks.values())) > _MOST_LINES:
        return {}
    invariants, found, block = flow.invariants(), dict[str, str](), flow.entry
    while branch := _BRANCH.match(flow.blocks[block][-1]):
        condition, if_true, if_false = branch.groups()
        if condition not in invariants or condition in found:
            break
        if flow.blocks[if_false] == ["ret void"]:
            found[condition], block = "true", if_true
        elif flow.blocks[if_true] == ["ret void"]:
            found[condition], block = "false", if_false
        else:
            break
    return found


def source(flow: Flow | None, thread: str) -> str:
    """Defines `nk_passes`, and `nk_unguarded` for where that holds, from `nk_thread`'s text."""
    guards = {} if flow is None else _guards(flow)
    head, _, body = thread.partition("\n")
    parameters = head[head.index("(") : head.rindex(")") + 1]
    test, unguarded = ["ret i1 false"], ["ret void\n}"]
    if flow is not None and guards:
        test, so_far = flow.recomputed(guards), "true"
        for condition, wanted in guards.items():
            test += (
                f"{condition}.passes = icmp eq i1 {condition}, {wanted}",
                f"{condition}.all = select i1 {so_far}, i1 {condition}.passes, i1 false",
            )
            so_far = f"{condition}.all"
            body = body.replace(f"br i1 {condition},", f"br i1 {wanted},")
        test.append(f"ret i1 {so_far}")
        unguarded = [body]
    return "\n".join(
        [
            *(f"define i1 @nk_passes{parameters} {{", *test, "}"),
            *(f"define void @nk_unguarded{parameters} {{", *unguarded),
        ]
    )
