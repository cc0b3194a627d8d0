"""Device functions that move elements of any size and alignment."""

from numpy import uint64

from nkcore.kernels import primitives as op
from nkcore.kernels.params import VECTOR
from nkcore.kernels.walk import ZERO, device_function


@device_function
def gather(address: int, stride: int, size: int) -> tuple[uint64, uint64]:
    """One vector of aligned elements that lie `stride` bytes apart."""
    if size == VECTOR or (stride == size and not address & (VECTOR - 1)):
        vector = op.load_vector(address)
    elif size == 4:
        vector = op.gather_32(address, stride)
    elif size == 8:
        vector = op.gather_64(address, stride)
    elif size == 2:
        vector = op.gather_16(address, stride)
    else:
        vector = op.gather_8(address, stride)
    return vector[0], vector[1]


@device_function
def load(address: int, size: int) -> tuple[uint64, uint64]:
    if address & (size - 1):
        low = high = ZERO
        while size:
            size -= 1
            high = high << 8 | low >> 56
            low = low << 8 | op.load_8(address + size)
        return low, high
    if size == 4:
        return op.load_32(address), ZERO
    if size == 1:
        return op.load_8(address), ZERO
    if size == 8:
        return op.load_64(address), ZERO
    if size == 2:
        return op.load_16(address), ZERO
    low, high = op.load_vector(address)
    return low, high


@device_function
def store(address: int, size: int, low: uint64, high: uint64) -> None:
    if address & (size - 1):
        end = address + size
        while address < end:
            op.store_8(address, low)
            low = low >> 8 | high << 56
            high >>= 8
            address += 1
    elif size == 4:
        op.store_32(address, low)
    elif size == 1:
        op.store_8(address, low)
    elif size == 8:
        op.store_64(address, low)
    elif size == 2:
        op.store_16(address, low)
    else:
        op.store_vector(address, low, high)
