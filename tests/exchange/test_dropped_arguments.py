"""A dropped argument goes back to its allocator at once, and is never reused too early."""

import contextlib
import weakref

import numpy as np
import pytest
import torch
from numba import cuda
from support import assign, eventually, increase

import nkcore as nk

pytestmark = pytest.mark.gpu

SIZE = 1000


@nk.kernel
def assign_late(out, x):
    for _ in range(20):
        cuda.nanosleep(1_000_000)
    for i in range(x.size):
        out[i] = x[i]


class Torch:
    stream, under = staticmethod(torch.cuda.Stream), staticmethod(torch.cuda.stream)

    def full(self, value, size=SIZE):
        return torch.full((size,), float(value), device="cuda")

    def used(self):
        return torch.cuda.memory_allocated()


class CuPy:
    def __init__(self):
        import cupy

        self.cupy = cupy

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def under(self, stream):
        return contextlib.nullcontext() if stream is None else stream

    def full(self, value, size=SIZE):
        return self.cupy.full(size, value, "f4")

    def used(self):
        return self.cupy.get_default_memory_pool().used_bytes()


@pytest.fixture(params=[Torch, CuPy])
def library(request):
    return request.param()


@pytest.mark.parametrize("on_side", [False, True])
@pytest.mark.parametrize("ours", [False, True], ids=["its stream", "our stream"])
def test_an_argument_goes_back_when_it_is_dropped(library, first, on_side, ours):
    stream, elsewhere = first if ours else None, library.full(0)
    with library.under(library.stream() if on_side else None):
        x = library.full(1)
        before = library.used()
        for _ in range(4):  # The first launch and the later ones take different paths.
            out = library.full(0)
            assign_late[1, 1, stream](out, x)
            x = out
            assert library.used() == before
        nk.fill(library.full(0), 3, stream=stream)
        nk.copy(elsewhere, library.full(0)[::1], stream=stream)
        assert library.used() == before
        assert nk.compare(x, 1)


@pytest.mark.parametrize("made_on_side", [False, True])
@pytest.mark.parametrize("used_on", ["the same stream", "another current stream", "our stream"])
def test_a_dropped_argument_is_not_reused_too_early(library, device, first, made_on_side, used_on):
    made_on = library.stream() if made_on_side else None
    current = library.stream() if used_on == "another current stream" else made_on
    for _ in range(3):
        out = nk.zeros(SIZE, "f4")
        with library.under(made_on):
            temporary = library.full(1)
            spare = [library.full(0) for _ in range(8)]  # So that the rest needs no new memory.
        del spare
        device.synchronize()
        with library.under(current):
            assign_late[1, 1, first if used_on == "our stream" else None](out, temporary)
        del temporary
        with library.under(made_on):
            others = [library.full(9) for _ in range(12)]
        assert nk.compare(out, 1)
        del others


def test_with_ordering_off_a_dropped_argument_is_kept(library, device, first):
    out, temporary = nk.zeros(SIZE, "f4"), library.full(1)
    device.synchronize()
    with nk.ordering("off"):
        assign_late[1, 1, first](out, temporary)
    del temporary
    others = [library.full(9) for _ in range(12)]
    assert nk.compare(out, 1)
    assert len(others) == 12


@pytest.mark.parametrize("kind", ["tensor", "CuPy array", "Numba array"])
def test_memory_that_an_argument_does_not_own_is_kept(first, kind):
    import cupy

    out = nk.zeros(SIZE, "f4")
    wrap = {"tensor": torch.as_tensor, "CuPy array": cupy.asarray}.get(kind, cuda.as_cuda_array)
    for _ in range(3):
        owner = cuda.to_device(np.ones(SIZE, "f4"))
        alive = weakref.ref(owner)
        argument = wrap(owner, **{"device": "cuda"} if kind == "tensor" else {})
        assign_late[1, 1, first](out, argument)
        del owner, argument
        assert alive() is not None or out.is_done
        assert nk.compare(out, 1)
        eventually(lambda alive=alive: alive() is None)


def test_a_temporary_behind_a_latch_keeps_its_values():
    side, out = torch.cuda.Stream(), nk.zeros(SIZE, "f4")
    temporary, other = torch.ones(SIZE, device="cuda"), torch.full((SIZE,), 9.0, device="cuda")
    assign.compile(out, temporary)
    address = temporary.data_ptr()
    with nk.Latch(side):
        assign.forall(SIZE, stream=side)(out, temporary)
        del temporary
        other = torch.full((SIZE,), 9.0, device="cuda")
    assert other.data_ptr() == address
    assert nk.compare(out, 1)


def test_kept_temporaries_do_not_pile_up(device):
    import cupy

    total, pool = torch.cuda.mem_get_info()[1], cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        for _ in range(300):
            increase.forall(total // 400)(torch.from_dlpack(cupy.empty(total // 400, "f4")), 1.0)
    assert pool.total_bytes() < total // 5
    device.synchronize()
    nk.reclaim()
    pool.free_all_blocks()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_compiled_graphs_output_can_be_a_launchs_argument():
    compiled = torch.compile(lambda x: x * 2, backend="cudagraphs", dynamic=False)
    for size in (4, 4, 4, 8, 8, 8, 4, 16, 16, 16, 4):
        out = torch.zeros(size, device="cuda")
        assign.forall(size)(out, compiled(torch.ones(size, device="cuda")))
        assert out.tolist() == [2] * size
