"""Python's functions as a kernel gets them under `promotion="numpy"`, which they inherit."""

from typing import Any

from nkcore.kernels.walk import device_function


@device_function
def sum(iterable: Any, start: Any = 0) -> Any:
    """Numba's own starts from an int64, and so adds float32s in double precision."""
    total = start
    for value in iterable:
        total += value
    return total
