import os

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI has the simulator and all test data. If a test skips there, something failed to install."""
    report = yield
    if report.skipped and os.environ.get("STVLA_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"STVLA_NO_SKIPS is set, and this test skipped: {report.longrepr}"
    return report
