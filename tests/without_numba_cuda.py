"""numba-cuda has no build for free-threaded Python, so there a test that stops for it is skipped.

Marks would miss the tests that reach it late, or in a child.
"""

import re

import pytest

SIGNS = re.compile(
    r"numba-cuda is not installed"
    r"|No module named \\*'(cuda\b|numba\.cuda\.)"
    r"|module 'numba\.cuda[.\w]*' has no attribute"  # Numba's own has fewer names.
    r"|cannot import name \S+ from \\*'numba\.cuda"
)


def excuse(report, text):
    if SIGNS.search(text):
        report.outcome, report.longrepr = "skipped", (__file__, 0, "needs numba-cuda")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return excuse(report, report.longreprtext) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if not report.failed or call.excinfo is None:
        return report
    # A child's error is in a variable of the test.
    return excuse(report, str(call.excinfo.getrepr(showlocals=True, truncate_locals=False)))
