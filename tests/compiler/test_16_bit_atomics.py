"""`cuda.atomic.add` on float16 and bfloat16."""

import numpy as np
import pytest
from numba import cuda
from support import BFLOAT16
from targets import binary_for, writes_on_both

import nkcore as nk


@nk.kernel
def count(bins, table, seen):
    i = cuda.grid(1)
    seen[i] = cuda.atomic.add(bins, i % 3 - 3, 1)
    cuda.atomic.add(table, (i % 2, 1), np.float32(0.5))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
def test_no_addition_is_lost_and_no_neighbour_is_touched(dtype):
    bins, table, seen = np.zeros(4, dtype), np.zeros((2, 3), dtype), np.zeros(480, "f4")
    count[15, 32](bins, table, seen)
    assert bins.tolist() == [0, 160, 160, 160]
    assert table.tolist() == [[0, 120, 0]] * 2
    assert (np.arange(160) == np.sort(seen.reshape(160, 3), axis=0).T).all()
    assert writes_on_both(count, bins, table, seen) == {0, 1, 2}


def test_a_gpu_without_the_instruction_for_bfloat16_swaps():
    arguments = np.zeros(4, BFLOAT16), np.zeros((2, 3), BFLOAT16), np.zeros(480, "f4")
    assert "atom.cas.b16" in count.ptx(*arguments, arch="sm_75")
    assert binary_for("sm_75", count, *arguments).image
