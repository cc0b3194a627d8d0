"""What `numba.cuda` offers by name gives the same results on both devices."""

import math
import statistics

import numpy as np
import pytest
from llvmlite import ir
from numba import cuda, float32, int32, types, uint32
from numba.cuda import libdevice
from numba.extending import intrinsic, register_jitable
from support import BFLOAT16, assign

import nkcore as nk


def test_counting_barriers_and_threads_that_have_returned():
    @nk.kernel
    def count(out):
        t = cuda.threadIdx.x
        out[t, 0] = cuda.syncthreads_count(int32(t % 3 == 0))
        out[t, 1] = cuda.syncthreads_and(int32(t < 99)) + 2 * cuda.syncthreads_and(int32(t != 50))
        out[t, 2] = cuda.syncthreads_or(int32(t > 99)) + 2 * cuda.syncthreads_or(int32(t == 50))
        if t >= 40:
            return
        out[t, 3] = t
        cuda.syncthreads()
        out[t, 4] = out[39 - t, 3]

    out = np.zeros((70, 5), "i4")
    count[1, 70](out)
    assert (out[:, :3] == [24, 1, 2]).all()
    assert out[:, 4].tolist() == [*range(39, -1, -1), *[0] * 30]


def test_votes_and_matches_among_the_two_halves_of_a_warp():
    @nk.kernel
    def vote(out):
        lane = cuda.laneid
        row = out[8 * cuda.threadIdx.y + cuda.threadIdx.x]
        half = 0xFFFF if lane < 16 else 0xFFFF0000
        row[0] = cuda.ballot_sync(half, lane % 2)
        row[1] = cuda.all_sync(half, lane < 20)
        row[2] = cuda.any_sync(half, lane == 20)
        row[3] = cuda.eq_sync(half, lane > 20)
        row[4] = cuda.match_any_sync(half, lane // 4 / 2)
        row[5], row[6] = cuda.match_all_sync(half, lane // 20)
        row[7] = cuda.shfl_sync(half, int32(-lane), lane ^ 15)
        cuda.syncwarp()
        row[8] = cuda.shfl_down_sync(-1, lane, 20)

    out, lane = nk.empty((64, 9), "u4"), np.arange(64) % 32
    vote[1, (8, 8)](out)
    low = lane < 16
    votes = np.where(low, 0xAAAA, 0xAAAA0000), low, ~low, low
    matches = 15 << lane // 4 * 4, 0xFFFF * low, low
    shuffles = -(lane ^ 15), np.where(lane < 12, lane + 20, lane)
    nk.testing.assert_equal(out, np.stack([*votes, *matches, *shuffles], 1).astype("u4"))


@pytest.mark.parametrize("dtype", ["u4", "u8"])
def test_bit_operations(dtype):
    @nk.kernel
    def bits(out, x):
        i = cuda.grid(1)
        out[i, 0], out[i, 1] = cuda.popc(x[i]), cuda.clz(x[i])
        out[i, 2], out[i, 3] = cuda.ffs(x[i]), cuda.brev(x[i])

    width = np.iinfo(dtype).bits
    values, out = [0, 1, 0x00F0_1200, 1 << width - 1, 2**width - 1], np.empty((5, 4), dtype)
    bits[1, 5](out, np.array(values, dtype))
    for v, row in zip(values, out.tolist(), strict=True):
        reverse = int(f"{v:0{width}b}"[::-1], 2)
        assert row == [v.bit_count(), width - v.bit_length(), (v & -v).bit_length(), reverse]


def test_libdevice_and_fma():
    @nk.kernel
    def functions(out, x):
        out[0] = libdevice.cbrt(x) + libdevice.fast_expf(float32(x))
        out[1], out[2] = libdevice.sincosf(float32(x))
        out[3] = libdevice.double2int_rn(x) + 10 * libdevice.float2int_ru(float32(x))
        out[4] = libdevice.float_as_int(float32(x)) - 0x40200000
        out[5] = libdevice.saturatef(float32(x)) + libdevice.mulhi(int32(1 << 30), int32(-16))
        out[6] = cuda.fma(x / 2.5 + 2.0**-30, x / 2.5 - 2.0**-30, -1.0) * 2.0**60
        out[7] = libdevice.sinpi(x) + libdevice.popc(uint32(255))

    out = nk.empty(8)
    functions[1, 1](out, 2.5)
    expected = [math.cbrt(2.5) + math.exp(2.5), math.sin(2.5), math.cos(2.5), 32, 0, -3, -1, 9]
    nk.testing.assert_close(out, expected, rtol=1e-5, atol=0)


def test_min_and_max_pass_over_a_nan():
    @nk.kernel
    def extremes(x, y):
        x[0], x[1], x[2] = max(x[0], y), min(y, x[1]), min(x[2], y)

    x = np.float32([math.nan, math.nan, 1])
    extremes[1, 1](x, 2.0)
    assert x.tolist() == [2, 2, 1]


def test_inverse_error_functions():
    @nk.kernel
    def invert(out, p):
        i = cuda.grid(1)
        out[0, i] = libdevice.normcdfinv(p[i])
        out[1, i] = math.erf(libdevice.erfinv(-p[i]))

    p, out = [0, 1e-300, 1e-20, 1e-9, 0.2, 0.4, 0.7, 1 - 1e-12, 1, 1.5], nk.empty((2, 10))
    invert[1, 10](out, np.array(p))
    quantiles = [-math.inf, *map(statistics.NormalDist().inv_cdf, p[1:-2]), math.inf, math.nan]
    expected = [quantiles, [*(-x for x in p[:-1]), math.nan]]
    assert nk.compare(out, np.array(expected), rtol=1e-12, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
def test_every_16_bit_float_converts_as_in_numpy(dtype):
    every = np.arange(1 << 16).astype("u2").view(dtype)
    wide = nk.empty(every.size, "f4")
    assign.forall(every.size)(wide, every)
    with np.errstate(all="ignore"):
        exact = every.astype("f4")
        assert nk.compare(wide, exact, equal_nan=True)
        ties = exact[:-1] + np.diff(exact) / 2
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.float32([3.4e38, 65520])])
        expected = values.astype(dtype)
    narrow = nk.empty(values.size, dtype)
    assign.forall(values.size)(narrow, values)
    assert nk.compare(narrow, expected, equal_nan=True)


def test_float16_arithmetic_rounds_at_each_step():
    @nk.kernel
    def polynomial(out, x, a):
        tile = cuda.shared.array(64, x.dtype)
        i = cuda.threadIdx.x
        tile[i] = x[i]
        cuda.syncthreads()
        out[i] = abs(-(tile[63 - i] + a) * x[i])

    x, a, out = np.linspace(0, 9, 64, dtype="f2"), np.float16(0.1), nk.empty(64, "f4")
    polynomial[1, 64](out, x, a)
    nk.testing.assert_equal(out, (x[::-1] + a) * x)


def test_vectors_half_functions_and_slices_from_tuples():
    @nk.kernel
    def mixed(out, x):
        vector = cuda.float32x4(cuda.float32x2(1, 2), 3, float32(x[0]))
        out[:2] = vector.y, vector.w
        out[2] = cuda.fp16.hfma(x[0], x[0], x[0])
        out[3] = float(x[0]) + int(x[0] + x[0])

    out = nk.empty(4, "f4")
    mixed[1, 1](out, np.float16([1.5]))
    nk.testing.assert_equal(out, [2, 1.5, 3.75, 4.5])


def test_bfloat16_conversions_and_arithmetic():
    @nk.kernel
    def convert(out, x):
        out[0] = bf16.bfloat16_to_float32(bf16.float32_to_bfloat16(x))
        out[1] = bf16.bfloat16_as_uint16(bf16.bfloat16(1))
        out[2] = bf16.bfloat16_to_int32_ru(bf16.bfloat16(x))
        out[3] = bf16.hadd(bf16.bfloat16(x), bf16.bfloat16(256))
        out[4] = bf16.hne(bf16.bfloat16(x), bf16.bfloat16(x * math.nan))

    out = nk.empty(5, "f4")
    assign.ptx(out, out)  # On NumPy 2.5, the import works only once nkcore has loaded numba-cuda.
    from numba.cuda import bf16

    convert[1, 1](out, np.float32(math.pi))
    nk.testing.assert_equal(out, [3.140625, 0x3F80, 4, 260, 0])


def test_large_local_arrays_last_across_a_barrier():
    @nk.kernel
    def remember(out):
        own = cuda.local.array(2000, np.int64)
        for k in range(own.size):
            own[k] = k * cuda.grid(1)
        cuda.syncthreads()
        out[cuda.grid(1)] = own[out[cuda.grid(1)]]

    out = np.arange(128)
    remember[2, 64](out)
    np.testing.assert_array_equal(out, np.arange(128) ** 2)


def test_a_grid_stride_loop_with_every_way_out():
    @nk.kernel
    def visit(out, x):
        seen = 0
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            if x[i] == 0:
                continue
            if x[i] == 1:
                break
            if x[i] == 2:
                return
            seen += i
        else:
            seen = -seen
        out[cuda.grid(1)] = seen

    x, out = np.random.default_rng(0).integers(0, 20, 1000), np.full(120, 7)
    visit[3, 40](out, x)
    for thread, result in enumerate(out):
        mine = range(thread, x.size, 120)
        stop = next((i for i in mine if x[i] in (1, 2)), x.size)
        seen = sum(i for i in mine if i < stop and x[i])
        assert result == (-seen if stop == x.size else seen if x[stop] == 1 else 7)


@register_jitable
def turn_of_this_thread():
    return cuda.blockDim.x - 1 - cuda.threadIdx.x


def test_threads_that_poll_in_any_way_let_the_others_run_on_the_cpu_device():
    @nk.kernel
    def take_turns(order, real, turn, done):
        t, mine = cuda.threadIdx.x, turn_of_this_thread()
        while cuda.atomic.max(real, 0, 0) != mine:
            pass
        order[0, mine] = t
        cuda.atomic.add(real, 0, 1)
        while turn[0] != mine:
            cuda.threadfence()
        order[1, mine] = t
        turn[0] += 1
        while not done[t]:
            if cuda.atomic.add(turn, 1, 0) == mine:
                order[2, mine] = t
                done[t] = True
                cuda.atomic.add(turn, 1, 1)

    order = nk.zeros((3, 5), "i4", device="cpu")
    take_turns[1, 5](order, *(nk.zeros(5, kind, device="cpu") for kind in ("f4", "i4", "?")))
    assert order.to_numpy().tolist() == [[4, 3, 2, 1, 0]] * 3


@cuda.jit(device=True)
def climb(n):
    if n == 0:
        return cuda.threadIdx.x + 0
    return 2 * descend(n)


@cuda.jit(device=True)
def descend(n):
    return climb(n - 1) + 1


WEIGHTED = (100, climb)


@cuda.jit(device=True)
def take_step(n, step=climb):
    return step(n)


def test_helpers_in_tuples_and_defaults_that_call_each_other_on_the_cpu_device():
    @nk.kernel
    def run(out):
        out[cuda.threadIdx.x] = take_step(2) + WEIGHTED[0] * WEIGHTED[1](1)

    out = nk.zeros(2, device="cpu")
    run[1, 2](out)
    assert out.to_numpy().tolist() == [206, 410]


def test_rounding_a_float32_to_digits_works_in_double_precision():
    @nk.kernel
    def to_digits(x):
        x[0] = round(x[0], 3)

    x = np.float32([0.3425])  # It is a little more than that, by less than float32 keeps of 342.5.
    to_digits[1, 1](x)
    assert x[0] == np.float32(0.343)


def test_random_states_of_any_number():
    assert nk.random_states(0, 1).shape == (0,)
    assert nk.random_states(1, -1).to_numpy() == nk.random_states(3, 2**64 - 1).to_numpy()[0]
    for n, seed in ((-1, 0), (1, 2**64)):
        with pytest.raises(ValueError, match="must"):
            nk.random_states(n, seed)


@intrinsic
def clock(context):
    signature = ir.FunctionType(ir.IntType(32), [])
    return types.int32(), lambda _, b, *__: b.asm(signature, "mov.u32 $0, %clock;", "=r", [], True)


external = cuda.declare_device("external", "float64()")


def uses_ptx(x):
    x[0] = clock()


def uses_cuda_c(x):
    x[0] = external()


def uses_too_much_shared_memory(x):
    x[0] = cuda.shared.array(6145, np.float64)[0]


@cuda.jit(device=True)
def wait_at_each_level(n):
    if n:
        cuda.syncthreads()
        return wait_at_each_level(n - 1)
    return 0


def waits_in_recursion(x):
    x[0] = wait_at_each_level(x.size)


@cuda.jit(device=True)
def share_at_each_level(n):
    if n:
        tile = cuda.shared.array(1, np.int64)
        return share_at_each_level(n - 1) + tile[0]
    return 0


def shares_in_recursion(x):
    x[0] = share_at_each_level(x.size)


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (uses_ptx, "inline PTX is not available", 1),
        (uses_cuda_c, "external, which is linked CUDA C, is not available", 1),
        (uses_too_much_shared_memory, "49160 bytes, and a block has 49152", 1),
        (waits_in_recursion, r"a recursive function cannot call cuda.syncthreads\(\)", -5),
        (shares_in_recursion, "a recursive function cannot declare a shared array", -5),
    ],
)
def test_the_cpu_device_refuses_by_name_and_line(function, reason, line):
    with pytest.raises(TypeError, match=reason) as caught:
        nk.kernel(function)[1, 1](nk.zeros(1, device="cpu"))
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno + line}:")
