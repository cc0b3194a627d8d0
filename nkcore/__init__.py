"""Numba-CUDA kernels on stream-ordered, shareable memory, with or without a GPU."""

import sys as _sys

if _sys.platform != "linux":
    raise ImportError("nkcore needs Linux; use WSL2 on Windows, or a Linux container on macOS")

from nkcore import (
    _array,
    _base,
    _device,
    _memory,
    _ops,
    _runtime,
    interop,
    lang,
    memory,
    system,
    testing,
)
from nkcore._array.array import Array, Buffer
from nkcore._array.creation import asarray, empty, empty_like, full, to_device, zeros, zeros_like
from nkcore._array.random import random_states
from nkcore._base.errors import (
    CleanupWarning,
    ClosedError,
    DeviceError,
    Error,
    KernelError,
    LatchError,
    OrderingError,
    OutOfMemoryError,
    PeerError,
)
from nkcore._device.core import Device, device, devices
from nkcore._device.pool import Pool
from nkcore._device.resource import MemoryResource
from nkcore._device.stream import Event, Stream
from nkcore._kernel.core import Kernel, kernel
from nkcore._kernel.parameters import Const
from nkcore._memory.pressure import reclaim
from nkcore._memory.report import memory_report
from nkcore._notebook import load_ipython_extension
from nkcore._ops.compare import compare, verify_pattern
from nkcore._ops.comparison import Comparison
from nkcore._ops.copy import copy
from nkcore._ops.fill import fill, fill_pattern
from nkcore._ops.graph import Graph, capture
from nkcore._ops.latch import Latch
from nkcore._runtime.modes import ordering
from nkcore._sharing.channel import Channel
from nkcore._sharing.named import attach, share
from nkcore._sharing.spawn import spawn
from nkcore._tools.timeit import timeit
from nkcore._tools.trace import trace
from nkcore._tuning.tuned import autotune
from nkcore.interop._torch import prepare_for_dynamo as _prepare_for_dynamo

__version__ = "0.1.0"

# Stored pickles name the modules of release 4c4c861. Those that became packages re-export.
for _old, _new in {
    "_creation": _array.creation,
    "_errors": _base.errors,
    "_graph": _ops.graph,
    "_handle": _array.base,
    "_memory.resource": _device.resource,
    "_modes": _runtime.modes,
    "_random": _array.random,
    "_stream": _device.stream,
}.items():
    _sys.modules[f"nkcore.{_old}"] = _new
vars(_memory.pool)["Pool"], vars(_array.base)["Handle"] = Pool, _array.base.ArrayBase

_prepare_for_dynamo()

__all__ = [
    "Array",
    "Buffer",
    "Channel",
    "CleanupWarning",
    "ClosedError",
    "Comparison",
    "Const",
    "Device",
    "DeviceError",
    "Error",
    "Event",
    "Graph",
    "Kernel",
    "KernelError",
    "Latch",
    "LatchError",
    "MemoryResource",
    "OrderingError",
    "OutOfMemoryError",
    "PeerError",
    "Pool",
    "Stream",
    "asarray",
    "attach",
    "autotune",
    "capture",
    "compare",
    "copy",
    "device",
    "devices",
    "empty",
    "empty_like",
    "fill",
    "fill_pattern",
    "full",
    "interop",
    "kernel",
    "lang",
    "load_ipython_extension",
    "memory",
    "memory_report",
    "ordering",
    "random_states",
    "reclaim",
    "share",
    "spawn",
    "system",
    "testing",
    "timeit",
    "to_device",
    "trace",
    "verify_pattern",
    "zeros",
    "zeros_like",
]
