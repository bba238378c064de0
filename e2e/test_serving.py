"""The whole path with real weights: apply, wait, ask, lose the decode container, ask again."""

import json
import re
import shlex
import signal
from contextlib import chdir

import openai
import yaml

from e2e.support import models
from e2e.support.cluster import CHECKOUT, run, until
from e2e.support.fleet import NAME, mounting
from e2e.support.traffic import Stream
from pd_operator.kube import kinds
from pd_operator.kube.build.merge import merge
from tests.support.reference import assert_greedy

EXAMPLE = "examples/smollm.yaml"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def ask(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="unused", max_retries=0) as client:
        answer = client.chat.completions.create(
            model=NAME,
            messages=QUESTION,
            temperature=0,
            max_tokens=12,
            extra_body={"return_token_ids": True},
        ).to_dict()
    (choice,) = answer["choices"]
    prompt = answer.get("prompt_token_ids") or choice["prompt_token_ids"]
    assert "Paris" in choice["message"]["content"]
    assert_greedy(models.folder() / models.REAL, prompt, choice["token_ids"])
    return prompt


def follow_the_readme(fleet, folder):
    """Its kubectl commands; e2e/run has run its helm command. The model is mounted, not downloaded."""
    example = yaml.safe_load((CHECKOUT / EXAMPLE).read_text())
    (folder / EXAMPLE).parent.mkdir()
    (folder / EXAMPLE).write_text(json.dumps(merge(example, {"spec": mounting(models.REAL)}, "")))
    commands = re.findall(r"^kubectl (.+)$", (CHECKOUT / "README.md").read_text(), re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["apply", "wait"]
    with chdir(folder):
        for command in commands:
            fleet.kubectl(*shlex.split(command))


def test_a_real_model_is_served_and_outlives_its_decode_container(fresh, tmp_path):
    follow_the_readme(fresh, tmp_path)
    assert fresh.status()["kvTransport"] == "Nixl"
    fresh.wait_until_reachable()
    prompt = ask(fresh)
    moved = [
        float(line.split()[-1])
        for metrics in fresh.admin("/metrics")
        for line in metrics.splitlines()
        if line.startswith("pdcluster_handoff_bytes_total")
    ]
    assert sum(moved) > 0

    (decode,), others = fresh.workers("decode"), fresh.lives("prefill") | fresh.lives("coordinator")
    doomed = fresh.lives("decode")
    stream = Stream(fresh.url, prompt, 4000).wait_for_tokens(3)
    fresh.send(decode.pods[0].name, signal.SIGKILL, [decode.pid, *decode.rank_pids])
    assert stream.end().errors == ["worker_lost"]

    fresh.wait_until_replaced(doomed, "decode")
    ask(fresh)
    fresh.wait_until_idle()
    assert others <= fresh.lives()
    assert any("SIGKILL" in message for message in fresh.events("Crashed"))

    where = [NAME, "--namespace", fresh.namespace]
    shown = json.loads(run("pdcluster", "status", *where, "--output", "json").stdout)
    assert {(w["role"], w["state"]) for w in shown["workers"]} >= {
        ("prefill", "Ready"),
        ("decode", "Ready"),
    }
    assert f"{NAME}-prefill-0" in run("pdcluster", "trace", *where, "--slowest", "1").stdout

    fresh.kubectl("delete", "pdcluster", NAME)
    for kind in (*kinds.CHILDREN, kinds.SECRET):
        until(lambda kind=kind: not fresh.all(kind), f"every {kind.name} to go")
