"""Real PyTorch: CPU tensors beside the CPU device, CUDA tensors beside a GPU."""

import threading

import numpy as np
import pytest
import torch
from internals import (
    launchers_of,
)
from support import PATIENCE, assert_waiting, assign, increase

import nkcore as nk


@pytest.fixture
def where(device):
    return device.name if device.kind == "cuda" else "cpu"


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float16, torch.bfloat16, torch.complex64], ids=str
)
def test_dtypes_make_the_round_trip(where, dtype):
    tensor = torch.ones(2, 3, dtype=dtype, device=where)
    a = nk.asarray(tensor)
    assert (a.dtype, a.ptr) == (nk.empty(1, dtype).dtype, tensor.data_ptr())
    assert nk.compare(a, 1)
    for back in (a.to_torch(), nk.full((2, 3), 1, dtype).to_torch(), torch.from_dlpack(a.copy())):
        assert back.dtype == dtype
        assert torch.equal(back, tensor)
    if dtype == torch.bfloat16:
        assert a.view("uint16")[0, 0].item() == 0x3F80


def test_a_tensor_shares_memory_and_outlives_close(pool):
    a = nk.full((4, 4), 1, "f4", memory=pool)
    tensor = a.T[1:].to_torch()
    tensor += 1
    assert a.to_numpy()[0].tolist() == [1, 2, 2, 2]
    a.close()
    nk.full((4, 4), 9, "f4", memory=pool).synchronize()
    assert (tensor == 2).all()
    del tensor
    assert pool.stats().live == 0


def test_a_tensor_sees_work_that_was_behind_a_latch(first):
    a = nk.zeros(100, "i4")
    with nk.Latch(first) as latch:
        nk.fill(a, 7, stream=first)
        threading.Timer(0.05, latch.release).start()
        assert a.to_torch().tolist() == [7] * 100


def test_kernels_take_tensors_in_any_layout(where):
    tensor = torch.zeros(6, 4, device=where)
    for _ in range(3):
        increase[1, 32](tensor[:, 1], 1.0)
        increase[1, 32](tensor[0], 1.0)
    assert tensor.sum(0).tolist() == [3, 21, 3, 3]


def test_autograd_is_respected(where):
    weight = torch.ones(4, device=where, requires_grad=True)
    with torch.no_grad():
        for _ in range(3):
            version = weight._version
            increase[1, 4](weight, 1.0)
            assert weight._version > version
        version = weight._version
        assign[1, 4](torch.empty_like(weight), weight)
        assert weight._version == version
    with pytest.raises(ValueError, match="detach"):
        increase[1, 4](weight, 1.0)
    assert weight.tolist() == [4] * 4


def test_tensors_whose_memory_is_not_their_values_are_refused(where):
    tensor = torch.ones(4, dtype=torch.complex64, device=where)
    for _ in range(2):
        increase[1, 4](tensor, 1.0)
        increase[1, 4](tensor.imag, 1.0)
    for lazy in (tensor.conj(), tensor.conj().imag):
        with pytest.raises(ValueError, match="resolve_conj"):
            increase[1, 4](lazy, 1.0)
    for strange in (tensor.imag.to_sparse(), torch.ones(4, device="meta")):
        with pytest.raises(TypeError, match="dense"):
            increase[1, 4](strange, 1.0)


def test_read_only_arrays_are_not_handed_over():
    with pytest.raises(ValueError, match="read-only"):
        nk.zeros(1).as_readonly().to_torch()


@pytest.mark.gpu
def test_a_launch_with_cpu_tensors_does_not_slow_those_with_cuda_tensors():
    kernel = nk.kernel(assign.py_func)
    for where, launchers in (("cpu", 0), ("cuda", 1)):
        out = torch.zeros(4, device=where)
        kernel[1, 4](out, torch.ones(4, device=where))
        assert (out.tolist(), len(launchers_of(kernel))) == ([1] * 4, launchers)


def test_a_cpu_tensor_is_copied_in_and_out():
    tensor = torch.zeros(4, dtype=torch.bfloat16)
    nk.fill(tensor[1:], 2)
    assert tensor.tolist() == [0, 2, 2, 2]
    assert nk.compare(nk.to_device(tensor), np.float32([0, 2, 2, 2]))


@pytest.mark.gpu
@pytest.mark.parametrize("export", [torch.as_tensor, torch.from_dlpack, nk.Array.to_torch])
def test_an_export_orders_the_current_stream_without_blocking(first, export):
    a, side = nk.zeros(100, "i4"), torch.cuda.Stream()
    seen = torch.zeros(100, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        with nk.Latch(first):
            nk.fill(a, 7, stream=first)
            seen.copy_(export(a))
            assert_waiting(nk.Stream.borrow(side))
        assert seen.tolist() == [7] * 100


@pytest.mark.gpu
def test_later_work_is_ordered_against_an_export_both_ways(first):
    a, side = nk.zeros(100, "i4"), torch.cuda.Stream()
    borrowed = nk.Stream.borrow(side)
    for _ in range(2):
        increase[1, 100, first](a, 1)
    with torch.cuda.stream(side):
        tensor = a.to_torch()
    for held, waiting in ((borrowed, first), (first, borrowed)):
        with nk.Latch(held):
            increase[1, 100, first](a, 1)
            assert_waiting(waiting)
    with torch.cuda.stream(side):
        assert tensor.tolist() == [4] * 100


@pytest.mark.gpu
@pytest.mark.parametrize("latched", [False, True])
def test_a_tensor_is_ordered_against_the_current_stream_both_ways(first, latched):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 26, device="cuda")
        current = nk.Stream.borrow(torch.cuda.current_stream())
        launch = increase.forall(tensor.numel(), stream=first)
        for _ in range(20):  # Without a latch these take the fast path.
            tensor += 1
            launch(tensor, 1.0)
        assert tensor.min().item() == tensor.max().item() == 40
        for held, waiting in ((current, first), (first, current))[: 2 * latched]:
            with nk.Latch(held):
                launch(tensor, 1.0)
                assert_waiting(waiting)


@pytest.mark.gpu
def test_work_goes_on_the_current_stream_at_each_call(device):
    tensor = torch.zeros(4, device="cuda")
    bound = increase[1, 4].bind(tensor, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), nk.Latch(device.default_stream):
        bound()
        nk.Stream.borrow(torch.cuda.current_stream()).synchronize(timeout=PATIENCE)
    assert tensor.tolist() == [1] * 4


@pytest.mark.gpu
def test_our_streams_work_in_torch(device, first):
    with torch.cuda.stream(first.to_torch()):
        assert nk.Stream.borrow(torch.cuda.current_stream()).handle == first.handle
    assert device.default_stream.to_torch() == torch.cuda.default_stream()


def test_a_view_keeps_the_storage_when_a_module_changes_dtype(where):
    layer = torch.nn.Linear(64, 64, bias=False, device=where).requires_grad_(False)
    layer.weight.fill_(1)
    view = nk.asarray(layer.weight)
    layer.double()
    others = [torch.zeros(64, 64, device=where) for _ in range(4)]
    assert view.ptr not in [other.data_ptr() for other in others]
    assert nk.compare(view, 1)


@pytest.mark.gpu
def test_repeated_launches_on_our_tensor_under_another_stream_are_seen():
    a = nk.zeros(1 << 26, "f4")
    tensor, side = a.to_torch(), torch.cuda.Stream()
    for total in range(10, 50, 10):
        with torch.cuda.stream(side):
            for _ in range(10):
                increase.forall(a.size)(tensor, 1.0)
        assert a[-1].item() == total


def test_a_repeated_launch_notices_another_kind_of_tensor(where):
    out, x = torch.zeros(4, device=where), torch.arange(8.0, device=where)
    for source in (x[:4], x[:4], x[4:], x[::2], x[1::2], x[:4].cpu(), x[:4].int()):
        assign[1, 4](out, source)
        assert out.tolist() == source.tolist()
    with pytest.raises(TypeError, match="dense"):
        assign[1, 4](out, x[:4].to_sparse())
