"""The doctor links a cubin without a GPU, and each remedy changes something."""

import re
import shlex
import sys
import tomllib

import pytest
from support import ROOT

import nkcore as nk
from nkcore import _compiler
from nkcore._backends.cuda import driver
from nkcore._cli import main, toolchain

WHOLE = {
    "numba-cuda": "0.30.4",
    "cuda-bindings": "13.5.1",
    "cuda-core": "1.2.2",
    "cuda-pathfinder": "1.10.2",
    **dict.fromkeys(toolchain.LIBRARIES[13], "13.5.79"),
}
CUDA_12 = {"cuda-bindings": "12.9.4", **dict.fromkeys(toolchain.LIBRARIES[12], "12.9.86")}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_it_links_a_cubin_and_names_both_tools():
    assert re.match(r"NVVM 1\d\.\d+, nvJitLink 1\d\.\d+; compiled and linked", toolchain.check())


def test_a_linker_that_fails_is_a_failure(monkeypatch, capsys):
    def compile_kernel(function, signature, options, arch, *rest):
        if arch != "host":
            raise nk.DeviceError("other advice") from RuntimeError("bad input\0")
        return real(function, signature, options, arch, *rest)

    pytest.importorskip("numba_cuda")
    real = _compiler.compile_kernel
    monkeypatch.setattr(_compiler, "compile_kernel", compile_kernel)
    assert main(["doctor"]) == 1
    found = r"FAIL  compiler NVVM .*, nvJitLink .*; bad input\n +mend +.* -m pip install "
    assert re.search(found, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("changes", "loaded", "driver_version", "arguments"),
    [
        ({}, [(13, 5), (13, 0)], None, ["nvidia-nvvm==13.0.*"]),
        (CUDA_12, [(12, 9), (12, 8)], (13, 0), ["nvidia-cuda-nvcc-cu12==12.8.*"]),
        ({}, [(), (13, 5)], None, ["--force-reinstall", "--no-deps", "numba-cuda==0.30.4"]),
        ({"nvidia-nvvm": None}, [(), (13, 5)], None, EXTRAS["cu13"]),
        ({"numba-cuda": "0.28.0"}, [(), ()], None, EXTRAS["cu13"]),
        ({}, [(13, 5), (13, 5)], (12, 4), EXTRAS["cu12"]),
        (CUDA_12 | {"cuda-core": "1.3.1"}, [(), (12, 8)], None, EXTRAS["cu12"]),
        ({"cuda-bindings": "13.0.1"}, [(), ()], None, EXTRAS["cu13"]),
    ],
    ids=[
        "old linker",
        "old linker 12",
        "damaged",
        "missing",
        "old numba-cuda",
        "old driver",
        "new cuda-core",
        "old bindings",
    ],
)
def test_the_remedy_is_not_met_already(monkeypatch, changes, loaded, driver_version, arguments):
    monkeypatch.setattr(toolchain, "installed_version", (WHOLE | changes).get)
    monkeypatch.setattr(toolchain, "_loaded_versions", lambda: loaded)
    monkeypatch.setattr(driver, "version", lambda: driver_version)
    wanted = [sys.executable, "-m", "pip", "install", *arguments]
    assert shlex.split(toolchain.cuda_remedy())[: len(wanted)] == wanted


def test_no_install_mends_the_simulator(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    assert toolchain.cuda_remedy() == toolchain.numba_remedy() == "unset NUMBA_ENABLE_CUDASIM"
