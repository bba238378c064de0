"""Settings that let the test processes share a machine with each other."""

import os
import signal
from pathlib import Path

import hypothesis
import pytest

_FLEET_TESTS = Path(__file__).parent / "fleet"

# By default torch's idle threads spin for milliseconds, on cores that another test process needs.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

# A shell's background job ignores SIGINT, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# How long an example takes depends on what else is running, so it must not fail a test.
hypothesis.settings.register_profile(
    "shared machine",
    hypothesis.settings.default,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("shared machine")


def pytest_itemcollected(item):
    if item.path.is_relative_to(_FLEET_TESTS):
        item.add_marker(pytest.mark.slow)
