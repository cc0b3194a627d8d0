"""Another library's graph capture, which can begin on any stream at any moment."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import PATIENCE, assign, eventually, in_use, increase, run_script

import nkcore as nk

pytestmark = pytest.mark.gpu


@nk.kernel(checked=True)
def checked(x):
    x[0] += 1


class TorchGraph:
    def __init__(self):
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def capturing(self):
        return torch.cuda.graph(self.graph, stream=self.stream)

    def replay(self):
        self.graph.replay()

    view = staticmethod(nk.Array.to_torch)

    def zeros(self, size):
        return torch.zeros(size, dtype=torch.int64, device="cuda")


class CupyGraph:
    non_blocking = True

    def __init__(self):
        import cupy

        self.cupy, self.stream = cupy, cupy.cuda.Stream(non_blocking=self.non_blocking)

    @contextlib.contextmanager
    def capturing(self):
        self.cupy.cuda.Device().synchronize()
        with self.stream:
            self.stream.begin_capture()
            try:
                yield
            finally:
                self.graph = self.stream.end_capture()

    def replay(self):
        self.graph.launch()

    view = staticmethod(nk.Array.to_cupy)

    def zeros(self, size):
        return self.cupy.zeros(size, "i8")


class BlockingCupyGraph(CupyGraph):
    non_blocking = False


@pytest.fixture(params=[TorchGraph, CupyGraph, BlockingCupyGraph])
def theirs(request):
    library = request.param()
    warm = library.zeros(4)
    warm += 10
    increase[1, 4](warm, 1), increase[1, 4](nk.zeros(4, "i8"), 1)
    nk.Latch(nk.device().stream()).release()  # It loads the built-in kernels.
    return library


@pytest.mark.parametrize("is_exported", [False, True])
def test_calls_that_name_no_stream_join_the_graph(theirs, is_exported):
    a, b = nk.zeros(4, "i8"), nk.zeros(4, "i8")
    view = theirs.view(a) if is_exported else None
    bound = increase[1, 4].bind(a, 0)
    for _ in range(3):  # So that those in the capture are repeats.
        increase[1, 4](a, 0), bound()
    with theirs.capturing():
        increase[1, 4](a, 1)
        if is_exported:
            view += 10
        nk.copy(b, a)
    assert nk.compare(a, 0)
    for turn in (1, 2, 3):
        theirs.replay()
        assert b.to_numpy().tolist() == [turn * (11 if is_exported else 1)] * 4


def test_a_launch_on_a_stream_of_ours_joins_if_it_has_their_array(theirs, first):
    x, between, untied = theirs.zeros(4), nk.zeros(4, "i8"), nk.zeros(4, "i8")
    for _ in range(3):
        increase[1, 4, first](x, 0), assign[1, 4, first](between, x)
    with theirs.capturing():
        x += 10
        assign[1, 4, first](between, x)
        increase[1, 4, first](between, 1)
        assign[1, 4, first](x, between)
        increase[1, 4, first](untied, 1)
        assert untied.to_numpy()[0] == 1
    theirs.replay(), theirs.replay()
    for _ in range(20):
        increase[1, 4, first](x, 1)
        first.synchronize(PATIENCE), nk.device().synchronize(PATIENCE)
    assert x.tolist() == [42] * 4
    assert nk.compare(untied, 1)


def test_a_stream_of_ours_forks_and_joins_by_events(theirs, first):
    a = nk.zeros(4, "i8")
    with theirs.capturing():
        captured = nk.Stream.borrow(theirs.stream)
        first.wait(captured)
        increase[1, 4, first](a, 1)
        captured.wait(event := first.record())
    with pytest.raises(ValueError, match="part of another library's graph"):
        event.synchronize()
    theirs.replay(), theirs.replay()
    increase[1, 4, first](a, 1)
    assert nk.compare(a, 3)


def test_a_graph_keeps_our_memory_and_kernels_until_it_goes(theirs, pool):
    x, add = theirs.zeros(4096), nk.kernel(increase.py_func)
    x[-1] = 8
    add.compile(x, 1)
    with theirs.capturing():
        nk.copy(x[:-1], x[1:])  # through a temporary
        dropped = nk.full(4096, 5, memory=pool)
        add[1, 1](dropped, 1)
        assign[1, 1](x, dropped[:1])
        x += theirs.view(nk.zeros(4096, "i8", memory=pool))
    del dropped, add
    nk.reclaim()
    nk.kernel(assign.py_func).compile(x, x)  # Dropped kernels are unloaded beside a load.
    strangers = [
        nk.full(size, -7, memory=memory) for size in (4095, 4096) for memory in (None, pool)
    ]
    nk.device().synchronize()
    theirs.replay()
    assert (x[0].item(), x[-2].item(), x[-3].item()) == (6, 8, 0)
    assert all(nk.compare(stranger, -7) for stranger in strangers)
    del strangers, theirs.graph
    eventually(lambda: not in_use(pool))


def test_one_of_our_graphs_can_be_launched_into_theirs(theirs):
    a = nk.zeros(4, "i8")
    with nk.capture() as ours:
        increase[1, 4](a, 1), increase[1, 4](a, 2)
    ours.launch(), ours.launch()
    with theirs.capturing():
        ours.launch()
    ours.close()
    theirs.replay(), theirs.replay()
    assert nk.compare(a, 12)


def test_a_replay_on_another_current_stream_is_ordered(first):
    a, graph = nk.zeros(4, "i8"), torch.cuda.CUDAGraph()
    increase.compile(a, 1), torch.cuda._sleep(1)
    with torch.cuda.graph(graph):
        torch.cuda._sleep(50_000_000)
        increase[1, 4](a, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        for turn in (1, 2, 3):
            graph.replay()
            assert nk.compare(a, turn, stream=first)


REFUSED = {
    "compare": lambda a, x: nk.compare(x, 0),
    "compare ours": lambda a, x: nk.compare(a, 0),
    "upload": lambda a, x: nk.copy(x, np.ones(4, "i8")),
    "to_device": lambda a, x: nk.to_device(np.ones(4)),
    "host argument": lambda a, x: assign[1, 4](x, np.ones(4, "i8")),
    "read": lambda a, x: a.to_numpy(),
    "read theirs": lambda a, x: nk.asarray(x).to_numpy(),
    "wait": lambda a, x: a.synchronize(),
    "checked": lambda a, x: checked[1, 1](x),
}


@pytest.mark.parametrize("call", REFUSED)
def test_what_cannot_be_replayed_is_refused_and_spoils_nothing(theirs, call):
    a, x = nk.zeros(4, "i8"), theirs.zeros(4)
    REFUSED[call](a, x), REFUSED[call](a, x)
    nk.fill(x, 0)
    with theirs.capturing():
        increase[1, 4](a, 1)
        with pytest.raises(ValueError, match="graph"):
            REFUSED[call](a, x)
        assign[1, 4](x, a)
    theirs.replay(), theirs.replay()
    assert x.tolist() == [2] * 4
    assert nk.compare(x, 2)


def test_a_launch_that_mixes_both_libraries_adds_no_waits():
    import cupy

    x, y, graph = cupy.ones(4), torch.zeros(4, dtype=torch.float64, device="cuda"), TorchGraph()
    with cupy.cuda.Stream(non_blocking=True):
        with torch.cuda.stream(graph.stream):
            for _ in range(3):
                assign[1, 4](y, x), assign[1, 4](x, y)
        with graph.capturing():
            y += 1
            assign[1, 4](x, y)
            increase[1, 4](x, 1)
            assign[1, 4](y, x)
        graph.replay()
        assert y.tolist() == [3] * 4
        assert nk.compare(x, y)


def test_housekeeping_inside_a_capture_spoils_nothing(theirs, first):
    x = theirs.zeros(4)
    dropped = [theirs.view(nk.zeros(1 << 20, stream=first)) for _ in range(3)]
    dropped.append(np.asarray(nk.zeros(9, memory=nk.device().pinned_memory)))
    with theirs.capturing():
        x += 10
        dropped.clear()
        with nk.Pool() as pool:
            nk.empty(1 << 22, memory=pool)
        nk.reclaim(), nk.memory_report()
        nk.kernel(increase.py_func)[1, 4](x, 1)  # It is loaded here.
    theirs.replay()
    assert x.tolist() == [11] * 4


def test_other_threads_and_ours_never_spoil_a_capture(first):
    x, graph, stop = torch.zeros(4, device="cuda"), TorchGraph(), threading.Event()
    mine = nk.zeros(4, "i8", stream=first)
    increase.compile(mine, 1), x.add_(0)

    def work():
        turns = 0
        while not stop.is_set():
            increase[1, 4, first](mine, 1)
            turns += 1
            assert nk.compare(mine, turns, stream=first)
            nk.device().memory.stats()  # It polls every stream that keeps something alive.
        return turns

    with ThreadPoolExecutor(1) as other:
        working = other.submit(work)
        try:
            with torch.cuda.stream(graph.stream):
                for _ in range(300):
                    increase[1, 4](x, 1)
                    captured = torch.cuda.CUDAGraph()
                    captured.capture_begin()
                    x += 1
                    captured.capture_end()
                    captured.replay()
        finally:
            stop.set()
        assert working.result(PATIENCE)
    torch.cuda.synchronize()
    assert x.tolist() == [600] * 4


@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_their_work_on_a_stream_that_we_capture_is_refused(first, when):
    a, other = nk.zeros(4, "f4"), torch.zeros(4, device="cuda")
    other += 0
    with torch.cuda.stream(first.to_torch()):
        with pytest.raises(ValueError, match="another library's work"), nk.capture(first):
            for moment in ("before", "between", "after"):
                if moment == when:
                    other += 1
                if moment != "after":
                    nk.fill(a, 2, stream=first)
        with nk.capture(first) as graph:
            nk.fill(a, 3, stream=first)
            with ThreadPoolExecutor(1) as thread:  # It is not affected.
                thread.submit(nk.fill, other, 5, stream=first).result(PATIENCE)
        graph.launch()
        assert nk.compare(a, 3)
        assert other.tolist() == [5] * 4


def test_a_write_to_a_tensor_in_our_capture_of_the_default_stream_is_refused():
    x = torch.zeros(4, device="cuda")
    with pytest.raises(ValueError, match="another library's work"), nk.capture():
        increase[1, 4](x, 1)
        x += 1
    gc.collect()
    assert x.tolist() == [1] * 4


def test_an_array_with_work_behind_a_latch_cannot_join(theirs, first):
    a, other = nk.zeros(4, "i8"), theirs.zeros(4)
    nk.device().synchronize()
    with theirs.capturing():
        increase[1, 4](other, 1)
        with nk.Latch(first):
            increase[1, 4, first](a, 1)
            with pytest.raises(nk.LatchError, match="overtake"):
                increase[1, 4](a, 10)
    theirs.replay()
    assert nk.compare(a, 1)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_capture_is_seen_as_soon_as_its_library_can_begin_one(library):
    start = {"torch": "import torch; torch.cuda.init()", "cupy": "import cupy"}[library]
    printed = run_script(f"""
        import nkcore as nk
        from nkcore._device import context_of
        from nkcore._runtime import process

        context = context_of(None)
        with process.lock:  # So the service thread cannot be the one to notice.
            {start}
            print(context.default_stream.captured_handle())
    """)
    assert printed.split() == ["0"]
