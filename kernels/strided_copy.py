"""The kernel that copies between any two layouts that do not overlap."""

from nkcore.kernels.params import Walk
from nkcore.kernels.walk import load, locate, share, store


def strided_copy(walk: Walk) -> None:
    """Copy `b` to `a`. The host picks the widest unit, up to 16 bytes, that both allow."""
    index, stop, step = share(walk, walk.loose)
    while index < stop:
        destination, source = locate(walk, index)
        low, high = load(source, walk.a_size)
        store(destination, walk.a_size, low, high)
        index += step
