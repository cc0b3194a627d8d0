"""Which of nkcore's devices a program sees, and which one each thread has selected."""

import ctypes
import functools
import os
from typing import Any

from nkcore._backends.cuda import driver
from nkcore._device import Device, device
from nkcore.interop._numba_cuda import wants_the_cpu
from nkcore.interop._numba_cuda.errors import translating

used: dict[int, Device] = {}


@functools.cache
@translating
def default() -> Device:
    if wants_the_cpu() and not os.environ.get("NKCORE_DEVICE"):
        os.environ["NKCORE_DEVICE"] = "cpu"  # So that `nk.device()` agrees.
    chosen = device()
    return used.setdefault(id_of(chosen), chosen)


@functools.cache
def count() -> int:
    """A program sees every GPU, or else the CPU device alone."""
    return driver.gpu_count() if default().kind == "cuda" else 1


def id_of(one: Device) -> int:
    return one.index if one.kind == "cuda" else 0


@translating
def by_id(number: int) -> Device:
    if not 0 <= number < count():
        raise IndexError(f"there is no device {number}; the program sees {count()}")
    return used.get(number) or used.setdefault(number, device(f"cuda:{number}"))


def current() -> Device:
    if count() == 1:
        return default()
    # The driver keeps the selection. As in numba-cuda, a context that another library set counts.
    library, number = driver.library(), ctypes.c_int()
    if library is not None and not library.cuCtxGetDevice(ctypes.byref(number)):
        return by_id(number.value)
    return default()


def select(chosen: Device) -> Any:
    """Gives a GPU as cuda.core has it."""
    if chosen.kind != "cuda":
        return None
    from cuda import core

    (gpu := core.Device(chosen.index)).set_current()
    return gpu
