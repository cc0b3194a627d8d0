"""The protocols themselves, and NumPy. PyTorch and CuPy have their own modules."""

import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest
from support import BFLOAT16, RECORD, assert_waiting, assign, eventually, run_script

import nkcore as nk
from nkcore._exchange import dlpack


class Producer:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class LegacyDLPack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def contents(capsule):
    return dlpack._Versioned.from_address(dlpack._get_pointer(capsule, b"dltensor_versioned"))


@pytest.fixture
def reachable(device):
    """Memory that NumPy can view."""
    with nk.Pool(device, kind="pinned") as pool:
        yield pool


def test_flipped_and_transposed_strides(device):
    values = np.arange(12, dtype="uint32").reshape(3, 4)
    a = nk.to_device(values)[:, ::-1].T
    interface = a.__cuda_array_interface__ if device.kind == "cuda" else a.__array_interface__
    assert a.strides == interface["strides"] == (-4, 16)
    capsule = a.__dlpack__(max_version=(1, 0))
    assert contents(capsule).tensor.strides[:2] == [-1, 4]
    assert nk.compare(nk.asarray(capsule), values[:, ::-1].T)
    with pytest.raises(ValueError, match="negative strides"):
        a.to_torch()


@pytest.mark.parametrize("wrap", [DLPackOnly, LegacyDLPack])
def test_a_dlpack_import_is_a_view(wrap):
    a = nk.zeros((4, 6), "f4")
    view = nk.asarray(wrap(a[1:, ::2]))
    assert (view.ptr, view.strides, view.device) == (a[1:].ptr, (24, 8), a.device)
    nk.fill(view, 1)
    nk.fill(wrap(a[0]), 2)
    assert a.to_numpy().sum() == 9 + 12


def test_read_only_survives_import_and_export(device):
    frozen = np.arange(8)
    frozen.flags.writeable = False
    for a in (nk.asarray(frozen), nk.asarray(DLPackOnly(nk.to_device(frozen).as_readonly()))):
        part = a[2:]
        with pytest.raises(ValueError, match="read-only"):
            nk.fill(part, 0)
        interface = getattr(part, "__cuda_array_interface__", None) or part.__array_interface__
        assert interface["data"][1] is True
        capsule = part.__dlpack__(max_version=(1, 3))
        assert contents(capsule).flags == 1
        with pytest.raises(BufferError, match="read-only"):
            part.__dlpack__()
        assert nk.compare(part, frozen[2:])


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_a_numpy_view_outlives_close(reachable, export):
    a = nk.full(100, 1, memory=reachable)
    view = export(a)
    a.close()
    nk.full(100, 2, memory=reachable).synchronize()
    assert (view == 1).all()
    del a, view
    assert reachable.stats().live == 0


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_a_host_export_waits_for_pending_work(reachable, first, export):
    a = nk.zeros(100, memory=reachable)
    with nk.Latch(first) as latch:
        nk.fill(a, 7, stream=first)
        threading.Timer(0.05, latch.release).start()
        assert (export(a) == 7).all()


@pytest.mark.parametrize("dtype", [BFLOAT16, RECORD, np.dtype("M8[s]")], ids=str)
@pytest.mark.parametrize("shape", [(3,), (0, 2), ()])
def test_numpy_keeps_unusual_dtypes_and_shapes(reachable, dtype, shape):
    a = nk.zeros(shape, dtype, memory=reachable)
    view = np.asarray(a)
    assert (view.dtype, view.shape) == (dtype, shape)
    assert not view.size or view.ctypes.data == a.ptr


def test_an_import_keeps_its_producer_until_the_work_is_done():
    stream, host = nk.device("cpu").stream(), np.zeros(10)
    alive = weakref.ref(host)
    with nk.Latch(stream):
        nk.fill(nk.asarray(host), 1, stream=stream)
        del host
        gc.collect()
        assert_waiting(stream)
        assert alive() is not None
    eventually(lambda: alive() is None)


def test_unused_capsules_give_their_memory_back(pool):
    for index in range(10_000):
        nk.empty(8, memory=pool).__dlpack__(max_version=(1, 0) if index % 2 else None)
    assert pool.stats().live == 0


def test_a_capsule_dropped_while_an_exception_is_raised_leaves_it_alone():
    with pytest.raises(ZeroDivisionError):
        [nk.empty(8).__dlpack__(), 1 / 0]


def test_the_deleter_needs_no_gil(pool):
    capsule = nk.empty(8, memory=pool).__dlpack__(max_version=(1, 0))
    managed = contents(capsule)
    dlpack._set_name(capsule, dlpack._USED_NAMES[dlpack._Versioned])
    del capsule
    assert pool.stats().live == 256
    thread, libc = ctypes.c_ulong(), ctypes.CDLL(None)
    start = ctypes.c_void_p(managed.deleter)
    assert libc.pthread_create(ctypes.byref(thread), None, start, ctypes.byref(managed)) == 0
    ctypes.PyDLL(None).pthread_join(thread, None)  # Holds the GIL meanwhile.
    assert pool.stats().live == 0


def test_exit_with_live_exports_is_silent():
    run_script(
        """
        import numpy, torch
        import nkcore as nk
        tensor = nk.full(100, 1).to_torch()
        view = numpy.from_dlpack(nk.zeros(4, memory=nk.device().pinned_memory))
        capsule = nk.empty(4).__dlpack__()
        imported = nk.asarray(torch.utils.dlpack.to_dlpack(tensor))
        torch.keep = [tensor, view, capsule, imported]
        for _ in range(20):
            nk.fill(nk.asarray(numpy.empty(1 << 22)), 1)
        """
    )


def test_dlpack_copies_on_request_only(device):
    a = nk.full(4, 1, "i4")
    capsule = a.__dlpack__(max_version=(1, 0), copy=True)
    assert contents(capsule).flags == 2
    nk.fill(a, 2)
    assert nk.compare(nk.asarray(capsule), 1)
    assert np.from_dlpack(a, device="cpu").tolist() == [2] * 4
    with pytest.raises(BufferError):
        a.__dlpack__(dl_device=(10, 0))
    with pytest.raises(ValueError, match="stream"):
        a.__dlpack__(stream=0)
    with pytest.raises(BufferError, match="dtype"):
        nk.empty(1, RECORD).__dlpack__()
    with pytest.raises(BufferError, match="strides"):
        nk.empty((2, 5), "u1")[:, :4].view("u4").__dlpack__()


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("managed", "major", 2),
        ("tensor", "ndim", -1),
        ("tensor", "shape", None),
        ("tensor", "data", None),
        ("tensor", "device_type", 10),
        ("tensor", "code", 99),
        ("tensor", "lanes", 4),
    ],
)
def test_a_malformed_capsule_is_refused_and_not_leaked(pool, part, field, value):
    capsule = nk.empty(4, memory=pool).__dlpack__(max_version=(1, 0))
    setattr(contents(capsule) if part == "managed" else contents(capsule).tensor, field, value)
    with pytest.raises((TypeError, ValueError), match="DLPack"):
        nk.asarray(capsule)
    del capsule
    gc.collect()
    assert pool.stats().live == 0


def test_a_capsule_is_read_once():
    capsule = nk.empty(4).__dlpack__()
    nk.asarray(capsule)
    with pytest.raises(ValueError, match="only once"):
        nk.asarray(capsule)


GOOD = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (4096, False)}


@pytest.mark.parametrize(
    "interface",
    [
        [],
        {"version": 3},
        GOOD | {"version": 4},
        GOOD | {"shape": 4},
        GOOD | {"shape": (-1,)},
        GOOD | {"shape": (1.5,)},
        GOOD | {"strides": (4, 4)},
        GOOD | {"typestr": "<x9"},
        GOOD | {"typestr": ">f4"},
        GOOD | {"typestr": "|O"},
        GOOD | {"typestr": "<V2"},
        GOOD | {"data": 4096},
        GOOD | {"data": (0, False)},
        GOOD | {"data": (1 << 64, False)},
        GOOD | {"mask": object()},
        GOOD | {"stream": 0},
    ],
)
def test_a_malformed_interface_is_refused(interface):
    with pytest.raises((TypeError, ValueError), match="unusable __cuda_array_interface__"):
        nk.asarray(Producer(interface))


def test_a_pointer_that_cuda_does_not_know_is_refused():
    host = np.zeros(4, "f4")
    with pytest.raises(ValueError, match="CUDA knows"):
        nk.fill(Producer(GOOD | {"data": (host.ctypes.data, False)}), 0)


def test_the_cpu_device_does_not_pose_as_cuda():
    a = nk.empty(1, device="cpu")
    assert not hasattr(a, "__cuda_array_interface__")
    assert not hasattr(a.device.stream(), "__cuda_stream__")
    assert a.__dlpack_device__() == (1, 0)
    with pytest.raises(TypeError, match="CuPy"):
        a.to_cupy()


@pytest.mark.gpu
def test_the_interface_of_gpu_memory(first):
    a = nk.zeros((2, 3), "f4")
    a.synchronize()
    described = a.__cuda_array_interface__
    assert (described["strides"], described["stream"], described["version"]) == (None, None, 3)
    assert a[1:1].__cuda_array_interface__["data"] == (0, False)
    assert nk.Buffer(5).__cuda_array_interface__["typestr"] == "|u1"
    assert first.__cuda_stream__() == (0, first.handle)
    assert nk.asarray(Producer(nk.empty(2, RECORD).__cuda_array_interface__)).dtype == RECORD
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(a)
    with pytest.raises(BufferError):
        a.__dlpack__(dl_device=(1, 0), copy=False)


@pytest.mark.gpu
def test_a_producers_stream_is_ordered_both_ways(first, second):
    a = nk.zeros(4, "f4")
    a.synchronize()
    producer = Producer(GOOD | {"data": (a.ptr, False), "stream": first.handle})
    for held, waiting in ((first, second), (second, first)):
        with nk.Latch(held):
            nk.fill(producer, 1, stream=second)
            assert_waiting(waiting)


@pytest.mark.gpu
def test_a_dlpack_consumers_stream_is_remembered(pool, first, second):
    a = nk.zeros(4, memory=pool)
    with nk.Latch(first):
        nk.fill(a, 1, stream=first)
        capsule = a.__dlpack__(stream=second.handle)
        assert_waiting(second)
    a.synchronize()
    with nk.Latch(second):
        ptr = a.ptr
        del a, capsule
        assert pool.stats().live == 0
        assert nk.empty(4, memory=pool, stream=first).ptr != ptr


def test_misaligned_host_arrays_reach_a_kernel_aligned_or_not_at_all():
    host, out = np.ones(64, "u1")[1:33].view("f8"), nk.empty(4)
    with pytest.raises(ValueError, match="aligned"):
        assign[1, 4](host, host)
    assign[1, 4](out, host)
    assert nk.compare(out, host)
    assert nk.compare(host, host[::-1])
