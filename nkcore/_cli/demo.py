"""`nkcore demo`: two processes queue kernels on one array while a latch holds them both back."""

import multiprocessing
import statistics
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numba import cuda

import nkcore as nk
from nkcore._base import HostArray, format_bytes
from nkcore._cli import Failure

_PATIENCE = 240.0  # seconds; a first run compiles in both processes
_ROUNDS = 7


@nk.kernel
def halve(out: Any, x: Any) -> None:
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] / 2


@nk.kernel
def add(x: Any, amount: Any) -> None:
    i = cuda.grid(1)
    if i < x.size:
        x[i] += amount


def _second_process(parent: Connection, device: nk.Device, dtype: np.dtype[Any]) -> None:
    stream, one = device.stream(), dtype.type(1)
    # Nothing can be loaded once a stream waits, so load the kernel and the built-ins first.
    add.compile(nk.empty(1, dtype, stream=stream), one)
    nk.Latch(stream).release()
    parent.send("ready")
    array, halved = parent.recv()
    stream.wait(halved)
    add.forall(array.size, stream=stream)(array, one)
    parent.send(stream.record())


def _receive(child: Connection) -> Any:
    try:
        if child.poll(_PATIENCE):
            return child.recv()
    except (EOFError, ConnectionResetError):
        raise Failure("the second process exited early") from None
    raise Failure(f"the second process did not answer within {_PATIENCE:g} s")


def run(values: HostArray, device: nk.Device) -> None:
    print(f"device   {device.name}, {device.model}")
    print(f"data     {values.dtype} {values.shape}, {format_bytes(values.nbytes)}", flush=True)
    values = values.reshape(-1)
    stream = device.stream(name="demo")
    x = nk.to_device(values, stream=stream)
    out = nk.zeros_like(x, stream=stream)
    halve.compile(out, x)
    nk.Latch(stream).release()  # Compiles the built-ins once, for both processes.

    context = multiprocessing.get_context("spawn")
    child, theirs = context.Pipe()
    process = context.Process(target=_second_process, args=(theirs, device, x.dtype), daemon=True)
    process.start()
    theirs.close()
    _receive(child)
    with nk.Latch(stream, timeout=_PATIENCE):
        halve.forall(x.size, stream=stream)(out, x)
        child.send((out, stream.record()))
        added = _receive(child)
        if added.is_done:
            raise Failure("the second process's kernel did not wait for the latch")
        print(f"latch    held; this process has queued x / 2, and process {process.pid} then + 1")
    stream.wait(added)
    with np.errstate(all="ignore"):
        expected = nk.to_device(values / 2 + 1, stream=stream)
    comparison = nk.compare(out, expected, equal_nan=True, stream=stream)
    if not comparison:
        raise Failure(f"the result differs from NumPy's: {comparison}")
    print(f"check    released; against NumPy, {comparison}")
    process.join(_PATIENCE)

    rates = {
        "compare": (2, lambda: nk.compare(out, expected, equal_nan=True, stream=stream)),
        "kernel": (2, lambda: halve.forall(x.size, stream=stream)(out, x)),
        "fill": (1, lambda: nk.fill(out, 1, stream=stream)),
    }
    for name, (arrays, work) in rates.items():
        seconds = statistics.median(_time(stream, work) for _ in range(_ROUNDS))
        print(f"{name:8s} {arrays * x.nbytes / max(seconds, 1e-9) / 1e9:,.1f} GB/s")


def _time(stream: nk.Stream, work: Callable[[], object]) -> float:
    with nk.Latch(stream):  # So that the host's time to queue the work is left out.
        start = stream.record(timing=True)
        work()
        end = stream.record(timing=True)
    return end.elapsed_since(start)
