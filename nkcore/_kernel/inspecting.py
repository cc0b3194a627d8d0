"""Hands a launch's own arguments to an inspection, wherever they are, and changes none."""

import time
from collections.abc import Callable

import numpy as np

from nkcore._backends import HOPPER
from nkcore._base import HostArray, LatchError, Layout, dense_layout
from nkcore._compiler.signature import command_format
from nkcore._device import Pool, Stream
from nkcore._exchange.inbound import Host, Operand
from nkcore._inspection.subject import InspectedLaunch, Program
from nkcore._kernel.arguments import Arguments
from nkcore._memory.view import View, host_array
from nkcore._ops import transfer
from nkcore._ordering import host as on_host
from nkcore._runtime import blockers, modes, process
from nkcore._runtime.stream_state import StreamState
from nkcore._runtime.work import Work
from nkcore._tools import stopwatch
from nkcore._tools.timeit import copy_bandwidth
from nkcore._tools.timing import Timing
from nkcore._tools.workspace import Workspace

_MOST_SHARED = HOPPER.shared_bytes - HOPPER.reserved_bytes
_NOWHERE = 1 << 60  # A host array that a launch would copy by itself is said to lie past here.
_SAMPLES = 15


def refuse_if_it_cannot_wait(what: str) -> None:
    process.check_not_forked()
    modes.refuse_in_capture(what)
    if any(blocker.is_latch for blocker in blockers.active()):
        raise LatchError(f"{what} waits for its arguments, so release the latch that is held first")


def placed(arguments: Arguments) -> list[View]:
    """Each array's address and layout as a launch would have them, but with no memory."""
    views, staging = [], arguments.staging
    for number, operand in enumerate(arguments.operands.values()):
        address = operand.array.ctypes.data if isinstance(operand, Host) else operand.ptr
        address = _NOWHERE + (number << 48) if number in staging.packed else address
        views.append(View(None, address, staging.layouts[number]))  # type: ignore[arg-type]
    return views


def _bytes_of(operand: Operand, layout: Layout, is_packed: bool) -> View | HostArray:
    """Once they hold what a launch would find there."""
    span = dense_layout(layout.high - layout.low, np.uint8)
    if isinstance(operand, View):
        on_host.synchronize(operand, write=False)
        return operand.part(layout.low, span)
    on_host.wait_for_aliases(array := operand.array, write=False)
    if is_packed:
        array = np.asarray(array, order="C" if layout.is_c_contiguous else "F")
    return host_array(array.ctypes.data + layout.low, span, True, array)


def subject_of(program: Program, arguments: Arguments, geometry: bytes) -> InspectedLaunch:
    views, packed = placed(arguments), arguments.staging.packed
    sources = [
        (*views[number].span(), _bytes_of(operand, views[number].layout, number in packed))
        for number, operand in enumerate(arguments.operands.values())
    ]

    def read(address: int, out: HostArray) -> None:
        for low, high, source in sources:
            if (start := max(low, address)) < (end := min(high, address + len(out))):
                piece = out[start - address : end - address]
                if isinstance(source, View):
                    transfer.fetch(
                        source.part(start - low, dense_layout(len(piece), np.uint8)), piece
                    )
                else:
                    piece[:] = source[start - low : end - low]

    command = command_format(arguments.signature).pack(0, 0, geometry, *arguments.values(views))
    subject = InspectedLaunch(program, command, read)
    if subject.dynamic_bytes > (most := _MOST_SHARED - program.function.shared_bytes):
        raise ValueError(f"sharedmem is {subject.dynamic_bytes} bytes, and no GPU has over {most}")
    return subject


def time_on_copies(
    state: StreamState,
    arguments: Arguments,
    written: list[int],
    work_on: Callable[[list[View]], Work],
    nbytes: int,
) -> Timing:
    """Each sample is one launch on restored copies, since a second might go out of bounds."""
    stream, views = Stream(state), arguments.staging.views(state)
    with Pool(stream.device) as pool:
        workspace = Workspace(
            stream, pool, dict(zip(arguments.operands, views, strict=True)), written
        )
        began = time.perf_counter()
        workspace.run(work := work_on(workspace.views))
        first_call = time.perf_counter() - began
        runner, host_samples = stopwatch.first_look(workspace, work), []
        for _ in range(runner.affords(_SAMPLES)):
            stopwatch.sample(workspace, [runner])
            workspace.restore()
            began = time.perf_counter()
            workspace.queue(work)
            host_samples.append(time.perf_counter() - began)
        stream.synchronize()
    return Timing(
        samples=tuple(runner.samples),
        host_samples=tuple(host_samples),
        first_call=first_call,
        includes_host=False,
        flush_cache=False,
        nbytes=nbytes,
        copy_bandwidth=copy_bandwidth(stream.device),
    )
