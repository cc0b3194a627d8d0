"""What plain `@cuda.jit` kernels need in order to take our arrays, which they do through DLPack."""

import contextlib
from collections.abc import Iterator
from types import FrameType

from nkcore._base import DeviceError, internals
from nkcore._ordering.exports import Export

_NUMBAS = "numba.cuda.", "numba_cuda."


def _numbas_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first. Numba asks through cuda.core, which may have frames of its own."""
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_NUMBAS):
            yield frame
        elif not module.startswith("cuda."):
            return
        frame = frame.f_back


def is_numbas(frame: FrameType) -> bool:
    return any(_numbas_frames(frame))


def prepare_compiler() -> None:
    """numba-cuda cannot compile on NumPy 2.5 by itself, and it types its arguments first."""
    from nkcore._compiler.numba_cuda import target

    with contextlib.suppress(DeviceError):  # Numba will meet the same fault, and report it.
        target.prepare()


def keep_until_launched(frame: FrameType, export: Export) -> None:
    """Numba drops the capsule before it queues the kernel, so the export would end too early.

    It calls each function in `retr` after the launch, and keeps its own arguments alive that way.
    """
    for caller in _numbas_frames(frame):
        if "retr" in caller.f_code.co_varnames:
            caller.f_locals["retr"].append(lambda: export)
            return
    # So this is no launch, unless launches have changed.
    if not internals.has_function("numba.cuda.dispatcher", "_Kernel.launch", "retr"):
        raise DeviceError(
            "nkcore does not know how this numba-cuda launches a kernel, so it cannot order the "
            "launch; wrap the kernel in nk.kernel, or pass array.to_cupy()"
        )
