"""One contract suite for every device: choose one with `--nk-device`."""

import faulthandler
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import nkcore as nk

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--nk-device", help="the device to test on; by default, nk.device()")


def pytest_configure(config):
    faulthandler.enable()
    # Through the environment, so that child processes agree.
    if chosen := config.getoption("--nk-device"):
        os.environ["NKCORE_DEVICE"] = chosen
    os.environ.setdefault("NKCORE_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))
    try:
        os.environ["NKCORE_DEVICE"] = nk.device().name
    except (nk.DeviceError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header():
    return f"device: {nk.device()!r}"


def pytest_collection_modifyitems(config, items):
    if nk.device().kind != "cuda":
        left_out = [item for item in items if item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # Tests collect garbage often, and PyTorch's objects would make that slow.


@pytest.fixture
def device():
    return nk.device()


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
