"""How much Python each loop of loops.py runs, which unlike its time does not drift."""

import sys
from collections import Counter
from types import FrameType
from typing import Any

from loops import CALLS, GROUPS, Loop, each_librarys_arrays

import nkcore as nk


def events_of(loop: Loop, passes: range) -> Counter[str]:
    events = Counter[str]()

    def count(frame: FrameType, event: str, _: Any) -> Any:
        frame.f_trace_opcodes = True
        events[event] += 1
        return count

    # Python 3.12 reports bytecodes only if some frame asked for them before `settrace`.
    sys._getframe().f_trace_opcodes = True
    with loop.within():
        sys.settrace(count)
        try:
            for i in passes:
                loop.ours(i)
        finally:
            sys.settrace(None)
    return events


def run(device: nk.Device) -> None:
    print("\n| Loop | Bytecodes | Calls |\n|---|--:|--:|")
    arrays = each_librarys_arrays()
    for group in GROUPS:
        for loop in group(device, arrays):
            with loop.within():
                for i in range(CALLS):  # Compiles, and fills the pool.
                    loop.ours(i)
            events = events_of(loop, range(CALLS, 2 * CALLS))
            bytecodes, calls = events["opcode"] / CALLS, events["call"] / CALLS
            print(f"| {loop.name} | {bytecodes:,.0f} | {calls:.0f} |")
