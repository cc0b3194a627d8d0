"""Keywords, None, enums, records, device functions, constants and forall over a shape."""

import enum
import math
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda
from targets import ARCHES, binary_for, define, writes_on_both

import nkcore as nk
from nkcore import _compiler, lang
from nkcore._kernel.launch import Launch

f4 = np.float32


@pytest.fixture
def general_path(monkeypatch):
    """Lists the launches that no generated launcher took."""
    calls, real = [], Launch._launch
    monkeypatch.setattr(Launch, "_launch", lambda *given: calls.append(given) or real(*given))
    return calls


def affine(out, x, scale=1.0, bias=None):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = scale * x[i]
        if bias is not None:
            out[i] += bias[i]


def test_arguments_go_by_keyword_in_any_order(general_path):
    kernel, out, x = nk.kernel(affine), nk.zeros(4), nk.full(4, 2.0)
    for scale in (2.0, 3.0):
        kernel[1, 4](out, bias=x, x=x, scale=scale)
        assert nk.compare(out, 2 * scale + 2)
        kernel[1, 4](x=x, out=out)
        assert nk.compare(out, 2)
    assert len(general_path) == 2
    kernel[1, 4].bind(out, x, bias=x)()
    assert nk.compare(out, 4)
    kernel.forall(0)(out, x, bias=x)
    assert kernel.compile(x=x, out=out).writes == ("out",)


@pytest.mark.parametrize(
    ("given", "named", "message"),
    [
        (1, [], "takes 4 arguments, not 1; pass x too"),
        (1, ["scale"], "takes 4 arguments, not 2; pass x too"),
        (5, [], "takes 4 arguments, not 5; leave out"),
        (2, ["x"], "got x by position and by keyword"),
        (2, ["size"], "takes no keyword size"),
    ],
)
def test_a_call_that_does_not_fit_names_the_kernels_line(given, named, message):
    out, line = nk.zeros(4), affine.__code__.co_firstlineno
    with pytest.raises(TypeError, match=f"test_arguments.py:{line}: kernel affine.* {message}"):
        nk.kernel(affine)[1, 4](*[out] * given, **dict.fromkeys(named, out))


def test_none_is_decided_at_compile_time_in_tuples_and_helpers_too():
    @cuda.jit(device=True)
    def at(array, i):
        if array is None:
            return -1.0
        return array[i]

    @nk.kernel
    def pick(out, pair, last):
        out[0], out[1], out[2] = at(pair[0], 0), at(pair[1], 0), last

    out, x = nk.zeros(3), nk.full(1, 5.0)
    for _ in range(2):
        pick[1, 1](out, (None, x), np.int8(7))
        assert out.to_numpy().tolist() == [-1, 5, 7]
        pick[1, 1](out, (x, None), np.int8(8))
        assert out.to_numpy().tolist() == [5, -1, 8]
    assert writes_on_both(pick, out, (None, x), 1) == {0}
    assert nk.kernel(affine).ptx(out, x).count("ld.global") == 1


class Shape(enum.Enum):
    SQUARE = 1
    CUBE = 2


@cuda.jit(device=True)
def doubled(x):
    return 2 * x


@cuda.jit(device=True)
def negated(x):
    return -x


def test_enum_members_and_device_functions_are_arguments(general_path):
    @nk.kernel
    def power(out, x, shape, then):
        out[0] = then(x * x if shape == Shape.SQUARE else x * x * x) + shape.value

    out = nk.zeros(1)
    for _ in range(2):
        for shape, then, expected in [
            (Shape.SQUARE, doubled, 19),
            (Shape.CUBE, doubled, 56),
            (Shape.CUBE, negated, -25),
        ]:
            power[1, 1](out, 3.0, shape, then)
            assert out.item() == expected
    assert len(general_path) == 3
    assert writes_on_both(power, out, 3.0, Shape.CUBE, doubled) == {0}


def test_a_record_is_read_and_written_where_it_lies():
    @nk.kernel
    def swap(out, record):
        out[0], record.n = record["x"], 9

    records, out = np.array([(1, 2.5), (3, 4.5)], [("n", "i8"), ("x", "f8")]), nk.zeros(1)
    swap[1, 1](out, records[1])
    assert out.item() == 4.5
    assert records["n"].tolist() == [1, 9]
    assert writes_on_both(swap, out, records[0]) == {0, 1}


def test_a_0d_array_is_a_number_that_changes_between_a_graphs_launches(first):
    @cuda.jit(device=True)
    def grown(rate):
        return math.exp(rate)

    @nk.kernel
    def use(out, rate, count):
        out[0], out[1], out[2], out[3] = rate, 2 * rate, grown(rate), max(f4(rate), 1)
        out[4] = 0
        for _ in range(count):
            out[4] += 1 if rate else 2

    out, rate, count = nk.zeros(5), nk.zeros(()), nk.zeros((), "i8")
    assert writes_on_both(use, out, rate, count) == {0}
    with nk.capture(first) as graph:
        use[1, 1, first](out, rate, count)
    for value, steps in (0.0, 2), (1.5, 3):
        nk.fill(rate, value), nk.fill(count, steps)
        graph.launch()
        expected = [value, 2 * value, math.exp(value), max(value, 1), steps * (1 if value else 2)]
        assert nk.compare(out, np.array(expected), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_0d_array_is_a_number_in_any_operator(dtype):
    @nk.kernel
    def update(out, step):
        out[0] += step
        out[1] = out[1] * -step

    out, step = nk.full(2, 3, "f4"), nk.full((), 2, dtype)
    assert writes_on_both(update, out, step) == {0}
    update[1, 1](out, step)
    assert nk.compare(out, [5, -6])


def reverse(out, x, T: nk.Const, dtype: "nk.Const" = f4):
    tile = cuda.shared.array((T, T + 1), dtype)
    i = cuda.threadIdx.x
    tile[i, T] = x[i]
    cuda.syncthreads()
    out[i] = tile[T - 1 - i, T]


def test_each_value_of_a_constant_has_its_own_code(general_path):
    kernel, x = nk.kernel(reverse), nk.to_device(np.arange(8) + 0.5)
    for _ in range(2):
        for size, dtype in (4, f4), (8, np.dtype("i2")), (np.int32(8), np.float64):
            kernel[1, size](out := nk.zeros(size), x, T=size, dtype=dtype)
            assert nk.compare(out, (np.arange(size) + 0.5).astype(dtype)[::-1].astype("f8"))
    assert len(general_path) == 3
    assert kernel.compile(out, x, 4).shared_bytes == 80
    assert "[144]" in kernel.ptx(out, x, 8, np.int16)


def test_constants_that_are_equal_but_act_differently_are_told_apart():
    @nk.kernel
    def store(out, C: nk.Const):
        out[0] = math.copysign(C[0] * (1 << 62) * 4, C[0])

    out = nk.zeros(1)
    for value, expected in 2 * [(1, 0.0), (1.0, 2.0**64), (0.0, 0.0), (-0.0, -0.0)]:
        store[1, 1](out, (value,))
        assert out.to_numpy().tobytes() == np.float64(expected).tobytes()
    for _ in range(2):
        store[1, 1](out, (float("nan"),))
    assert len(store._state.variants) == 5


def test_a_string_chooses_code_that_need_not_compile_for_the_others():
    @nk.kernel(promotion="numpy")
    def reduce(out, x, HOW: nk.Const, V: nk.Const, OP: nk.Const = operator.add):
        total = 0.0
        if HOW == "rows":
            total = x[0, cuda.threadIdx.x]
        else:
            for value in lang.load(x, cuda.threadIdx.x * V, V):
                total += value
        out[0] = lang.block_reduce(total, OP)

    x, out = nk.to_device(np.arange(8, dtype=f4)), nk.zeros(1, f4)
    for args, expected in [
        ((x, "flat", 4), 28),
        ((x, "flat", 2, max), 5),
        ((x.reshape(2, 4), "rows", 1), 1),
    ]:
        reduce[1, 2](out, *args)
        assert out.item() == expected
        assert writes_on_both(reduce, out, *args) == {0}


@pytest.mark.parametrize("value", [[4], {4: 4}, np.array(4), (4, [4])], ids=repr)
def test_a_constant_must_be_one(value):
    with pytest.raises(TypeError, match=r"py:\d+: kernel reverse: T is an nk.Const.* a tuple for"):
        nk.kernel(reverse)[1, 4](nk.zeros(4), nk.zeros(4), value)


def test_a_size_that_is_not_constant_is_told_of_const():
    kernel = nk.kernel(define("def k(n): cuda.shared.array(n, np.float32)[0] = 1")["k"])
    for arch in ARCHES:
        with pytest.raises(TypeError, match=r"(?s):1: cannot compile.*annotated nk\.Const"):
            binary_for(arch, kernel, 4)


def test_the_disk_cache_follows_a_function_that_is_a_constant(monkeypatch):
    def apply(out, F: nk.Const):
        out[0] = F(3)

    def run(step):
        helper = define("@cuda.jit(device=True)\ndef f(x): return x + STEP", STEP=step)["f"]
        nk.kernel(apply)[1, 1](out := nk.zeros(1), helper)
        return out.item()

    assert (run(1), run(2)) == (4, 5)
    monkeypatch.delattr(_compiler, "_build")
    assert (run(2), run(1)) == (5, 4)


def test_a_change_to_such_a_functions_global_is_warned_of():
    names = define("@cuda.jit(device=True)\ndef f(x): return x + STEP", STEP=1)
    kernel, out = nk.kernel(define("def k(out, f): out[0] = f(3)")["k"]), nk.zeros(1)
    kernel[1, 1](out, names["f"])
    names["STEP"] = 2
    with pytest.warns(RuntimeWarning, match="STEP"):
        kernel[1, 1](out, names["f"])


def test_a_pickled_kernel_keeps_its_constants_and_options(device):
    source = (
        "def k(out, N: nk.Const, M: 'nk.Const'): out[0] = cuda.local.array(N + M, np.int8).size"
    )
    kernel = nk.kernel(define(source, nk=nk)["k"], specialize=True)
    script = (
        f"import pickle, nkcore as nk; k = pickle.loads({pickle.dumps(kernel)!r})\n"
        f"k[1, 1](out := nk.zeros(1, device={device.name!r}), 2, M=3)\n"
        "print(out.item(), k._state.options.specialize)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "5.0 True\n"


@nk.kernel
def count_visits(visits):
    i, j, k = cuda.grid(3)
    if i < visits.shape[0] and j < visits.shape[1] and k < visits.shape[2]:
        cuda.atomic.add(visits, (i, j, k), 1)


@pytest.mark.parametrize(
    ("shape", "tpb"),
    [((300, 7), 0), ((3, 1000), 96), ((5, 6, 200), 0), ([33, 9], (8, 4)), ((70,), 0), ((0, 5), 0)],
)
def test_forall_covers_a_shape_in_the_order_of_grid(shape, tpb):
    visits = nk.zeros((*shape, 1, 1)[:3], "i4")
    count_visits.forall(shape, tpb)(visits)
    assert nk.compare(visits, 1)


def test_its_warps_lie_along_the_last_axis():
    @nk.kernel
    def block_shape(out):
        out[0], out[1] = cuda.blockDim.x, cuda.blockDim.y

    block_shape.forall((1000, 1000))(out := nk.zeros(2))
    assert out.to_numpy().tolist() == [1, 256]


@pytest.mark.parametrize(
    ("shape", "tpb"), [((1, 2, 3, 4), 0), ((), 0), ((4, -1), 0), ((4, 4), (4,)), ((4, 4), 2000)]
)
def test_forall_refuses_what_is_no_shape(shape, tpb):
    with pytest.raises(ValueError, match=r"forall needs|block"):
        count_visits.forall(shape, tpb)


def test_occupancy_follows_threads_registers_and_shared_memory():
    info = type(count_visits.compile(nk.zeros((1, 1, 1), "i4")))
    light, heavy = info(32, 0, 0, 1024, ()), info(72, 0, 0, 896, ())
    assert [light.occupancy(n) for n in (32, 256, 768)] == [0.5, 1, 0.75]
    assert [light.occupancy(256, n << 10) for n in (48, 227, 228)] == [0.5, 0.125, 0]
    assert [heavy.occupancy(n) for n in (128, 256, 1024)] == [28 / 64, 24 / 64, 0]
    with pytest.raises(ValueError, match="0 threads"):
        light.occupancy(0)


@pytest.mark.gpu
def test_occupancy_is_the_drivers(device):
    from cuda.bindings import driver

    kernel, x = nk.kernel(reverse), nk.zeros(64)
    info = pickle.loads(pickle.dumps(kernel.compile(x, x, 64)))
    (variant,) = kernel._state.variants.values()
    most = variant.context.backend.multiprocessor.threads
    for threads, shared in (32, 0), (96, 0), (256, 1000), (1024, 0), (128, 30000):
        query = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        handle = variant.function.handle & ~1
        blocks = variant.context.backend.call(query, handle, threads, shared)
        assert info.occupancy(threads, shared) == blocks * threads / most
