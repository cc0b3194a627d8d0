"""What the GPU target makes of what it may assume. None of this needs a GPU."""

import itertools
import re

import numpy as np
import pytest
from numba import cuda, int32
from targets import define

import nkcore as nk
from nkcore import _compiler
from nkcore._compiler.assumptions import Assumptions
from nkcore._kernel import specializations

ROWS = 1 << specializations.LARGE_BITS
# In sm_90's code, an opcode, a target, and SR_CTAID.X or Y. The slower opcode, S2UR, is 0xc3.
READS_OF_BLOCK_INDEX, S2R = re.compile(rb"(?s)(.)\x79.\0{6}[\x25\x26]"), b"\x19"


def large(*shape, dtype="f4"):
    return nk.empty((ROWS, *shape), dtype)


def count(pattern, ptx):
    return len(re.findall(pattern, ptx))


@nk.kernel
def add_row_sums(out, x):
    i = cuda.grid(1)
    for j in range(x.shape[1]):
        out[i] += x[i, j]


def test_a_sum_stays_in_a_register_unless_the_arrays_overlap():
    x = large(8)
    assert count(r"st\.global", add_row_sums.ptx(large(), x)) == 1
    assert count(r"st\.global", add_row_sums.ptx(x.reshape(-1)[:ROWS], x)) == 8
    assert count(r"st\.global", add_row_sums.ptx(large(), large(16)[:, ::2])) == 1


def test_aligned_rows_are_loaded_whole():
    x = large(5).reshape(-1)
    aligned, odd = (x[at : at + 4 * ROWS].reshape(ROWS, 4) for at in (4, 1))
    assert count(r"ld\.global\.v4", add_row_sums.ptx(large(), aligned)) == 1
    assert count(r"ld\.global\.v", add_row_sums.ptx(large(), odd)) == 0


def test_nothing_is_loaded_through_the_read_only_cache_after_the_wait():
    ptx = add_row_sums.ptx(large(), large(8))
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")
    assert ".nc" not in ptx


def variant_for(kernel, *arrays):
    """For arrays of any shape that are short, aligned and do not overlap."""
    unknown = tuple((None,) * array.ndim for array in arrays)
    assumed = Assumptions(unknown, unknown, (True,) * len(arrays), (), True, ())
    given = kernel.py_func, kernel._state.read(arrays, None).signature, kernel._state.options
    return _compiler.compile_variants(*given, "sm_90", True, [assumed])[0]


def apart_in(statement):
    source = f"def k(out, x):\n  i = cuda.grid(1)\n  out[i] = x[i]\n  {statement}"
    kernel = nk.kernel(define(source, nk=nk, helper=fenced)["k"])
    return variant_for(kernel, np.zeros(4), np.zeros(4)).apart


@cuda.jit(device=True)
def fenced():
    cuda.threadfence()


@pytest.mark.parametrize(
    "statement",
    [
        "cuda.syncthreads()",
        "cuda.syncwarp()",
        "cuda.threadfence_block()",
        "helper()",
        "cuda.atomic.add(out, 0, 1.0)",
        "cuda.atomic.max(out, 0, 1.0)",
        "cuda.nanosleep(1)",
        "out[0] = cuda.ldcv(x, 0)",
        "cuda.stwt(out, 0, 1.0)",
        "out[0] = cuda.shfl_sync(0xFFFFFFFF, x[0], 0)",
        "out[0] = nk.lang.block_reduce(x[i], max)",
    ],
)
def test_where_threads_may_talk_no_array_is_taken_to_stand_apart(statement):
    assert apart_in(statement) == ()


def test_arithmetic_is_no_talk():
    assert apart_in("out[cuda.laneid] = np.float16(math.exp(x[::2][i]) // 3)") == (0, 1)


def test_line_information_changes_nothing():
    ptx = nk.kernel(add_row_sums, lineinfo=True).ptx(large(), large(8))
    assert (count(r"st\.global", ptx), ".loc" in ptx) == (1, True)


def test_indices_and_divisions_that_are_proved_short_take_32_bits():
    @nk.kernel
    def transpose(out, x):
        t = cuda.grid(1)
        out[t % x.shape[1], t // x.shape[1]] = x[t // x.shape[1], t % x.shape[1]]

    short, general = (transpose.ptx(x, x.copy()) for x in (large(100), nk.empty((4, 4), "f4")))
    assert count(r"div\.u32", short) > 0
    assert count(r"(div|rem)\.[su]64", short) == 0
    assert count(r"(div|rem)\.[su]64", general) > 0


@pytest.mark.parametrize("integer", [int, np.int32])
def test_an_index_made_of_integers_like_sizes_is_not_tested_for_its_sign(integer):
    @nk.kernel
    def column(out, x, width, at):
        out[cuda.grid(1)] = x[cuda.blockIdx.x * width + at]

    sizelike, negative = (column.ptx(large(), large(), integer(9), integer(at)) for at in (1, -1))
    assert count(r"selp\.|shr\.s", sizelike) == 0
    assert count(r"selp\.|shr\.s", negative) > 0


def test_ptx_is_a_launchs_for_numpy_arrays_too():
    on_device, on_host = (
        add_row_sums.ptx(make(ROWS, "f4"), make((ROWS, 3), "f4")) for make in (nk.empty, np.empty)
    )
    assert count(r"st\.global", on_host) == count(r"st\.global", on_device) == 1


@pytest.mark.parametrize(
    "place",
    [
        "cuda.grid(2)",
        "cuda.blockIdx.x * cuda.blockDim.x + t.x, cuda.blockIdx.y * cuda.blockDim.y + t.y",
        "t.x + cuda.blockDim.x * cuda.blockIdx.x, t.y + cuda.blockDim.y * cuda.blockIdx.y",
    ],
)
def test_a_place_in_the_grid_takes_the_quickest_instructions_with_either_factor_first(place):
    source = f"""
        def k(out, x):
            t = cuda.threadIdx
            j, i = {place}
            if 0 < i < x.shape[0] - 1 and j < x.shape[1]:
                out[i, j] = x[i - 1, j] + x[i + 1, j]
    """
    kernel, arrays = nk.kernel(define(source)["k"]), (large(100), large(100))
    assert count(r"cvt\.s64\.s32", kernel.ptx(*arrays)) == 0
    assert READS_OF_BLOCK_INDEX.findall(variant_for(kernel, *arrays).image) == [S2R, S2R]


def test_a_place_in_the_grid_that_is_first_read_under_a_branch_is_right_after_it():
    @nk.kernel
    def places(out, skipped):
        if not skipped:
            out[0, 0] = cuda.blockDim.x
            return
        out[cuda.grid(2)[1], cuda.blockDim.x * cuda.blockIdx.x + cuda.threadIdx.x] = cuda.grid(1)

    places[(5, 50), (32, 4)](out := nk.zeros((200, 160), "i8"), True)
    assert (out.to_numpy() == np.arange(160)).all()


@pytest.mark.parametrize("on_entry", [False, True])
def test_an_intrinsic_that_reads_an_index_keeps_its_place_in_the_block(on_entry):
    @cuda.extending.intrinsic
    def thread_y(_):
        def generate(context, builder, *_):
            with builder.goto_block(builder.function.blocks[0] if on_entry else builder.block):
                slot = cuda.cgutils.alloca_once_value(builder, context.get_constant(int32, 77))
                builder.position_before(loaded := builder.load(slot))
                builder.store(cuda.nvvmutils.call_sreg(builder, "tid.y"), slot)
            return loaded

        return int32(), generate

    kernel = nk.kernel(define("def k(out): out[0] = thread_y()", thread_y=thread_y)["k"])
    assert count(r"mov\.u32\s+%r\d+, %tid\.y", kernel.ptx(nk.empty(1, "i4"))) == 1


def test_specialize_leaves_no_division():
    kernel = nk.kernel(define("def k(x): x[0] = cuda.grid(1) // x.size")["k"], specialize=True)
    assert count(r"div\.", kernel.ptx(nk.empty(1000))) == 0


EDGES = [
    0,
    1,
    2,
    7,
    64,
    (1 << 31) - 1,
    1 << 31,
    (1 << 32) - 1,
    1 << 32,
    (1 << 32) + 5,
    (1 << 63) - 1,
]


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4"])
@pytest.mark.parametrize("promotion", ["numba", "numpy"])
def test_division_is_pythons_on_both_sides_of_32_bits(dtype, promotion):
    @nk.kernel(promotion=promotion)
    def divide(out, pairs):
        i = cuda.grid(1)
        if i < len(pairs):
            a, b = pairs[i, 0], pairs[i, 1]
            out[i, 0], out[i, 1] = a // b, a % b
            if a < 1 << 62:  # Beyond, Numba's rule would take an unsigned number for signed.
                out[i, 2], out[i, 3], out[i, 4], out[i, 5] = a // 64, a % 64, a // 7, a % 7

    limits = np.iinfo(dtype)
    values = [n for m in EDGES for n in {m, -m, 2 * m} if limits.min < n <= limits.max]
    pairs = list(itertools.product(values, filter(None, values)))
    out = nk.zeros((len(pairs), 6), dtype)
    divide.forall(len(pairs))(out, np.array(pairs, dtype))
    expected = [
        [*divmod(a, b), *((*divmod(a, 64), *divmod(a, 7)) if a < 1 << 62 else [0] * 4)]
        for a, b in pairs
    ]
    assert out.to_numpy().tolist() == expected
