"""`load` and `store`, against plain indexing."""

import re

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from support import BFLOAT16
from targets import writes_on_both

import nkcore as nk
from nkcore import lang

LENGTH = 48


def mover(n):
    @nk.kernel
    def move(loaded, stored, x, step):
        """Each thread has one index, from the lowest that there is, and so its own alignment."""
        thread = cuda.threadIdx.x
        values = lang.load(x[::step], thread - LENGTH, n)
        for k in range(n):
            loaded[thread, k] = values[k]
        lang.store(stored[thread, ::step], thread - LENGTH, values)

    return move


@pytest.mark.parametrize(
    ("dtype", "n"),
    [("u1", 31), ("?", 2), (ml_dtypes.float8_e4m3fn, 4), (BFLOAT16, 11), ("f4", 7), ("c8", 3)],
)
def test_every_index_address_and_stride(dtype, n):
    move, threads = mover(n), 2 * LENGTH - n + 1
    indices = np.arange(threads)[:, None] - LENGTH + np.arange(n)
    for step in (1, -1, 3):
        numbers = np.random.default_rng(n).integers(
            0, 2 if dtype == "?" else 200, LENGTH * abs(step)
        )
        x = (numbers * (1 + 2j) if dtype == "c8" else numbers).astype(dtype)
        loaded, stored = np.zeros((threads, n), dtype), np.ones((threads, x.size), dtype)
        expected = stored.copy()
        expected[:, ::step][np.arange(threads)[:, None], indices] = x[::step][indices]
        move[1, threads](loaded, stored, x, step)
        assert loaded.tobytes() == x[::step][indices].tobytes()
        assert stored.tobytes() == expected.tobytes()


@nk.kernel
def by_way_of_shared(out, x):
    thread = cuda.threadIdx.x
    tile, kept = cuda.shared.array(32 * 15, np.float64), cuda.local.array(15, np.float32)
    lang.store(tile, np.uint32(thread * 15), lang.load(x, np.uint8(thread) * 15, 15))
    cuda.syncthreads()
    for k, value in enumerate(lang.load(a=tile, n=15, i=(31 - thread) * 15)):
        kept[k] = value
    lang.store(values=kept, i=thread * 15, a=out)


def test_a_store_casts_a_tuple_or_a_local_array():
    x, out = np.arange(1 + 32 * 15, dtype="i4") * 7, nk.zeros(32 * 15 + 2, "f2")
    arguments = out[1:], nk.to_device(x)[1:]
    by_way_of_shared[1, 32](*arguments)
    assert nk.compare(out, np.pad(x[1:].reshape(32, 15)[::-1].ravel(), 1).astype("f2"))
    assert writes_on_both(by_way_of_shared, *arguments) == {0}


def test_each_width_has_its_instruction_and_a_local_array_stays_in_registers():
    @nk.kernel
    def double(out, x):
        kept, at = cuda.local.array(16, np.int8), cuda.grid(1) * 16
        values = lang.load(x, at, 16)
        for k in range(16):
            kept[k] = values[k] * 2
        lang.store(out, at, kept)

    ptx = double.ptx(*[np.zeros(16, "i1")] * 2)
    for operation in ("ld", "st"):
        found = re.findall(rf"\b{operation}\.global\.(v\d|)\.?[a-z](\d+)", ptx)
        widths = [int(lanes[1:] or 1) * int(bits) // 8 for lanes, bits in found]
        assert [widths.count(width) for width in (16, 8, 4, 2, 1)] == [1, 2, 4, 8, 16]
    assert ".local" not in ptx


@nk.kernel(checked=True)
def guarded(out, x, load_at, tuple_at, array_at):
    kept = cuda.local.array(3, np.float32)
    kept[0], kept[1], kept[2], last = lang.load(x, load_at, 4)
    lang.store(out, tuple_at, (last, 1))
    lang.store(out, array_at, kept)


@pytest.mark.parametrize(
    ("indices", "line", "text"),
    [
        ((5, 0, 0), 3, "index 8 is out of range for x of shape (8,)"),
        ((-9, 0, 0), 3, "index -9 is out of range for x of shape (8,)"),
        ((4, 5, 0), 4, "index 6 is out of range for out of shape (6,)"),
        ((-8, -6, 4), 5, "index 6 is out of range for out of shape (6,)"),
    ],
)
def test_a_checked_access_names_the_users_line(indices, line, text):
    x, out = nk.full(8, 2, "f4"), nk.zeros(8, "f4")
    guarded[1, 1](out[:6], x, *indices)
    with pytest.raises(nk.KernelError, match=re.escape(text)) as caught:
        out.synchronize()
    assert caught.value.filename == __file__
    assert caught.value.line == guarded.py_func.__code__.co_firstlineno + line
    assert nk.compare(out[2:], 0)
    guarded[1, 1](out[:6], x, 4, 4, -6)
    assert nk.compare(out, [2, 2, 2, 0, 2, 1, 0, 0])
