"""Captured graphs and bound launches."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from internals import (
    backend_of,
)
from numba import cuda
from support import PATIENCE, RECORD, assert_waiting, assign, eventually, in_use, increase

import nkcore as nk
from nkcore._ops import walks


def test_nothing_runs_until_the_launch_and_each_launch_runs_everything(device, first, second):
    x, y, records = nk.zeros(8, "i4"), nk.zeros(8, "i4"), nk.zeros(2, RECORD)
    with nk.capture(first) as graph:
        for _ in range(3):
            increase[1, 8, first](x, 1)
        nk.copy(y, x, stream=first)
        nk.fill(y[:2], -1, stream=first)
        nk.copy(y[::-1], y, stream=first)
        nk.fill(records, (7, (1, 2)), stream=first)
    assert nk.compare(x, 0)
    for launches, stream in enumerate((None, second, 0, device.default_stream), 1):
        graph.launch(stream)
        assert y.to_numpy().tolist() == [3 * launches] * 6 + [-1, -1]
    assert records.to_numpy()["id"].tolist() == [7, 7]


def test_the_default_stream_can_be_captured_and_so_can_nothing():
    x = nk.zeros(4)
    with nk.capture(0) as graph:
        nk.fill(x, 2)
    with nk.capture() as empty:
        pass
    graph.launch()
    empty.launch()
    assert nk.compare(x, 2)


@pytest.mark.parametrize("stream", [False, 0.0, np.zeros(2)], ids=repr)
def test_a_launch_refuses_what_is_not_a_stream(stream):
    with nk.capture() as graph:
        pass
    with pytest.raises(TypeError, match="expected a Stream"):
        graph.launch(stream)


def test_a_launch_is_ordered_both_ways(device, first, second):
    x, y = nk.zeros(4, "i4"), nk.zeros(4, "i4")
    assign.compile(y, x)
    with nk.Latch(second):
        with nk.capture(first) as graph:
            assign[1, 4, first](y, x)
        nk.fill(x, 5, stream=second)
        graph.launch()
        assert_waiting(first)
        nk.fill(x, 6, stream=device.stream())
    assert nk.compare(y, 5)
    with nk.ordering("strict"), pytest.raises(nk.OrderingError):
        nk.fill(x, 7, stream=second)
        graph.launch()


def test_the_element_of_a_captured_fill_is_ready_on_any_stream(first, second):
    records = nk.empty(2, RECORD)
    with nk.ordering("strict"), nk.Latch(first):
        with nk.capture(first) as graph:
            nk.fill(records, (7, (1, 2)), stream=first)
        graph.launch(second)
        assert_waiting(second)
    assert records.to_numpy()["id"].tolist() == [7, 7]


def test_a_graph_keeps_its_arrays_until_it_is_closed(first, pool):
    out = nk.zeros(4, "i4")
    with nk.capture(first) as graph, nk.full(4, 3, "i4", memory=pool, stream=first) as between:
        assign[1, 4, first](out, between)
    assert in_use(pool)
    with nk.Latch(first), graph:
        graph.launch()
    assert graph.closed
    assert nk.compare(out, 3)
    eventually(lambda: not in_use(pool))
    with pytest.raises(nk.ClosedError):
        graph.launch()


REFUSED = {
    "another stream": lambda x, stream: nk.fill(x, 9),
    "compare": lambda x, stream: nk.compare(x, 0, stream=stream),
    "upload": lambda x, stream: nk.copy(x, np.ones(4), stream=stream),
    "NumPy argument": lambda x, stream: assign[1, 4, stream](np.ones(4), x),
    "download": lambda x, stream: x.to_numpy(),
    "synchronize": lambda x, stream: stream.synchronize(),
    "record": lambda x, stream: stream.record(),
    "wait": lambda x, stream: stream.wait(x.device.default_stream),
    "latch": lambda x, stream: nk.Latch(stream),
    "export": lambda x, stream: x.to_torch(),
    "nested": lambda x, stream: nk.capture(stream).__enter__(),
}


@pytest.mark.parametrize("call", REFUSED)
def test_what_cannot_be_captured_raises_and_spoils_nothing(first, call):
    x = nk.zeros(4)
    with nk.capture(first) as graph:
        nk.fill(x[:2], 1, stream=first)
        with pytest.raises(ValueError, match="captured"):
            REFUSED[call](x, first)
    graph.launch()
    assert x.copy(stream=first).to_numpy().tolist() == [1, 1, 0, 0]


def test_a_failed_block_gives_no_graph_and_other_threads_go_on(first):
    x = nk.zeros(4)
    with pytest.raises(KeyError), nk.capture(first) as graph, ThreadPoolExecutor(1) as thread:
        nk.fill(x, 1, stream=first)
        with pytest.raises(ValueError, match="only after"):
            graph.launch()
        thread.submit(nk.fill, x, 2, stream=first).result(PATIENCE)
        raise KeyError
    assert graph.closed
    assert nk.compare(x, 2, stream=first)


def test_a_failed_block_keeps_no_array_for_a_task_made_in_it(first, pool):
    with pytest.raises(KeyError), nk.capture(first):
        nk.zeros(4, memory=pool, stream=first)
        context = contextvars.copy_context()
        raise KeyError
    assert not context.run(in_use, pool)


def test_two_threads_capture_one_stream_at_once(first, monkeypatch):
    x, y, theirs = nk.zeros(4), nk.zeros(4), nk.capture(first)
    queue = walks.Plan.work

    def begin_theirs_meanwhile(*arguments):
        monkeypatch.undo()
        thread.submit(theirs.__enter__).result(PATIENCE)
        return queue(*arguments)

    with ThreadPoolExecutor(1) as thread, nk.capture(first) as ours:
        monkeypatch.setattr(walks.Plan, "work", begin_theirs_meanwhile)
        nk.fill_pattern(x, stream=first)
        thread.submit(nk.fill_pattern, y, 2, stream=first).result(PATIENCE)
        thread.submit(theirs.__exit__, None).result(PATIENCE)
    theirs.launch()
    assert nk.verify_pattern(y, 2)
    ours.launch()
    assert nk.verify_pattern(x)


def test_a_checked_kernel_reports_from_a_graph(first):
    @nk.kernel(checked=True)
    def count_down(x):
        x[cuda.grid(1)] -= 1
        if x[0] == 0:
            raise ValueError

    x = nk.full(1, 2)
    with nk.capture(first) as graph:
        count_down[1, 1, first](x)
    graph.launch()
    first.synchronize()
    graph.launch()
    with pytest.raises(nk.KernelError, match="count_down"):
        first.synchronize()


def test_a_bound_launch_is_ordered_at_each_call(first, second):
    x = nk.zeros(4, "i4")
    bound = increase[1, 4, first].bind(x, 1)
    bound()
    bound()
    with nk.Latch(second):
        nk.fill(x, 10, stream=second)
        bound()
        assert_waiting(first)
    bound()
    bound()
    assert nk.compare(x, 13)
    with nk.capture(first) as graph:
        bound()
    assert nk.compare(x, 13)
    graph.launch()
    assert nk.compare(x, 14)


@pytest.mark.parametrize("which", ["array", "stream"])
def test_a_bound_launch_notices_a_close(first, which):
    x = nk.zeros(4, "i4")
    bound = increase[1, 4, first].bind(x, 1)
    bound()
    (x if which == "array" else first).close()
    with pytest.raises(nk.ClosedError):
        bound()


def test_work_that_borrows_scratch_memory_stays_out_of_a_foreign_graph(device, first, monkeypatch):
    a = nk.zeros(4, "i4", stream=first)
    a.synchronize()
    handle = first.handle
    with monkeypatch.context() as patch:
        patch.setattr(backend_of(device), "is_capturing", lambda at: at == handle)
        for call in (nk.compare, nk.copy):
            with pytest.raises(ValueError, match="cannot join another library's graph"):
                call(a, np.ones(4, "i4"), stream=first)
        with pytest.raises(ValueError, match="a comparison cannot join"):
            nk.verify_pattern(a, stream=first)
    assert nk.compare(a, 0, stream=first)


@pytest.mark.gpu
def test_a_kernel_joins_pytorchs_graph(first):
    import torch

    tensor, ours = torch.zeros(4, dtype=torch.int32, device="cuda"), nk.zeros(4, "i4", stream=first)
    increase[1, 4](tensor, 1)
    assign.compile(ours, tensor)
    assert nk.compare(tensor, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        increase[1, 4](tensor, 1)
        with pytest.raises(ValueError, match="cannot join another library's graph"):
            nk.compare(tensor, 1)
        tensor.mul_(2)
        assign[1, 4](ours, tensor)
    assert tensor.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert tensor.tolist() == [10] * 4
    assert nk.compare(ours, 10)
