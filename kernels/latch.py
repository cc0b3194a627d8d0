"""The kernel that holds a stream."""

from nkcore.kernels import primitives as op
from nkcore.kernels.params import RELEASED, TIMED_OUT
from nkcore.kernels.walk import ONE


def latch(cell: int, timeout_ns: int, longest_nap_ns: int) -> None:
    """Return once the host has stored to the cell in mapped memory, or the time is up."""
    start = op.clock_ns()
    nap_ns = 64
    while not op.load_acquire(cell + 8 * RELEASED):
        if op.clock_ns() - start >= timeout_ns:
            op.store_release(cell + 8 * TIMED_OUT, ONE)
            return
        op.nap(nap_ns)
        nap_ns = min(2 * nap_ns, longest_nap_ns)
