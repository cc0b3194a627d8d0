"""Checked driver calls in one GPU's primary context."""

import functools
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from cuda.bindings import driver as cu

from nkcore._backends.cuda.driver import address_of
from nkcore._backends.cuda.recent import RecentLaunches
from nkcore._base import DeviceError, native

OUT_OF_MEMORY = 2
_NOT_READY = 600
_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911})


RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
# What `NKCORE_PRETEND` makes the GPU say of itself, so that other machines' paths can be tried.
_PRETENCES = {
    "wsl2": {"CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": 0},
    "no-sharing": {},  # The attribute says yes, and the call then fails; see slabs.py.
    "watchdog": {"KERNEL_EXEC_TIMEOUT": 1},
    "no-64-bit-waits": {"CAN_USE_64_BIT_STREAM_MEM_OPS": 0},
}


@functools.cache
def symbols() -> dict[str, int]:
    return native.load_with_objects(Path(__file__).with_name("launch.ll"))


class PrimaryContext:
    def __init__(self, index: int) -> None:
        self.index = index
        self.pretences = set(os.environ.get("NKCORE_PRETEND", "").replace(",", " ").split())
        if unknown := self.pretences - _PRETENCES.keys():
            raise ValueError(f"NKCORE_PRETEND takes {', '.join(_PRETENCES)}, not {unknown}")
        self.failure: str | None = None
        self.kernel_names: dict[int, str] = {}
        self.recent = RecentLaunches()
        self._result(cu.cuInit, cu.cuInit(0))
        self.device = self._result(cu.cuDeviceGet, cu.cuDeviceGet(index))
        retain = cu.cuDevicePrimaryCtxRetain
        self.context = self._result(retain, retain(self.device))
        self._address = int(self.context)
        names = "cuLaunchKernelEx", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"
        captures = map(address_of, ("cuThreadExchangeStreamCaptureMode", "cuStreamIsCapturing"))
        addresses = *map(address_of, names), self.recent.address, *captures
        state = struct.pack("@8P", self._address, *addresses)
        self.is_capturing = native.builtin(symbols()["nk_is_capturing"], state)
        self.submit = native.builtin(symbols()["nk_submit"], state)
        self._call = native.builtin(symbols()["nk_call"], state, variadic=True)

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the driver and return `(status, *results)`, leaving any current context alone."""
        if self.failure is not None:
            raise DeviceError(self.failure)
        mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1]  # As in launch.ll.
        try:
            return self._in_context(function, *args)
        finally:
            if mode is not None:
                cu.cuThreadExchangeStreamCaptureMode(mode)

    def _in_context(self, function: Callable[..., Any], *args: Any) -> Any:
        current = int(cu.cuCtxGetCurrent()[1] or 0)
        if current == self._address:
            return function(*args)
        # GPU 0 is every library's default, so making it current changes nobody's choice.
        if not current and self.index == 0:
            self._result(cu.cuCtxSetCurrent, cu.cuCtxSetCurrent(self.context))
            return function(*args)
        self._result(cu.cuCtxPushCurrent, cu.cuCtxPushCurrent(self.context))
        try:
            return function(*args)
        finally:
            cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._result(function, self.attempt(function, *args))

    def call_unless(self, tolerated: int, function: Callable[..., Any], *args: Any) -> Any:
        """Like `call`, but `None` for the status `tolerated`."""
        answer = self.attempt(function, *args)
        return None if answer[0] == tolerated else self._result(function, answer)

    def call_quickly(self, name: str, a: int, b: int = 0, c: int = 0, d: int = 0) -> bool:
        """Call a function of integers without the bindings' cost. False means "not ready"."""
        if self.failure is not None:
            raise DeviceError(self.failure)
        status = self._call(address_of(name), a, b, c, d)
        if status and status != _NOT_READY:
            self.fail(name, status)
        return not status

    def attribute(self, name: str) -> int:
        for pretence in self.pretences:
            if name in _PRETENCES[pretence]:
                return _PRETENCES[pretence][name]
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call(cu.cuDeviceGetAttribute, which, self.device))

    def _result(self, function: Callable[..., Any], answer: Any) -> Any:
        if answer[0]:
            self.fail(function.__name__, int(answer[0]))
        return answer[1] if len(answer) > 1 else None

    def fail(self, call: str, status: int) -> NoReturn:
        code = cu.CUresult(status)
        meaning = (cu.cuGetErrorString(code)[1] or b"unknown error").decode()
        message = f"{call} failed on cuda:{self.index} with {code.name}: {meaning}"
        if status in _STICKY:
            message += f". {self.recent.explain_fault(self.kernel_names)}"
            self.failure = message
        raise DeviceError(message)
