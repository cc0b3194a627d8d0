"""What can be reached in a graph of blocks, values or functions."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def closure(
    start: Iterable[_Node], neighbours: Callable[[_Node], Iterable[_Node]]
) -> dict[_Node, None]:
    """In the order of discovery, so that the code made from it is the same in every process."""
    found = dict.fromkeys(start)
    waiting = list(found)
    while waiting:
        for name in neighbours(waiting.pop()):
            if name not in found:
                found[name] = None
                waiting.append(name)
    return found
