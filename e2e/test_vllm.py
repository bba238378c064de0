"""The pods of vLLM workers, with a stand-in for vLLM that runs from the volume of the models."""

import signal

from e2e.support.cluster import until
from e2e.support.fleet import label
from e2e.support.traffic import Stream, assert_serves, new_prompt
from tests.support.vllm_stand_in import answer

STAND_IN = {"spec": {"containers": [{"name": "vllm", "command": ["/model/vllm"]}]}}


def assert_whole(stream):
    stream.assert_complete()
    assert stream.tokens == answer(stream.prompt, stream.max_tokens)


def test_a_fleet_moves_to_vllm_and_its_workers_drain_heal_and_say_why_they_fail(fresh):
    fresh.apply(coordinator={"replicas": 1}, routing={"maxRetries": 1})
    fresh.wait_for("Ready")
    fresh.wait_until_reachable()
    assert_serves(fresh)

    image = fresh.pods("decode")[0]["spec"]["containers"][0]["image"]
    fresh.patch(
        engine={"name": "Vllm", "image": image},
        prefill={"template": STAND_IN},
        decode={"template": STAND_IN, "tensorParallel": 2, "podsPerReplica": 2},
    )
    until(lambda: [w.engine for w in fresh.workers()] == ["vLLM 0.32.0"] * 2, "only vLLM workers")
    fresh.wait_for("Ready")
    assert_whole(Stream(fresh.url, new_prompt(), 12))

    # Had vLLM got its SIGTERM at once, the stream would have needed its one retry for this.
    [old] = fresh.workers("decode")
    stream = Stream(fresh.url, new_prompt(), 1500).wait_for_tokens(5)
    fresh.kubectl("delete", "pod", old.pods[1].name, "--wait=false")
    assert_whole(stream)
    assert 'pdcluster_retries_total{pdcluster="chat"} 0.0' in fresh.admin("/metrics")[0]
    until(
        lambda: old.incarnation not in {label(p, "incarnation") for p in fresh.pods("decode")},
        "its end",
    )
    fresh.wait_for("Ready")

    [decode] = fresh.workers("decode")
    stream = Stream(fresh.url, new_prompt(), 1500).wait_for_tokens(5)
    kill = f"kill -{signal.SIGKILL:d} {decode.rank_pids[0]}"
    fresh.kubectl("exec", decode.pods[0].name, "--", "sh", "-c", kill, check=False)
    assert_whole(stream)
    assert fresh.workers("decode")[0].incarnation != decode.incarnation

    fresh.patch(engine={"args": ["--no-such-flag"]})
    words = "vLLM exited with 2: error: unrecognized arguments: --no-such-flag"
    until(lambda: words in str(fresh.status()), "vLLM's last words in status")
    assert_whole(Stream(fresh.url, new_prompt(), 12))
