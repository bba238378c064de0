"""What holds on every generation route, whichever API it belongs to."""

import pytest

from pd_engine.api.dialects import DIALECTS
from pd_engine.api.http import limits
from tests.support.agent_api import LEAST_BODIES
from tests.support.fleet_waiting import until
from tests.support.scripted_api import raw_post

BODIES = LEAST_BODIES | {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}

pytestmark = pytest.mark.parametrize("path", DIALECTS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(agent, path, stream):
    agent.coordinator.emits([3, 3])
    with agent.connect() as client:
        client.sendall(raw_post(path, BODIES[path] | {"stream": stream}))
        until(lambda: agent.coordinator.requests)
        if stream:
            assert client.recv(12) == b"HTTP/1.1 200"
    assert until(lambda: agent.coordinator.codes) == ["cancelled"]
    assert agent.coordinator.cancelled == agent.coordinator.requests


def test_sampling_salt_and_priority_reach_the_coordinator(agent, path):
    agent.coordinator.says("")
    asked = {"temperature": 0.3, "top_k": 5, "seed": 7, "cache_salt": "ours", "priority": 9}
    agent.client.post(path, json=BODIES[path] | asked).raise_for_status()
    [request] = agent.coordinator.requests
    assert (request.sampling.temperature, request.sampling.top_k, request.sampling.seed) == (
        0.3,
        5,
        7,
    )
    assert "ours" in request.cache_salt and request.caller.priority == 9


def test_a_body_past_a_limit_is_refused_before_the_coordinator_sees_it(agent, path):
    nested = []
    for _ in range(limits.NESTING):
        nested = [nested]
    excesses = [{"x": nested}, {"stop_token_ids": [3] * (limits.STOP_TOKENS + 1)}]
    if path != "/v1/completions":
        tool = {"name": "f", "input_schema": {}, "function": {"name": "f"}}
        many = [{"role": "user", "content": ""}] * (limits.MESSAGES + 1)
        excesses += [{"tools": [tool] * (limits.TOOLS + 1)}, {"messages": many, "input": many}]
    for excess in excesses:
        error = agent.client.post(path, json=BODIES[path] | excess).json()["error"]
        assert "at most" in error["message"] or "nested" in error["message"]
    assert (agent.coordinator.requests, set(agent.coordinator.codes)) == ([], {"invalid_request"})
