"""Checked driver calls in one GPU's primary context."""

import functools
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
_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720), 721})


@functools.cache
def _symbols() -> dict[str, int]:
    return native.load_source(Path(__file__).with_name("launch.ll"))


class PrimaryContext:
    def __init__(self, index: int) -> None:
        self.index = index
        self.failure: str | None = None
        self.kernel_names: dict[int, str] = {}
        self.recent = RecentLaunches()
        self._result(cu.cuInit, cu.cuInit(0))
        self.device = self._result(cu.cuDeviceGet, cu.cuDeviceGet(index))
        retain = cu.cuDevicePrimaryCtxRetain
        self.context = self._result(retain, retain(self.device))
        self._address = int(self.context)
        names = "cuLaunchKernelEx", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"
        state = struct.pack("@6P", self._address, *map(address_of, names), self.recent.address)
        self.submit = native.builtin(_symbols()["nk_submit"], state)
        self._call = native.builtin(_symbols()["nk_call"], state, variadic=True)

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the driver and return `(status, *results)`, leaving any current context alone."""
        if self.failure is not None:
            raise DeviceError(self.failure)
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
