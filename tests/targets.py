"""Asks either target what it makes of a kernel, with no GPU."""

import re
import textwrap

import numpy as np

import nkcore as nk
from nkcore import _compiler

ARCHES = "host", "sm_90"


def define(source, **namespace):
    """Runs it as a notebook's cell, and gives the namespace."""
    namespace["__name__"] = "cell"
    exec("import math, operator, numba, numpy as np; from numba import cuda, types", namespace)
    exec(textwrap.dedent(source), namespace)
    return namespace


def binary_for(arch, kernel, *args):
    kernel = kernel if isinstance(kernel, nk.Kernel) else nk.kernel(kernel)
    signature = kernel._state.read(args, None).signature
    return _compiler.compile_kernel(
        kernel.py_func, signature, kernel._state.options, arch, kernel._state.cache
    )


def constant_stored(kernel, *args):
    """The one integer that its PTX stores."""
    ptx = kernel.ptx(*args)
    (value,) = re.findall(r"st\.global\.\w+\s+\[[^\]]+\], (\S+);", ptx)
    return int(re.search(rf"mov\.\w+\s+{value}, (\d+);", ptx)[1] if value[0] == "%" else value)


def writes_on_both(kernel, *args):
    """Both targets compile it, and agree on the positions of the arguments that it writes."""
    on_host, on_gpu = (binary_for(arch, kernel, *args).written for arch in ARCHES)
    assert on_host == on_gpu
    return set(on_host)


def changed_by(launch, *args):
    """The positions of the arguments that a run changes. It runs on copies, on the device."""

    def copy(value):
        if type(value) is tuple:
            return tuple(map(copy, value))
        is_array = isinstance(value, (np.ndarray, nk.Array))
        return nk.to_device(on_host(value)) if is_array else value

    def on_host(array):
        return array.to_numpy() if isinstance(array, nk.Array) else array

    def contents(value):
        if type(value) is tuple:
            return list(map(contents, value))
        return on_host(value).tobytes() if isinstance(value, nk.Array) else None

    copies = copy(args)
    before = contents(copies)
    launch(*copies)
    nk.device().synchronize()  # A read would not wait for a write that was missed.
    return {at for at, now in enumerate(contents(copies)) if now != before[at]}
