"""Memory that another library owns or uses: it can be resized, freed, aliased or in flight."""

import gc
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numba import cuda
from support import PATIENCE, assign, eventually, in_use, increase

import nkcore as nk

SLOW = 3_000_000  # rounds; a missing wait shows, and nothing depends on how long they take


@nk.kernel
def slowly_set(x, value, rounds):
    t = 0.5
    for _ in range(rounds):
        t = t * t + 0.1
    for i in range(x.size):
        x[i] = value + (t > 9)


@nk.kernel
def slowly_assign(out, x, rounds):
    t = 0.5
    for _ in range(rounds):
        t = t * t + 0.1
    for i in range(x.size):
        out[i] = x[i + (t > 9)]


@nk.kernel
def count(p):
    cuda.atomic.add(p, cuda.grid(1), 1)


@nk.kernel
def count_all(p):
    for i in range(p.shape[0]):
        for j in range(p.shape[1]):
            p[i, j] += 1


@nk.kernel
def write_both(p, q):
    p[0] = 1
    q[1] = 2


@nk.kernel
def write_then_read(p, q, seen):
    p[0] = 5
    seen[0] = q[0]


@pytest.fixture
def on_host(device):
    """Memory of the device's that the host can reach too."""
    return device.pinned_memory if device.kind == "cuda" else device.memory


MOVES = {
    "resize_": lambda t: t.resize_(1 << 20),
    "freed storage": lambda t: t.untyped_storage().resize_(0),
    "out=": lambda t: torch.ones(1 << 20, device=t.device, out=t.resize_(0)),
}
USES = {
    "fill": lambda a: nk.fill(a, 9),
    "launch": lambda a: increase[1, 4](a, 1),
    "read": lambda a: a.to_numpy(),
    "compare": lambda a: nk.compare(a, 0),
    "export": lambda a: a.to_torch(),
    "pointer": lambda a: a.ptr,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("move", MOVES)
def test_an_array_over_a_tensor_that_has_moved_is_refused(device, move, use):
    tensor = torch.zeros(4096, device=device.kind)
    a = nk.asarray(tensor)[8:]
    USES[use](a), USES[use](a)
    MOVES[move](tensor)
    with pytest.raises(ValueError, match="other memory since"):
        USES[use](a)
    assert "Array" in repr(a)
    a.close()


def test_a_graph_and_a_bound_launch_notice_that_a_tensor_has_moved(device, first):
    tensor = torch.zeros(4096, device=device.kind)
    a = nk.asarray(tensor)
    bound = increase[1, 4, first].bind(a, 1)
    with nk.capture(first) as graph:
        bound()
    graph.launch(), bound()
    tensor.resize_(1 << 20)
    for launch in (graph.launch, bound):
        with pytest.raises(ValueError, match="resize_"):
            launch()
    assert tensor[:5].tolist() == [2, 2, 2, 2, 0]


def test_a_tensor_that_is_given_another_storage_leaves_the_array_the_old_one(device):
    tensor = torch.zeros(4096, device=device.kind)
    a = nk.asarray(tensor)
    tensor.data = torch.ones(4096, device=device.kind)
    stranger = torch.ones(4096, device=device.kind)
    nk.fill(a, 9)
    assert nk.compare(a, 9)
    assert stranger.max() == tensor.max() == 1


def test_host_memory_that_has_moved_is_refused():
    tensor, array = torch.zeros(4096), np.zeros(4096)
    views = nk.asarray(tensor), nk.asarray(array[1:])
    tensor.share_memory_()
    array.resize(1 << 20, refcheck=False)
    for a in views:
        with pytest.raises(ValueError, match="other memory since"):
            nk.fill(a, 1)


@pytest.mark.parametrize("left", [0, 64])
@pytest.mark.parametrize("offset", [0, 4])
def test_a_tensor_whose_storage_is_too_short_is_refused(device, offset, left):
    tensor = torch.ones(1 << 16, device=device.kind)[offset:]
    increase[1, 4](tensor, 1), increase[1, 4](tensor, 1)
    tensor.untyped_storage().resize_(left)
    for use in (nk.asarray, USES["fill"], USES["launch"]):
        with pytest.raises(ValueError, match=f"resized to {left}"):
            use(tensor)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), 4, device=inner.device)

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def test_tensors_that_have_no_memory_are_refused(device):
    real = torch.ones(3, 64, device=device.kind)
    fake = torch._subclasses.FakeTensorMode().from_tensor(real)
    zeros = torch._efficientzerotensor(64, device=device.kind)
    for tensor in (fake, Wrapper(real), zeros, torch.ones(4, device="meta")):
        with pytest.raises((TypeError, ValueError), match=r"no memory|dense|resized"):
            nk.fill(tensor, 3)
    for transform in (torch.vmap, torch.func.functionalize):
        with pytest.raises(TypeError, match="no memory"):
            transform(lambda row: nk.fill(row, 3))(real)
    assert real.max() == 1


WRITES = {
    "fill": lambda a: nk.fill(a, 9),
    "launch": lambda a: increase[1, 4](a, 1),
    "upload": lambda a: nk.copy(a, np.ones(4, "f4")),
    "item": lambda a: a.__setitem__(2, 7),
    "another tensor": lambda a: increase[1, 4](a.to_torch(), 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_hears_of_every_write_to_an_arrays_tensor(device, write):
    a, weights = nk.full(4, 2, "f4"), torch.ones(4, device=device.kind, requires_grad=True)
    WRITES[write](a), WRITES[write](a)
    tensor = a.to_torch()
    for _ in range(3):  # The later ones are repeats.
        loss = (weights * tensor.detach()).sum()
        WRITES[write](a)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_autograd_hears_nothing_of_reads_or_of_other_bytes(device, pool):
    a = nk.full(8, 2, "f4", memory=pool)
    weights = torch.ones(4, device=device.kind, requires_grad=True)
    loss = (weights * a[:4].to_torch()).sum()
    nk.fill(a[4:], 9)
    assign[1, 4](a[4:], a[:4])
    loss.backward()
    assert weights.grad.tolist() == [2] * 4
    del a, loss
    eventually(lambda: not in_use(pool))


def test_a_tensor_can_be_made_and_written_in_inference_mode():
    a = nk.zeros(4, "f4")
    with torch.inference_mode():
        tensor = a.to_torch()
        nk.fill(a, 1)
    nk.fill(a, 2)
    assert tensor.tolist() == [2] * 4


@pytest.mark.parametrize("whose", ["theirs", "ours", "by DLPack"])
def test_a_tensor_is_safe_to_touch_when_the_call_returns(device, first, whose):
    if whose == "ours":
        tensor = (a := nk.zeros(4, "f4")).to_torch()
    elif whose == "by DLPack":
        tensor = torch.from_dlpack(a := nk.zeros(4, "f4"))
    else:
        a = nk.asarray(tensor := torch.zeros(4, device=device.kind))
    out = nk.zeros(4, "f4")
    with nk.capture(first) as graph:
        slowly_set[1, 1, first](a, -1.0, SLOW)
    for value in (1.0, 2.0, 3.0):
        slowly_set[1, 1, first](a, value, SLOW)
        assert tensor[3].item() == value
        slowly_assign[1, 1, first](out, a, SLOW)
        tensor.zero_()
        assert nk.compare(out, value)
    graph.launch()
    assert tensor[3].item() == -1


def test_a_latch_still_holds_work_on_a_tensor(device, first):
    a = nk.asarray(tensor := torch.zeros(4, device=device.kind))
    with nk.Latch(first):
        nk.fill(a, 1, stream=first)
        assert not a.is_done
    a.synchronize()
    assert tensor.tolist() == [1] * 4


NAMES = {"tensor": nk.Array.to_torch, "numpy": np.asarray, "dlpack": np.from_dlpack}


@pytest.mark.parametrize("name", NAMES)
def test_our_memory_under_a_host_arrays_name_keeps_its_order(on_host, first, name):
    a, out = nk.zeros(4, "f4", memory=on_host), nk.zeros(4, "f4")
    alias = NAMES[name](a)
    reads = [
        lambda: nk.to_device(alias),
        lambda: (assign[1, 4](out, alias), out)[1],
        lambda: (out.__setitem__(..., alias), out)[1],
        lambda: (nk.copy(copy := np.zeros(4, "f4"), alias), copy)[1],
    ]
    for value, read in enumerate(reads, 1):
        slowly_set[1, 1, first](a, float(value), SLOW)
        assert nk.compare(read(), value)
    slowly_assign[1, 1, first](out, a, SLOW)
    increase[1, 4](alias, 1)
    assert nk.compare(out, 4)
    assert nk.compare(a, 5)


def test_a_host_array_keeps_its_order_with_the_array_over_it():
    x, stream = np.zeros(4, "f4"), nk.device("cpu").stream()
    slowly_set[1, 1, stream](nk.asarray(x), 3.0, SLOW)
    assert nk.compare(nk.to_device(x), 3)
    with nk.Latch(stream):
        nk.fill(nk.asarray(x)[:2], 4, stream=stream)
        assert nk.compare(x[2:], 3)
        with pytest.raises(nk.LatchError, match="host array's memory"):
            nk.to_device(x)


def test_elements_of_a_host_array_that_are_one_stay_one():
    tensor = torch.zeros(1, dtype=torch.int64).expand(4)
    count[1, 4](tensor)
    assert tensor[0] == 4
    x = np.zeros(3, "i8")
    windows = np.lib.stride_tricks.sliding_window_view(x, 2, writeable=True)
    count_all[1, 1](windows)
    assert x.tolist() == [1, 2, 1]


def test_a_host_argument_and_an_array_that_share_memory_see_each_other(on_host):
    a, seen = nk.zeros(2, "i8", memory=on_host), np.zeros(1, "i8")
    x = np.asarray(a)
    for arguments in ((x, a), (a, x)):
        x[:] = 0
        write_both[1, 1](*arguments)
        assert x.tolist() == [1, 2]
        write_then_read[1, 1](*arguments, seen)
        assert seen[0] == 5
    y = np.zeros(2, "i8")
    write_both[1, 1](y, nk.asarray(y))
    assert y.tolist() == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [torch.cuda.current_stream, torch.cuda.Stream])
@pytest.mark.parametrize("export", [nk.Array.to_torch, lambda a: torch.from_numpy(np.asarray(a))])
def test_pinned_memory_is_not_reused_under_a_copy_that_torch_has_queued(stream, export):
    torch.cuda._sleep(1)
    with nk.Pool(kind="pinned") as pool, torch.cuda.stream(stream()):
        for value in (1, 2, 3):
            tensor = export(nk.to_device(np.full(4096, value), memory=pool))
            torch.cuda._sleep(100_000_000)
            uploaded = tensor.to("cuda", non_blocking=True)
            del tensor
            pool.stats()  # It takes back what it can.
            others = [nk.empty(4096, "i8", memory=pool) for _ in range(3)]
            for other in others:
                np.asarray(other)[:] = -1
            assert uploaded[0].item() == value
        del others, other
        eventually(lambda: not in_use(pool))


@pytest.mark.gpu
def test_a_pinned_array_is_not_written_under_a_copy_that_torch_has_queued(device, first):
    a = nk.full(4096, 1, memory=device.pinned_memory)
    tensor = a.to_torch()
    torch.cuda._sleep(100_000_000)
    uploaded = tensor.to("cuda", non_blocking=True)
    nk.copy(a, np.full(4096, 2), stream=first)
    assert uploaded[0].item() == 1
    assert nk.compare(a, 2)


@pytest.mark.gpu
def test_numpy_waits_for_managed_memory(first):
    with nk.Pool(kind="managed") as pool:
        a = nk.zeros(4, "f4", memory=pool)
        for value in (1.0, 2.0):
            slowly_set[1, 1, first](a, value, SLOW)
            assert np.from_dlpack(a)[3] == value


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_arrays_that_name_no_stream_are_ordered_with_the_default_one(first):
    theirs, array = cuda.jit(slowly_set.py_func), cuda.to_device(np.zeros(4, "f4"))
    slowly_set.compile(array, 0.0, 1)

    class Old:
        def __init__(self):
            self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"version": 2}
            del self.__cuda_array_interface__["stream"]

    for value, producer in enumerate((array, array, Old())):
        theirs[1, 1](array, float(value), SLOW)
        assert nk.asarray(producer).to_numpy()[3] == value
        slowly_set[1, 1, first](producer, 7.0, SLOW)
        assert array.copy_to_host()[3] == 7


@pytest.mark.gpu
def test_short_lived_cupy_streams_are_let_go():
    import cupy

    weights, streams = nk.zeros(1000, "i8"), []
    for turn in range(300):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            (weights.to_cupy() if turn % 2 else cupy.asarray(weights))[turn] = turn
            increase[1, 1](cupy.zeros(1), 1)
        streams.append(weakref.ref(stream))
    del stream
    gc.collect()
    eventually(lambda: not any(one() for one in streams))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(weights.to_numpy).result(PATIENCE)[:300].tolist() == [*range(300)]
    nk.fill(weights, 1)
    assert nk.compare(weights, 1)


def test_a_tensor_that_comes_back_is_of_the_same_storage(device):
    source = torch.arange(8.0, device=device.kind)
    back = nk.asarray(source)[2::2].view("i4").to_torch()
    version = back._version
    source += 1
    assert back._version > version
    source.resize_(1 << 24)
    nk.fill(back, 0)
    assert source[:8].tolist() == [1, 2, 0, 4, 0, 6, 0, 8]


@pytest.mark.parametrize("through", [memoryview, lambda mapping: mapping])
def test_an_array_over_a_closed_mapping_is_refused(through):
    buffer = through(mapping := mmap.mmap(-1, 4096))
    a = nk.asarray(np.ndarray(1024, "f4", buffer)[1:])
    nk.fill(a, 1)
    a.synchronize()
    del buffer
    mapping.close()
    with pytest.raises(ValueError, match="has been closed"):
        nk.fill(a, 2)


@pytest.mark.parametrize(
    "view",
    [
        lambda array: np.asarray(array.view(np.recarray))[2:],
        lambda array: array.view([("a", "f4"), ("b", "f4")]).view(np.recarray).a,
        lambda array: np.lib.stride_tricks.sliding_window_view(array, 3),
    ],
    ids=["subclass", "field", "window"],
)
@pytest.mark.parametrize("change", ["close", "resize"])
def test_a_change_is_seen_through_any_chain_of_views(view, change):
    mapping = mmap.mmap(-1, 4096)
    array = np.ndarray(1024, "f4", mapping) if change == "close" else np.zeros(1024, "f4")
    a = nk.asarray(view(array))
    assert not a.to_numpy().any()
    mapping.close() if change == "close" else array.resize(1 << 20, refcheck=False)
    with pytest.raises(ValueError, match=r"has been closed|other memory since"):
        a.to_numpy()


def test_a_numpy_array_that_moves_and_gets_its_size_back_is_refused():
    a = nk.asarray(array := np.zeros(1000))
    address, size = array.ctypes.data, 1 << 22
    while array.ctypes.data == address:
        array.resize(size := 2 * size, refcheck=False)
    array.resize(1000, refcheck=False)
    assert array.ctypes.data != address
    with pytest.raises(ValueError, match="other memory since"):
        nk.fill(a, 7)


def test_a_call_on_a_host_capsule_waits_as_for_a_tensor():
    a = nk.asarray((tensor := torch.zeros(1 << 24)).__dlpack__())
    nk.fill(a, 1)
    assert tensor[-1] == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_pytorch_would_record_without_the_launch_is_refused(device):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    def plus_one(x):
        increase[1, 4](y := x.clone(), 1)
        return y

    class PlusOne(torch.autograd.Function):
        forward = staticmethod(lambda _, x: plus_one(x))
        jvp = staticmethod(lambda _, tangent: tangent)

    x = torch.ones(4, device=device.kind)
    plus_one(x), plus_one(x)
    for trace in make_fx(plus_one), lambda x: torch.jit.trace(plus_one, x):
        with pytest.raises(ValueError, match="leave this call out"):
            trace(x)
    traced = torch.jit.trace(lambda x: PlusOne.apply(x), x, check_trace=False)
    assert traced(2 * x).tolist() == [3] * 4
    extents = []
    torch.jit.trace(lambda x: extents.extend(nk.asarray(x).shape) or 2 * x, x, check_trace=False)
    assert [type(extent) for extent in extents] == [int]
    with forward_ad.dual_level():
        with pytest.raises(ValueError, match="has a tangent"):
            plus_one(dual := forward_ad.make_dual(x, x))
        primal, tangent = forward_ad.unpack_dual(PlusOne.apply(dual))
        assert (primal.tolist(), tangent.tolist()) == ([2] * 4, [1] * 4)
        assert plus_one(x).tolist() == [2] * 4


def test_what_pytorch_is_recording_can_be_read_but_reaches_no_tensor(device):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    def doubled(x):
        assign[1, 4](ours, x)
        assert nk.compare(x, ours)
        with pytest.raises(ValueError, match=r"leave this call out|has a tangent"):
            assign[1, 4](nk.asarray(out), nk.asarray(x))
        for write in assign[1, 4], nk.copy:
            with pytest.raises(ValueError, match=r"leave this call out|has a tangent"):
                write(out, x)
        return 2 * x

    ours, x = nk.zeros(4, "f4"), torch.ones(4, device=device.kind)
    out = torch.zeros_like(x)
    assign[1, 4](ours, nk.zeros(4, "f4"))  # So that views of tensors meet a launcher.
    assert make_fx(doubled)(x)(3 * x).tolist() == [6] * 4
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(doubled(forward_ad.make_dual(x, x))).tangent.sum() == 8
    assert not out.any()
