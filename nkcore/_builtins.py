"""Loads the kernels in `nkcore.kernels`."""

import threading

from nkcore import _compiler, _holds
from nkcore._backends import Binary, Function
from nkcore._device import Device
from nkcore._errors import LatchError

_compiling = threading.Lock()  # A second thread then finds the first one's work in the cache.


def function(device: Device, name: str, binary: Binary | None = None) -> Function:
    def compile_it() -> Binary:
        return binary or _compiler.compile_builtin(name, device._backend.arch)

    if name not in device._builtins:
        try:
            device._builtins.setdefault(name, _holds.load(device, name, compile_it)[1])
        except LatchError:
            if name not in device._builtins:  # Or another thread loaded it, and took a latch.
                raise
    return device._builtins[name]


def load_all(device: Device) -> None:
    """Call before holding a stream: nothing can be loaded until it is free again."""
    if len(device._builtins) < len(_compiler.BUILTINS):
        device._check()
        with _compiling:
            names = [name for name in _compiler.BUILTINS if name not in device._builtins]
            compiled = _compiler.compile_builtins_at_once(names, device._backend.arch)
        for name in names:
            function(device, name, compiled.get(name))
