"""Runs each built-in kernel at every alignment, for `compute-sanitizer --tool memcheck`.

A pool's slab would hide an overrun, so each array ends where its own driver allocation does.
"""

import itertools

import numpy as np
from cuda.bindings import driver
from internals import (
    context_of,
)

import nkcore as nk


class Exact:
    kind = "device"

    def __init__(self, device):
        self.device = device

    def allocate(self, nbytes, stream):
        return int(driver.cuMemAlloc(nbytes)[1])

    def deallocate(self, ptr, nbytes, stream):
        stream.synchronize()
        driver.cuMemFree(ptr)


def main():
    device = nk.device("cuda")
    memory, cases = Exact(device), 0
    nk.Latch(device.stream(), timeout=0.01).release()
    dtypes = map(np.dtype, ("u1", "f2", "f4", "i8", "c16"))
    for dtype, count, skew in itertools.product(dtypes, (1, 6, 4098), (0, 1, 4, 15)):
        a, b = (
            nk.empty(skew + count * dtype.itemsize, "u1", memory=memory)[skew:].view(dtype)
            for _ in range(2)
        )
        views = [(a, b), (a[::-1], b), (a[1::2], b[1::2])]
        views += [(a.reshape(2, -1).T, b.reshape(-1, 2))] if count > 1 else []
        for x, y in views:
            nk.fill_pattern(x, 1)
            assert nk.verify_pattern(x, 1)
            assert not x.size or not nk.verify_pattern(x, 1, kind="ramp")
            nk.fill(x, 2)
            nk.copy(y, x)
            assert nk.compare(x, y)
            nk.fill(y, 3)
            assert nk.compare(x, y, rtol=0.1).mismatches == nk.compare(x, 1).mismatches == x.size
            cases += 1
    for dtype, rows, columns in itertools.product(("u1", "f2", "f4", "i8"), (33, 64), (70, 128)):
        a, b = (
            nk.empty(shape, dtype, memory=memory) for shape in ((rows, columns), (columns, rows))
        )
        nk.fill(a, 2)
        nk.fill(a[:, 1:], 3)
        nk.copy(b, a.T)  # in tiles, with rows that start anywhere
        assert nk.compare(b, a.T)
        assert nk.compare(a.T, b)
        assert nk.compare(a.reshape(-1)[1:], b.reshape(-1)[:-1]).mismatches
        nk.fill_pattern(a[:, 1:])
        assert nk.verify_pattern(a[:, 1:])
        cases += 1
    print(f"{cases} cases, with {sorted(context_of(device).builtins)}")


if __name__ == "__main__":
    main()
