"""The files of a model's folder change under a running fleet, and then workers are replaced."""

import os
import shutil
import signal

import httpx
import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import tiny_llama
from tests.support.reference import assert_greedy, random_prompt
from tests.support.up import DEADLINE_SECONDS, Up

POOL = {"kvCacheTokens": 8192}
# A generous peerSeconds, since starting workers starve the others on a small machine.
SPEC = {"prefill": POOL, "decode": POOL | {"replicas": 2}, "timeouts": {"peerSeconds": 30}}

pytestmark = pytest.mark.timeout(600)


def retrain_one_token(folder):
    tensors = load_file(tiny_llama() / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] += 1
    save_file(tensors, folder / "model.safetensors")


def replace(up, worker):
    before = {each["incarnation"] for each in up.workers()}
    os.kill(worker["pid"], signal.SIGTERM)
    (new,) = up.wait_until(lambda: [w for w in up.workers() if w["incarnation"] not in before])
    return new


def assert_answers_from(up, model):
    for seed in range(6):
        prompt = [7, *random_prompt(40, seed=seed), 7]
        body = {"model": "chat", "prompt": prompt, "max_tokens": 12, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        answer = httpx.post(f"{up.url}/v1/completions", json=body, timeout=DEADLINE_SECONDS)
        assert_greedy(model, prompt, answer.raise_for_status().json()["choices"][0]["token_ids"])


def test_replacements_with_other_weights_are_kept_apart_and_reported_until_all_agree(tmp_path):
    folder = shutil.copytree(tiny_llama(), tmp_path / "model")
    spec = SPEC | {"model": {"name": str(folder)}}
    with Up(tmp_path, spec, env={"OMP_NUM_THREADS": "1"}) as up:
        (prefill,), decode = up.workers("prefill"), up.workers("decode")
        retrain_one_token(folder)

        stranger = replace(up, decode[0])
        assert stranger["fingerprint"] != decode[1]["fingerprint"]
        up.wait_for_output("(FingerprintMismatch)")
        assert "if the model's files have changed" in up.output
        assert_answers_from(up, tiny_llama())

        replace(up, decode[1])
        replace(up, prefill)
        up.wait_until(lambda: up.output.count("Everything is as specified") == 2)
        assert_answers_from(up, folder)
