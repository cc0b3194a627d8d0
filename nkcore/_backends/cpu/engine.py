"""Loads engine.ll and starts its threads."""

import ctypes
import functools
import os
import platform
import struct
from pathlib import Path

from nkcore import _native
from nkcore._backends import COMMAND_HEAD, GEOMETRY
from nkcore._errors import DeviceError
from nkcore._units import MiB

COPY_BLOCK = MiB

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "loongarch64": 98, "ppc64le": 221}
_SHARES_PER_CORE = 16
_COMMAND = struct.Struct(COMMAND_HEAD + "3q")

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("calloc", _native.libc)
)
_pthread_create = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(
    ("pthread_create", _native.libc)
)


class Queue(ctypes.Structure):
    _fields_ = (
        ("completed", ctypes.c_uint64),
        ("submitted", ctypes.c_uint64),
        ("oldest", ctypes.c_void_p),
        ("newest", ctypes.c_void_p),
    )


def core_count() -> int:
    return len(os.sched_getaffinity(0))


class Engine:
    def __init__(self) -> None:
        if platform.machine() not in _SYS_FUTEX:
            raise DeviceError(
                f"the CPU device runs on {', '.join(_SYS_FUTEX)}, not on this machine"
            )
        cores = core_count()
        self._symbols = _native.load_source(
            Path(__file__).with_name("engine.ll"),
            SYS_FUTEX=_SYS_FUTEX[platform.machine()],
            SHARES=cores * _SHARES_PER_CORE,
            CORES=cores,
            HELPERS=cores - 1,
            COPY_BLOCK=COPY_BLOCK,
        )
        self.submit = _native.builtin(self._symbols["nk_submit"])
        sleep_on = (ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int64)
        self.sleep_on = ctypes.CFUNCTYPE(*sleep_on)(self._symbols["nk_sleep_on"])
        # Taking the GIL back can cost 5 ms, so a mere look does not give it up.
        self.look_at = ctypes.PYFUNCTYPE(*sleep_on)(self._symbols["nk_sleep_on"])
        for _ in range(cores - 1):
            self._start("nk_helper_thread", 0)

    def create_queue(self) -> int:
        address: int = _calloc(1, ctypes.sizeof(Queue))
        queue = Queue.from_address(address)
        queue.oldest = queue.newest = _calloc(1, ctypes.sizeof(ctypes.c_void_p))
        self._start("nk_stream_thread", address)
        return address

    def command(self, name: str, queue: int, a: int, b: int, c: int, blocks: int) -> bytes:
        geometry = GEOMETRY.pack(blocks, 1, 1, 1, 1, 1, 0)
        return _COMMAND.pack(self._symbols[name], queue, geometry, a, b, c)

    def _start(self, name: str, argument: int) -> None:
        thread = ctypes.c_ulong()
        status = _pthread_create(ctypes.addressof(thread), None, self._symbols[name], argument)
        if status:
            raise DeviceError(
                f"cannot start a thread for the CPU device: {os.strerror(status)}; "
                "close streams that are no longer needed"
            )


engine = functools.cache(Engine)
