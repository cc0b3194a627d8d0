"""Other libraries' kernels on our arrays, and their arrays in our pools."""

import importlib.util
import pickle

import numpy as np
import pytest
from support import assert_waiting, run_script

import nkcore as nk


@pytest.mark.parametrize(
    ("names", "memory", "error"),
    [
        (("torch",), None, ValueError),
        ((["cupy"],), None, ValueError),
        (("cupy",), "a pool", TypeError),
        (("cupy",), "cpu", ValueError),
    ],
)
def test_bad_arguments(names, memory, error):
    with pytest.raises(error):
        nk.interop.use_pool(*names, memory=nk.Pool("cpu") if memory == "cpu" else memory)


def test_without_a_gpu_it_says_so():
    source = """
        import nkcore as nk
        try:
            nk.interop.use_pool("numba")
        except nk.DeviceError as error:
            print(error)
    """
    assert "there is no cuda:0" in run_script(source, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_cupy_allocates_from_our_pool():
    run_script(
        """
        import cupy, nkcore as nk
        from support import eventually, in_use

        earlier, pool = cupy.ones(4), nk.Pool()
        nk.interop.use_pool("cupy", memory=pool)
        theirs = cupy.arange(1024, dtype="i4") * 2
        assert pool.stats().live == 4096
        assert cupy.empty(0).size == 0 and float(earlier.sum()) == 4
        report = nk.memory_report()
        (block,) = [block for block in report.blocks if block.library == "CuPy"]
        assert (block.nbytes, block.holders) == (4096, ("`theirs`",)), block
        assert "CuPy in nkcore's memory: 4.0 KiB" in str(report), report

        nk.spawn(nk.fill, nk.asarray(theirs)[:2], 7).result()
        nk.asarray(theirs).synchronize()
        assert theirs[:3].tolist() == [7, 7, 4]
        del theirs
        eventually(lambda: not in_use(pool))

        cupy.full(8, 1, "i4").copy()  # CuPy loads its code here, and not behind the latch.
        with cupy.cuda.Stream(non_blocking=True) as side:
            with nk.Latch(side):
                dropped = cupy.full(8, 1, "i4")
                copied, ptr = dropped.copy(), dropped.data.ptr
                del dropped
                other = nk.full(8, 2, "i4", memory=pool)
                assert other.ptr != ptr
                assert cupy.empty(8, "i4").data.ptr == ptr
            assert copied.tolist() == [1] * 8
        """
    )


@pytest.mark.gpu
def test_numba_allocates_from_our_pool():
    run_script(
        """
        import warnings
        import numpy as np, nkcore as nk
        from numba import cuda
        from support import eventually, in_use

        warnings.simplefilter("ignore")  # Numba's advice about small launches
        pool = nk.Pool()
        nk.Latch(nk.device().stream()).release()
        nk.interop.use_pool("numba", memory=pool)

        @cuda.jit
        def assign(out, x):
            out[cuda.grid(1)] = x[cuda.grid(1)]

        source, out = cuda.to_device(np.full(32, 5.0)), cuda.to_device(np.zeros(32))
        assign[1, 32](out, out)
        assert pool.stats().live == 512
        blocks = [block for block in nk.memory_report().blocks if block.library == "Numba"]
        assert sorted(block.holders for block in blocks) == [("`out`",), ("`source`",)], blocks
        assert nk.spawn(lambda a: a.to_numpy().sum(), nk.asarray(source)).result() == 160
        eventually(lambda: not nk.memory_report().blocks[0].lent)

        stream = nk.device().stream()
        with nk.Latch(stream):
            assign[1, 32, stream.to_numba()](out, source)
            del source
            assert pool.stats().pending == 256
            nk.full(32, 9.0, memory=pool).synchronize()
        cuda.synchronize()
        assert out.copy_to_host().tolist() == [5] * 32
        view = out[8:]
        del out
        eventually(lambda: in_use(pool) == 256)
        del view
        cuda.synchronize()
        nk.reclaim()
        assert not pool.stats().reserved
        nk.interop.use_pool("numba")  # It is ours already, so this is not too late.
        assert cuda.device_array(4).size == 4 and not pool.stats().reserved
        """
    )


@pytest.mark.gpu
def test_too_late_for_numba_changes_nothing():
    printed = run_script(
        """
        import cupy, nkcore as nk
        from numba import cuda

        cuda.device_array(1)
        try:
            nk.interop.use_pool()
        except nk.DeviceError as error:
            print(error)
        kept = cupy.empty(100)
        assert not nk.device().memory.stats().live
        """
    )
    assert "too late" in printed


@pytest.mark.gpu
def test_a_plain_numba_kernel_is_ordered_both_ways():
    run_script(
        """
        import warnings
        import nkcore as nk
        from numba import cuda
        from support import assert_waiting

        warnings.simplefilter("ignore")

        @cuda.jit
        def double(x):
            x[cuda.grid(1)] *= 2

        x = nk.empty(32, "i4")
        double[1, 32](x)  # Before nkcore has compiled anything, on any NumPy.
        first, second, third = (nk.device().stream() for _ in range(3))
        for theirs in (0, second.to_numba(), nk.device().default_stream.to_numba()):
            with nk.Latch(first):
                nk.fill(x, 3, stream=first)
                double[1, 32, theirs](x)
                found = nk.compare(x, 6, stream=third)
                assert_waiting(found)
            assert found
        """
    )


@pytest.mark.gpu
def test_a_cupy_kernel_takes_our_arrays_and_streams(first, second):
    import cupy

    source = 'extern "C" __global__ void twice(int* x) { x[threadIdx.x] *= 2; }'
    twice, x = cupy.RawKernel(source, "twice"), nk.zeros(32, "i4")
    twice((1,), (32,), (x.to_cupy(),))
    with nk.Latch(first), second.to_cupy():
        nk.fill(x, 3, stream=first)
        twice((1,), (32,), (x.to_cupy(),))
        assert_waiting(second)
    assert nk.compare(x, 6)


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="JAX is not installed")
def test_jax_through_dlpack():
    run_script(
        """
        import jax, nkcore as nk
        from support import assign

        ours = nk.full((2, 4), 1.5, "float32", stream=nk.device().stream())
        theirs = jax.dlpack.from_dlpack(ours)
        assert theirs.unsafe_buffer_pointer() == ours.ptr
        doubled, out = (theirs * 2).reshape(-1), nk.empty(8, "float32")
        assign[1, 8](out, doubled)
        assert nk.compare(out, 3)
        assert nk.compare(jax.numpy.ones(4, "bfloat16"), 1)
        assert nk.asarray(doubled).readonly
        """,
        quiet=False,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )


@pytest.mark.tooling
def test_dask_runs_kernels_on_each_workers_device(device):
    second = device.name if device.kind == "cuda" else "cpu:1"
    printed = run_script(
        f"""
        import logging, os
        import dask.array, numpy as np, nkcore as nk
        from dask.sizeof import sizeof
        from distributed import Client, Nanny, Scheduler, SpecCluster
        from nkcore.interop._dask import register_sizes
        from numba import cuda

        register_sizes(sizeof)  # An installed nkcore does this through its entry point.

        @nk.kernel
        def square(out, x):
            i = cuda.grid(1)
            if i < x.size:
                out[i] = x[i] * x[i]

        def squared(block):
            out = np.empty_like(block)
            square.forall(block.size)(out, block)
            return out

        def on_device(kernel, array):
            array = nk.to_device(array, device=nk.device())
            kernel.forall(array.size)(array, array)
            return os.getpid(), array

        workers = {{
            name: {{"cls": Nanny, "options": {{"nthreads": 1, "env": {{"NKCORE_DEVICE": where}}}}}}
            for name, where in enumerate([{device.name!r}, {second!r}])
        }}
        local = {{"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}}
        scheduler = {{"cls": Scheduler, "options": local}}
        with SpecCluster(workers, scheduler, silence_logs=logging.ERROR) as cluster:
            with Client(cluster) as client:
                client.wait_for_workers(2)
                x = dask.array.arange(1000, chunks=100, dtype="f8")
                result = x.map_blocks(squared, meta=np.empty(0)).compute()
                assert result.tolist() == [n * n for n in range(1000)]
                three = nk.full(4, 3.0)
                sent = client.scatter(three, broadcast=True)
                calls = [
                    client.submit(on_device, square, sent, workers=[n], pure=False) for n in workers
                ]
                pids, arrays = zip(*client.gather(calls))
                assert len({{os.getpid(), *pids}}) == 3
                assert all(nk.compare(array, 9) for array in arrays) and nk.compare(three, 3)
                print(*(array.device.name for array in arrays))
        assert sizeof(nk.empty(1000)) == 8000
        """,
        quiet=False,
    )
    assert printed.split() == [device.name, second]


def test_a_kernel_from_a_cell_pickles_by_value():
    @nk.kernel(fastmath=True, reads="x")
    def first_of(out, x):
        either = x if x[0] < 0 else out
        either[0] = x[0] / x[1]

    copied, out, x = pickle.loads(pickle.dumps(first_of)), np.zeros(1, "f4"), np.ones(2, "f4")
    copied[1, 1](out, x)
    assert out[0] == 1
    assert copied is not first_of
    assert copied.compile(out, x).writes == ("out",)
    assert "div.approx" in copied.ptx(out, x)
