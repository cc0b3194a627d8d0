"""The doctor's check of the CUDA compiler and linker, and the command that would mend them."""

import contextlib
import os
import re
import shlex
import sys
from typing import Any

import numpy as np

import nkcore as nk
from nkcore import _compiler
from nkcore._backends.cuda import driver
from nkcore._compiler import installed_version
from nkcore._compiler.options import Options
from nkcore._compiler.signature import ArrayType

# By CUDA's major version: NVVM, nvJitLink, and the other libraries that the extra installs.
LIBRARIES = {
    12: tuple(
        f"nvidia-{name}-cu12"
        for name in ("cuda-nvcc", "nvjitlink", "cuda-nvrtc", "cuda-runtime", "cuda-cccl")
    ),
    13: tuple(
        f"nvidia-{name}"
        for name in ("nvvm", "nvjitlink", "cuda-nvrtc", "cuda-runtime", "cuda-cccl")
    ),
}
_BINDINGS = "numba-cuda", "cuda-bindings", "cuda-core", "cuda-pathfinder"
_NUMBA_CUDA, _CUDA_CORE = (0, 30), (1, 2)
_LEAST_BINDINGS = {12: (12, 9, 3), 13: (13, 0, 2)}
_ARCH = "sm_90"

Version = tuple[int, ...]


def _store(out: Any) -> None:
    out[0] = 1


def _parsed(text: str | None, parts: int = 2) -> Version:
    return tuple(map(int, re.findall(r"\d+", text or "")[:parts]))


def _loaded_versions() -> tuple[Version, Version]:
    """Of NVVM and nvJitLink, which need not be pip's. One that does not load has none."""
    nvvm: Version = ()
    linker: Version = ()
    with contextlib.suppress(Exception):
        # NVVM tells its release only in what it writes.
        ptx = nk.kernel(_store, cache=False).ptx(np.zeros(1), arch=_ARCH)
        nvvm = _parsed(ptx.partition("release")[2])
    with contextlib.suppress(Exception):
        from cuda.bindings import nvjitlink

        linker = tuple(nvjitlink.version())
    return nvvm, linker


def _dotted(version: Version) -> str:
    return ".".join(map(str, version)) or "not working"


def check() -> str:
    versions = "NVVM {}, nvJitLink {}".format(*map(_dotted, _loaded_versions()))
    signature = (ArrayType(np.dtype(float), 1, "C"),)
    try:
        _compiler.compile_kernel(nk.kernel(_store).py_func, signature, Options(), _ARCH, False)
    except Exception as error:
        # Without nkcore's own wrapping, whose general advice would contradict the remedy.
        cause = isinstance(error, nk.DeviceError) and error.__cause__
        raise nk.DeviceError(f"{versions}; {cause or error}") from error
    return f"{versions}; compiled and linked a cubin for {_ARCH}"


def _pip(*arguments: str) -> str:
    """A bare `pip` may be another environment's."""
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def _unset_switches() -> str | None:
    switches = "NUMBA_ENABLE_CUDASIM", "NUMBA_DISABLE_JIT"
    found = [name for name in switches if os.environ.get(name, "0") != "0"]
    return f"unset {' '.join(found)}" if found else None


def numba_remedy() -> str:
    return _unset_switches() or _pip("--force-reinstall", "numba>=0.68,<0.69")


def cuda_remedy() -> str:
    return _unset_switches() or _cuda_install()


def _cuda_install() -> str:
    """pip does nothing about a requirement that counts as met, so name what has to change."""
    bindings = _parsed(installed_version("cuda-bindings"))
    # A CUDA 13 driver runs CUDA 12's code too.
    major = 12 if bindings[:1] == (12,) or (driver.version() or (13,))[0] < 13 else 13
    packages = *_BINDINGS, *LIBRARIES[major]
    if (
        bindings[:1] != (major,)
        or _parsed(installed_version("numba-cuda")) != _NUMBA_CUDA
        or _parsed(installed_version("cuda-core")) != _CUDA_CORE
        or _parsed(installed_version("cuda-bindings"), 3) < _LEAST_BINDINGS[major]
        or not all(map(installed_version, packages))
    ):
        return _pip(*driver.requirements(major))
    nvvm, linker = _loaded_versions()
    # Older NVVM, and not newer nvJitLink, which PyTorch pins.
    if linker[:1] == (major,) and linker < nvvm:
        package = LIBRARIES[major][0]
        if _parsed(installed_version(package)) != linker:
            return _pip(f"{package}=={_dotted(linker)}.*")
    pins = [f"{name}=={installed_version(name)}" for name in packages]
    return _pip("--force-reinstall", "--no-deps", *pins)
