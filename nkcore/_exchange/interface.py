"""The dictionaries of the CUDA Array Interface and of NumPy's, which differ only in `stream`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nkcore._base import DType, Layout, as_int

_VAGUE = "V2", "f1"


def describe(ptr: int, layout: Layout, readonly: bool) -> dict[str, Any]:
    return {
        "version": 3,
        "shape": layout.shape,
        # Numba compiles slower code for an array whose strides are spelled out.
        "strides": None if layout.is_c_contiguous else layout.strides,
        "typestr": layout.dtype.str,
        "descr": layout.dtype.descr,
        "data": (ptr if layout.size else 0, readonly),
    }


@dataclass(frozen=True)
class Description:
    ptr: int
    layout: Layout
    readonly: bool
    stream: int | None


def is_untyped(interface: Any) -> bool:
    """Whether it says only how large elements are, as for bfloat16 and the 8-bit floats."""
    if not isinstance(interface, Mapping) or str(interface.get("typestr"))[1:] not in _VAGUE:
        return False
    return interface.get("descr") in (None, [("", interface["typestr"])])


def read(interface: Any) -> Description:
    try:
        return _read(interface)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"unusable __cuda_array_interface__: {error}") from None


def _read(interface: Any) -> Description:
    if not isinstance(interface, Mapping):
        raise TypeError(f"it must be a dict, not {type(interface).__name__}")
    if missing := [key for key in ("version", "shape", "typestr", "data") if key not in interface]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if not 0 <= as_int(interface["version"], "version") <= 3:
        raise ValueError(f"version {interface['version']} is not one of 0 to 3")
    if interface.get("mask") is not None:
        raise ValueError("masks are not supported")
    if not isinstance(interface["shape"], (tuple, list)):
        raise TypeError(f"shape must be a tuple, not {interface['shape']!r}")
    layout = Layout.checked(_dtype(interface), interface["shape"], interface.get("strides"))
    match interface["data"]:
        case (address, readonly):
            ptr = as_int(address or 0, "the pointer")
        case data:
            raise TypeError(f"data must be (pointer, read-only flag), not {data!r}")
    if layout.size and not -layout.low < ptr < (1 << 64) - layout.high:
        raise ValueError(f"{ptr:#x} cannot be the address of an array of shape {layout.shape}")
    stream = interface.get("stream", 1 if interface["version"] < 3 else None)  # as it was then
    if stream is not None and not 0 < as_int(stream, "stream") < 1 << 64:
        raise ValueError(f"stream must be None, 1, 2 or a handle, not {stream}")
    return Description(ptr, layout, bool(readonly), None if stream is None else int(stream))


def _dtype(interface: Mapping[str, Any]) -> DType:
    if not isinstance(interface["typestr"], str):
        raise TypeError(f"typestr must be text, not {interface['typestr']!r}")
    if is_untyped(interface):
        raise TypeError(
            f"typestr {interface['typestr']!r} does not say what the elements are; pass bfloat16 "
            "or 8-bit floats through DLPack, or as integers followed by .view('bfloat16') or such"
        )
    dtype: DType = np.dtype(interface["typestr"])
    descr = interface.get("descr")
    if dtype.kind != "V" or not descr or descr == [("", interface["typestr"])]:
        return dtype
    record: DType = np.lib.format.descr_to_dtype(descr)
    if record.itemsize != dtype.itemsize:
        raise ValueError(f"descr {descr} does not have the size of typestr {dtype.str}")
    return record
