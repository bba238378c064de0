"""Shows the logs of the fleets that were running when a test failed."""

import pytest

from tests.support.fleet import RUNNING


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("fleet logs", fleet.logs()) for fleet in RUNNING]
    return report
