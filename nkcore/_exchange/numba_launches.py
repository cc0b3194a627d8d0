"""What plain `@cuda.jit` kernels need in order to take our arrays, which they do through DLPack."""

import contextlib
from types import FrameType

from nkcore._base import DeviceError
from nkcore._ordering.exports import Export


def is_numbas(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("numba.cuda."))


def prepare_compiler() -> None:
    """numba-cuda cannot compile on NumPy 2.5 by itself, and it types its arguments first."""
    from nkcore._compiler.numba_cuda import target

    with contextlib.suppress(DeviceError):  # Numba will meet the same fault, and report it.
        target.prepare()


def keep_until_launched(frame: FrameType, export: Export) -> None:
    """Numba drops the capsule before it queues the kernel, so the export would end too early.

    It calls each function in `retr` after the launch, and keeps its own arguments alive that way.
    """
    caller = frame.f_back
    if caller is not None and isinstance(retr := caller.f_locals.get("retr"), list):
        retr.append(lambda: export)
