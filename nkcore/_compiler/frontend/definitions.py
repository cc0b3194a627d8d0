"""Reading Numba's IR. By name, because Numba and numba-cuda each have their own classes."""

import sys
from collections.abc import Iterator
from typing import Any


def ir_module(function: Any) -> Any:
    return sys.modules[type(function).__module__]


def operation(node: Any) -> str:
    return str(node.op) if type(node).__name__ == "Expr" else type(node).__name__


def assignments(function: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its block."""
    for block in function.blocks.values():
        yield from ((block, each) for each in block.body if operation(each) == "Assign")
