"""`pytest --nk-numba` and `replace_numba_cuda()`. They cannot be undone, so children run them."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import python, run_script

CASES = [Path(__file__).with_name(f"numba_cuda_{name}.py") for name in ("cases", "own_cases")]
HIDE_NUMBA_CUDA = """
import sys
sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != "NumbaCudaFinder"]
sys.modules["numba_cuda"] = None
"""


def run_pytest(*arguments, before="", **environment):
    start = f"{before}\nimport pytest\nraise SystemExit(pytest.main())"
    plugins = "-p", "pytest_nkcore", "-p", "pytest_timeout", "-p", "no:cacheprovider"
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return python("-c", start, *plugins, "--noconftest", "-q", *arguments, **environment)


def assert_all_passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(r"\d+ passed in", result.stdout.splitlines()[-1])


def test_a_suite_for_numba_cuda_passes():
    assert_all_passed(run_pytest("--nk-numba", *CASES))


def test_it_passes_without_numba_cuda_and_with_the_simulator_asked_for(tmp_path):
    (tmp_path / "test_setting.py").write_text(
        "import nkcore as nk\n"
        "from numba import cuda\n"
        "def test_setting():\n"
        "    assert 'numba_cuda' not in cuda.__file__\n"
        "    assert nk.asarray(cuda.device_array(1)).device.kind == 'cpu'\n"
    )
    settings = {"NUMBA_ENABLE_CUDASIM": "1", "NKCORE_DEVICE": "", "NKCORE_CACHE_DIR": str(tmp_path)}
    files = *CASES, tmp_path / "test_setting.py"
    assert_all_passed(run_pytest("--nk-numba", *files, before=HIDE_NUMBA_CUDA, **settings))


def test_a_finding_fails_the_test_that_did_not_wait_for_it(tmp_path):
    (path := tmp_path / "test_careless.py").write_text(
        "from numba import cuda\n"
        "@cuda.jit\n"
        "def clear(x):\n"
        "    x[cuda.grid(1)] = 0\n"
        "def test_careless():\n"
        "    clear[1, 5](cuda.device_array(4))\n"
        "def test_careless_and_wrong():\n"
        "    test_careless()\n"
        "    assert False\n"
        "def test_careful():\n"
        "    clear[1, 4](cuda.device_array(4))\n"
    )
    # The printed summary has another layout where `CI` is set.
    report = tmp_path / "report.xml"
    run_pytest("--nk-numba", f"--junit-xml={report}", path, NKCORE_CHECKED="1")
    outcomes = {case.get("name"): list(case) for case in ElementTree.parse(report).iter("testcase")}
    for name in ("test_careless", "test_careless_and_wrong"):
        [failure] = outcomes.pop(name)
        assert failure.tag == "failure"
        assert f"{path}:4" in failure.text
    assert outcomes == {"test_careful": []}


def test_replacing_imports_nothing_and_then_serves(device):
    script = """
        import sys
        import nkcore as nk

        print("nkcore.interop._numba_cuda.serving" in sys.modules)
        nk.interop.replace_numba_cuda()
        nk.interop.replace_numba_cuda()
        print("numba" in sys.modules)
        from numba import cuda

        print(nk.asarray(cuda.device_array(1)).device.name)
    """
    assert run_script(script).split() == ["False", "False", device.name]


def test_replacing_too_late_says_why_and_changes_nothing():
    script = """
        import nkcore as nk
        from numba import cuda

        theirs = cuda.to_device
        early = cuda.jit(lambda: None)
        for name in ("theirs", "early"):
            try:
                nk.interop.replace_numba_cuda()
            except nk.DeviceError as error:
                print(error)
            assert cuda.to_device.__module__ == "numba.cuda.api"
            del globals()[name]
        nk.interop.replace_numba_cuda()  # Importing alone is no use of it.
        print(type(nk.asarray(cuda.device_array(1))).__name__)
    """
    first, second, last = run_script(script).splitlines()
    assert "too late to replace numba.cuda, because __main__.theirs comes from it" in first
    assert "because __main__.early comes from it" in second
    assert last == "Array"


def test_a_loaded_simulator_is_too_late():
    result = run_pytest("--nk-numba", before="import numba.cuda", NUMBA_ENABLE_CUDASIM="1")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "because its simulator is loaded" in result.stderr
