"""Both targets infer the same writes, and those cover what a run changes."""

import numpy as np
import pytest
from numba import cuda
from targets import binary_for, changed_by, define, writes_on_both

import nkcore as nk

HELPERS = """
from collections import namedtuple
from numba.extending import overload, register_jitable
Pair = namedtuple("Pair", "first second")
device = cuda.jit(device=True)
@device
def put(source, target): target[0] = source[0] + 8
@device
def put_last(*arrays): arrays[-1][0] = 9
@device
def same(array): return array
@device
def call(function, source, target): function(source, target)
@register_jitable
def jitable(source, target): target[0] = source[0] + 8
@device
def max(array): array[0] = 9
def sum(array): ...
@overload(sum)
def _(array):
    def clear(array): array[0] = 9
    return clear
"""
ATOMICS = {name: "0, 9" for name in vars(cuda.atomic) if not name.startswith("_")} | {
    **dict.fromkeys(("min", "nanmin", "and_"), "0, 0"),
    "cas": "0, 1, 9",
    "compare_and_swap": "1, 9",
}
WRITES = [
    *(f"cuda.atomic.{name}(b, {rest})" for name, rest in ATOMICS.items()),
    *(f"cuda.{name}(b, 0, a[0] + 8)" for name in ("stcg", "stcs", "stwb", "stwt")),
    "b.fill(a[0] + 8)",
    "b.flat[0] = a.flat[0] + 8",
    "b.T[0] = a.T[0] + 8",
    "b.real[0] = a.real[0] + 8",
    "b.view(np.uint8)[0] = a.sum()",
    "b.reshape(2, 2)[0, 0] = 9",
    "b += a[0]",
    "c = b[1:]; c -= a[0]",
    "np.bitwise_xor(a[0], a[1], b)",
    "same(b)[0] = len(same(a))",
    "put(target=b, source=a)",
    "put_last(b)",
    "b[1:3] = a[0] + 8",
    "b[:2] = (8, 9)",
    "for c in (b, b): c[0] = a[0] + 8",
    "call(put, a, b)",
    "jitable(a, b)",
    "max(b)",
    "sum(b)",
    "Pair(b, 1).first[0] = 9",
    "for element in np.nditer(b): element[()] = 9",
    "def inner(): b[0] = a[0] + 8\n    inner()",
    "c = b if a[0] else None\n    if c is not None: c[0] = 9",
]


def check(statement, dtype):
    kernel = nk.kernel(define(f"{HELPERS}def k(a, b):\n    {statement}")["k"])
    args = np.ones(4, dtype), np.ones(4, dtype)
    assert writes_on_both(kernel, *args) == changed_by(kernel[1, 1], *args) == {1}


@pytest.mark.parametrize("statement", WRITES)
def test_the_array_that_changes_is_the_one_inferred(statement):
    check(statement, "u4")


@pytest.mark.parametrize(
    "statement",
    [
        "b[0].n = a[0].n + 1",
        "b.n[0] = 9",
        "b[0]['v'][1] = 9",
        "one = b[0]; one.v[0] = a.v[0, 0] + 1",
    ],
)
def test_a_write_to_a_record(statement):
    check(statement, np.dtype([("n", "i4"), ("v", "f2", 2)], align=True))


def test_linked_code_may_write_the_array_whose_address_it_gets():
    made = define(
        """
        source = 'extern "C" __device__ int poke(int *r, size_t p) { return *(int *)p = 0; }'
        poke = cuda.declare_device("poke", "int32(uint64)", link=cuda.CUSource(source))
        def k(a, b): poke(b.ctypes.data + a[0])
        """
    )
    assert binary_for("sm_90", made["k"], np.ones(1, "u8"), np.ones(1, "i4")).written == (1,)
