"""`nkcore run`."""

import os
import textwrap

import pytest
from support import ROOT, python

KERNEL = """\
import numpy as np
from numba import cuda

@cuda.jit
def number(x):
    x[cuda.grid(1)] = cuda.grid(1)

def numbers(threads):
    number[1, threads](x := cuda.device_array(4))
    return x
"""


def run(*arguments, **environment):
    return python("-m", "nkcore", "run", *arguments, **environment)


@pytest.fixture
def program(tmp_path):
    def write(rest):
        (path := tmp_path / "program.py").write_text(KERNEL + textwrap.dedent(rest))
        return path

    return write


def test_a_program_keeps_its_arguments_and_status(tmp_path):
    (script := tmp_path / "echo.py").write_text(
        "import sys\n"
        "print(__name__, sys.argv[1:], {'nkcore', 'numba'} & set(sys.modules))\n"
        "sys.exit(7)\n"
    )
    for start in ([script], ["--checked", "-m", "echo"]):
        result = run(*start, "--device", "-m", "x y", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}")
        assert (result.returncode, result.stderr) == (7, "")
        assert result.stdout == "__main__ ['--device', '-m', 'x y'] set()\n"


def test_the_programs_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    (script := tmp_path / "main.py").write_text("import sitecustomize; print(sitecustomize.MARK)")
    assert run(script, PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}").stdout == "mine\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"), [([], "name a program"), (["--device", "tpu", "x.py"], "tpu")]
)
def test_a_bad_command_gets_one_line(arguments, complaint):
    result = run(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert complaint in result.stderr


def test_child_processes_are_served_and_pass_the_checks(program, tmp_path):
    script = program("""
        import multiprocessing, subprocess, sys
        import nkcore as nk

        def report():
            x = numbers(4)
            print(x.copy_to_host().sum(), nk.asarray(x).device.name, flush=True)

        if __name__ == "__main__":
            if sys.argv[1:]:
                report()
            else:
                subprocess.run([sys.executable, __file__, "child"])
                (child := multiprocessing.get_context("spawn").Process(target=report)).start()
                child.join()
    """)
    result = run("--device", "cpu", "--checked", script, TMPDIR=str(tmp_path))
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "6.0 cpu:0\n" * 2)
    assert not list(tmp_path.glob("nkcore-findings*"))


ENDINGS = {
    "nothing waits": """
        import nkcore as nk

        nk.kernel(number)[1, 5](nk.empty(4))
    """,
    "nothing waits in a child that used the device as it started": """
        import multiprocessing

        cuda.device_array(1)
        if __name__ == "__main__":
            multiprocessing.get_context("forkserver").Process(target=numbers, args=[5]).start()
    """,
    "a child catches it": """
        import multiprocessing

        def careless():
            try:
                numbers(5).copy_to_host()
            except Exception:
                pass

        if __name__ == "__main__":
            multiprocessing.get_context("fork").Process(target=careless).start()
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_finding_ends_the_program_with_status_1(program, ending):
    script = program(textwrap.dedent(ENDINGS[ending]) + "\nprint('the end')")
    result = run("--checked", script)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "the end")
    assert f"{script}:6" in result.stderr
    assert "index 4 is out of range for x of shape (4,)" in result.stderr


def test_a_planted_race_ends_the_program_with_status_1(program):
    script = program("""
        @cuda.jit
        def mirror(x):
            tile, t = cuda.shared.array(32, np.float64), cuda.threadIdx.x
            tile[t] = t
            x[t] = tile[31 - t]

        mirror[1, 32](cuda.device_array(32))
    """)
    result = run("--races", script)
    assert result.returncode == 1
    assert "race" in result.stderr
    assert all(text in result.stderr for text in (str(script), "tile[t] = t", "= tile[31 - t]"))
