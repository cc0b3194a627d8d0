"""`nkcore doctor`: checks each thing that nkcore needs, and says how to mend what fails."""

import functools
import os
import platform
import tempfile
from collections.abc import Callable
from typing import Any

import nkcore as nk
from nkcore._backends.cuda import driver
from nkcore._base import disk_cache
from nkcore._cli import toolchain
from nkcore._compiler import installed_version
from nkcore._sharing import directory

_PACKAGES = (
    *("numpy", "numba", "llvmlite", "numba-cuda", "cuda-bindings"),
    *(name for nvvm, linker, *_ in toolchain.LIBRARIES.values() for name in (nvvm, linker)),
    "torch",
)

Remedy = str | Callable[[], str]


def _versions() -> str:
    found = [f"{name} {version}" for name in _PACKAGES if (version := installed_version(name))]
    return ", ".join([f"nkcore {nk.__version__}", f"Python {platform.python_version()}", *found])


def _driver() -> str:
    version = driver.version()
    if version is None:
        return "no NVIDIA driver; the CPU device will be used"
    if version[0] < 12:
        raise nk.DeviceError("it supports CUDA {}.{}, and nkcore needs 12.0".format(*version))
    return "CUDA {}.{}, {} GPU(s)".format(*version, driver.gpu_count())


def _language() -> str:
    from numba import cuda

    return f"numba.cuda imports ({cuda.implementation})"


def _cache() -> str:
    disk_cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=disk_cache.directory()):
        return str(disk_cache.directory())


def _sharing() -> str:
    # Some file systems hold no sockets, such as a Windows drive in WSL.
    with nk.Channel.listen(f"doctor-{os.getpid()}") as listener, nk.Channel.connect(listener.name):
        return str(directory.find())


def _kernel(name: str) -> str:
    device = nk.device(name)
    from numba import cuda

    @nk.kernel(cache=False)
    def squares(out: Any) -> None:
        i = cuda.grid(1)
        if i < out.size:
            out[i] = i * i

    out = nk.empty(1000, "int64", device=device)
    squares.forall(out.size)(out)
    out.synchronize(timeout=60)
    if out.to_numpy().tolist() != [i * i for i in range(out.size)]:
        raise nk.DeviceError("a kernel ran, and gave a wrong result")
    return f"{device.model}; compiled and ran a kernel"


def _check(name: str, probe: Callable[[], object], remedy: Remedy) -> bool:
    try:
        print(f"ok    {name:9s}{probe()}", flush=True)
    except Exception as error:
        # The linker ends its log with a NUL.
        reason = " ".join(str(error).replace("\0", " ").split()) or type(error).__name__
        command = remedy if isinstance(remedy, str) else remedy()
        print(f"FAIL  {name:9s}{reason}\n      {'mend':9s}{command}", flush=True)
        return False
    return True


def run() -> int:
    has_extra = installed_version("numba-cuda") is not None
    cuda, numba = toolchain.cuda_remedy, toolchain.numba_remedy
    language = cuda if has_extra else numba
    driver_works = _check("versions", _versions, numba) & _check(
        "driver",
        _driver,
        "nvidia-smi  (then update the NVIDIA driver, or export NKCORE_DEVICE=cpu)",
    )
    checks: list[tuple[str, Callable[[], object], Remedy]] = [
        ("language", _language, language),
        *[("compiler", toolchain.check, cuda)] * has_extra,
        ("cache", _cache, "export NKCORE_CACHE_DIR=$(mktemp -d)  (or any directory you can write)"),
        ("sharing", _sharing, "export NKCORE_SOCKET_DIR=$(mktemp -d -p /tmp)"),
    ]
    for name in [f"cuda:{index}" for index in range(driver.gpu_count() if driver_works else 0)]:
        checks.append((name, functools.partial(_kernel, name), cuda))
    checks.append(("cpu:0", functools.partial(_kernel, "cpu:0"), language))
    is_chosen = "NKCORE_DEVICE" in os.environ
    checks.append(
        ("default", lambda: nk.device().name, "unset NKCORE_DEVICE" if is_chosen else cuda)
    )
    results = [_check(*check) for check in checks]
    return 0 if driver_works and all(results) else 1
