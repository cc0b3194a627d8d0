"""A comparison is pickled by waiting for its result."""

import asyncio
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE

import nkcore as nk


@nk.kernel(checked=True)
def store(out, i):
    out[i] = 1


@pytest.mark.parametrize("duplicate", [lambda c: pickle.loads(pickle.dumps(c)), copy.deepcopy])
def test_an_unread_comparison_is_stored_as_a_read_one(duplicate):
    x = nk.to_device(np.arange(4))
    stored = duplicate(nk.compare(x, 0))
    assert (stored.is_done, stored.mismatches, stored.first_index) == (True, 3, (1,))
    assert vars(stored).keys() == {"_subject", "_state", "_ahead", "_operands"}
    assert duplicate(nk.compare(x, x))
    nk.fill_pattern(x, 1)
    assert duplicate(nk.verify_pattern(x, 1))


def test_an_awaited_comparison_pickles():
    async def awaited():
        return await nk.compare(nk.zeros(4), 1)

    assert pickle.loads(pickle.dumps(asyncio.run(awaited()))).mismatches == 4


def test_pickling_waits_and_copying_does_not(first):
    x = nk.zeros(4, stream=first)
    with ThreadPoolExecutor(1) as threads, nk.Latch(first):
        nk.fill(x, 2, stream=first)
        comparison = nk.compare(x, 2, stream=first)
        assert not copy.copy(comparison).is_done
        stored = threads.submit(pickle.dumps, comparison)
        with pytest.raises(TimeoutError):
            stored.result(0.05)
    assert pickle.loads(stored.result(PATIENCE))


def test_pickling_raises_a_failure_of_the_kernel_that_was_checked(first):
    x = nk.zeros(1, stream=first)
    store[1, 1, first](x, 0)
    assert pickle.loads(pickle.dumps(nk.compare(x, 1, stream=first)))
    store[1, 1, first](x, 7)
    comparison = nk.compare(x, 1, stream=first)
    with pytest.raises(nk.KernelError):
        pickle.dumps(comparison)
