"""Raw addresses as views."""

from typing import Any

import numpy as np

from nkcore._backends.cuda import driver
from nkcore._device import Device
from nkcore._device import device as find_device
from nkcore._layout import dense_layout
from nkcore._memory.allocation import Allocation, Anchor, ForeignAllocation
from nkcore._memory.resource import MemoryResource, ResourceAllocation, announce, place
from nkcore._units import as_int, parse_bytes
from nkcore._view import Source, SourceAnchor, View


def view_of(ptr: Any, nbytes: Any, device: Any, memory: MemoryResource | None, owner: Any) -> View:
    ptr, layout = as_int(ptr, "ptr"), dense_layout(parse_bytes(nbytes, "nbytes"), np.uint8)
    nbytes = layout.nbytes
    if not bool(nbytes) <= ptr < (1 << 64) - nbytes:
        raise ValueError(f"{ptr:#x} is not the address of {nbytes} bytes")
    if memory is not None:
        if not nbytes:
            raise ValueError("a resource never allocates 0 bytes, so it cannot free them")
        _, lane = place(device, memory, None)
        # Nothing below can fail, so the caller keeps the memory whenever this call raises.
        anchor = Anchor(ResourceAllocation(memory, ptr, nbytes, lane, owner))
        announce(anchor.allocation)
        return View(anchor, ptr, layout)
    where = None if device is None else find_device(device)
    if isinstance(owner, View):
        ours = owner._allocation()
        if where in (None, ours.device) and ours.ptr <= ptr <= ours.ptr + ours.nbytes - nbytes:
            return View(owner._open_anchor(), ptr, layout, owner._readonly)  # It keeps its order.
    kind = "host" if where is None else _kind_at(where, ptr, nbytes)
    allocation = ForeignAllocation(where or find_device("cpu"), kind, ptr, nbytes, owner)
    return View(SourceAnchor(allocation, Source(owner)), ptr, layout)


def _kind_at(device: Device, ptr: int, nbytes: int) -> str:
    if device._backend.is_host or not nbytes:
        return "device"
    first, last = driver.locate_pointer(ptr), driver.locate_pointer(ptr + nbytes - 1)
    if first is None or first != last or (first[1] == "device" and first[0] != device.index):
        raise ValueError(
            f"the {nbytes} bytes at {ptr:#x} are not all memory of {device.name}; "
            "for ordinary host memory, leave out device="
        )
    return first[1]


def unordered(device: Device, kind: str, ptr: int, nbytes: int) -> View:
    """Bytes with no history, so work on them waits for nothing. The caller keeps them alive."""
    return View(Anchor(Allocation(device, kind, ptr, nbytes)), ptr, dense_layout(nbytes, np.uint8))
