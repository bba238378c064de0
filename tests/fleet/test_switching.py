"""One local fleet of real processes: its workers switch roles, and then it sleeps and wakes."""

import os
import signal
import time

import httpx
import pytest

from pd_admin.assignments import ASSIGNMENTS_PATH, Assignment, SignedAssignments
from tests.fleet.test_up import ONE_THREAD, POOL, complete, load, request
from tests.support.up import DEADLINE_SECONDS, Up

SPEC = {
    "roleSwitching": True,
    "prefill": POOL | {"replicas": 1},
    "decode": POOL | {"replicas": 2},
    "timeouts": {"peerSeconds": 30},
}

pytestmark = [pytest.mark.timers, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("up"), SPEC, env=ONE_THREAD) as running:
        yield running
        print(running.output)


def sizes(prefill, decode):
    return {"prefill": {"replicas": prefill}, "decode": {"replicas": decode}}


def pids(up):
    return {pid for worker in up.workers() for pid in (worker["pid"], *worker["rankPids"])}


def post(up, path, body):
    return httpx.post(f"{up.url}{path}", json=body, timeout=DEADLINE_SECONDS)


def test_an_assignment_without_the_fleets_signature_is_refused(up):
    worker = up.workers("decode")[0]
    move = Assignment(incarnation=worker["incarnation"], number=1, role="prefill", revision="")
    url = up.admin_url + ASSIGNMENTS_PATH
    forged = httpx.post(url, json=SignedAssignments.of([move], "another secret").to_json())
    unsigned = httpx.post(url, json={"assignments": [move.to_json()]})
    assert (forged.status_code, unsigned.status_code) == (401, 400)
    assert "signature" in unsigned.json()["error"]["message"]
    assert complete(up)
    assert [worker["assignment"] for worker in up.workers()] == [0, 0, 0]


def test_a_switch_under_load_takes_under_a_second_keeps_every_pid_and_fails_no_request(up):
    expected, before = complete(up), pids(up)
    with load(up) as texts:
        for turn, prefill in enumerate((2, 1, 2, 1), 1):
            up.apply(sizes(prefill, 3 - prefill), wait=False)
            up.wait_until(lambda turn=turn: up.output.count("Switching chat-") == turn)
            ordered = time.monotonic()
            up.wait_until(lambda count=prefill: len(up.workers("prefill")) == count)
            seconds = time.monotonic() - ordered
            print(f"switch {turn} showed in /admin/fleet after {seconds:.3f} s")
            assert seconds < 1
            up.wait_until_settled()
            answered = len(texts)
            up.wait_until(lambda wanted=answered + 4: len(texts) >= wanted)
    assert set(texts) == {expected}
    assert pids(up) == before
    assert "Draining" not in up.output


def test_a_spare_worker_covers_for_the_last_prefill_worker_with_its_prefix_cache(up):
    # Both decode workers get the prompt, so that whichever one moves has it in its cache.
    body = request(1, prompt=list(range(3, 70)))
    many = body | {"max_tokens": 200, "prompt": [body["prompt"]] * 16}
    assert post(up, "/v1/completions", many).status_code == 200
    expected, (prefill,) = complete(up), up.workers("prefill")
    survivors = {worker["pid"] for worker in up.workers("decode")}
    os.kill(prefill["pid"], signal.SIGKILL)
    up.wait_for_output("the prefill pool has lost its last worker")
    usage = post(up, "/v1/completions", body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 64
    assert complete(up) == expected
    assert {worker["pid"] for worker in up.workers("prefill")} < survivors


def test_the_fleet_goes_to_zero_and_answers_the_next_request(up):
    expected, at_zero = complete(up), {"minReplicas": 0}
    autoscaling = {"prefill": at_zero, "decode": at_zero, "idleSeconds": 2}
    up.apply(sizes(None, None) | {"autoscaling": autoscaling}, wait=False)
    up.wait_until(lambda: up.fleet()["asleep"] and len(up.descendants()) == 1, "zero")

    # Its replacement has never heard from a worker.
    former = up.fleet()["pid"]
    os.kill(former, signal.SIGKILL)
    up.wait_until(lambda: former not in [process.pid for process in up.descendants()])
    models = httpx.get(f"{up.url}/v1/models", timeout=DEADLINE_SECONDS).json()["data"]
    assert [model["id"] for model in models] == [up.spec["model"]["name"], "chat"]
    assert post(up, "/v1/completions", request(1, model="other")).status_code == 404
    started, probing = up.output.count("Starting chat-"), up.fleet()["uptimeSeconds"]
    while up.fleet()["uptimeSeconds"] < probing + 2.5:
        assert httpx.get(f"{up.url}/health").status_code == 200
        assert httpx.get(f"{up.url}/v1/models/chat").status_code == 200
        time.sleep(0.2)
    assert (up.output.count("Starting chat-"), up.workers(state=None)) == (started, [])

    assert complete(up) == expected
    assert up.output.count("Starting chat-") == started + 2
