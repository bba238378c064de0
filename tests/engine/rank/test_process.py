"""A worker whose rank cannot start ends with one line that says why."""

import json
import shutil

import psutil
import pytest

from pd_engine.models import FAMILIES
from tests.support.checkpoints import KV_BYTES_PER_TOKEN, tiny_llama
from tests.support.fleet import Fleet

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet():
    with Fleet(environment={"CUDA_VISIBLE_DEVICES": ""}) as fleet:
        yield fleet


def last_words(fleet, **settings):
    [pod] = fleet.start_worker("decode", **settings).pods
    assert pod.wait() == 1
    assert "Traceback" not in pod.log
    return pod.last_words


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "/no/such/model"}, "ModelLoadFailed: spec.model.name: there is no folder"),
        (
            {"pipeline_parallel": 4},
            "InvalidTopology: pipelineParallel 4 is more than the model's 3",
        ),
        ({"device": "Cuda"}, "NoGpu: "),
        ({"kv_cache_tokens": 2**40}, f"OutOfMemory: the KV of {2**40} tokens"),
    ],
)
def test_settings_that_cannot_work(fleet, settings, words):
    assert last_words(fleet, **settings).startswith(words)


def test_an_unsupported_architecture(fleet, tmp_path):
    model = shutil.copytree(tiny_llama(), tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert last_words(fleet, model=model) == (
        'ModelLoadFailed: config.json: model_type = "mamba" is an unsupported architecture; '
        f"set spec.engine.name to Vllm, or use one of {', '.join(FAMILIES)}"
    )


def test_a_cache_that_each_rank_has_room_for_but_their_pod_has_not(fleet):
    tokens = int(1.1 * psutil.virtual_memory().total / KV_BYTES_PER_TOKEN) // 16 * 16
    words = last_words(fleet, pipeline_parallel=2, kv_cache_tokens=tokens)
    assert words.startswith(f"OutOfMemory: the KV of {tokens} tokens")


def test_pods_that_see_different_weights(fleet, tmp_path):
    model = shutil.copytree(tiny_llama(), tmp_path / "model")
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-4096 * 8, 2)
        weights.write(bytes(4))
    shape = {"pipeline_parallel": 2, "pod_count": 2}
    leader, _ = fleet.start_worker("decode", followers={"model": model}, **shape).pods
    assert leader.wait() == 1
    assert leader.last_words.startswith("ModelLoadFailed: ranks 0 and 1 found different files")
