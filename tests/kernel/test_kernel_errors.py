"""Checked mode, `print` and compile errors."""

import asyncio
import linecache
import math
import operator
import pickle
import traceback

import numpy as np
import pytest
from numba import cuda, types
from numba.cuda.random import xoroshiro128p_uniform_float32
from numba.extending import intrinsic, register_jitable
from support import eventually, increase, python, run_script

import nkcore as nk


@nk.kernel(checked=True)
def gather(out, x, shift):
    i = cuda.grid(1)
    out[i] = x[i + shift]


def fail(stream=None):
    """Reads index 4 of 4 elements."""
    out = nk.zeros(4, stream=stream)
    gather[2, 2, stream](out, nk.full(4, 1.0, stream=stream), 1)
    return out


def failure_of(waitable):
    with pytest.raises(nk.KernelError) as caught:
        waitable.synchronize()
    return caught.value


def source_of(error):
    return linecache.getline(error.filename, error.line).strip()


def test_an_index_out_of_range_stops_only_that_thread():
    out = fail()
    error = pickle.loads(pickle.dumps(failure_of(out)))
    assert (error.kernel, error.filename) == ("gather", __file__)
    assert (error.block, error.thread) == ((1, 0, 0), (1, 0, 0))
    assert source_of(error) == "out[i] = x[i + shift]"
    assert "index 4 is out of range for x of shape (4,)" in str(error)
    assert out.to_numpy().tolist() == [1, 1, 1, 0]
    gather[1, 4](out, np.arange(4.0), -4)
    assert nk.compare(out, np.arange(4.0))


def test_a_million_wild_threads_leave_the_device_usable():
    out = nk.zeros(4)
    for shift in (1 << 50, -(1 << 50)):
        gather[4096, 256](out, out, shift)
        assert "out of range" in str(failure_of(out))
    assert nk.compare(out, 0)


@cuda.jit(device=True)
def store(array, i, j):
    array[i, j] = 1


@cuda.jit(device=True)
def store_in_row(array, j):
    store(array, 1, j)


@register_jitable
def pick(row, j):
    return row[j]


@cuda.jit(device=True, inline="always")
def clear(cells, j):
    cells[j] = 0


@nk.kernel(checked=True, lineinfo=True)
def faulty(x, counts, fault):
    tile = cuda.shared.array(8, np.float32)
    own = cuda.local.array(2, np.int32)
    t = cuda.threadIdx.x
    fault *= t == 3 and cuda.blockIdx.y == 1
    assert fault != 1, "not {one}"
    if fault == 2:
        raise ValueError("too large", 7)
    store_in_row(x, 3 if fault == 3 else 0)
    tile[t + 5 * (fault == 4)] = 0
    own[-3 if fault == 5 else -2] = 0
    cuda.atomic.add(counts, int(fault == 6), 1)
    x[1][1:][1 + (fault == 7)] = 1
    if fault == 8:
        x[2, :] = 1
    for j in range(0, 1, int(fault != 9)):
        x[0, j] = 1
    cuda.atomic.add(counts, math.floor(0.5 + (fault == 10)), 0)
    own[0] = pick(counts, int(fault == 11))
    clear(own, 2 * (fault == 12))
    perhaps = own if fault >= 0 else None
    perhaps[2 * (fault == 13)] = 0
    operator.setitem(own, 2 * (fault == 14), 0)
    cuda.syncthreads()


@pytest.mark.parametrize(
    ("fault", "source", "reason"),
    [
        (1, "assert fault", "assertion failed: not {one}"),
        (2, "raise ValueError", "raised ValueError: too large, 7"),
        (3, "array[i, j] = 1", "index (1, 3) is out of range for array of shape (2, 3)"),
        (4, "tile[", "index 8 is out of range for tile of shape (8,)"),
        (5, "own[", "index -3 is out of range for an array of shape (2,)"),
        (6, "cuda.atomic.add", "index 1 is out of range for counts of shape (1,)"),
        (7, "x[1][1:]", "index 2 is out of range for an array of shape (2,)"),
        (8, "x[2, :]", "index (2, :) is out of range for x of shape (2, 3)"),
        (9, "for j in range", "raised an exception"),
        (10, "cuda.atomic.add(counts, math", "index 1 is out of range for counts of shape (1,)"),
        (11, "return row[j]", "index 1 is out of range for row of shape (1,)"),
        (12, "cells[j] = 0", "index 2 is out of range for cells of shape (2,)"),
        (13, "perhaps[", "index 2 is out of range for perhaps of shape (2,)"),
        (14, "operator.setitem", "index 2 is out of range for own of shape (2,)"),
    ],
)
def test_each_kind_of_failure_names_its_line(fault, source, reason):
    room, counts = nk.zeros((3, 3)), nk.zeros(1, "i4")
    faulty[(1, 2), 8](room[:2], counts, fault)
    error = failure_of(counts)
    assert (error.block, error.thread) == ((0, 1, 0), (3, 0, 0))
    assert source_of(error).startswith(source)
    assert reason in str(error)
    assert counts.item() == 15 + (fault > 6)
    assert nk.compare(room[2], 0)


@cuda.jit(device=True)
def walk(links, report, steps):
    if steps == 0:
        print(cuda.threadIdx.x, report)
        return 0
    return 2 * walk(links, links[report], steps - 1) + 1


def test_a_recursive_helper_prints_and_names_its_own_line(capsys):
    @nk.kernel(checked=True)
    def follow(out, links):
        out[cuda.threadIdx.x] = walk(links, cuda.threadIdx.x + 0, links.size - 1)

    out = nk.zeros(3)
    follow[1, 3](out, nk.to_device(np.array([1, 2, 7])))
    error = failure_of(out)
    assert source_of(error).startswith("return 2 * walk")
    assert "index 7 is out of range for links" in str(error)
    assert error.thread == (2, 0, 0)
    assert sorted(capsys.readouterr().out.splitlines()) == ["0 2", "1 7"]


def test_too_few_random_states_name_the_line_that_draws():
    @nk.kernel(checked=True)
    def draw(out, states):
        out[0] = xoroshiro128p_uniform_float32(states, cuda.grid(1))

    out = nk.zeros(1)
    draw[1, 3](out, nk.random_states(2, 0))
    error = failure_of(out)
    assert source_of(error).startswith("out[0] =")
    assert "index 2 is out of range for states of shape (2,)" in str(error)


def test_a_checked_launch_does_not_wait(first):
    out = nk.zeros(4)
    gather.compile(out, out, 0)
    with nk.Latch(first):
        for shift in [0] * 50 + [1] + [0] * 50:
            gather[1, 4, first](out, out, shift)
        assert not first.is_done
    assert failure_of(first).thread == (3, 0, 0)


async def awaited(waitable):
    await waitable


WAITS = {
    "await of the stream": lambda out, stream: asyncio.run(awaited(stream)),
    "await of the array": lambda out, stream: asyncio.run(awaited(out)),
    "stream": lambda out, stream: stream.synchronize(),
    "event": lambda out, stream: stream.record().synchronize(),
    "device": lambda out, stream: stream.device.synchronize(),
    "array": lambda out, stream: out[1:].to_numpy(),
    "copy on another stream": lambda out, stream: nk.to_device(out).to_numpy(),
    "host argument": lambda out, stream: increase[1, 1, stream](np.zeros(1), 1),
    "stream that waited": lambda out, stream: (
        stream.device.default_stream.wait(stream),
        stream.device.default_stream.synchronize(),
    ),
}


@pytest.mark.parametrize("is_polled", [False, True])
@pytest.mark.parametrize("wait", WAITS)
def test_the_first_wait_after_a_failure_raises_it(wait, is_polled, first):
    out = fail(first)
    if is_polled:
        eventually(lambda: out.is_done and first.is_done)
    with pytest.raises(nk.KernelError):
        WAITS[wait](out, first)
    for later in WAITS.values():
        later(out, first)


@pytest.mark.parametrize("on_default_stream", [False, True])
def test_waits_that_are_not_after_a_failure_leave_it(on_default_stream, device, first, second):
    first = device.default_stream if on_default_stream else first
    earlier, event = nk.zeros(4, stream=first), first.record()
    out = fail(first)
    eventually(lambda: out.is_done)
    second.wait(event)
    assert nk.compare(earlier, 0, stream=second)
    for waitable in (earlier, event, second):
        waitable.synchronize()
    failure_of(out)


def test_every_read_of_a_comparison_that_depends_on_a_failure_raises(first, second):
    out = fail(first)
    comparison = nk.compare(out[:3], 1, stream=second)
    eventually(lambda: comparison.is_done)
    assert "a kernel failed" in repr(comparison)
    failure_of(first)
    for read in (bool, str, lambda c: c.mismatches, lambda c: asyncio.run(awaited(c))):
        with pytest.raises(nk.KernelError):
            read(comparison)
    assert nk.compare(out[:3], 1)


def test_one_wait_raises_the_earliest_of_many_failures(first):
    out = nk.zeros(4)
    for shift in range(1, 5):
        gather[1, 1, first](out, out, 3 + shift)
    error = failure_of(first)
    assert "index 4 " in str(error)
    assert "4 launches failed" in error.__notes__[0]
    first.synchronize()


def test_each_launch_of_a_graph_reports_for_itself(first):
    out = nk.zeros(4)
    gather.compile(out, out, 0)
    with nk.capture(first) as graph:
        for shift in (0, 1, 0):
            gather[1, 4, first](out, out, shift)
    for _ in range(2):
        graph.launch()
        assert failure_of(out).thread == (3, 0, 0)


def test_the_environment_checks_all_kernels_and_exit_tells_what_no_wait_did():
    script = (
        "import nkcore as nk\n"
        "@nk.kernel\n"
        "def beyond(x):\n"
        "    print('last words')\n"
        "    x[x.size] = 1\n"
        "beyond[1, 1](nk.empty(2))"
    )
    result = python("-c", script, NKCORE_CHECKED="1")
    assert (result.returncode, result.stdout) == (0, "last words\n"), result.stderr
    assert "never raised: <string>:5: kernel beyond" in result.stderr, result.stderr


def test_a_cached_kernel_that_has_moved_names_its_new_line():
    for line in (1, 9):
        namespace = {}
        exec("\n" * (line - 1) + "def moved(x): x[1] = 0", namespace)
        x = nk.zeros(1)
        nk.kernel(namespace["moved"], checked=True)[1, 1](x)
        assert failure_of(x).line == line


def test_threads_at_different_barriers_are_an_error_on_the_cpu_device():
    @nk.kernel
    def split(x, in_warp):
        if cuda.threadIdx.x < 5:
            cuda.syncthreads()  # the first
        elif in_warp:
            cuda.syncwarp()
        else:
            cuda.syncthreads()
        x[0] = 1

    x = nk.zeros(1, device="cpu")
    split[1, 8](x, False)
    error = failure_of(x)
    assert source_of(error).endswith("the first")
    assert f"thread (5, 0, 0), which waits at cuda.syncthreads() on {__file__}" in str(error)
    split[1, 8](x, True)
    assert source_of(failure_of(x)) == "cuda.syncwarp()"
    assert x.item() == 0


@nk.kernel
def talk(x, lines):
    for i in range(lines):
        print("x{} is", x[i % 2], (i, np.uint8(200)), i == 0, cuda.threadIdx)


def test_print_goes_to_sys_stdout_by_the_next_wait(capsys):
    x = nk.to_device(np.float32([1.5, -2]))
    talk[1, 1](x, 2)
    talk[1, 1](x, 0)
    x.synchronize()
    assert capsys.readouterr().out == (
        "x{} is 1.500000 (0, 200) True (0, 0, 0)\nx{} is -2.000000 (1, 200) False (0, 0, 0)\n"
    )
    talk[8, 64](x, 20)
    x.synchronize()
    *lines, last = capsys.readouterr().out.splitlines()
    assert last == f"[kernel talk printed more than these {len(lines):,} lines]"
    assert all(line.startswith(("x{} is 1.5", "x{} is -2.0")) for line in lines)


@pytest.mark.tooling
def test_prints_and_errors_in_a_notebook():
    script = """
        import nbclient
        from nbformat import v4
        cells = [
            "import time, nkcore as nk; from numba import cuda; x = nk.zeros(1)",
            "@nk.kernel(checked=True)\\ndef k(x, i):\\n  cuda.syncthreads()\\n  print(i); x[i] = 1",
            "k[1, 1](x, 1); x.synchronize()",
            "k[1, 1](x, 0)\\n"
            "while nk._runtime.faults.watched: time.sleep(0.01)\\nx.synchronize()",
            "nk.kernel(lambda x: x.wrong)[1, 1](x)",
        ]
        notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in cells])
        for cell in nbclient.execute(notebook, allow_errors=True).cells:
            outputs = [o.get("text", "").strip() or o.get("evalue", "") for o in cell.outputs]
            print(*(o.splitlines()[:2][-1].strip() for o in outputs if o), sep="|")
    """
    assert run_script(script, quiet=False).splitlines() == [
        *("", ""),
        "1|print(i); x[i] = 1",
        "0",
        "nk.kernel(lambda x: x.wrong)[1, 1](x)",
    ]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x.size, "cannot return a value"),
        (lambda x: np.zeros(3), "cannot allocate"),
        (lambda x: source_of(x), "decorate that function"),
    ],
)
def test_common_mistakes_come_with_advice(function, advice):
    with pytest.raises(TypeError, match=advice):
        nk.kernel(function)[1, 1](nk.zeros(1))


@pytest.mark.parametrize("statement", ["x.wrong", "import math", "x[0] = breaks_the_compiler()"])
def test_compile_errors_name_the_line_in_a_folder_called_numba(statement, tmp_path):
    path = tmp_path / "numba" / "lesson.py"
    namespace = {"breaks_the_compiler": intrinsic(lambda _: (types.int64(), lambda *_: {}[0]))}
    exec(compile(f"def k(x):\n    x[0] = 1\n    {statement}", path, "exec"), namespace)
    with pytest.raises(TypeError) as caught:
        nk.kernel(namespace["k"])[1, 1](nk.zeros(1))
    assert str(caught.value).startswith(f"{path}:3: cannot compile")


def test_numbas_simulator_is_refused():
    script = "import nkcore as nk; nk.kernel(lambda: None, cache=False)[1, 1]()"
    assert "unset it" in python("-c", script, NUMBA_ENABLE_CUDASIM="1").stderr


@cuda.jit(device=True)
def mistyped(x):
    return x[0, 1]


def calls_mistyped(x):
    x[0] = mistyped(x)


@pytest.mark.parametrize("target", ["device", "ptx"])
def test_a_typing_error_starts_with_the_line_and_is_short(target):
    kernel, line = nk.kernel(calls_mistyped), mistyped.py_func.__code__.co_firstlineno + 2
    with pytest.raises(TypeError) as caught:
        (kernel.ptx if target == "ptx" else kernel[1, 1])(nk.zeros(1))
    lines = str(caught.value).splitlines()
    assert lines[0] == f"{__file__}:{line}: cannot compile kernel calls_mistyped(float64[::1])"
    assert (lines[1].strip(), lines[-1].strip()) == ("return x[0, 1]", "x[0] = mistyped(x)")
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 30


@nk.kernel(checked=True)
def write_fifth(x):
    x[4] = 1


def test_a_failure_on_the_default_stream_is_read_only_once_the_kernel_has_run(device, first):
    x = nk.zeros(4)
    write_fifth.compile(x)
    with nk.Latch(device.default_stream):
        write_fifth[1, 1](x)
        first.synchronize()
        device.memory.stats()
    first.synchronize()
    with pytest.raises(nk.KernelError, match="write_fifth"):
        x.synchronize()


def test_a_new_stream_does_not_inherit_a_dropped_ones_failure(device):
    x = nk.zeros(4)
    with device.stream() as stream:
        write_fifth[1, 1, stream](x)
        while not stream.is_done:
            pass
    device.stream().synchronize()
    with pytest.raises(nk.KernelError, match="write_fifth"):
        x.synchronize()
