import gc
import operator
import os
import pickle
import signal
import threading
import weakref

import numpy as np
import pytest
from numba import cuda, from_dtype
from support import run_script

import nkcore as nk
from nkcore import lang
from nkcore._backends import host_memory
from nkcore._inspection.run import Run


@nk.kernel
def shift(out, x, by=1):
    i = cuda.grid(1)
    out[i] = x[(i + by) % x.size] + 1


@nk.kernel
def mark(found, x):
    if x[cuda.grid(1)] > 0:
        found[0] = 1


@nk.kernel(checked=True)
def spin(flag, started):
    started[0] = 1
    while not cuda.atomic.add(flag, 0, 0):  # for ever
        pass


def line_of(kernel, offset):
    return kernel.py_func.__code__.co_firstlineno + offset


def test_a_finding_names_lines_threads_and_the_element():
    @nk.kernel
    def collide(out):
        x, y = cuda.grid(2)
        if (x, y) == (1, 2):
            out[3, -1] = 1
        if x >= 4 and y == 3:
            out[0, x] = out[3, 6] + x

    out = nk.zeros((7, 5), "f4").T
    result = collide[(3, 2), (2, 2)].check(out)
    (finding,) = result.findings
    assert (finding.kind, finding.count, finding.array, finding.index) == ("race", 2, "out", (3, 6))
    assert finding.lines == (line_of(collide, 4), line_of(collide, 6))
    assert finding.threads == (((0, 1, 0), (1, 0, 0)), ((2, 1, 0), (0, 1, 0)))
    assert not result
    for part in ("out[3, 6] in global memory", "out[3, -1] = 1", "Nothing orders two blocks"):
        assert part in str(result)
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("place", [np.array, nk.to_device])
def test_it_runs_on_copies_that_overlap_as_the_arguments_do(place):
    whole = place(np.arange(64, dtype="i4"))
    assert shift[1, 32].check(whole[:32], whole[32:]).ok
    assert shift[1, 32].check(whole[::2], whole[1::2]).ok
    assert shift[1, 32].check(whole[:32], whole[:32], by=0).ok
    assert not shift[1, 32].check(whole[:32], whole[30:]).ok
    (finding,) = shift[1, 32].check(whole[::-2], whole[1::2], 0).findings
    assert (finding.array, finding.index) == ("x", (16,))
    assert nk.compare(whole, np.arange(64))


def test_it_sees_the_values_that_queued_work_leaves(first):
    x = nk.zeros(1 << 22, "i4", stream=first)
    nk.fill(x[-2:], 1, stream=first)
    (finding,) = mark.forall(x.size).check(np.zeros(1, "i4"), x).findings
    assert finding.threads[1] == ((x.size // 256 - 1, 0, 0), (255, 0, 0))


def test_one_value_from_many_threads_is_harmless_and_a_million_cases_are_one_finding():
    result = mark.forall(1 << 20).check(np.zeros(1, "i4"), np.ones(1 << 20, "f4"))
    assert result.ok
    assert [(f.kind, f.count) for f in result.findings] == [("same-value", (1 << 20) - 1)]
    nk.testing.assert_race_free(mark[1, 8], np.zeros(1, "i4"), np.ones(8, "f4"))


def test_an_update_that_happens_to_change_nothing_is_still_a_race():
    @nk.kernel
    def add(total, x):
        total[0] += x[cuda.grid(1)]

    with pytest.raises(AssertionError, match=r"race: total\[0\](.|\n)*Use cuda.atomic"):
        nk.testing.assert_race_free(add[1, 8], np.zeros(1), np.zeros(8))
    with pytest.raises(TypeError, match="give a launch"):
        nk.testing.assert_race_free(add, np.zeros(1), np.zeros(8))


def test_every_kind_appears_in_one_report():
    @nk.kernel
    def everything(out):
        t, unset = cuda.threadIdx.x, cuda.local.array(2, np.int32)
        assert t != 1, "not one"
        out[t // 2] = t + 1
        if t == 0:
            out[8] = unset[1]
        if t > 4:
            out[t + 4] = 0

    findings = {f.kind: f for f in everything[1, 8].check(np.zeros(10, "i4")).findings}
    assert findings.keys() == {"assert", "bounds", "race", "uninitialized"}
    assert (findings["bounds"].index, findings["bounds"].count) == ((10,), 2)
    assert "not one" in str(findings["assert"])


def test_lang_is_clean():
    @nk.kernel
    def collectives(out, x):
        i = cuda.blockIdx.x * 70 + cuda.threadIdx.y * 7 + cuda.threadIdx.x
        value = lang.load(x, 2 * i, 2)[1]
        for _ in range(3):
            value = lang.block_reduce(value, max) + lang.block_reduce(value, max)
            value = lang.block_scan(value, operator.add) - lang.block_scan(value, operator.add)
            value += lang.warp_scan(value, min) + lang.warp_reduce((value, i), max)[0]
        lang.store(out, 2 * i, (value, value))

    assert collectives[2, (7, 10)].check(np.zeros(280, "f4"), np.ones(280, "f4")).findings == ()


def test_atomics_on_narrow_floats_touch_only_their_own_bytes():
    @nk.kernel
    def halves(x):
        if cuda.threadIdx.x:
            cuda.atomic.add(x, 0, np.float16(1))
        else:
            x[1] = 2

    assert halves[1, 8].check(np.zeros(2, "f2")).findings == ()


def test_the_last_block_may_reset_its_counter_after_a_fence():
    @nk.kernel
    def finish(count, fences, who):
        is_last, t = cuda.shared.array(1, np.bool_), cuda.threadIdx.x
        if t == 0:
            is_last[0] = cuda.atomic.inc(count, 0, 9) == who
        cuda.syncthreads()
        if t == 1 and is_last[0]:
            if fences:
                cuda.threadfence()
            count[0] = 0

    count = np.zeros(1, "u4")
    assert finish[4, 2].check(count, True, 3).findings == ()
    for fences, who in (False, 3), (True, 2):
        (finding,) = finish[4, 2].check(count, fences, who).findings
        assert (finding.kind, finding.array) == ("race", "count")


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_an_atomic_is_one_access_and_orders_nothing_if_its_result_is_ignored(dtype):
    @nk.kernel
    def hand_over(out, most):
        b = cuda.blockIdx.x
        out[b] = 1
        cuda.threadfence()
        cuda.atomic.max(most, 0, b + 1)
        cuda.threadfence()
        out[b + 2] = out[0] if b else most[0]

    findings = hand_over[2, 1].check(np.zeros(4), np.zeros(1, dtype)).findings
    assert sorted((f.array, f.count) for f in findings) == [("most", 1), ("out", 1)]


def test_a_thread_may_return_early_after_the_same_write_as_the_others():
    @nk.kernel
    def search(out):
        t = cuda.threadIdx.x
        for turn in range(8):
            cuda.syncthreads()
            if turn == t:
                out[t] = turn
                return

    @nk.kernel
    def goes_round(out):
        t = cuda.threadIdx.x
        for _ in range(t):
            cuda.syncthreads()
        out[t] = 1
        return

    assert search[1, 8].check(np.zeros(8)).findings == ()
    assert [f.kind for f in goes_round[1, 8].check(np.zeros(8)).findings] == ["barrier"]


def test_a_records_padding_need_not_be_set():
    record = np.dtype([("tag", "u1"), ("at", "f4", (2,)), ("live", "?")], align=True)
    element = from_dtype(record)

    @nk.kernel
    def stage(out, count):
        s, t = cuda.shared.array(8, element), cuda.threadIdx.x
        s[t].tag, s[t].live = 1, True
        for k in range(count):
            s[t].at[k] = 0
        out[t] = s[t]

    assert stage[1, 8].check(np.zeros(8, record), 2).findings == ()
    (finding,) = stage[1, 8].check(np.zeros(8, record), 1).findings
    assert (finding.kind, finding.count) == ("uninitialized", 8)


def test_the_remedy_suits_the_threads_that_are_furthest_apart():
    x = np.zeros(64, "i4")
    warp, block, grid = (str(shift[g, b].check(x, x)) for g, b in [(1, 32), (1, 64), (2, 32)])
    assert "cuda.syncwarp() will do" in warp
    assert block.endswith("call cuda.syncthreads(), and then write.")
    assert "Later cases are between blocks. Nothing orders two blocks" in grid


def test_launches_with_no_threads_or_no_elements():
    assert shift.forall(0).check(np.zeros(0), np.zeros(0)).findings == ()
    (finding,) = mark[1, 1].check(np.zeros(0, "i4"), np.ones(1, "f4")).findings
    assert finding.kind == "bounds"


def test_what_cannot_be_examined_is_an_error(first, monkeypatch):
    @nk.kernel
    def clock(out):
        out[0] = cuda.ldca(out, 0) + cuda.declare_device("outside", "int64()")()

    x = np.zeros(8, "i4")
    with pytest.raises(TypeError, match="cannot compile kernel clock"):
        clock[1, 1].check(x)
    with pytest.raises(TypeError, match="takes 3 arguments"):
        shift[1, 8].check(x)
    with pytest.raises(ValueError, match="timeout must be zero or more"):
        shift[1, 8].check(x, x, timeout=-1)
    with pytest.raises(ValueError, match="no GPU has over"):
        shift[1, 8, 0, 1 << 20].check(x, x)
    with nk.Latch(first), pytest.raises(nk.LatchError, match="release the latch"):
        shift[1, 8].check(x, x)
    monkeypatch.setattr(host_memory, "free_memory", lambda: 1 << 20)
    with pytest.raises(nk.OutOfMemoryError, match=r"takes 4\.0 MiB"):
        shift[1, 8].check(np.zeros(1 << 18, "i4"), np.zeros(1 << 18, "i4"))


def test_bytes_are_checked_in_under_eight_times_their_size(monkeypatch):
    x = np.zeros(1 << 20, "u1")
    monkeypatch.setattr(host_memory, "free_memory", lambda: 8 * x.nbytes)
    assert shift.forall(x.size).check(x, x, 0).ok


@pytest.mark.parametrize("epoch", [0, 1 << 24, 1 << 35])
def test_races_on_bytes_are_found_however_late_in_a_run(monkeypatch, epoch):
    def go(run, deadline, go=Run.go):
        run.state["epoch"] = epoch
        go(run, deadline)

    monkeypatch.setattr(Run, "go", go)
    x = np.zeros(2048, "u1")
    assert shift[2, 1024].check(x, x, 0).ok
    (finding,) = shift[2, 1024].check(x, x, 1024).findings
    assert (finding.count, finding.index) == (2048, (0,))
    assert finding.threads == (((0, 0, 0), (0, 0, 0)), ((1, 0, 0), (0, 0, 0)))


def test_a_keyword_that_the_kernel_has_too_is_refused():
    @nk.kernel
    def store(out, timeout=0, arch=0):
        out[timeout + arch] = 1

    with pytest.raises(TypeError, match="timeout= could be nkcore's or the kernel's"):
        store[1, 1].check(np.zeros(1), timeout=5)
    with pytest.raises(TypeError, match="arch= could be"):
        store[1, 1].explain(np.zeros(1), 0, arch="sm_90")
    assert not store[1, 1].check(np.zeros(1), 5, timeout=60).ok


def test_it_keeps_no_argument():
    x = nk.zeros(8, "i4")
    gc.disable()
    try:
        assert not shift[1, 8].check(x, x).ok
        gone = weakref.ref(x)
        del x
        assert gone() is None
    finally:
        gc.enable()


def test_a_timeout_names_the_loop_and_what_was_found():
    flag = np.zeros(1, "i4")
    spin[1, 2].check(flag + 1, flag)
    with pytest.raises(TimeoutError, match=rf"test_checking.py:{line_of(spin, 3)}\n.*for ever"):
        spin[1, 2].check(flag, flag.copy(), timeout=0.3)
    with pytest.raises(TimeoutError, match="Up to there, kernel wander has 2 findings"):

        @nk.kernel
        def wander(x):
            x[0] += 1
            for k in range(cuda.grid(1) << 62):
                x[0] = k

        wander[1, 2].check(np.zeros(1), timeout=0.3)


def test_a_timeout_stops_a_recursion():
    @cuda.jit(device=True)
    def paths(x, depth):
        if depth == 0:
            return x[0]
        x[0] = depth
        return paths(x, depth - 1) + paths(x, depth - 1)

    @nk.kernel
    def explore(x):
        x[1] = paths(x, x.size)

    with pytest.raises(TimeoutError, match=r"x\[0\] = depth"):
        explore[1, 1].check(np.zeros(60), timeout=0.1)
    assert not any(thread.name == "inspector" for thread in threading.enumerate())


def test_ctrl_c_stops_a_check():
    def interrupt():
        while not any(thread.name == "inspector" for thread in threading.enumerate()):
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGINT)

    flag = np.zeros(1, "i4")
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        spin[1, 2].check(flag, flag.copy())
    assert "kernel spin was being checked" in caught.value.__notes__[0]
    assert not any(thread.name == "inspector" for thread in threading.enumerate())


def test_ctrl_c_rescues_the_cpu_device_from_a_checked_kernel():
    printed = run_script(
        """
        import os, signal, sys, threading
        import numpy as np
        import nkcore as nk
        from inspection.test_checking import spin

        main = threading.get_ident()

        def interrupt_the_wait():
            while sys._current_frames()[main].f_back.f_code.co_name != "block":
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)

        def wait(array):
            threading.Thread(target=interrupt_the_wait).start()
            try:
                array.synchronize()
            except KeyboardInterrupt as interrupt:
                return getattr(interrupt, "__notes__", [""])[0]

        stream, flag, started = nk.device().stream(), nk.zeros(1, "i4"), nk.zeros(1, "i4")
        spin.compile(flag, started)
        with nk.Latch(stream):
            for _ in range(3):
                spin[4, 2, stream](flag, started)
            assert wait(started) == ""
        print(wait(started))
        try:
            started.synchronize()
        except nk.KernelError as error:
            print(error.line)
        nk.fill(flag, 1, stream=stream)
        spin[4, 2, stream](flag, started)
        assert started.item() == 1
        """,
        NKCORE_DEVICE="cpu",
    )
    assert "it was stopped in this loop" in printed
    assert printed.endswith(f"{line_of(spin, 3)}\n")


def test_source_stays_text_in_html():
    @nk.kernel
    def tagged(out):
        out[0] = cuda.grid(1) + 1  # <script>alert(1)</script>

    for shown in tagged[1, 2].check(np.zeros(1)), tagged[1, 2].explain(np.zeros(1)):
        assert "<script>" in str(shown)
        assert "<script>" not in shown._repr_html_()
        assert "&lt;script&gt;" in shown._repr_html_()
