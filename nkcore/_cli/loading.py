"""The demo's inputs, checked before anything is compiled."""

import os
import zipfile
from pathlib import Path

import numpy as np

import nkcore as nk
from nkcore._base import HostArray
from nkcore._cli import Failure

_SAVE = "the demo takes one array of real numbers, as numpy.save writes it"
# By their first bytes.
_FORMATS = {
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
    b"\x89HDF": "an HDF5 file",
    b"MATLAB": "a MATLAB file",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
}


def values(path: Path | None) -> HostArray:
    """The file's numbers as floats that every device has, or 64 MiB of random ones."""
    if path is None:
        return np.random.default_rng().standard_normal(1 << 24, np.float32)
    try:
        if other := _other_format(path):
            raise Failure(f"{path} is {other}; {_SAVE}")
        # Mapping checks the header against the file's length before anything is allocated.
        stored = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        hint = f"; numpy.save made {path}.npy" * os.path.isfile(f"{path}.npy")
        raise Failure(f"cannot read {path}: {error.strerror}{hint}") from None
    except Failure:
        raise
    except Exception as error:  # A damaged header fails in many ways.
        if "Python objects" in str(error):
            raise Failure(f"{path} holds Python objects, such as a dict; {_SAVE}") from None
        raise Failure(f"{path} is damaged: {error}") from None
    if stored.dtype.kind not in "biuf":
        is_untyped = stored.dtype.kind == "V" and not stored.dtype.names
        what = "raw bytes, which is how NumPy stores bfloat16" if is_untyped else stored.dtype
        raise Failure(f"{path} holds {what}; {_SAVE}")
    is_narrow = np.can_cast(stored.dtype, np.float32)
    try:
        with np.errstate(over="ignore"):  # from a long double
            return np.array(stored, np.float32 if is_narrow else np.float64, order="C")
    except MemoryError as error:
        raise Failure(f"{path} does not fit in memory: {error}") from None


def _other_format(path: Path) -> str | None:
    """What the file is, unless it is a .npy file."""
    if path.is_fifo():
        return "a pipe, and not a file"
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            return f"a .npz archive of the arrays {[name[:-4] for name in names]}"
        is_torch = any(name.endswith("/data.pkl") for name in names)
        return "from torch.save" if is_torch else "a zip archive"
    known = (name for start, name in _FORMATS.items() if head.startswith(start))
    is_text = head.isascii() and b"\0" not in head
    return next(known, "empty" if not head else "text" if is_text else "not a .npy file")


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
