"""The kernel that sets every element to one value."""

from nkcore.kernels import primitives as op
from nkcore.kernels.params import Bits, Walk
from nkcore.kernels.walk import locate, loose_index, share, store, vector_offset


def fill(walk: Walk, value: Bits) -> None:
    """`value` is the element, repeated to 16 bytes."""
    vector, stop, step = share(walk, walk.vectors)
    while vector < stop:
        op.store_vector(walk.a + vector_offset(walk, vector), value.low, value.high)
        vector += step
    number, stop, step = share(walk, walk.loose)
    while number < stop:
        store(locate(walk, loose_index(walk, number))[0], walk.a_size, value.low, value.high)
        number += step
