"""nkcore's pytest plug-in.

pytest loads it in every run, so it lies outside the package and imports that only when it is used.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import nkcore as nk


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nkcore")
    group.addoption("--nk-device", help="the device to test on; by default, nk.device()")
    group.addoption("--nk-strict", action="store_true", help="run each test in strict ordering")
    group.addoption("--nk-numba", action="store_true", help="serve numba.cuda with nkcore")
    group.addoption("--nk-races", action="store_true", help="check every launch for races")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.nk_races:  # A conftest.py may make kernels.
        os.environ["NKCORE_CHECKED"] = "races"
    _replace_numba_cuda(early_config.known_args_namespace)


def _replace_numba_cuda(options: Any) -> None:
    if options.nk_numba:
        import nkcore as nk

        if options.nk_device:
            os.environ["NKCORE_DEVICE"] = options.nk_device
        try:
            nk.interop.replace_numba_cuda()
        except nk.DeviceError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: selected only when nkcore's device is a real GPU")
    _replace_numba_cuda(config.option)  # For when a conftest.py has loaded this plug-in.
    if chosen := config.getoption("--nk-device"):
        os.environ["NKCORE_DEVICE"] = chosen  # Through the environment, so that children agree.
        _device()


def _device() -> nk.Device:
    import nkcore as nk

    try:
        return nk.device()
    except (nk.DeviceError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"nkcore: {_device()!r}"] if config.getoption("--nk-device") else []


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    marked = [item for item in items if item.get_closest_marker("gpu")]
    # A project that does not use nkcore may have a `gpu` mark of its own.
    is_used = "nkcore" in sys.modules or any(
        "nk_device" in getattr(item, "fixturenames", ()) for item in marked
    )
    if marked and is_used and _device().kind != "cuda":
        config.hook.pytest_deselected(items=marked)
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        if item.config.getoption("--nk-strict"):
            import nkcore as nk

            modes.enter_context(nk.ordering("strict"))
        outcome: Any = yield
    is_served = "nkcore.interop._numba_cuda.serving" in sys.modules
    if is_served or (item.config.getoption("--nk-races") and "nkcore" in sys.modules):
        _wait_for_findings(outcome)
    item._nk_passed = outcome.excinfo is None  # type: ignore[attr-defined]


def _wait_for_findings(outcome: Any) -> None:
    """Also after a test that has failed, or its finding would fail the next one."""
    from nkcore.testing._assertions import wait_for_findings

    failure = outcome.excinfo and outcome.excinfo[1]
    if isinstance(failure, TimeoutError) or not isinstance(failure, Exception | None):
        return  # After Ctrl-C or a timeout, a kernel may never end.
    try:
        wait_for_findings()
    except Exception as error:
        if failure is None:
            outcome.force_exception(error)
        else:
            failure.add_note(f"A kernel that it launched failed too: {error}")


@pytest.fixture
def nk_device() -> nk.Device:
    """The device under test: that of --nk-device, or else nk.device()."""
    return _device()


@pytest.fixture
def nk_stream(nk_device: nk.Device) -> Iterator[nk.Stream]:
    """A fresh stream on the device under test."""
    with nk_device.stream(name="nk_stream") as stream:
        yield stream


@pytest.fixture
def nk_no_leaks(nk_device: nk.Device, request: pytest.FixtureRequest) -> Iterator[None]:
    """Fails if the test leaves behind nkcore memory, file descriptors or child processes."""
    from nkcore.testing._leaks import Census

    arguments = getattr(request.node, "funcargs", {})
    earlier, census = set(arguments), Census()
    yield
    if getattr(request.node, "_nk_passed", False):  # A failure's traceback holds its arrays.
        # pytest still refers to the values of the fixtures that it has torn down.
        arguments.update(dict.fromkeys(set(arguments) - earlier))
        if leaks := census.leaks():
            pytest.fail("\n  ".join(["the test left behind:", *leaks]), pytrace=False)
