"""`nk.autotune`. Most choices here are plain arguments, so that one compilation serves them all."""

import contextlib
import copy
import gc
import io
import os
import signal
import textwrap
import weakref

import numpy as np
import pytest
import torch
from numba import cuda
from support import PATIENCE, assert_waiting, increase, python
from targets import define

import nkcore as nk
from nkcore._compiler import forked
from nkcore._tools import stopwatch
from nkcore._tuning import candidates, outputs, trials

N = 1024
THREADS = {"threads": [64, 128, 256]}
TOTALS = [("sum", "f4"), ("name", "S3")]


@nk.kernel
def double(out, x, shift=0, extra=0, spins=0):
    """Right if `shift` and `extra` are 0. `spins` only takes time."""
    i = cuda.grid(1)
    if i < out.size:
        idle = 1.0
        for _ in range(spins):
            idle = (idle + i) % 7
        out[i] = 2 * x[i + shift] + extra + (idle == 0.5)


@nk.kernel
def append(items, count):
    """A second run on its own results would write far past the end."""
    items[cuda.atomic.add(count, 0, 1)] = 7


@nk.kernel
def by_parts(out, x, V: nk.Const):
    kept = cuda.local.array(V, np.float32)
    first = cuda.grid(1) * V
    if first < x.size:
        for k in range(V):
            kept[k] = x[first + k]
            out[first + k] = 2 * kept[k]


def cover(x, threads=128):
    return -(-x.shape[0] // threads), threads


def twice(x):
    return 2 * x.to_numpy()


@pytest.fixture(autouse=True)
def own_records(monkeypatch):
    """Compiled kernels stay shared, and no test finds another's trials."""
    salt, real = os.urandom(8).hex(), candidates.digest_of
    monkeypatch.setattr(candidates, "digest_of", lambda value: salt + real(value))


@pytest.fixture
def tried(monkeypatch):
    """The choices that are run."""
    found, real = [], trials._Pass._try
    monkeypatch.setattr(
        trials._Pass, "_try", lambda self, one: found.append(one.choice) or real(self, one)
    )
    return found


@pytest.fixture
def x(device):
    return nk.to_device(np.arange(1, N + 1, dtype=np.float32))


@pytest.fixture
def out(x):
    return nk.zeros_like(x)


def reasons(result, name):
    return {one.choice[name]: one.rejected for one in result.trials if one.rejected}


def test_the_fastest_wins_and_a_clear_loser_gets_few_samples(out, x, monkeypatch):
    runners, real = [], stopwatch.race
    monkeypatch.setattr(stopwatch, "race", lambda w, given: real(w, given) or runners.extend(given))
    monkeypatch.setattr(stopwatch, "_ROUND_SECONDS", 1e6)
    # The clock is scripted: a choice takes as many microseconds as it has threads.
    queued, queue = [], trials.Workspace.queue
    threads = lambda work: int.from_bytes(work.geometry[12:16], "little")  # noqa: E731
    monkeypatch.setattr(trials.Workspace, "queue", lambda s, w: queued.append(w) or queue(s, w))
    record = nk.Stream.record

    def stamped(stream, timing=False):
        event = record(stream, timing)
        event.elapsed_since = lambda start, work=queued[-1]: threads(work) * 1e-6
        return event

    monkeypatch.setattr(nk.Stream, "record", stamped)
    result = nk.autotune(double, {"threads": [512, 101, 100, 120]}, launch=cover).tune(out, x)
    assert result.best == {"threads": 100}
    assert [round(one.seconds * 1e6) for one in result.trials] == [100, 101, 120, 512]
    counts = {threads(runner.work): len(runner.samples) for runner in runners}
    assert counts[512] < counts[120] < counts[101] == counts[100]


def test_an_in_place_kernel_is_launched_once_on_the_callers_array(x):
    tuned = nk.autotune(increase, THREADS, launch=cover)
    before = x.to_numpy()
    tuned.tune(x, 1.0)
    assert nk.compare(x, before)
    for _ in range(3):
        tuned(x, amount=1.0)
    assert nk.compare(x, before + 3)


@pytest.mark.parametrize("make", [np.zeros, nk.zeros])
def test_an_atomic_kernel_starts_each_run_from_the_callers_values(device, make):
    items, count = make(N, "i4"), make(1, "i4")
    tuned = nk.autotune(append, THREADS, launch=lambda threads: (N // threads, threads))
    tuned(items, count)
    assert nk.compare(count, N)
    assert nk.compare(items, 7)


def test_copies_overlap_as_the_arguments_do(x):
    def chain(out, x):
        for i in range(out.size):
            out[i] = x[i] + 1

    expected = np.arange(2, N // 2 + 1, dtype="f4")
    tuned = nk.autotune(
        nk.kernel(chain), {"n": [1]}, launch=lambda n: (n, 1), reference=lambda: expected
    )
    x[1:] = 0
    tuned(x[2::2], x[:-2:2])
    assert nk.compare(x[2::2], expected)


@pytest.mark.parametrize("reference", [None, twice])
def test_a_wrong_choice_that_is_the_fastest_is_rejected(out, x, reference):
    def launch(threads, spins):
        return N // threads // (1 if spins else 4), threads

    space = {"spins": [0, 200], "threads": [64, 128, 256]}
    where = lambda spins, threads: spins or threads == 64  # noqa: E731
    tuned = nk.autotune(double, space, launch=launch, where=where, reference=reference)
    tuned(out, x)
    assert nk.compare(out, twice(x))
    result = tuned.tune(out, x)
    assert len(result.trials) == 4
    assert "out differs in 768 of 1,024 elements, first at (256,)" in reasons(result, "spins")[0]
    assert result.trials[-1].seconds is None


def test_a_choice_that_skips_work_is_found_though_the_output_was_right_already(out, x):
    double.forall(N)(out, x)
    # The verdict outlives the run of the choice that it was compared with.
    for counts, into in ([1, 4], out), ([1, 4, 8], nk.zeros_like(x)):
        tuned = nk.autotune(double, {"blocks": counts}, launch=lambda blocks: (blocks, 256))
        assert reasons(tuned.tune(into, x), "blocks") == {
            1: "it leaves out 768 elements that other choices write"
        }


@pytest.mark.parametrize("reference", [None, lambda: {"pair[0]": np.arange(8)}])
def test_skipped_work_is_found_in_one_output_of_several(device, reference):
    pair, totals = (np.arange(8.0), nk.to_device(-np.arange(8.0))), np.zeros(1, TOTALS)
    tuned = nk.autotune(split, {"n": [4, 8]}, launch=lambda n: (1, n), reference=reference)
    assert "it leaves out 4 elements" in reasons(tuned.tune(pair, totals[0]), "n")[4]


@pytest.mark.parametrize("mark", [12, 3])
def test_a_result_that_equals_a_mark_is_not_taken_for_skipped_work(out, x, mark):
    assert mark in outputs._MARKS
    nk.fill(x, mark / 2)
    nk.fill(out, mark)
    tuned = nk.autotune(double, {"extra": [0, 1]}, launch=cover, atol=1)
    assert not reasons(tuned.tune(out, x), "extra")


@pytest.mark.parametrize("value", [True, False, 12.0, 3.0])
def test_skipped_work_is_found_though_the_result_equals_a_mark(device, value):
    @nk.kernel
    def store(out, value):
        out[cuda.grid(1)] = value

    tuned = nk.autotune(store, {"blocks": [1, 4]}, launch=lambda blocks: (blocks, 256))
    assert reasons(tuned.tune(nk.full(N, value), value), "blocks") == {
        1: "it leaves out 768 elements that other choices write"
    }


@nk.kernel
def count_digits(out, x):
    i, digits = cuda.grid(1), 1
    while 10**digits <= x[i]:
        digits += 1
    out[i] = digits


@nk.kernel
def keep_largest(out, x):
    i = cuda.grid(1)
    cuda.atomic.max(out, i, np.int32(x[i]))


@pytest.mark.parametrize("kernel", [count_digits, keep_largest])
def test_trials_that_could_not_show_skipped_work_warn_and_are_not_remembered(x, kernel):
    done = nk.zeros(N, "int32")
    kernel[4, 256](done, x)
    space, launch = {"threads": [64, 128, 256]}, lambda threads: (min(N // threads, 8), threads)
    tuned = nk.autotune(kernel, space, launch=launch)
    with pytest.warns(RuntimeWarning, match="changed none of its outputs") as caught:
        tuned.tune(done, x)
    assert caught[0].filename == __file__
    assert reasons(tuned.tune(nk.zeros_like(done), x), "threads").keys() == {64}
    # Trials that did show something count, whatever the outputs hold by now.
    assert reasons(tuned.tune(done, x), "threads").keys() == {64}


def test_a_new_choice_is_not_trusted_for_the_trials_of_the_old_ones(x):
    def tune(into, *threads):
        space, launch = {"threads": threads}, lambda threads: (min(N // threads, 8), threads)
        return nk.autotune(count_digits, space, launch=launch).tune(into, x)

    tune(done := nk.zeros(N, "int32"), 128, 256)
    count_digits[4, 256](done, x)
    with pytest.warns(RuntimeWarning, match="changed none of its outputs"):
        tune(done, 64, 128, 256)
    assert not reasons(tune(done, 128, 256), "threads")
    assert reasons(tune(nk.zeros_like(done), 64, 128, 256), "threads").keys() == {64}


def test_a_kernel_that_loops_on_its_own_integers_never_sees_the_marks(device):
    @cuda.jit(device=True)
    def root_of(parents, i):
        steps = 0
        while parents[i] >= 0:
            i, steps = parents[i], steps + 1
            if steps == 1000:  # In place of running for ever.
                print("lost")
                break
        return i

    @nk.kernel
    def flatten(parents):
        i = cuda.grid(1)
        if parents[i] >= 0:
            parents[i] = root_of(parents, i)

    parents = nk.to_device([-1] + [0] * 127)
    with contextlib.redirect_stdout(screen := io.StringIO()):
        nk.autotune(flatten, {}, launch=lambda: (1, 128)).tune(parents)
    assert not screen.getvalue()


def test_a_choice_that_has_become_wrong_does_not_pass_for_its_old_group(out, x):
    blocks = {64: 16, 128: 8, 256: 4}
    tuned = nk.autotune(double, THREADS, launch=lambda threads: (blocks[threads], threads))
    tuned.tune(out, x)
    blocks[64] = 1
    assert reasons(tuned.tune(out, x), "threads").keys() == {64}


def test_choices_that_failed_on_bad_data_still_vote_on_a_new_one(out, x):
    with pytest.raises(ValueError, match="every choice was rejected"):
        nk.autotune(double, {"threads": [128, 256]}, launch=cover)(out, x[:1000])
    tuned = nk.autotune(double, {"threads": [128, 256, 100]}, launch=cover)
    assert not reasons(tuned.tune(out, x), "threads")


def test_an_out_of_bounds_choice_is_rejected_and_the_device_lives(out, x):
    tuned = nk.autotune(double, {"shift": [1 << 40, 0]}, launch=cover)
    assert "is out of range for x of shape (1024,)" in reasons(tuned.tune(out, x), "shift")[1 << 40]
    tuned(out, x)
    assert nk.compare(out, twice(x))


def test_choices_that_do_not_compile_or_fit_are_rejected_with_their_reasons(out, x):
    space = {"V": [2, "two"], "threads": [64, 2048], "shared": [0, 1 << 30]}
    tuned = nk.autotune(by_parts, space, launch=lambda threads, shared: (16, threads, shared))
    found = {tuple(one.choice.values()): one.rejected for one in tuned.tune(out, x).trials}
    assert found[2, 64, 0] is None
    assert "cannot compile kernel by_parts" in found["two", 64, 0]
    assert "the block size 2048" in found[2, 2048, 0]
    assert "sharedmem is 1073741824 bytes" in found[2, 64, 1 << 30]


def test_children_compile_what_the_cache_cannot_pass_on(out, x, monkeypatch):
    nk.Latch(x.device.default_stream).release()  # It loads the built-in kernels.
    parent, real = os.getpid(), nk._compiler._build
    monkeypatch.setattr(candidates, "core_count", lambda: 2)
    monkeypatch.setattr(
        nk._compiler, "_build", lambda *given: os.getpid() != parent and real(*given)
    )
    kernel = nk.kernel(double, cache=False)
    tuned = nk.autotune(kernel, {"fastmath": [False, True]}, launch=cover)
    tuned(out, x)
    assert nk.compare(out, twice(x))


def test_a_child_that_dies_loses_only_its_own_job():
    jobs = [lambda: os._exit(1), *(lambda n=n: n for n in range(1, 6))]
    assert dict(forked.as_finished(jobs, 2)) == {n: n for n in range(1, 6)}


def test_the_error_lists_the_reasons_and_nothing_is_launched(out, x):
    with pytest.raises(ValueError, match=r"(?s)every choice was rejected.*shift=1:.*shift=2:"):
        nk.autotune(double, {"shift": [1, 2]}, launch=cover)(out, x)
    with pytest.raises(ValueError, match=r"(?s)no outputs have a majority.*out differs in 1,024"):
        nk.autotune(double, {"extra": [0, 1, 1]}, launch=cover)(out, x)
    with pytest.raises(ValueError, match="where allows no choice"):
        nk.autotune(double, THREADS, launch=cover, where=lambda: False)(out, x)
    assert nk.compare(out, 0)
    assert not reasons(nk.autotune(double, {"extra": [0, 1]}, launch=cover, atol=1).tune(out, x), 0)


def test_a_right_choice_is_not_lost_among_many_different_outputs(out, x, monkeypatch):
    monkeypatch.setattr(trials, "_GROUPS_KEPT", 1)
    space = {"threads": [32, 64, 128, 256], "extra": [0, 1, 2]}
    where = lambda threads, extra: not extra or threads == 32  # noqa: E731
    result = nk.autotune(double, space, launch=cover, where=where).tune(out, x)
    assert reasons(result, "extra").keys() == {1, 2}


def test_an_earlier_failure_is_raised_and_blamed_on_no_choice(out, x, first):
    nk.kernel(double, checked=True)[8, 128, first](out, x, 1)
    tuned = nk.autotune(double, THREADS, launch=cover)
    with pytest.raises(nk.KernelError):
        tuned(out, x)
    assert not reasons(tuned.tune(out, x), "threads")


@nk.kernel
def split(pair, totals):
    i = cuda.grid(1)
    pair[0][i], pair[1][i] = i, -i
    if i == 0:
        totals["sum"] += 1


def in_place(pair):
    pair[0][:], pair[1][:] = np.arange(8), -np.arange(8)


@pytest.mark.parametrize(
    "reference",
    [None, in_place, lambda totals: {"pair[1]": -np.arange(8)}],
    ids=["vote", "written", "dict"],
)
def test_tuples_and_records_are_copied_and_compared(device, reference):
    pair, totals = (np.zeros(8), nk.zeros(8)), np.zeros(1, TOTALS)
    tuned = nk.autotune(
        split, {"sizes": [(1, 8), (2, 4), (1, 4)]}, launch=lambda sizes: sizes, reference=reference
    )
    assert reasons(tuned.tune(pair, totals[0]), "sizes").keys() == {(1, 4)}
    assert not pair[0].any()
    tuned(pair, totals[0])
    assert totals["sum"] == 1


@pytest.mark.parametrize(
    ("reference", "error", "text"),
    [
        (lambda x: None, TypeError, "must return the outputs or write them"),
        (lambda x: x[:5], ValueError, r"gives shape \(5,\) for out"),
        (lambda x: (x, x), ValueError, "must return 1 outputs"),
        (lambda x: {"x": x}, ValueError, r"the kernel writes \['out'\]"),
        (lambda x: {"out": None}, TypeError, "reference gives None for out"),
        (lambda x: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_bad_reference_is_an_error(out, x, reference, error, text):
    with pytest.raises(error, match=text):
        nk.autotune(double, THREADS, launch=cover, reference=reference)(out, x)


@pytest.mark.parametrize(
    ("space", "options", "error", "text"),
    [
        ({"threads": range(101), "spins": range(100)}, {}, ValueError, "10,100 choices"),
        ({"threads": range(1 << 40)}, {}, ValueError, "at most 10,000"),
        ({"thread": [1]}, {}, ValueError, "thread in the space would change nothing"),
        ({"threads": 64}, {}, TypeError, "a list of values for threads"),
        ({"threads": []}, {}, ValueError, "no values for threads"),
        ({"x": [np.zeros(3)]}, {}, TypeError, "include an array"),
        (THREADS, {"launch": (1, 1)}, TypeError, "launch must be a function"),
        (THREADS, {"launch": lambda threads: 5}, TypeError, r"must return \(grid, block\)"),
        (
            THREADS,
            {"where": lambda n: n},
            TypeError,
            "where takes n, which is not one of out, x, .*threads",
        ),
        (THREADS, {"reference": lambda threads: 0}, TypeError, "reference takes threads"),
        (THREADS, {"rtol": -1}, ValueError, "rtol must be zero or more"),
    ],
)
def test_bad_input_is_refused(out, x, space, options, error, text):
    with pytest.raises(error, match=text):
        nk.autotune(double, space, **{"launch": cover} | options)(out, x)


def test_like_sizes_share_a_tuning_and_other_sizes_dtypes_and_layouts_do_not(device, tried):
    tuned = nk.autotune(increase, {"threads": [64]}, launch=cover)
    arrays = [nk.zeros(n, "f4") for n in (1024, 800, 1400, 1500)]
    arrays += nk.zeros(1024, "f8"), nk.zeros(2048, "f4")[::2]
    for array, tunings in zip(arrays * 2, [1, 1, 1, 2, 3, 4] + [4] * 6, strict=True):
        tuned(array, 1.0)
        assert len(tried) == tunings
    assert all(nk.compare(array, 2) for array in arrays)


def test_integers_in_a_tuple_that_launch_names_are_sizes_too(device, tried):
    def store(out, sizes):
        out[0] = sizes[0]

    tuned, out = nk.autotune(nk.kernel(store), {}, launch=lambda sizes: (1, 1)), nk.zeros(1)
    for n, tunings in (100, 1), (101, 1), (1000, 2), (np.inf, 3):
        tuned(out, (n,))
        assert (out.item(), len(tried)) == (n, tunings)


def test_a_new_size_takes_the_shortcut_and_so_does_one_with_a_runner_up(out, x, monkeypatch):
    denied = {}
    where = lambda x, threads: denied.get(x.size) != threads  # noqa: E731
    tuned = nk.autotune(double, THREADS, launch=cover, where=where)
    denied[999] = tuned.tune(out, x).best["threads"]
    tuned(nk.zeros_like(x), x)
    tuned(nk.zeros(999, "f4"), x[:999])
    monkeypatch.setattr("nkcore._tuning.tuned.Call", None)
    for n in 999, 1001:
        tuned(out[:n], x[:n])
        assert nk.compare(out, [*twice(x)[:n], *[0] * (N - n)])


def test_no_shortcut_lets_the_evidence_of_races_pile_up(x, monkeypatch):
    # As under NKCORE_CHECKED=races, which takes long to compile.
    monkeypatch.setattr("nkcore._compiler.options.Options.sees_every_launch", True)
    tuned, calls = nk.autotune(increase, {}, launch=cover), []
    tuned(x, 1.0)
    monkeypatch.setattr("nkcore._runtime.faults.keep_up", lambda: calls.append(None))
    tuned(x, 1.0)
    x.synchronize()
    assert calls


def test_functions_that_differ_only_in_what_they_hold_are_different_choices(out, x):
    def giving(sizes):
        return lambda: sizes

    space = {"sizes": [giving([8, 128]), giving([4, 256])]}
    assert len(nk.autotune(double, space, launch=lambda sizes: sizes()).tune(out, x).trials) == 2


def test_launch_and_where_are_asked_at_every_call(out, x):
    limits = {"extras": (0, 0.25), "blocks": 8}
    tuned = nk.autotune(
        double,
        {"extra": [0, 0.25]},
        launch=lambda: (limits["blocks"], 128),
        where=lambda extra: extra in limits["extras"],
        atol=1,
    )
    for extra in 0, 0.25, 0:
        tuned(out, x)
        limits["extras"] = (extra,)
        tuned(out, x)
        assert nk.compare(out, twice(x) + extra)
    limits["blocks"] = 4
    nk.fill(out, 0)
    tuned(out, x)
    assert nk.compare(out[N // 2 :], 0)
    assert nk.compare(out[: N // 2], twice(x)[: N // 2])


@pytest.mark.parametrize("nested", [False, True])
def test_sizes_in_a_list_that_changes_are_read_again(out, x, nested):
    sizes = [8] if nested else [8, 128]
    tuned = nk.autotune(double, {}, launch=lambda: (sizes, 128) if nested else sizes)
    for blocks in 8, 8, 8, 4:
        sizes[0] = blocks
        nk.fill(out, 0)
        tuned(out, x)
        assert nk.compare(out, twice(x) * (np.arange(N) < 128 * blocks))


def test_each_call_goes_on_the_stream_that_it_names(out, x, first, second):
    tuned = nk.autotune(double, {}, launch=cover)
    for _ in range(3):
        tuned(out, x, stream=first)
    first.synchronize()
    with nk.Latch(first):
        tuned(out, x, stream=second)
        out.synchronize(PATIENCE)
    second.close()
    with pytest.raises(nk.ClosedError):
        tuned(out, x, stream=second)


@pytest.mark.gpu
def test_tensors_of_a_new_shape_go_straight_to_the_winner(device, monkeypatch):
    x, scale = torch.arange(float(N), device=device.name), torch.tensor(2.0, device=device.name)

    @nk.kernel
    def scaled(out, x, scale):
        if (i := cuda.grid(1)) < out.size:
            out[i] = scale[()] * x[i]

    tuned = nk.autotune(scaled, THREADS, launch=cover)
    tuned(torch.empty_like(x), x, scale)
    with pytest.raises((TypeError, ValueError)):
        tuned(x.to("meta"), x, scale)
    monkeypatch.setattr("nkcore._tuning.tuned.Call", None)
    for n in N, 999, 1001, 999:
        tuned(out := torch.empty_like(x[:n]), x[:n], scale)
        assert torch.equal(out, 2 * x[:n])


def test_a_size_that_where_denies_to_every_tried_choice_is_tuned_for(out, x):
    tuned = nk.autotune(
        by_parts,
        {"V": [2, 3]},
        launch=lambda x, V: (-(-x.size // V // 64), 64),
        where=lambda x, V: x.size % V == 0,
    )
    for n in 1024, 999:
        nk.fill(out, 0)
        tuned(out[:n], x[:n])
        assert nk.compare(out[:n], twice(x)[:n])
    assert nk.compare(out[999:], 0)


def test_one_more_value_is_one_more_trial_beside_the_best(out, x, tried):
    def tune(*extras):
        tried.clear()
        space = {"extra": list(extras), "threads": [64, 128]}
        return nk.autotune(double, space, launch=cover, where=where).tune(out, x)

    where = lambda extra, threads: not extra or threads == 64  # noqa: E731
    before, after = tune(0), tune(0, 5)
    assert tried == [before.best, {"extra": 5, "threads": 64}]
    assert after.trials[:2] == before.trials
    assert "not most choices'" in after.trials[2].rejected
    assert (tune(0, 5), tried) == (after, [])


def test_an_edit_to_the_kernel_or_its_functions_tunes_again(out, x, tried):
    def tunes(gain=2, blocks=8, reference=None):
        tried.clear()
        cell = define(
            f"""
            def scale(out, x):
                out[cuda.grid(1)] = {gain} * x[cuda.grid(1)]
            def blocks():
                return {blocks}
            launch = lambda threads: (blocks(), threads)
            reference = {reference}
            """
        )
        functions = {name: cell[name] for name in ("launch", "reference")}
        nk.autotune(nk.kernel(cell["scale"]), {"threads": [128]}, **functions)(out, x)
        return bool(tried)

    assert [tunes(), tunes(), tunes(blocks=4), tunes(gain=3)] == [True, False, True, True]
    assert nk.compare(out, 3 * x.to_numpy())
    with pytest.raises(ValueError, match="not the reference's"):
        tunes(reference="lambda x: x")


def test_a_second_process_tunes_nothing_and_a_damaged_entry_is_tried_again(tmp_path, out, x):
    source = """
        import numpy as np, nkcore as nk
        from support import increase

        def reference(x, amount):
            print("tuning")
            return x + amount

        x, launch = np.zeros(1024), lambda threads: (1024 // threads, threads)
        space = {"threads": [64, 128, 1000]}
        tuned = nk.autotune(increase, space, launch=launch, reference=reference)
        tuned(x, 1.0)
        assert (x == 1).all()
        print(tuned.tune(x, 1.0).trials)
    """
    (script := tmp_path / "main.py").write_text(textwrap.dedent(source))
    nk.autotune(increase, THREADS, launch=cover)(np.zeros(N), 1.0)  # Its code is then cached.
    (cache := tmp_path / "cache").mkdir()
    for entry in nk._base.disk_cache.directory().iterdir():
        (cache / entry.name).symlink_to(entry)

    def run():
        result = python(script, NKCORE_CACHE_DIR=str(cache))
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    assert run() == "tuning\n" + run()
    written = [entry for entry in cache.iterdir() if not entry.is_symlink()]
    (entry,) = [entry for entry in written if b"not the reference's" in entry.read_bytes()]
    entry.write_bytes(entry.read_bytes().replace(b"reference's", b"reference'S"))
    again = run()
    assert again.startswith("tuning\n")
    assert "not the reference's" in again


def test_ctrl_c_keeps_the_finished_trials(out, x, tried, monkeypatch):
    def interrupt(*given, real=stopwatch.first_look):
        if len(tried) == 3:
            signal.raise_signal(signal.SIGINT)
        return real(*given)

    space = {"threads": [32, 64, 128, 256]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stopwatch, "first_look", interrupt)
        nk.autotune(double, space, launch=cover)(out, x)
    assert nk.compare(out, 0)
    tried.clear()
    assert len(nk.autotune(double, space, launch=cover).tune(out, x).trials) == 4
    assert [one["threads"] for one in tried[1:]] in ([128, 256], [256])  # after the best so far


def test_it_runs_on_the_callers_stream_and_asks_to_be_tuned_before_a_latch(out, x, first):
    tuned = nk.autotune(double, THREADS, launch=cover)
    with nk.Latch(first), pytest.raises(nk.LatchError, match=r"call \.tune\(\.\.\.\)"):
        tuned(out, x, stream=first)
    with nk.ordering("strict"):
        x.device.synchronize()
        tuned.tune(out, x, stream=first)
    for _ in range(2):  # by the general path, and by the shortcut
        with nk.Latch(first):
            tuned(out, x, stream=first)
            assert_waiting(out)
            x.device.default_stream.synchronize(timeout=60)
        assert nk.compare(out, twice(x))


def test_a_capture_takes_it_once_it_is_tuned(x, first):
    tuned, before = nk.autotune(increase, THREADS, launch=cover), x.to_numpy()
    with pytest.raises(ValueError, match=r"being captured; call \.tune"), nk.capture(first):
        tuned(x, 1.0, stream=first)
    tuned.tune(x, 1.0)
    with nk.capture(first) as graph:
        tuned(x, 1.0, stream=first)
        tuned(x, 2.0, stream=first)
    graph.launch()
    graph.launch()
    assert nk.compare(x, before + 6)


@pytest.mark.gpu
def test_pytorchs_graph_takes_it_once_it_is_tuned(device):
    tuned = nk.autotune(increase, THREADS, launch=cover, reference=lambda x, amount: x + amount)
    x = torch.zeros(1 << 16, device=device.name)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(ValueError, match=r"being captured; call \.tune"):
            tuned(x, 1.0)
    tuned.tune(x, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tuned(x, 1.0)
        tuned(x, 2.0)
    graph.replay()
    graph.replay()
    assert (x == 6).all()


@pytest.mark.filterwarnings("ignore:::torch", "ignore:::triton")
@pytest.mark.parametrize(
    "how",
    [{"backend": "aot_eager"}, pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.gpu)],
    ids=["traced", "graphs"],
)
def test_torch_compile_keeps_it_in_the_graph_and_tunes_when_that_runs(device, tried, how):
    tuned = nk.autotune(increase, THREADS, launch=cover, reference=lambda x, amount: x + amount)

    def step(x):
        y = x * 2
        tuned(y, amount=1.0)
        return y * 2

    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, **how)
    for n in 1000, 1000, 1000, 900, 4000:
        x = torch.ones(n, device=device.name if device.kind == "cuda" else "cpu")
        assert (compiled(x) == 6).all()
    assert len(tried) == 6


def test_a_traced_call_never_launches_a_choice_that_writes_more(out, x):
    def maybe(out, spare, SPILL: nk.Const):
        out[0] = 1
        if SPILL:
            spare[0] = 1

    tuned = nk.autotune(
        nk.kernel(maybe),
        {"SPILL": [False, True]},
        launch=lambda: (1, 1),
        where=lambda out, SPILL: SPILL,
    )
    assert tuned._effects(out, x) == ({"out"}, False)
    with pytest.raises(ValueError, match=r"write other arguments than torch\.compile was told"):
        tuned(out, x)


def test_it_keeps_no_array_and_survives_copying(device):
    tuned = nk.autotune(double, {"shift": [0, 1]}, launch=cover, reference=twice)
    with nk.Pool(device) as pool:
        out, x = nk.zeros(N, "f4", memory=pool), nk.full(N, 1, "f4", memory=pool)
        gc.disable()
        try:
            tuned(out, x)
            copy.deepcopy(tuned)(x, out)
            assert nk.compare(x, 4)
            gone = weakref.ref(out)
            del out, x
            assert (gone(), pool.stats().live) == (None, 0)
        finally:
            gc.enable()


def test_the_bar_shows_only_on_a_terminal(out, x, monkeypatch):
    for is_terminal in False, True:
        monkeypatch.setattr("sys.stderr", screen := io.StringIO())
        screen.isatty = is_terminal.__bool__
        nk.autotune(double, {"spins": [int(is_terminal)]}, launch=cover).tune(out, x)
        assert ("tuning double" in screen.getvalue()) == bool(screen.getvalue()) == is_terminal


def test_the_result_shows_the_ranking_and_the_reasons_as_text(out, x):
    space = {"mode": ["<b>", "&"], "shift": [0, 1]}
    result = nk.autotune(double, space, launch=lambda mode: (8, 128)).tune(out, x)
    html = result._repr_html_()
    assert html.count("<svg") == 2
    assert "rejected mode=&lt;b&gt;, shift=1" in html
    assert "is out of range" in html
    assert "1.00x  mode=" in repr(result)
    assert "is out of range" in repr(result)
