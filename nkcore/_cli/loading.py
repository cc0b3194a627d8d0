"""The demo's inputs, checked before anything is compiled."""

from pathlib import Path

import numpy as np

import nkcore as nk
from nkcore._base import HostArray
from nkcore._cli import Failure


def values(path: Path | None) -> HostArray:
    """The file's numbers as floats that every device has, or 64 MiB of random ones."""
    if path is None:
        return np.random.default_rng().standard_normal(1 << 24, np.float32)
    try:
        # Mapping checks the header against the file's length before anything is allocated.
        stored = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # A damaged header fails in many ways.
        raise Failure(f"{path} is damaged, or is not a .npy file of numbers: {error}") from None
    if stored.dtype.kind not in "biuf":
        raise Failure(f"{path} holds {stored.dtype}; the demo needs real numbers")
    is_narrow = np.can_cast(stored.dtype, np.float32)
    return np.array(stored, np.float32 if is_narrow else np.float64, order="C")


def device(name: str | None) -> nk.Device:
    try:
        chosen = nk.device(name)
    except ValueError as error:
        raise Failure(str(error)) from None
    try:
        from numba import cuda  # noqa: F401
    except Exception as error:
        raise Failure(f"numba.cuda does not import ({error}); run `nkcore doctor`") from None
    return chosen
