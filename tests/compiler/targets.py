"""Asks either target what it makes of a kernel, with no GPU."""

import re
import textwrap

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
    signature = kernel._read(args, None).signature
    return _compiler.compile_kernel(kernel.py_func, signature, kernel._options, arch, kernel._cache)


def constant_stored(kernel, *args):
    """The one integer that its PTX stores."""
    ptx = kernel.ptx(*args)
    (value,) = re.findall(r"st\.global\.\w+\s+\[[^\]]+\], (\S+);", ptx)
    return int(re.search(rf"mov\.\w+\s+{value}, (\d+);", ptx)[1] if value[0] == "%" else value)
