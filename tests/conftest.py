"""One contract suite for every device: choose one with `--nk-device`."""

import faulthandler
import gc
import os
import signal
import sysconfig
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

import nkcore as nk

pytest_plugins = ["pytest_nkcore"]  # For a checkout that is not installed.
if sysconfig.get_config_var("Py_GIL_DISABLED") and not find_spec("numba_cuda"):
    pytest_plugins.append("without_numba_cuda")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_configure(config):
    faulthandler.enable()
    # A shell starts background jobs with Ctrl-C ignored, which child processes would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.setdefault("NKCORE_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))


def pytest_report_header(config):
    return [] if config.getoption("--nk-device") else [f"nkcore: {nk.device()!r}"]


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # They would starve the other workers.
        items[:] = [item for item in items if not item.get_closest_marker("whole_gpu")]


def pytest_collection_finish():
    gc.freeze()  # Tests collect garbage often, and PyTorch's objects would make that slow.


@pytest.fixture
def device(nk_device):
    return nk_device


@pytest.fixture
def first(device):
    return device.stream(name="first")


@pytest.fixture
def second(device):
    return device.stream(name="second")


@pytest.fixture
def pool(device):
    with nk.Pool(device) as fresh:
        yield fresh
