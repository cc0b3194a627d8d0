"""Lets a graph start each kernel while the one before it is still flushing its writes.

That is safe for a kernel that begins by waiting for them, and saves a quarter of a small kernel's
time. The driver is called by versioned names, which the bindings for CUDA 12 and 13 disagree on.
"""

import ctypes
from collections.abc import Collection
from typing import Any

from cuda.bindings import driver as cu

from nkcore._backends.cuda import driver
from nkcore._backends.cuda.context import Context

_FIRST_DRIVER = (12, 3)
_PROGRAMMATIC = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # CUgraphEdgeData: from port, to port, type
_KERNEL = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL


def loosen(context: Context, graph: int, waiting_on_entry: Collection[int]) -> None:
    """Change each edge that leads from a kernel to one of these functions."""
    if not waiting_on_entry or (driver.version() or (0, 0)) < _FIRST_DRIVER:
        return

    def call(name: str, *args: Any) -> None:
        if status := context.attempt(
            getattr(driver.library(), name), ctypes.c_void_p(graph), *args
        ):
            context.fail(name, status)

    def function_of(node: int) -> int | None:
        if context.call(cu.cuGraphNodeGetType, node) != _KERNEL:
            return None
        return int(context.call(cu.cuGraphKernelNodeGetParams, node).func)

    count = ctypes.c_size_t()
    call("cuGraphGetEdges", None, None, ctypes.byref(count))
    if not count.value:
        return
    Nodes = ctypes.c_void_p * count.value
    sources, targets = Nodes(), Nodes()
    call("cuGraphGetEdges", sources, targets, ctypes.byref(count))
    edges = [
        (source, target)
        for source, target in zip(sources, targets, strict=True)
        if function_of(source) and function_of(target) in waiting_on_entry
    ]
    if edges:
        ends = [Nodes(*nodes) for nodes in zip(*edges, strict=True)]
        count.value = len(edges)
        call("cuGraphRemoveDependencies", *ends, count)
        call("cuGraphAddDependencies_v2", *ends, _PROGRAMMATIC * len(edges), count)
