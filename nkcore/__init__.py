"""Numba-CUDA kernels on stream-ordered, shareable memory, with or without a GPU."""

from nkcore import interop, memory, system, testing
from nkcore._array import Array, Buffer
from nkcore._creation import asarray, empty, empty_like, full, to_device, zeros, zeros_like
from nkcore._device import Device, device, devices
from nkcore._errors import (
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
from nkcore._graph import Graph, capture
from nkcore._kernel import Kernel, kernel
from nkcore._memory.pool import Pool
from nkcore._memory.pressure import reclaim
from nkcore._memory.report import memory_report
from nkcore._memory.resource import MemoryResource
from nkcore._modes import ordering
from nkcore._notebook import load_ipython_extension
from nkcore._ops.compare import compare, verify_pattern
from nkcore._ops.comparison import Comparison
from nkcore._ops.copy import copy
from nkcore._ops.fill import fill, fill_pattern
from nkcore._ops.latch import Latch
from nkcore._random import random_states
from nkcore._sharing.channel import Channel
from nkcore._sharing.named import attach, share
from nkcore._sharing.spawn import spawn
from nkcore._stream import Event, Stream
from nkcore._tools.timeit import timeit
from nkcore._tools.trace import trace

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Buffer",
    "Channel",
    "CleanupWarning",
    "ClosedError",
    "Comparison",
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
