"""`nk.interop.use_pool`."""

import importlib
import sys

from nkcore._base import DeviceError
from nkcore._device import MemoryResource, check_resource, device

_LIBRARIES = {"cupy": "cupy", "numba": "numba.cuda"}


def use_pool(*libraries: str, memory: MemoryResource | None = None) -> None:
    """Make `"cupy"` and `"numba"` allocate their arrays from `memory`, or `device.memory`.

    With no names, it takes those of the two that are imported. Their new arrays then show in
    `nk.memory_report()`, and `nk.asarray` of one can be shared with other processes. On other GPUs
    than `memory`'s they use that device's default. If this raises, it has changed nothing.

    Raises:
        DeviceError: There is no GPU, or Numba has already made its context.
    """
    if unknown := [
        name for name in libraries if not isinstance(name, str) or name not in _LIBRARIES
    ]:
        raise ValueError(f"nkcore can allocate for {' and '.join(_LIBRARIES)}, not for {unknown}")
    if memory is not None:
        check_resource(memory)
        where = memory.device
        if where is None or where.kind != "cuda" or memory.kind not in ("device", "managed"):
            raise ValueError(
                f"these libraries need a GPU's device or managed memory, not {memory.kind} memory "
                f"on {'the host' if where is None else where.name}"
            )
    chosen = libraries or [name for name, module in _LIBRARIES.items() if module in sys.modules]
    if not chosen:
        raise ValueError("neither library is imported; name one, as in use_pool('cupy')")
    if memory is None:
        device("cuda")
    try:
        plugins = [importlib.import_module(f"nkcore.interop._{name}") for name in chosen]
    except ImportError as error:
        raise DeviceError(f"cannot allocate for {', '.join(chosen)}: {error}") from error
    for install in [plugin.prepare(memory) for plugin in plugins]:
        install()
