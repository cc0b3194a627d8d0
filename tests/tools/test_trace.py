import json
import threading

import pytest
from internals import is_any_observer_on
from support import in_use, increase, run_script

import nkcore as nk
from nkcore._tools import recorder


@pytest.fixture
def events(tmp_path):
    """A trace's events of one phase, from its file, each with its stream's name."""

    def read(trace, phase):
        trace.save(tmp_path / "trace.json")
        found = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        names = {e["tid"]: e["args"]["name"] for e in found if e["name"] == "thread_name"}
        return [e | {"stream": names.get(e.get("tid"))} for e in found if e["ph"] == phase]

    return read


def test_a_trace_has_the_latch_the_work_and_the_wait_in_order(first, second, events):
    x = nk.zeros(100, "f4")
    increase.compile(x, 1.0)
    x.synchronize()
    with nk.trace() as trace, nk.Latch(first):
        nk.fill(x, 1, stream=first)
        increase.forall(100, stream=second)(x, 1.0)
    latch, fill, kernel = spans = events(trace, "X")
    assert [(span["name"], span["stream"]) for span in spans] == [
        ("latch", "stream 'first'"),
        ("fill", "stream 'first'"),
        ("increase", "stream 'second'"),
    ]
    rounding = 2  # microseconds
    assert latch["ts"] + latch["dur"] <= fill["ts"] + rounding
    assert fill["ts"] + fill["dur"] <= kernel["ts"] + rounding
    assert all(span["ts"] + rounding >= span["args"]["queued_us"] for span in spans)
    assert latch["ts"] + latch["dur"] + rounding >= kernel["args"]["queued_us"]
    assert all(span["args"]["called_at"].startswith(__file__) for span in spans)
    (tail,), (head,) = events(trace, "s"), events(trace, "f")
    for end, span in ((tail, fill), (head, kernel)):
        assert end["stream"] == span["stream"]
        assert span["ts"] <= end["ts"] <= span["ts"] + span["dur"]
    assert "&#x27;second&#x27; waits for stream &#x27;first&#x27;" in trace._repr_html_()
    assert nk.compare(x, 2)


def test_a_span_lasts_as_long_as_its_work(first, events):
    with nk.trace() as trace:
        nk.Latch(first, timeout=0.02)
        first.synchronize()
    assert events(trace, "X")[0]["dur"] >= 19_000


def test_every_kind_of_launch_is_seen_from_any_thread_and_only_inside_the_block(first, events):
    x = nk.zeros(100, "f4")
    launch = increase.forall(100, stream=first)
    bound = launch.bind(x, 1.0)
    with nk.capture(first) as graph:
        bound()
    for _ in range(3):  # From here on, both take their fast paths.
        launch(x, 1.0), bound()
    with nk.trace() as trace:
        for _ in range(50):
            launch(x, 1.0), bound()
        thread = threading.Thread(target=graph.launch)
        thread.start()
        thread.join()
    bound()
    assert [span["name"] for span in events(trace, "X")] == ["increase"] * 100 + ["Graph.launch"]
    assert not is_any_observer_on()
    assert nk.compare(x, 108)


def test_the_memory_curve_follows_allocations_and_frees(pool, events):
    nk.reclaim()
    with nk.trace() as trace:
        a, b = (nk.zeros(size, "u1", memory=pool) for size in (4096, 8192))
        a.synchronize(), b.synchronize()
        del a, b
    sizes = [event["args"]["bytes"] for event in events(trace, "C") if event["pid"] == 1]
    assert (max(sizes) - sizes[0], sizes[-1] - sizes[0]) == (12288, 0)
    assert [e["args"]["nbytes"] for e in events(trace, "i") if e["cat"] == "memory"] == [4096, 8192]
    assert in_use(pool) == 0


def test_the_memory_curve_starts_at_zero_if_the_service_thread_sees_an_allocation_first(tmp_path):
    script = f"""
        import nkcore as nk
        from nkcore._memory import journal
        from nkcore._runtime import process

        journal.listeners.append(lambda allocation: process.collect())
        with nk.trace() as trace:
            a = nk.empty(4096, "u1")
        trace.save({str(tmp_path / "trace.json")!r})
    """
    run_script(script)
    saved = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["bytes"] for event in saved if event["ph"] == "C"] == [0, 4096]


def test_work_behind_a_latch_is_not_waited_for_and_appears_once_it_is_done(first, events):
    x = nk.empty(4, "i4")
    with nk.Latch(first):
        with nk.trace() as trace:
            nk.fill(x, 1, stream=first)
        assert "1 unfinished" in trace._repr_html_()
        assert [event["cat"] for event in events(trace, "i")] == ["unfinished"]
    assert [span["name"] for span in events(trace, "X")] == ["fill"]
    assert "unfinished" not in trace._repr_html_()


def test_a_traces_events_count_towards_the_queue_behind_a_latch(first):
    x, queued = nk.empty(4, "i4"), 0
    with nk.trace(), nk.Latch(first, timeout=30), pytest.raises(nk.LatchError, match="1,000"):
        while True:
            nk.fill(x, 1, stream=first)
            queued += 1
    assert queued == 333


def test_tracing_does_not_hide_a_race_from_strict_ordering(first, second):
    with nk.ordering("strict"):
        with nk.trace():
            x = nk.full(4, 1, stream=first)
        x._repr_html_(), first._repr_html_()
        with pytest.raises(nk.OrderingError):
            x.copy(stream=second)


def test_a_long_trace_is_bounded_and_says_what_it_left_out(first, monkeypatch, events):
    monkeypatch.setattr(recorder, "MOST_RECORDS", 5000)
    x = nk.zeros(4, "i4", stream=first)
    with nk.trace() as trace:
        for _ in range(5100):
            nk.fill(x, 1, stream=first)
    page = trace._repr_html_()
    assert "100 later records were left out" in page
    assert 0 < page.count("<rect") < 1500
    assert len(events(trace, "X")) == 5000


def test_misuse_is_refused(tmp_path):
    trace = nk.trace()
    with pytest.raises(ValueError, match="recorded nothing"):
        trace.save(tmp_path / "trace.json")
    with pytest.raises(ZeroDivisionError), trace:
        _ = 1 / 0
    assert "nothing was queued" in trace._repr_html_()
    with pytest.raises(ValueError, match="one block"), trace:
        pass


@pytest.mark.gpu
def test_a_trace_stays_out_of_pytorchs_graph(events):
    import torch

    x = torch.zeros(100, device="cuda")
    increase.forall(100)(x, 1.0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with nk.trace() as trace, torch.cuda.graph(graph):
        increase.forall(100)(x, 1.0)
    graph.replay()
    assert x.tolist() == [2.0] * 100
    assert events(trace, "X") == []
