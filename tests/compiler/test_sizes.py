"""Shared and local arrays whose sizes are expressions of constants."""

import collections
import enum
import types

import numpy as np
import pytest
from numba import cuda
from targets import ARCHES, binary_for, define

import nkcore as nk

config = types.ModuleType("config")
config.TILE = 6
NAMES = {
    "T": 4,
    "SMALL": np.uint8(200),
    "SHAPE": (2, np.int64(3)),
    "TILE": collections.namedtuple("Tile", "rows columns")(5, 7),
    "TABLE": np.array([3, 9]),
    "config": config,
    "Side": enum.IntEnum("Side", {"WIDE": 9}),
}
SOURCE = """
@cuda.jit(device=True)
def scratch(n, extra=2):
    return cuda.local.array((n, n + extra), np.int8).size

def make(closed):
    def k(out, n):
        {}
    return k
"""


def kernel_of(lines, **options):
    source = SOURCE.format("\n        ".join(lines))
    return nk.kernel(define(source, **NAMES)["make"](np.int32(3)), **options)


@pytest.mark.parametrize("promotion", ["numba", "numpy"])
def test_expressions_of_constants(promotion):
    sizes = {
        "(T, T + 1)": 20,
        "int(SMALL) * 2" if promotion == "numpy" else "SMALL * 2": 400,
        "SHAPE": 6,
        "SHAPE + (T,)": 24,
        "(closed, -(-T // closed))": 6,
        "TILE.rows * TILE[1] + TABLE[1] + config.TILE": 50,
        "max(T, 2) << len(SHAPE)": 16,
        "math.prod(SHAPE) + math.ceil(T / 3) + np.int32(1) + numba.int64(1)": 10,
        "rows * half": 4,
        "T if T > 2 else 1": 4,
        "64 // cuda.warpsize + Side.WIDE - Side.WIDE.value": 2,
        "a0.shape": 20,
        "a0.size + a0.shape[1]": 25,
    }
    lines = ["rows, columns = SHAPE", "half = T // 2"]
    for at, size in enumerate(sizes):
        space = "local" if at % 2 else "shared"
        lines += f"a{at} = cuda.{space}.array({size}, np.int8)", f"out[{at}] = a{at}.size"
    lines += "b = cuda.shared.array(dtype=np.int8, shape=(T, T + 1))", "b[3, 4] = scratch(T)"
    kernel, out = kernel_of([*lines, "out[-1] = b[3, 4]"], promotion=promotion), np.zeros(14, "i8")
    kernel[1, 1](out, 1)
    assert out.tolist() == [*sizes.values(), 24]
    assert binary_for("sm_90", kernel, out, 1).written == (0,)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["cuda.shared.array((T, n), np.int8)"], "constant integers; make it of .* sharedmem"),
        (["cuda.local.array(T / 2, np.int8)"], "constant integers"),
        (["m = 1", "for i in range(n): m += 1", "cuda.local.array(m, np.int8)"], "constant"),
        (["cuda.local.array(2**70, np.int8)"], "cannot have the shape"),
        (["cuda.local.array(numba.uint8(300), np.int8)"], "overflows"),
        (["cuda.local.array(1 - T, np.int8)"], r"cannot have the shape \(-3,\)"),
    ],
)
def test_both_devices_say_the_same_of_a_bad_size(lines, words):
    kernel, messages = kernel_of(lines), set()
    for arch in ARCHES:
        with pytest.raises(TypeError, match=rf"(?s)^<string>:{7 + len(lines)}: .*{words}") as error:
            binary_for(arch, kernel, np.zeros(1), 1)
        messages.add(str(error.value))
    assert len(messages) == 1


def test_a_size_that_would_wrap_by_numpys_rules_is_refused():
    kernel = kernel_of(["cuda.local.array(SMALL * 2, np.int8)"], promotion="numpy")
    with pytest.raises(TypeError, match=r"overflows .* int\(\)"):
        kernel[1, 1](np.zeros(1), 1)


@cuda.jit(device=True)
def triangle(n):
    if n == 0:
        return 0
    own = cuda.local.array(config.TILE + 1, np.int64)
    own[config.TILE] = n
    return triangle(n - 1) + own[config.TILE]


@pytest.mark.parametrize("arch", ARCHES)
def test_a_recursive_function_may_have_a_local_array(arch):
    @nk.kernel
    def kernel(out):
        out[0] = triangle(out.size)

    out = np.zeros(5, np.int64)
    assert binary_for(arch, kernel, out).written == (0,)
    kernel[1, 1](out)
    assert out[0] == 15
