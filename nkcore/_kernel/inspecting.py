"""Hands a launch's own arguments to an inspection, wherever they are, and changes none."""

import time
from collections.abc import Callable

import numpy as np

from nkcore import _compiler
from nkcore._backends import HOPPER, Backend
from nkcore._base import DeviceError, HostArray, LatchError, Layout, dense_layout
from nkcore._base.interrupts import long_step
from nkcore._compiler.options import Options
from nkcore._compiler.signature import command_format
from nkcore._device import Pool, Stream
from nkcore._exchange.inbound import Operand
from nkcore._inspection import explaining
from nkcore._inspection.explanation import Explanation
from nkcore._inspection.subject import InspectedLaunch, Program
from nkcore._kernel.arguments import Arguments
from nkcore._kernel.specializations import Policy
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
_SAMPLES = 15


def refuse_if_it_cannot_wait(what: str) -> None:
    process.check_not_forked()
    modes.refuse_in_capture(what)
    if blockers.is_latch_held():
        raise LatchError(f"{what} waits for its arguments, so release the latch that is held first")


def _bytes_of(operand: Operand, layout: Layout, is_packed: bool) -> View | HostArray:
    """Once they hold what a launch would find there."""
    if isinstance(operand, View):
        on_host.synchronize(operand, write=False)
        return operand.spanned_bytes()
    on_host.wait_for_aliases(array := operand.array, write=False)
    if is_packed:
        array = np.asarray(array, order="C" if layout.is_c_contiguous else "F")
    span = dense_layout(layout.high - layout.low, np.uint8)
    return host_array(array.ctypes.data + layout.low, span, True, array)


def subject_of(program: Program, arguments: Arguments, geometry: bytes) -> InspectedLaunch:
    views, packed = arguments.placed_views(), arguments.staging.packed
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


def explain(
    subject: InspectedLaunch,
    arguments: Arguments,
    geometry: bytes,
    options: Options,
    use_cache: bool,
    backend: Backend,
    named_arch: str | None,
    time_it: Callable[[int], Timing] | None,
) -> Explanation:
    """With the cubin that this launch would run on that architecture."""
    arch = named_arch or ("sm_90" if backend.is_host else backend.arch)
    given = subject.program.source, arguments.signature, options, arch
    assumed = Policy(*given).first(arguments.placed_views(), arguments.integers, geometry)
    try:
        usage = long_step(_compiler.usage_of, *given, use_cache, assumed)
    except DeviceError:  # There is no CUDA compiler.
        if named_arch is not None or not backend.is_host:
            raise
        usage = None
    known = backend.multiprocessor if arch == backend.arch else explaining.MULTIPROCESSORS.get(arch)
    return explaining.explain(subject, arch, usage, known, time_it)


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
