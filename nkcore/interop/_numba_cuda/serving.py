"""Puts our host API in place of `numba.cuda`'s, and shuts the ways round it.

`reduce`, `vectorize` and `guvectorize` stay Numba's own: they are written on the names here.
"""

import contextlib
import sys
from types import ModuleType
from typing import Any

from numba import cuda

from nkcore._base.imports import when_imported
from nkcore.interop._numba_cuda import (
    arrays,
    creation,
    devices,
    dispatcher,
    findings,
    pointers,
    streams,
)
from nkcore.interop._numba_cuda.errors import not_served, refusal

_SHARE = "send the array itself to the other process"
_OWN_MEMORY = "it allocates from its own pools"
_RAW = "device_extents launch_kernel"


def _named(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _api() -> dict[str, Any]:
    return {
        **_named(arrays, "as_cuda_array from_cuda_array_interface is_cuda_array"),
        **_named(creation, "to_device device_array device_array_like managed_array mapped pinned"),
        **_named(creation, "pinned_array pinned_array_like mapped_array mapped_array_like"),
        **_named(streams, "stream default_stream per_thread_default_stream external_stream"),
        **_named(streams, "synchronize event_elapsed_time"),
        **_named(devices, "gpus current_context select_device get_current_device require_context"),
        **_named(devices, "close detect profiling profile_start profile_stop"),
        "legacy_default_stream": streams.default_stream,
        "event": streams.NumbaEvent,
        "list_devices": lambda: devices.gpus,
        "defer_cleanup": contextlib.nullcontext,
        "_auto_device": creation.auto_device,
        "open_ipc_array": refusal("cuda.open_ipc_array", _SHARE),
    }


def install() -> None:
    drv, api = cuda.cudadrv, _api()
    no_manager = {"set_memory_manager": refusal("cuda.set_memory_manager", _OWN_MEMORY)}
    vars(cuda.api).update(api)
    vars(cuda).update(api | no_manager, jit=dispatcher.jit, cuda_error=lambda: None)
    vars(cuda).update(is_available=lambda: True, is_supported_version=lambda: True)
    vars(drv.devices).update(
        _named(devices, "gpus require_context"),
        get_context=devices.current_context,
        reset=devices.close,
        _runtime=_NoContexts(),
    )
    vars(drv.devicearray).update(
        _named(arrays, "DeviceNDArray DeviceRecord"),
        **_named(creation, "MappedNDArray ManagedNDArray auto_device"),
        **_named(creation, "from_array_like from_record_like"),
        DeviceNDArrayBase=arrays.DeviceNDArray,
    )
    vars(drv.driver).update(
        {name: refusal(f"numba.cuda.cudadrv.driver.{name}") for name in _RAW.split()} | no_manager,
        **_named(pointers, "device_to_host host_to_device device_to_device"),
        **_named(pointers, "device_memset device_memory_size"),
        Stream=streams.NumbaStream,
        Event=streams.NumbaEvent,
    )
    advice = "make it with numba.cuda.jit, after nk.interop.replace_numba_cuda()"
    real = cuda.dispatcher.CUDADispatcher
    real.configure = real.forall = refusal("a kernel that numba-cuda itself has made", advice)
    _once_imported("random", _named(creation, "create_xoroshiro128p_states"))
    _once_imported("kernels.transpose", _named(arrays, "transpose"))
    when_imported("numba.cuda.vectorizers", _serve_vectorize)
    findings.look_at_exit()


def _once_imported(name: str, names: dict[str, Any]) -> None:
    module = f"numba.cuda.{name}"
    when_imported(module, lambda: vars(sys.modules[module]).update(names))


class _NoContexts:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        asker = sys._getframe(1).f_locals.get("fn")  # in numba-cuda's `require_context`
        raise not_served(f"{getattr(asker, '__qualname__', 'a call')} on numba-cuda's own context")


def _serve_vectorize() -> None:
    def compile_core(self: Any, signature: Any) -> tuple[Any, Any]:
        """Numba's own asks the compiled function for the type of its result."""
        core = dispatcher.jit(signature, device=True)(self.pyfunc)
        if signature.return_type is not None:
            return core, signature.return_type
        if not hasattr(cuda, "core"):
            raise not_served("vectorize without a return type", "give one, or install numba-cuda")
        return core, core._numba_type_.dispatcher.overloads[signature.args].signature.return_type

    setattr(sys.modules["numba.cuda.vectorizers"].CUDAVectorize, "_compile_core", compile_core)  # noqa: B010
