import pytest

from tests.support.agent_api import agent_assets
from tests.support.scripted_api import ScriptedApi


@pytest.fixture(scope="package")
def shared_api():
    with ScriptedApi(agent_assets()) as running:
        yield running


@pytest.fixture
def agent(shared_api):
    """A server whose model can think and call. It is shared, so that a schema compiles once."""
    shared_api.coordinator.__init__(shared_api.coordinator.served.assets)
    return shared_api
