"""The package as a whole: its imports, surface, documents and wheel."""

import inspect
import os
import pickle
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, python, run_script

import nkcore as nk

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_importing_starts_nothing():
    printed = run_script(
        """
        import os, sys
        import numpy
        threads = len(os.listdir("/proc/self/task"))
        import nkcore
        print(len(os.listdir("/proc/self/task")) - threads)
        print("libcuda" in open("/proc/self/maps").read())
        print(list({"numba", "llvmlite", "cuda.bindings", "torch"}.intersection(sys.modules)))
        """
    )
    assert printed.split() == ["0", "False", "[]"]


def test_only_the_declared_names_are_public():
    assert {name for name in vars(nk) if name[0].isalpha()} - {"kernels"} == set(nk.__all__)
    modules = {path.stem for path in (ROOT / "nkcore").iterdir() if not path.name.startswith("_")}
    assert modules <= {"kernels", "py", "lang", "memory", "system", "interop", "testing"}


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text()))
    modules = nk, nk.interop, nk.lang, nk.memory, nk.system, nk.testing
    names = {name for module in modules for name in module.__all__}
    for kind in (nk.Array, nk.Buffer, nk.Channel, nk.Comparison, nk.Device, nk.Event, nk.Graph):
        names.update(dir(kind))
    for kind in (nk.Kernel, nk.Latch, nk.Pool, nk.Stream):
        names.update(dir(kind))
    assert {name for name in names if not name.startswith("_")} - words == set()


def test_errors_survive_pickling():
    kinds = [
        kind for kind in vars(nk).values() if inspect.isclass(kind) and issubclass(kind, nk.Error)
    ]
    assert nk.PeerError in kinds
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("what failed")))
        assert (type(copy), str(copy)) == (kind, "what failed")


def test_a_users_module_named_like_a_standard_one_is_in_the_cache_key(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import wave, nkcore as nk\n"
        "def speed(x): x[0] = wave.SPEED\n"
        "x = nk.empty(1, 'i8'); nk.kernel(speed)[1, 1](x); print(x.item())\n"
    )
    for speed in ("1", "22"):
        (tmp_path / "wave.py").write_text(f"SPEED = {speed}")
        assert python(script).stdout.strip() == speed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    result = python(script)
    assert (result.returncode, result.stderr) == (0, "")


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"(?<!`)\[[\w ./`']+\]\(([\w./]+\.\w+)[#)]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.tooling
def test_a_wheel_without_cuda_runs_the_demo_outside_the_checkout(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"NKCORE_DEVICE": "cpu", "NKCORE_CACHE_DIR": str(tmp_path / "cache")}

    def run(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    run(sys.executable, "-m", "build", "--no-isolation", source)  # An sdist, and its wheel.
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [*source.glob("nkcore/**/*"), *source.glob("nkcore/kernels/*")]
    wanted = [path for path in files if path.suffix in (".py", ".ll", ".typed")]
    wanted.append(source / "pytest_nkcore.py")
    assert packed == {str(path.relative_to(source)) for path in wanted}

    run(sys.executable, "-m", "venv", "--without-pip", "base")
    run(
        sys.executable, "-m", "pip", "--python", "base/bin/python", "install", "--no-compile", wheel
    )
    assert not list(tmp_path.glob("base/lib/*/site-packages/*cuda*"))
    assert "all 16,777,216 elements match" in run("base/bin/nkcore", "demo")
