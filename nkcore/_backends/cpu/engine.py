"""Loads engine.ll and starts its threads."""

import ctypes
import functools
import os
import struct
from pathlib import Path

from nkcore._backends import COMMAND_HEAD, GEOMETRY
from nkcore._base import DeviceError, MiB, native
from nkcore._base.native import workers

COPY_BLOCK = MiB

_SHARES_PER_CORE = 16
_COMMAND = struct.Struct(COMMAND_HEAD + "3q")

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("calloc", native.libc)
)


class Queue(ctypes.Structure):
    _fields_ = (
        ("completed", ctypes.c_uint64),
        ("submitted", ctypes.c_uint64),
        ("oldest", ctypes.c_void_p),
        ("newest", ctypes.c_void_p),
    )


class Engine:
    def __init__(self) -> None:
        cores, source = workers.core_count(), Path(__file__).with_name("engine.ll")
        self._symbols = workers.load(source, cores, shares=_SHARES_PER_CORE, copy_block=COPY_BLOCK)
        self.submit = native.builtin(self._symbols["nk_submit"])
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
        if status := workers.start_thread(self._symbols[name], argument):
            raise DeviceError(
                f"cannot start a thread for the CPU device: {os.strerror(status)}; "
                "close streams that are no longer needed"
            )


engine = functools.cache(Engine)
