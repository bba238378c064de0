"""The adapter as real processes, beside a stand-in for vLLM. tests/vllm has the real one."""

import json
import shutil
import signal

import pytest

from pd_engine.protocol.errors import FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.vllm.files import read_files
from tests.support.checkpoints import tiny_llama
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy, random_prompt
from tests.support.vllm import VllmUp, send_signal
from tests.support.vllm_stand_in import answer

PROMPT = random_prompt(70)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    spec = {"routing": {"maxRetries": 1}, "decode": {"tensorParallel": 2, "podsPerReplica": 2}}
    with VllmUp(tmp_path_factory.mktemp("adapter"), spec, real=False) as up:
        yield up


def test_an_answer_crosses_a_handoff_and_no_client_can_name_an_export(up):
    elsewhere = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 1}
    got = up.complete(PROMPT, 20, logprobs=1)
    assert got.tokens == answer(PROMPT, 20)
    assert {"prefilled", "committed"} <= set(up.events(got))
    sent = up.send(PROMPT, 20, kv_transfer_params=elsewhere).result()
    assert sent.status == 400 or sent.tokens == got.tokens
    [decode] = up.workers("decode")
    assert (decode["engine"], len(decode["pods"])) == ("vLLM 0.32.0", 2)
    up.wait_until_empty()


def test_a_parameter_that_vllm_cannot_honour_is_a_400(up):
    refused = up.send(PROMPT, 2, echo=True, logprobs=1).result()
    assert (refused.status, refused.error["param"]) == (400, "echo")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_outlives_its_vllm(up, fault):
    up.wait_for_pair()
    [decode] = up.workers("decode")
    with up.unfinished_streams():
        call = up.send(PROMPT, 400).wait_for_tokens(5)
        send_signal(decode["rankPids"], fault)
    assert (call.result().code, call.answer.tokens) == ("ok", answer(PROMPT, 400))
    assert "retried" in up.events(call.answer)


def test_a_change_of_engine_is_a_rollout_that_cuts_no_stream(tmp_path):
    with VllmUp(tmp_path, {"timeouts": {"peerSeconds": 60}}, real=False) as up:
        with up.unfinished_streams():
            call = up.send(PROMPT, 50).wait_for_tokens(2)
            up.apply({"engine": {"name": "Native"}}, wait=False)
            up.wait_until(lambda: up.workers("decode", "Draining"), "the old worker to drain")
        assert (call.result().code, call.answer.tokens) == ("ok", answer(PROMPT, 50))
        up.wait_until_settled()
        assert_greedy(tiny_llama(), PROMPT, up.complete(PROMPT, 8).tokens)
        assert not [p for p in up.descendants() if "serve" in p.cmdline()]


def test_vllms_last_words_are_shown_and_none_of_it_outlives_up(tmp_path):
    spec = {"engine": {"args": ["--no-such-flag"]}}
    with VllmUp(tmp_path, spec, real=False, wait=False) as up:
        up.wait_for_output("vLLM exited with 2: error: unrecognized arguments: --no-such-flag")
        up.apply({"engine": {"args": []}})
        up.descendants()
        up.process.kill()
        up.process.wait()
        until(lambda: not up.descendants())


def test_folders_that_differ_only_in_their_weights_cannot_pair(tmp_path):
    def digest(folder):
        settings = WorkerSettings(role="decode", name="w", incarnation="i", model=str(folder))
        return read_files(settings).digest

    copy = shutil.copytree(tiny_llama(), tmp_path / "copy")
    assert digest(copy) == digest(tiny_llama())
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"else")
    assert digest(copy) != digest(tiny_llama())


YARN = {"rope_type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("overrides", "refusal"),
    [
        ({"rope_scaling": YARN}, 'rope_scaling: .* must also give {"rope_theta": 5000}'),
        ({"rope_parameters": None}, 'must also give {"rope_theta": 5000}'),
        ({"rope_theta": 7}, "rope_theta: vLLM ignores it"),
        ({"quantization_config": {"bits": 8}}, 'must also give {"group_size": 32}'),
        ({"rope_scaling": YARN | {"rope_theta": 5000}}, None),
        ({"quantization_config": None, "vision_config": {"a": 2}}, None),
    ],
)
def test_an_override_that_vllm_would_read_otherwise_is_refused(overrides, refusal, tmp_path):
    config = {
        "vocab_size": 8,
        "rope_theta": 5000,
        "quantization_config": {"bits": 4, "group_size": 32},
        "vision_config": {"a": 1, "b": 1},
    }
    folder = shutil.copytree(tiny_llama(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    given = {"model": str(folder), "config_overrides": json.dumps(overrides)}
    settings = WorkerSettings(role="decode", name="w", incarnation="i", **given)
    if refusal:
        with pytest.raises(FatalError, match=refusal):
            read_files(settings)
    else:
        assert read_files(settings).assets.vocab_size == 8
