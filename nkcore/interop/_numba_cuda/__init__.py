"""`numba.cuda`'s host API, served by nkcore.

The module stays the real one, because the compilers need it and kernels refer to its device
functions. Only its host names are replaced, by `serving.py`, once something has imported it.
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from nkcore._base import DeviceError
from nkcore._base.imports import when_imported

_STARTUP = str(Path(__file__).with_name("startup"))
_SIMULATOR = "NUMBA_ENABLE_CUDASIM"
_HOST_MODULES = tuple(f"numba.cuda.{name}" for name in ("api", "decorators", "dispatcher"))


@functools.cache
def replace_numba_cuda() -> None:
    """Serve `numba.cuda` with nkcore from now on, here and in child processes.

    Call it before `numba.cuda` is used. It imports nothing itself, and a second call does nothing.

    Raises:
        DeviceError: It is too late. Nothing has been changed then.
    """
    if "numba.cuda" in sys.modules and (use := _earlier_use()):
        raise DeviceError(
            f"it is too late to replace numba.cuda, because {use}; restart, and call "
            "nk.interop.replace_numba_cuda() first, or start the program with `nkcore run`"
        )
    pass_on_to_children()
    when_imported("numba.core.config", _leave_out_the_simulator)
    when_imported("numba.cuda", _serve)


def pass_on_to_children() -> None:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [path for path in paths if path and path != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])


def _earlier_use() -> str | None:
    if _is_simulated():
        return "its simulator is loaded"
    driver = sys.modules["numba.cuda.cudadrv.driver"].driver
    if any(gpu.primary_context is not None for gpu in driver.devices.values()):
        return "it has made its CUDA context"
    host_functions = {
        id(value)
        for value in vars(sys.modules["numba.cuda"]).values()
        if getattr(value, "__module__", None) in _HOST_MODULES
    }
    for home, module in list(sys.modules.items()):
        if home.partition(".")[0] not in ("numba", "numba_cuda"):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in host_functions or type(value).__name__ == "CUDADispatcher":
                    return f"{home}.{name} comes from it"
    return None


def _is_simulated() -> bool:
    return "numba.cuda.simulator_init" in sys.modules


def _leave_out_the_simulator() -> None:
    """Numba reads the environment again at each compilation. The program still sees the setting."""
    config = sys.modules["numba.core.config"]
    settings = vars(config)["_env_reloader"]
    theirs = settings.process_environ

    def process_environ(environ: dict[str, Any]) -> None:
        theirs({name: value for name, value in environ.items() if name != _SIMULATOR})

    settings.process_environ = process_environ
    vars(config)["ENABLE_CUDASIM"] = 0


def wants_the_cpu() -> bool:
    return os.environ.get(_SIMULATOR, "0") not in ("", "0")


def _serve() -> None:
    if _is_simulated():
        raise DeviceError(
            f"nkcore cannot serve numba.cuda with numba.config.ENABLE_CUDASIM set; set {_SIMULATOR}"
            "=1 in the environment instead, which chooses the CPU device"
        )
    from nkcore.interop._numba_cuda import serving

    serving.install()
