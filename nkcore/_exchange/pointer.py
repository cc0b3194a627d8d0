"""Raw addresses as views."""

from typing import Any

import numpy as np

from nkcore._backends.cuda import driver
from nkcore._base import as_int, dense_layout, parse_bytes
from nkcore._device import MemoryResource, context_of, place
from nkcore._device.resource import ResourceAllocation
from nkcore._memory.allocation import Allocation, AllocationRef, ForeignAllocation
from nkcore._memory.view import ForeignArray, HasView, View, view_of
from nkcore._runtime.context import Context


def view_at(ptr: Any, nbytes: Any, device: Any, memory: MemoryResource | None, owner: Any) -> View:
    ptr, layout = as_int(ptr, "ptr"), dense_layout(parse_bytes(nbytes, "nbytes"), np.uint8)
    nbytes = layout.nbytes
    if not bool(nbytes) <= ptr < (1 << 64) - nbytes:
        raise ValueError(f"{ptr:#x} is not the address of {nbytes} bytes")
    if memory is not None:
        if not nbytes:
            raise ValueError("a resource never allocates 0 bytes, so it cannot free them")
        _, stream = place(device, memory, None)
        # Nothing below can fail, so the caller keeps the memory whenever this call raises.
        return View(ResourceAllocation(memory, ptr, nbytes, stream, owner).announced(), ptr, layout)
    where = None if device is None else context_of(device)
    if isinstance(owner, HasView):
        ours = (view := view_of(owner)).allocation()
        if where in (None, ours.context) and ours.ptr <= ptr <= ours.ptr + ours.nbytes - nbytes:
            return view.part(ptr - view.ptr, layout)  # It keeps its order.
    kind = "host" if where is None else _kind_at(where, ptr, nbytes)
    allocation = ForeignAllocation(where or context_of("cpu"), kind, ptr, nbytes, owner)
    return View(AllocationRef(allocation, ForeignArray(owner)), ptr, layout)


def _kind_at(context: Context, ptr: int, nbytes: int) -> str:
    if context.backend.is_host or not nbytes:
        return "device"
    first, last = driver.locate_pointer(ptr), driver.locate_pointer(ptr + nbytes - 1)
    if first is None or first != last or (first[1] == "device" and first[0] != context.index):
        raise ValueError(
            f"the {nbytes} bytes at {ptr:#x} are not all memory of {context.name}; "
            "for ordinary host memory, leave out device="
        )
    return first[1]


def unordered(context: Context, kind: str, ptr: int, nbytes: int) -> View:
    """Bytes with no history, so work on them waits for nothing. The caller keeps them alive."""
    ref = AllocationRef(Allocation(context, kind, ptr, nbytes))
    return View(ref, ptr, dense_layout(nbytes, np.uint8))
