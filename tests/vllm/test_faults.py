"""Real vLLM workers that are killed, frozen, or held up past an export's lease."""

import signal
import subprocess
import time

import httpx
import pytest

from tests.support.checkpoints import tiny_llama
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy, random_prompt
from tests.support.up import PDCLUSTER
from tests.support.vllm import VICTIMS, VllmUp, frozen, send_signal, vllm_url

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]
LIMITS = {signal.SIGKILL: 1, signal.SIGSTOP: 5}


def load(up, role, salt):
    """Requests that each depend on the worker of that role at this moment."""
    if role == "decode":
        return [up.send(random_prompt(40 + n), 4000).wait_for_tokens(3) for n in range(3)]
    calls = [up.send(random_prompt(4000, n), 4, cache_salt=salt) for n in range(4)]
    until(lambda: up.workers("prefill")[0]["blocks"]["held"] >= 3 * 125, every=0.005)
    return calls


class TestOnePair:
    @pytest.fixture(scope="class")
    @staticmethod
    def up(tmp_path_factory):
        with VllmUp(tmp_path_factory.mktemp("vllm")) as up:
            yield up

    @pytest.mark.parametrize("victim", VICTIMS)
    @pytest.mark.parametrize("fault", LIMITS, ids=["killed", "frozen"])
    @pytest.mark.parametrize("role", ["prefill", "decode"])
    def test_every_request_ends_in_time(self, up, role, fault, victim):
        up.wait_for_pair()
        up.complete(random_prompt(40), 2)
        pids = VICTIMS[victim](up.workers(role)[0])
        calls = load(up, role, f"{fault} {victim}")
        send_signal(pids, fault)
        started = time.monotonic()
        codes = {call.result().code for call in calls}
        seconds = time.monotonic() - started
        send_signal(pids, signal.SIGKILL)
        print(f"\n{role}, {fault.name} to {victim}: {codes} after {seconds:.2f} s")
        assert "worker_lost" in codes and codes <= {"ok", "worker_lost", "kv_transfer_failed"}
        assert seconds < LIMITS[fault]

    def test_the_drill_passes(self, up):
        up.wait_for_pair()
        ports = [f"--port={httpx.URL(up.url).port}", f"--admin-port={httpx.URL(up.admin_url).port}"]
        command = [PDCLUSTER, "drill", *ports, "--role=decode", "--tolerance=0.01"]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "worker_lost" in done.stdout

    @pytest.mark.parametrize(
        ("role", "fault"), [("decode", signal.SIGKILL), ("prefill", signal.SIGSTOP)]
    )
    def test_with_retries_a_greedy_stream_ends_with_the_same_text(self, up, role, fault):
        up.apply({"routing": {"maxRetries": 2 + (role == "prefill")}})
        up.wait_for_pair()
        prompt, pids = random_prompt(60), up.workers(role)[0]["rankPids"]
        kinds = [{}, {"frequency_penalty": 0.5}]
        expected = [up.complete(prompt, 300, **kind).tokens for kind in kinds]
        if role == "prefill":
            send_signal(pids, fault)
        calls = [up.send(prompt, 300, **kind) for kind in kinds]
        if role == "decode":
            for call in calls:
                call.wait_for_tokens(10)
            send_signal(pids, fault)
        assert [call.result().tokens for call in calls] == expected
        assert all("retried" in up.events(call.answer) for call in calls)
        assert_greedy(tiny_llama(), prompt, expected[0])


def test_a_decode_worker_held_up_past_the_lease_gives_an_error_and_caches_nothing_wrong(tmp_path):
    spec = {"prefill": {"kvCacheTokens": 512}, "model": {"maxContextTokens": 512}}
    with VllmUp(tmp_path, spec | {"timeouts": {"peerSeconds": 60, "transferSeconds": 2}}) as up:
        up.complete(random_prompt(40), 2)
        [prefill], [decode], prompt = (
            up.workers("prefill"),
            up.workers("decode"),
            random_prompt(200),
        )
        # The adapter sleeps too, so that no abort can reach vLLM before it reads.
        with frozen(decode["rankPids"][-1:]):
            call = up.send(prompt, 8)
            until(lambda: up.workers("prefill")[0]["blocks"]["held"])
            time.sleep(1)
            with frozen([decode["pid"]]):
                up.wait_for_output("Releasing expired KV blocks")
                overwrite = {"model": "model", "prompt": random_prompt(500), "max_tokens": 1}
                httpx.post(f"{vllm_url(prefill)}/v1/completions", json=overwrite).raise_for_status()
                send_signal(decode["rankPids"], signal.SIGCONT)
                until(
                    lambda: generated_tokens(decode) == 1 + 2 + 8, 20, 0.2
                )  # The 8 are from wrong KV.
        assert (call.result().code, call.answer.tokens) == ("kv_transfer_timeout", [])
        up.wait_for_pair()
        assert_greedy(tiny_llama(), prompt, up.complete(prompt, 8).tokens)


def generated_tokens(decode):
    text = httpx.get(f"{vllm_url(decode)}/metrics").text
    [line] = [x for x in text.splitlines() if x.startswith("vllm:generation_tokens_total")]
    return float(line.split()[-1])
