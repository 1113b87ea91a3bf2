import os
import tempfile

import pytest
import torch

# What the tests cache stays out of the user's own cache. This has to be set before huggingface_hub is imported.
CACHE = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = CACHE.name

# LIBERO and ManiSkill render with different versions of Mesa, which clash in one process. So this file is run by name.
collect_ignore = ["test_mikasa.py"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI has the simulator and all test data, but no GPU. If another test skips there, something failed to install."""
    report = yield
    if report.skipped and os.environ.get("STVLA_NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"STVLA_NO_SKIPS is set, and this test skipped: {report.longrepr}"
    return report
