"""One local fleet for the tests of the dashboard, the metrics and the commands."""

import shutil

import pytest

from e2e.support.browser import chromium
from tests.support.checkpoints import tiny_llama
from tests.support.up import Up


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    model = shutil.copytree(tiny_llama(), folder / "<img src=x onerror=alert(1)><u>model")
    spec = {
        "model": {"name": str(model)},
        "decode": {"maxBatchRequests": 8, "kvCacheTokens": 32768},
    }
    with Up(folder, spec) as up:
        yield up


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def up(running):
    """The fleet, healed of whatever the last test did to it."""
    running.wait_until(lambda: running.fleet()["canServe"], "a pair of workers")
    return running
