"""The notebooks, and the IPython extension in real Jupyter kernels."""

import contextlib
import os
import re

import pytest
from support import PATIENCE, ROOT, install, python, run_script

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def font_cache():
    """On a slow machine, matplotlib says on stderr that it is building this."""
    run_script("import matplotlib.font_manager", quiet=False)


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """A folder with the IPython and the ipykernel that Colab has."""
    folder = tmp_path_factory.mktemp("colab")
    packages = "ipython==7.34.0", "ipykernel==6.17.1", "backcall", "decorator", "pickleshare"
    install(folder, *packages)
    return folder


@pytest.mark.tooling
@pytest.mark.usefixtures("font_cache")
@each_notebook
def test_a_notebook_runs_in_jupyter_and_has_pictures(path, tmp_path):
    assert_runs_in_jupyter(path, tmp_path)


@pytest.mark.tooling
def test_the_quick_start_runs_with_colabs_ipython(colab, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(colab), prepend=os.pathsep)
    assert_runs_in_jupyter(ROOT / "notebooks" / "quick_start.ipynb", tmp_path)


def assert_runs_in_jupyter(path, tmp_path):
    printed = run_script(
        f"""
        import nbclient, nbformat
        notebook = nbclient.execute(nbformat.read({str(path)!r}, 4), cwd={str(tmp_path)!r})
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        shown = [output.get("data", {{}}) for output in outputs]
        print(any("image/png" in data or "<svg" in data.get("text/html", "") for data in shown))
        print([o for o in outputs if o.get("name") == "stderr" or o.output_type == "error"])
        """,
        quiet=False,
    )
    assert printed == "True\n[]\n"


@pytest.mark.gpu
@each_notebook
def test_a_notebooks_code_runs_on_the_gpu_without_jupyter(path):
    result = python(ROOT / "tests/notebook/notebook_runner.py", path, MPLBACKEND="agg")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("cells on cuda\n")
    assert "Skipped" not in result.stdout


@each_notebook
def test_a_notebook_uses_public_names_and_holds_no_local_path(path):
    assert re.findall(r"(?:nk|nkcore)\._\w+|/(?:tmp|home|root|work)/\w+", _text_of(path)) == []


def _text_of(path):
    return re.sub(r'"image/png": ".*"', "", path.read_text())


class Notebook:
    """A Jupyter kernel in a process of its own."""

    def __init__(self, *folders):
        from jupyter_client.manager import start_new_kernel

        paths = os.pathsep.join(filter(None, [*folders, str(ROOT), os.environ.get("PYTHONPATH")]))
        self._manager, self._client = start_new_kernel(env={**os.environ, "PYTHONPATH": paths})

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def run(self, source, error=None, interrupt=False):
        """All that the cell shows, as text and HTML. It is interrupted when it first prints."""
        shown = []

        def collect(message):
            content = message["content"]
            if interrupt and content.get("name") == "stdout" and not any(shown):
                self._manager.interrupt_kernel()
            shown.extend([content.get("text", ""), *content.get("data", {}).values()])

        reply = self._client.execute_interactive(
            source, output_hook=collect, timeout=2 * PATIENCE, stop_on_error=False
        )["content"]
        assert reply.get("ename") == error, "\n".join(reply.get("traceback", []))
        return "".join(shown)


@pytest.fixture(scope="module", params=["newest", "colab"])
def notebook(request):
    is_colab = request.param == "colab"
    started = Notebook(str(request.getfixturevalue("colab"))) if is_colab else Notebook()
    try:
        assert not is_colab or started.run("import IPython; IPython.__version__") == "'7.34.0'"
        started.run("%load_ext nkcore\nimport os, nkcore as nk\nstream = nk.device().stream()")
        yield started
    finally:
        started.close()


@pytest.mark.tooling
def test_two_jupyter_kernels_share_one_array(notebook):
    name, other = f"two-notebooks-{os.getpid()}", Notebook()
    try:
        notebook.run(f"ours = nk.full(6, 7, 'i4'); shared = nk.share(ours, {name!r})")
        other.run(f"import os, nkcore as nk; view = nk.attach({name!r})")
        assert other.run("os.getpid()") != notebook.run("os.getpid()")
        assert other.run("view.to_numpy().tolist()") == "[7, 7, 7, 7, 7, 7]"
        other.run("view[3:] = 8; view.synchronize()")
        assert notebook.run("ours.to_numpy().tolist()") == "[7, 7, 7, 8, 8, 8]"
        notebook.run("ours[0] = 1; ours.synchronize(); shared.close(); del ours")
        assert other.run("view.to_numpy().tolist()") == "[1, 7, 7, 8, 8, 8]"
    finally:
        other.close()


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("wait", "error"),
    [
        ("stream.synchronize()", "KeyboardInterrupt"),
        ("await stream", "CancelledError"),
        ("get_ipython().run_cell('pass'); await stream", "CancelledError"),
    ],
)
def test_interrupting_a_cell_releases_its_latches_and_no_others(notebook, wait, error):
    notebook.run("earlier = nk.Latch(nk.device().stream(), timeout=600)")
    # The print comes from the loop, so that the cell is in its `await` by then.
    say = "asyncio.get_running_loop().call_soon(say)" if "await" in wait else "say()"
    notebook.run("import asyncio\ndef say(): print('held', flush=True)")
    cell = f"latch = nk.Latch(stream, timeout=600); x = nk.full(4, 7, stream=stream); {say}; {wait}"
    assert "released the latch" in notebook.run(cell, error, interrupt=True)
    assert notebook.run("latch.is_held, earlier.is_held") == "(False, True)"
    assert notebook.run("earlier.release(); x.to_numpy().tolist()") == "[7, 7, 7, 7]"


@pytest.mark.tooling
def test_an_interrupt_between_two_statements_releases_the_latch_too(notebook):
    notebook.run("import sys\ndef hook(*event):\n if compile in event: raise KeyboardInterrupt")
    cell = "latch = nk.Latch(stream); sys.setprofile(hook); latch.release()"
    assert "released the latch" in notebook.run(cell, "KeyboardInterrupt")


@pytest.mark.tooling
def test_an_interrupt_counts_when_cleaning_up_raises_something_else(notebook):
    cell = "latch = nk.Latch(stream, timeout=600)\ntry: raise KeyboardInterrupt\nfinally: 1 / 0"
    assert "released the latch" in notebook.run(cell, "ZeroDivisionError")


@pytest.mark.tooling
def test_the_cell_that_loads_the_extension_can_be_interrupted():
    with contextlib.closing(Notebook()) as fresh:
        fresh.run("import asyncio, nkcore as nk; earlier = nk.Latch(None, timeout=600)")
        cell = (
            "%load_ext nkcore\nstream = nk.device().stream(); latch = nk.Latch(stream, timeout=600)"
            "\nasyncio.get_running_loop().call_soon(lambda: print('held', flush=True))"
            "\nawait stream"
        )
        fresh.run(cell, "CancelledError", interrupt=True)
        assert fresh.run("latch.is_held, earlier.is_held") == "(False, True)"


@pytest.mark.tooling
def test_an_ordinary_error_leaves_a_latch_held(notebook):
    notebook.run("latch = nk.Latch(stream, timeout=600); 1 / 0", "ZeroDivisionError")
    assert notebook.run("held = latch.is_held; latch.release(); held") == "True"


@pytest.mark.tooling
def test_nk_memory_names_tracebacks_and_outputs_and_reclaim_frees_them(notebook):
    notebook.run("pool = nk.Pool()\ndef fail(): a = nk.empty(1 << 30, 'u1', memory=pool); 1 / 0")
    for _ in range(5):
        notebook.run("fail()", "ZeroDivisionError")
    assert ">Array<" in notebook.run("nk.zeros(1 << 20, 'u1', memory=pool)")
    table = notebook.run("%nk_memory").partition("<table")[2]
    assert "the traceback of the last ZeroDivisionError" in table
    assert re.search(r"Out\[\d+\]", table)
    assert notebook.run("nk.reclaim(history=True); pool.stats().reserved") == "0"


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("cell", "error", "later", "later_error", "holder"),
    [
        ("make()", None, "%reset -f out", None, "an earlier output"),
        ("make()", None, "Out.clear()", None, "an earlier output"),
        ("(lambda a: 1 / 0)(make())", "ZeroDivisionError", "1 +", "SyntaxError", "earlier error"),
    ],
)
def test_what_ipython_keeps_out_of_sight_is_named_and_freed(
    notebook, cell, error, later, later_error, holder
):
    notebook.run("pool = nk.Pool()\ndef make(): return nk.empty(1 << 20, 'u1', memory=pool)")
    notebook.run(cell, error)
    notebook.run(later, later_error)
    assert holder in notebook.run("print(nk.memory_report())")
    assert notebook.run("nk.reclaim(history=True); pool.stats().reserved") == "0"
    assert notebook.run("_") == "0"


@pytest.mark.tooling
def test_nk_timeit_takes_options_locals_and_cells(notebook):
    notebook.run("a = nk.zeros(8, 'i4'); calls = []")
    notebook.run("t = %nk_timeit --stream=stream --nbytes a.nbytes nk.fill(a, len({1, 2}))")
    assert notebook.run("t.nbytes, int(a[0])") == "(32, 2)"
    notebook.run("def inside(value):\n    %nk_timeit nk.fill(a, value)\ninside(5)")
    assert ">Timing<" in notebook.run("%%nk_timeit\nunkept = 1\ncalls.append(unkept)")
    assert notebook.run("int(a[0]), len(calls) > 5, 'unkept' in dir()") == "(5, True, False)"
    for wrong in ("%nk_timeit", "%nk_timeit --fast a", "%nk_memory all", "%%nk_trace a b\n1"):
        notebook.run(wrong, "UsageError")


@pytest.mark.tooling
def test_nk_trace_draws_the_cell_even_if_it_fails(notebook):
    shown = notebook.run("%%nk_trace kept\n\nmade = nk.full(4, 3)\n6 * 7")
    assert re.search(r"full, .*\ncalled at In\[\d+\], line 3<", shown)
    assert shown.endswith("42")
    assert notebook.run("int(made[0]), 'operations 1,' in repr(kept)") == "(3, True)"
    assert notebook.run("%%nk_trace\n('é', 6 * 7) ;  # quiet").endswith("</div>")
    assert notebook.run("%%nk_trace\n1; 6 * 7  # loud;").endswith("42")
    assert "<svg" in notebook.run("%%nk_trace\nnk.fill(made, 1); 1 / 0", "ZeroDivisionError")


@pytest.mark.tooling
def test_a_comparison_maps_values_that_were_worked_out_in_the_call(notebook):
    notebook.run("import numpy as np; zeros = nk.zeros(3, 'i8')")
    assert "[2:3]: 1 of 1" in notebook.run("await nk.compare(zeros, np.arange(3))")


@pytest.mark.tooling
def test_a_trace_names_the_cell_that_queued_the_work(notebook):
    number = int(notebook.run("len(In)"))
    notebook.run("def queue():\n    nk.full(4, 3)\n\n")
    shown = notebook.run("with nk.trace() as t: queue()\nt")
    assert f"called at In[{number}], line 2<" in shown
