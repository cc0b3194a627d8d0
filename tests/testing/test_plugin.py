import re
import textwrap

import pytest
from support import python

SUITE = """
    import multiprocessing, os, subprocess, sys
    import pytest
    import nkcore as nk
    from nkcore.testing import _leaks

    kept = []

    @pytest.fixture
    def array():
        return nk.zeros(8)

    @pytest.fixture
    def impatient(monkeypatch):
        monkeypatch.setattr(_leaks, "GRACE_SECONDS", 0)

    def test_fixtures(nk_device, nk_stream):
        assert nk_device is nk_stream.device is nk.device() is nk.device("cpu:1")
        assert nk_stream is not nk_device.default_stream

    @pytest.mark.gpu
    def test_gpu():
        pass

    def test_strict(nk_stream):
        with pytest.raises(nk.OrderingError):
            nk.fill(nk.full(8, 1), 2, stream=nk_stream)

    def test_tidy(nk_no_leaks, array):
        cycle = [nk.zeros(1 << 20)]
        cycle.append(cycle)
        child = multiprocessing.get_context("spawn").Process(target=len, args=(array,))
        child.start()
        child.join()

    def test_memory(impatient, nk_no_leaks):
        kept.append(nk.empty(100, "u1"))

    def test_descriptor(impatient, nk_no_leaks):
        os.open(__file__, os.O_RDONLY)

    def test_child(impatient, nk_no_leaks):
        kept.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

    def test_failure(nk_no_leaks):
        assert nk.zeros(8) is None
"""


def run_pytest(folder, source, *options):
    (folder / "test_it.py").write_text(textwrap.dedent(source))
    arguments = "-m", "pytest", "-p", "pytest_nkcore", "-rA", "--strict-markers", folder, *options
    return python(*arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    options = "--nk-device", "cpu:1", "--nk-strict"
    return run_pytest(tmp_path_factory.mktemp("suite"), SUITE, *options).stdout


def test_each_test_has_its_outcome(printed):
    def named(outcome):
        return set(re.findall(rf"^{outcome} \S*::test_(\w+)", printed, re.MULTILINE))

    leaky = {"memory", "descriptor", "child"}
    assert named("PASSED") == {"fixtures", "strict", "tidy"} | leaky, printed
    assert (named("ERROR"), named("FAILED")) == (leaky, {"failure"}), printed
    assert "1 deselected" in printed
    assert re.search(r"100 B live on cpu:1, held by `test_it.kept`", printed)
    assert re.search(r"descriptor \d+: \S*test_it.py", printed)
    assert re.search(r"child process \d+: cat", printed)


def test_a_missing_device_is_an_error(tmp_path):
    result = run_pytest(tmp_path, "", "--nk-device", "cuda:99")
    assert (result.returncode, "no cuda:99" in result.stderr) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_project_that_does_not_use_nkcore_never_imports_it(tmp_path):
    source = """
        import sys, pytest

        @pytest.mark.gpu
        def test_its_own_mark():
            assert not {"nkcore", "numpy"} & set(sys.modules)
    """
    assert "1 passed" in run_pytest(tmp_path, source).stdout


@pytest.mark.gpu
def test_what_the_driver_opens_is_no_leak(tmp_path):
    printed = run_pytest(tmp_path, SUITE, "-k", "tidy or test_gpu").stdout
    assert re.search(r"= 2 passed, \d deselected(, \d+ warnings?)? in", printed), printed
