"""After a kernel's first launch, any like arguments go through its launcher, and stay in order."""

import collections
import enum
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from internals import backend_of
from numba import cuda
from support import PATIENCE, assert_waiting, increase

import nkcore as nk
from nkcore._device import state_of
from nkcore._kernel.launch import Launch

Pair = collections.namedtuple("Pair", "out x")
Level = enum.IntEnum("Level", "LOW HIGH")

VIEWS = {
    "rows": lambda a, n: a[n],
    "lengths": lambda a, n: a[1, n:],
    "columns": lambda a, n: a[:, n],
    "elements": lambda a, n: a[n, 1, ...],
    "blocks": lambda a, n: a[n:],
    "transposed": lambda a, n: a[n:].T,
    "windows": lambda a, n: a[n:, 1::2],
    "flipped": lambda a, n: a[::-1, n + 1 :],
}


def add_to(out, x, amount=1.0):
    for index in np.ndindex(x.shape):
        out[index] += x[index] + amount


@pytest.fixture
def first_launches(monkeypatch):
    seen, launch = [], Launch._launch
    monkeypatch.setattr(Launch, "_launch", lambda *args: seen.append(1) or launch(*args))
    return seen


@pytest.fixture(
    params=["nkcore", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("torch", "cupy", "numba"))]
)
def put(request):
    def put(values):
        array = nk.to_device(values)
        if request.param == "cupy":
            return array.to_cupy().copy()
        if request.param == "numba":
            return cuda.to_device(values)
        return array.to_torch().clone() if request.param == "torch" else array

    put.library = request.param
    return put


@pytest.mark.parametrize("name", VIEWS)
def test_new_views_need_no_first_launch(first_launches, put, name):
    kernel, view = nk.kernel(add_to), VIEWS[name]
    if (put.library, name) in {("torch", "flipped"), ("numba", "flipped"), ("numba", "elements")}:
        view = VIEWS["windows"]  # They have no such view.
    if (put.library, name) == ("numba", "transposed"):
        view = VIEWS["blocks"]
    values = np.arange(48, dtype="f4").reshape(6, 8)
    expected, out, x = np.zeros_like(values), put(np.zeros_like(values)), put(values)
    for n in range(4):
        kernel[1, 1](view(out, n), view(x, n))
        view(expected, n)[...] += view(values, n) + 1
    assert len(first_launches) == 1
    assert nk.compare(out, expected)


def test_each_layout_gets_its_own_kernel(put):
    kernel, values = nk.kernel(add_to), np.arange(48, dtype="f4").reshape(6, 8)
    expected, out, x = np.zeros_like(values), put(np.zeros_like(values)), put(values)
    for name in ["rows", "columns", "blocks", "windows"] * 2:
        kernel[1, 1](VIEWS[name](out, 2), VIEWS[name](x, 2), 2.0)
        VIEWS[name](expected, 2)[...] += VIEWS[name](values, 2) + 2
    assert nk.compare(out, expected)


@pytest.mark.parametrize("pack", [lambda *pair: pair, Pair])
def test_tuples_need_no_first_launch(first_launches, put, pack):
    @nk.kernel
    def add_pair(pair, amounts):
        pair[0][0] += pair[1][0] + amounts[0] + amounts[1][0]

    out = put(np.zeros(1))
    for n in range(3):
        add_pair[1, 1](pack(out, put(np.ones(1))), (n, (0.5,)))
    assert len(first_launches) == 1
    assert nk.compare(out, 7.5)


@pytest.mark.parametrize(
    "values",
    [
        [Level.LOW, Level.HIGH, Level.LOW],
        [1 << 63, (1 << 64) - 1, 5, -5, 1 << 63],
        [np.datetime64(1, "s"), np.datetime64(2, "s")],
        [ml_dtypes.bfloat16(1.5), ml_dtypes.bfloat16(-2)],
        [1j, 2 + 3j],
    ],
    ids=lambda values: type(values[0]).__name__,
)
def test_every_scalar_keeps_its_value(values):
    @nk.kernel
    def store(out, value):
        out[0] = value

    dtype = "f8" if isinstance(values[0], int) else np.asarray(values[0]).dtype
    out = nk.empty(1, dtype)
    for value in values:
        store[1, 1](out, value)
        assert out.to_numpy()[0] == (float(value) if isinstance(value, int) else value)


def test_a_time_in_another_unit_is_not_taken_for_the_first():
    @nk.kernel
    def is_after(out, time, limit):
        out[0] = time > limit

    out, limit = nk.empty(1, "?"), np.datetime64(5, "s")
    for time in (np.datetime64(9, "s"), np.datetime64(1, "s"), np.datetime64(9, "ms")):
        is_after[1, 1](out, time, limit)
        assert out.item() == (time > limit)


def test_a_launcher_refuses_what_a_first_launch_would():
    kernel, a = nk.kernel(add_to), nk.zeros(9, "f4")
    closed, odd = a[:], a.view("u1")[1:5].view("f4")
    kernel[1, 1](closed, closed)
    kernel[1, 1](closed, closed)
    closed.close()
    for bad, error in ((closed, nk.ClosedError), (a.as_readonly(), ValueError), (odd, ValueError)):
        with pytest.raises(error):
            kernel[1, 1](bad, bad)
    assert nk.compare(a, 3)


def test_each_launch_on_a_wrapped_tensor_tells_autograd(device):
    tensor = torch.zeros(4, device=device.name if device.kind == "cuda" else "cpu")
    kernel, wrapped = nk.kernel(add_to), nk.asarray(tensor)
    for _ in range(4):
        before = tensor._version
        kernel[1, 1](wrapped, wrapped)
        assert tensor._version > before
    assert nk.compare(wrapped, 15)


def test_an_array_that_a_peer_has_used_still_chooses_its_own_device():
    kernel, peer = nk.kernel(add_to), nk.device("cpu:0")
    with nk.Pool("cpu:1") as pool:
        pool.allow_access(peer)
        a = nk.zeros(4, memory=pool)
        for before in [peer.default_stream] * 4, [None] * 2 + [peer.default_stream] * 4:
            for stream in before:
                kernel[1, 1, stream](a, a)
            own = nk.zeros(4, device=peer)
            for _ in range(2):  # So the peer's launcher is the first to be tried.
                kernel[1, 1](own, own)
            position = state_of(peer.default_stream).position
            kernel[1, 1](a, a)
            assert state_of(peer.default_stream).position == position
        assert nk.compare(a, 2**12 - 1)


@pytest.mark.parametrize("count", [3, 40, 600])
def test_many_new_views_keep_their_order_to_the_byte(first, second, count):
    kernel, a = nk.kernel(add_to), nk.zeros(2 * count, "f4", stream=first)
    for n in range(count):
        kernel[1, 1, first](a[n : n + 1], a[n : n + 1])
    with nk.Latch(first):
        for n in range(count):
            kernel[1, 1, first](a[2 * n : 2 * n + 1], a[2 * n : 2 * n + 1])
        for n in range(count):
            kernel[1, 1, second](a[2 * n + 1 : 2 * n + 2], a[2 * n + 1 : 2 * n + 2])
        a[-1:].synchronize(timeout=60)
        kernel[1, 1, second](a[-2:], a[-2:])
        assert_waiting(second)
    assert a.to_numpy().tolist() == [3] * count + [1] * (count - 2) + [3, 3]


@pytest.mark.gpu
def test_tensors_on_alternating_streams_need_no_first_launch(first_launches):
    kernel, streams = nk.kernel(add_to), [torch.cuda.Stream(), torch.cuda.Stream()]
    out, x = torch.zeros(20_000, device="cuda"), torch.nn.Parameter(torch.ones(20_000).cuda())
    torch.cuda.synchronize()
    with torch.no_grad():
        for n in range(20):
            with torch.cuda.stream(streams[n % 2]):
                kernel[1, 1](out, x if n % 3 else x.detach())
    assert len(first_launches) == 1
    assert nk.compare(out, 40)


@pytest.mark.parametrize("offset", [0, 1, 7, 64])
def test_fills_and_copies_of_every_length_stop_at_their_ends(offset):
    a, source = nk.zeros(5000, "u1"), nk.full(5000, 7, "u1")
    for length in [*range(1, 70), *range(1000, 1100, 9), 4095, 4096, 4097]:
        expected = np.zeros(5000, "u1")
        nk.fill(a, 0)
        nk.fill(a[offset : offset + length], 9)
        nk.copy(a[offset : offset + length // 2], source[: length // 2])
        expected[offset : offset + length], expected[offset : offset + length // 2] = 9, 7
        assert nk.compare(a, expected)


def test_a_launch_that_the_back_end_refuses_leaves_the_lock_free(device, first, monkeypatch):
    kernel, a = nk.kernel(add_to), nk.zeros(4, "f4", stream=first)
    kernel[1, 1, first](a, a)

    def refuse(command):
        raise nk.DeviceError("refused")

    with monkeypatch.context() as patch:
        patch.setattr(backend_of(device), "submit", refuse)
        bound = kernel[1, 1, first].bind(a, a)
    with pytest.raises(nk.DeviceError, match="refused"):
        bound()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: bool(nk.compare(a, 1))).result(PATIENCE)


def test_launches_leak_nothing(first):
    kernel, a = nk.kernel(add_to), nk.zeros(4, "f4", stream=first)
    counts = []
    for _ in range(3):
        for _ in range(2000):
            kernel[1, 1, first](a, nk.zeros(4, "f4", stream=first))
        first.synchronize()
        nk.reclaim()
        counts.append(sys.getallocatedblocks())
    assert counts[2] - counts[1] < 500


@pytest.mark.parametrize("mode", ["auto", "off", "strict"])
def test_native_calls_leave_reference_counts_alone(mode, device, first, second):
    a, ints = nk.zeros(4), nk.zeros(4, "i4")
    here, there = increase[1, 4, first], increase[1, 4, second]
    bound = here.bind(a, 1)

    def counts_after_calls():
        for _ in range(50):
            first.wait(second)
            here(a, 1), bound(), here(ints, 1)
            second.wait(first)
            there(a, 1)
            with pytest.raises(TypeError):
                here(a)
        device.synchronize()
        gc.collect()
        parts = a, here, bound, increase, first, a._view, increase._state
        return [sys.getrefcount(part) for part in parts]

    device.synchronize()
    with nk.ordering(mode):
        assert counts_after_calls() == counts_after_calls()
    assert nk.compare(a, 300)
