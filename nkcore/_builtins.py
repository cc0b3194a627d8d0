"""Loads the kernels in `nkcore.kernels`."""

import functools

from nkcore import _compiler, _holds
from nkcore._backends import Function
from nkcore._device import Device


def function(device: Device, name: str) -> Function:
    if name not in device._builtins:
        compile_it = functools.partial(_compiler.compile_builtin, name, device._backend.arch)
        device._builtins[name] = _holds.load(device, name, compile_it)[1]
    return device._builtins[name]


def load_all(device: Device) -> None:
    """Call before holding a stream: nothing can be loaded until it is free again."""
    if len(device._builtins) < len(_compiler.BUILTINS):
        device._check()
        for name in _compiler.BUILTINS:
            function(device, name)
