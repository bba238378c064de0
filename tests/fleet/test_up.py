"""`pdcluster up` on real processes: serving, healing, and changes under load."""

import contextlib
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.checkpoints import tiny_llama
from tests.support.up import DEADLINE_SECONDS, Up

POOL = {"kvCacheTokens": 8192}
# A generous peerSeconds, since starting workers starve the others on a small machine.
SPEC = {"prefill": POOL, "decode": POOL, "timeouts": {"peerSeconds": 6, "replaceSeconds": 1}}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}

pytestmark = [pytest.mark.timers, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("up"), SPEC, env=ONE_THREAD) as running:
        yield running
        print(running.output)


def request(tokens, **more):
    body = {"model": "chat", "prompt": "Once upon a time", "temperature": 0, "ignore_eos": True}
    return body | {"max_tokens": tokens} | more


def complete(up, client=httpx):
    response = client.post(f"{up.url}/v1/completions", json=request(12), timeout=DEADLINE_SECONDS)
    assert response.status_code == 200, f"{response.text}\n{up.output}"
    return response.json()["choices"][0]["text"]


@contextlib.contextmanager
def load(up):
    """Two clients with no retries. Yields the texts that they have been given."""
    stop, texts = threading.Event(), []

    def ask():
        with httpx.Client() as client:
            while not stop.wait(0.05):
                texts.append(complete(up, client))

    def wait_for_more():
        wanted = len(texts) + 4
        up.wait_until(lambda: len(texts) >= wanted or any(client.done() for client in clients))

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            wait_for_more()
            yield texts
            wait_for_more()
        finally:
            stop.set()
        for client in clients:
            client.result()


def incarnations(up, role=None):
    return {worker["incarnation"] for worker in up.workers(role)}


def test_the_command_that_it_prints_gets_an_answer(up):
    up.wait_for_output("Ctrl-C stops it")
    assert f"curl -N {up.url}/v1/chat/completions" in up.output
    body = json.loads(up.output.partition("-d '")[2].partition("'\n")[0])
    answer = httpx.post(f"{up.url}/v1/chat/completions", json=body, timeout=DEADLINE_SECONDS)
    assert answer.status_code == 200
    assert '"finish_reason":"' in answer.text
    assert answer.text.endswith("data: [DONE]\n\n")
    assert "pdcluster_operator_ready_workers" in httpx.get(f"{up.dashboard_url}/metrics").text


def test_the_fleet_has_a_secret_that_no_log_or_command_line_shows(up):
    processes = up.descendants()
    (secret,) = {process.environ()["PDCLUSTER_SECRET"] for process in processes}
    assert len(secret) >= 32
    assert secret not in up.output + str([process.cmdline() for process in processes])


def test_a_broken_file_leaves_the_fleet_as_it_is(up):
    before, saved = incarnations(up), up.file.read_text()
    up.file.write_text(saved + "  decode: [\n")
    up.wait_for_output("The fleet stays as it is")
    up.file.write_text(saved)
    assert complete(up)
    assert incarnations(up) == before


def test_a_killed_worker_and_a_frozen_one_are_replaced(up):
    expected, before = complete(up), incarnations(up)
    (prefill,), (decode,) = up.workers("prefill"), up.workers("decode")
    doomed = [psutil.Process(pid) for w in (prefill, decode) for pid in (w["pid"], *w["rankPids"])]
    os.killpg(prefill["pid"], signal.SIGSTOP)
    os.kill(decode["pid"], signal.SIGKILL)
    up.wait_until(lambda: len(incarnations(up) - before) == 2, "two replacements")
    assert {worker["name"] for worker in up.workers()} == {prefill["name"], decode["name"]}
    assert "killed by SIGKILL" in up.output
    assert "lost to every coordinator for 1 s" in up.output
    assert set(doomed).isdisjoint(up.descendants())
    assert complete(up) == expected


def test_with_tmpdir_full_a_change_waits_and_a_dead_coordinator_still_comes_back(up):
    [folder] = up.file.parent.glob("pdcluster-*")
    (folder / "coordinators.new").symlink_to("/dev/full")
    expected, coordinator = complete(up), psutil.Process(up.fleet()["pid"])
    up.apply({"coordinator": {"maxQueuedRequests": 98}}, wait=False)
    up.wait_for_output("No space left on device")
    assert (complete(up), up.fleet()["pid"]) == (expected, coordinator.pid)
    coordinator.kill()
    up.wait_until(lambda: coordinator not in up.descendants(), "the coordinator's end")
    assert complete(up) == expected
    up.apply({"coordinator": {"maxQueuedRequests": 97}}, wait=False)
    (folder / "coordinators.new").unlink()
    up.wait_until_settled()
    assert up.output.count("No space left on device") == 1


def test_a_killed_coordinator_is_replaced_and_no_connection_is_refused(up):
    expected, workers = complete(up), incarnations(up)
    coordinator = psutil.Process(up.fleet()["pid"])
    coordinator.kill()
    up.wait_until(lambda: coordinator not in up.descendants(), "the coordinator's end")
    assert complete(up) == expected
    assert incarnations(up) == workers


def test_a_change_of_routing_rolls_the_coordinator_alone_and_fails_no_request(up):
    workers, coordinator = incarnations(up), up.fleet()["pid"]
    with load(up) as texts:
        up.apply({"coordinator": {"maxQueuedRequests": 99}})
    assert len(set(texts)) == 1
    assert up.fleet()["pid"] != coordinator
    assert incarnations(up) == workers


def test_a_pause_holds_the_coordinator_and_a_dead_one_comes_back_as_it_was(up):
    def retries():
        return psutil.Process(up.fleet()["pid"]).environ()["PDCLUSTER_MAX_RETRIES"]

    held = psutil.Process(up.fleet()["pid"])
    up.apply({"rollout": {"paused": True}, "routing": {"maxRetries": 1}}, wait=False)
    up.wait_for_output("held by rollout.paused")
    assert up.fleet()["pid"] == held.pid
    held.kill()
    up.wait_until(lambda: held not in up.descendants(), "the coordinator's end")
    assert retries() == "0"
    up.apply({"rollout": {"paused": False}})
    assert retries() == "1"
    up.apply({"routing": {"maxRetries": 0}})  # or it would hide failures from the other tests


def test_scaling_up_and_down_fails_no_request(up):
    before = incarnations(up)
    with load(up) as texts:
        up.apply({"decode": {"replicas": 2}})
        assert before < incarnations(up)
        up.apply({"decode": {"replicas": 1}})
    assert len(up.workers("decode", state=None)) == 1
    assert len(set(texts)) == 1


def test_a_broken_rollout_and_then_one_to_other_weights_fail_no_request(up):
    """The new decode worker also spans two pods."""
    before, old_text = incarnations(up), complete(up)
    with load(up) as texts:
        up.apply({"model": {"name": "/no/such/model"}}, wait=False)
        up.wait_for_output("(ModelLoadFailed)")
        assert incarnations(up) == before
        two_pods = {"tensorParallel": 2, "podsPerReplica": 2}
        up.apply({"model": {"name": str(tiny_llama(seed=1))}, "decode": two_pods})
    assert incarnations(up).isdisjoint(before)
    assert len(up.workers("decode")[0]["pods"]) == 2
    new_text = complete(up)
    assert new_text != old_text
    assert set(texts) == {old_text, new_text}


def test_ctrl_c_finishes_a_request_and_leaves_nothing(up):
    """It ends the fleet that this module shares, so it comes last."""
    expected, body = complete(up), json.dumps(request(12)).encode()
    address = httpx.URL(up.url)
    with socket.create_connection((address.host, address.port), DEADLINE_SECONDS) as client:
        # The request is in flight from its headers on, and cannot end before we send its body.
        head = "POST /v1/completions HTTP/1.1\r\nHost: up\r\nExpect: 100-continue\r\n"
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        answer = client.makefile("rb")
        assert answer.readline().startswith(b"HTTP/1.1 100")
        up.interrupt()
        up.wait_for_output("Finishing the requests in flight")
        client.sendall(body)
        text = answer.read().rpartition(b"\r\n\r\n")[2]
    assert json.loads(text)["choices"][0]["text"] == expected
    assert up.process.wait(DEADLINE_SECONDS) == 0
    assert up.descendants() == []
    assert "Traceback" not in up.output
    assert not list(up.file.parent.glob("pdcluster-*"))
