"""`nkcore monitor`: prints NVML's events as they come."""

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from datetime import datetime

from nkcore._base import DeviceError, as_seconds
from nkcore._cli import Failure
from nkcore.system import DeviceEvents, EventRecord, SystemEvents, _source
from nkcore.system._record import DEVICE_KINDS, OVERFLOW, SYSTEM_KINDS, choose_kinds
from nkcore.system._sets import EventSet

_XID_MEANINGS = {
    8: "the GPU stopped processing; restart the program",
    13: "a kernel raised an exception, often an access out of range; try compute-sanitizer",
    31: "a memory page fault, usually an illegal address in a kernel; try compute-sanitizer",
    32: "a corrupt command stream, often a PCIe problem",
    43: "a program faulted and its work was stopped; the GPU itself is healthy",
    45: "work was cleaned up after a program was killed, or after an earlier error",
    48: "an uncorrectable (double-bit) ECC error; reset the GPU",
    61: "an internal microcontroller warning; reset the GPU if it recurs",
    62: "an internal microcontroller halted; reset the GPU",
    63: "faulty memory was marked for retirement or remapping, which takes effect at a reset",
    64: "faulty memory could not be retired or remapped; reset the GPU and have it checked",
    74: "an NVLink error; check the links, and reset the GPU",
    79: "the GPU has fallen off the bus; check its power, cooling and seating, and restart",
    92: "a high rate of corrected (single-bit) ECC errors",
    94: "a memory error, contained to one program; restart that program",
    95: "a memory error that was not contained; reset the GPU",
    109: "a context switch timed out; restart the program, and reset the GPU if it recurs",
    119: "the GPU's system processor (GSP) did not answer; reset the GPU",
    120: "the GPU's system processor (GSP) failed; reset the GPU",
    140: "an ECC error that could not be recovered from; reset the GPU",
    154: "the recovery that the GPU needs has changed; see `nvidia-smi -q`",
    999: "the driver did not say which Xid; see the kernel's log",
}
_UNCOMMON_XID = "see https://docs.nvidia.com/deploy/xid-errors/"


def run(device: str | None, kinds: str | None, timeout: float | None, as_json: bool) -> int:
    with contextlib.ExitStack() as stack:
        try:
            seconds = None if timeout is None else as_seconds(timeout)
            sets = _open(stack, device, kinds)
        except ValueError as error:
            raise Failure(str(error)) from None
        for events in sets:
            whose = events.device_uuid if isinstance(events, DeviceEvents) else "the system"
            print(f"watching {whose}: {', '.join(events.kinds)}", file=sys.stderr)
        try:
            asyncio.run(_watch(sets, seconds, as_json))
        except BrokenPipeError:  # As after `| head`. Python would fail again flushing at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _open(stack: contextlib.ExitStack, device: str | None, kinds: str | None) -> list[EventSet]:
    of_gpus = of_system = None
    if kinds is not None:
        named = choose_kinds(kinds.replace(",", " ").split(), DEVICE_KINDS | SYSTEM_KINDS, "NVML")
        of_gpus = [kind for kind in named if kind in DEVICE_KINDS]
        of_system = [kind for kind in named if kind in SYSTEM_KINDS]
    sets: list[EventSet] = []
    if of_gpus != []:
        for gpu in _source.current().uuids() if device is None else [device]:
            sets.append(stack.enter_context(DeviceEvents(gpu, of_gpus)))
    if of_system:
        sets.append(stack.enter_context(SystemEvents(of_system)))
    elif kinds is None and device is None:
        try:
            sets.append(stack.enter_context(SystemEvents()))
        except DeviceError as error:  # They were not asked for by name, so do without.
            print(f"nkcore: {error}", file=sys.stderr)
    if not sets:
        raise Failure("NVML has no GPU to watch; check `nvidia-smi`")
    return sets


async def _watch(sets: list[EventSet], seconds: float | None, as_json: bool) -> None:
    def show(event: EventRecord) -> None:
        print(_as_json(event) if as_json else _as_text(event), flush=True)

    async def follow(events: EventSet) -> None:
        async for event in events:
            show(event)

    tasks = [asyncio.create_task(follow(events)) for events in sets]
    failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in failed:
        task.result()
    for events in sets:
        for event in events.take():
            show(event)


def _meaning(event: EventRecord) -> str | None:
    if event.kind == "xid":
        return _XID_MEANINGS.get(event.data, _UNCOMMON_XID)
    return "events were dropped because output was blocked" if event.kind == OVERFLOW else None


def _as_json(event: EventRecord) -> str:
    return json.dumps(dataclasses.asdict(event) | {"meaning": _meaning(event)})


def _as_text(event: EventRecord) -> str:
    when = datetime.fromtimestamp(event.time).isoformat(" ", "milliseconds")
    where = event.device_uuid or event.pci_bus_id or "-"
    if event.gpu_instance_id is not None:
        compute = "" if event.compute_instance_id is None else f"/{event.compute_instance_id}"
        where += f" (MIG {event.gpu_instance_id}{compute})"
    what = f"{event.kind} {event.data}" if event.data else event.kind
    meaning = _meaning(event)
    return f"{when}  {where}  {what}{f': {meaning}' if meaning else ''}"
