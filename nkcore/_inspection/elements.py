"""From a byte that was touched to the array and the element that the user would name."""

import json
from typing import NamedTuple

import numpy as np

from nkcore._base import Layout
from nkcore._compiler import inspected
from nkcore._inspection.run import Run
from nkcore._inspection.subject import Index


class Element(NamedTuple):
    array: str
    layout: Layout
    position: Index
    field: str  # of a record
    byte: int  # within the element

    def __str__(self) -> str:
        return f"{self.array}[{', '.join(map(str, self.position)) or '()'}]{self.field}"


def element_at(run: Run, space: int, offset: int, called: str) -> Element | None:
    """Of several arrays that hold it, the one that is `called` so on the line."""
    if space == inspected.GLOBAL:
        arguments, address = run.copies.locate(offset)
        arrays = [(a.name, a.layout, address - a.address) for a in arguments]
    else:
        arrays = []
        for site, where, start in run.table(
            "declared", inspected.DECLARED, run.state["declared_count"]
        ).tolist():
            itemsize, extents = json.loads(run.sites[site].text)
            extents = [run.subject.dynamic_bytes // itemsize] if extents == [0] else extents
            layout = Layout(np.dtype((np.void, itemsize)), tuple(extents))
            kind = "a shared array" if space == inspected.SHARED else "a local array"
            arrays += [(run.sites[site].array or kind, layout, offset - start)] * (where == space)
    found = filter(None, (_within(*array) for array in arrays))
    return max(found, key=lambda element: element.array == called, default=None)


def _within(name: str, layout: Layout, offset: int) -> Element | None:
    if not layout.low <= offset < layout.high:
        return None
    position, left = [0] * len(layout.shape), offset - layout.low
    for axis in sorted(range(len(position)), key=lambda axis: -abs(layout.strides[axis])):
        extent, stride = layout.shape[axis], layout.strides[axis]
        if stride:
            steps = min(left // abs(stride), extent - 1)
            position[axis] = steps if stride > 0 else extent - 1 - steps
            left -= steps * abs(stride)
    if left >= layout.dtype.itemsize:
        return None
    fields = (layout.dtype.fields or {}).items()
    inside = (f".{key}" for key, (kind, at, *_) in fields if at <= left < at + kind.itemsize)
    return Element(name, layout, tuple(position), next(inside, ""), left)
